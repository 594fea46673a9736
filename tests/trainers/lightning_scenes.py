"""Runs under Lightning, in the test's process or on each rank."""

import json
import logging
import os
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path

import lightning
import torch

import aioloader
from aioloader.lightning import ResumeLoader
from tests.support import Numbers

WORLD = int(os.environ.get("WORLD_SIZE", 1))
ON_TWO_RANKS = ["loader", "unsized loader", "dataloader", "unsized dataloader"]


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ.get("RANK", 0)), 6 * WORLD, WORLD))


def make_loader(kind):
    numbers = aioloader.source(Numbers(6 * WORLD)).shuffle()
    return {
        "loader": lambda: aioloader.Loader(numbers.shard().batch(2)),
        "unsharded": lambda: aioloader.Loader(numbers.batch(2)),
        "unsized loader": lambda: aioloader.Loader(numbers.shard().filter(lambda _: True).batch(2)),
        "dataloader": lambda: aioloader.DataLoader(Numbers(6 * WORLD), 2, shuffle=True),
        "dataloader with workers": lambda: aioloader.DataLoader(Numbers(6), 2, shuffle=True, num_workers=1),
        "unsized dataloader": lambda: aioloader.DataLoader(Rows(), 2),
    }[kind]()


class Model(lightning.LightningModule):
    def __init__(self, estimates):
        super().__init__()
        self.layer, self.events, self.estimates = torch.nn.Linear(1, 1), [], estimates

    def training_step(self, batch, batch_idx):
        self.events.append([self.current_epoch, batch_idx, self.global_step, batch.tolist()])
        return self.layer(torch.rand(1)).sum()  # It draws, as dropout does.

    def validation_step(self, batch):
        self.events.append("validation")

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class Saver(lightning.pytorch.callbacks.Checkpoint):
    """Names each checkpoint by the number of events before it."""

    def __init__(self, folder):
        self._folder = folder

    def _save(self, trainer, model, hook):
        if model.events and not trainer.sanity_checking:
            trainer.save_checkpoint(self._folder / f"{len(model.events)}-{hook}.ckpt")

    def on_train_batch_end(self, trainer, model, *_):
        self._save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        self._save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self._save(trainer, model, "epoch")


def fit(kind, checkpoint=None, *, folder=None, callback=True, estimates=False, **options):
    torch.manual_seed(0 if checkpoint is None else 1)
    model = Model(estimates)
    with warnings.catch_warnings(action="ignore"), ExitStack() as loaders:
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=WORLD,
            strategy="ddp" if WORLD > 1 else "auto",
            max_epochs=3,
            callbacks=[ResumeLoader()] * callback + [Saver(folder)] * bool(folder),
            logger=False,
            enable_checkpointing=bool(folder),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )
        model.train_dataloader = lambda: loaders.enter_context(make_loader(kind))
        trainer.fit(model, val_dataloaders=torch.utils.data.DataLoader([0] * WORLD), ckpt_path=checkpoint)
    return model.events, trainer


def wrong_resumes(folder, kind, **options):
    """For each checkpoint that does not go on as the unbroken run did: what came instead."""
    whole, _ = fit(kind, folder=folder, **options)
    paths = sorted(folder.glob("*.ckpt"))
    assert len(paths) >= 9 and len({str(event[3]) for event in whole if event != "validation"}) > 1
    found = {path.stem: fit(kind, path, **options)[0] for path in paths}
    return {name: rest for name, rest in found.items() if rest != whole[int(name.split("-")[0]) :]}


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    scratch = Path(sys.argv[1])
    report = {kind: wrong_resumes(scratch / kind, kind) for kind in ON_TWO_RANKS}
    fit("unsharded")
    fit("loader", scratch / "loader/1-batch.ckpt", callback=False)
    (scratch / f"{os.environ['RANK']}.json").write_text(json.dumps(report))
