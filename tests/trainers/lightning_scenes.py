"""Runs under Lightning, in the test's process or on each rank."""

import json
import logging
import lzma
import os
import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import lightning
import torch

import aioloader
from aioloader.lightning import ResumeLoader
from tests.support import Numbers

WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
ON_TWO_RANKS = ["loader", "unsized loader", "dataloader", "unsized dataloader", "own data", "mix"]
GOLDEN = Path(__file__).parents[1] / "golden/lightning_checkpoints_v1.json.xz"


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(RANK, 6 * WORLD, WORLD))


class Noisy(Rows):
    def __iter__(self):
        return (row + torch.rand(()) for row in super().__iter__())


class Overstated(Rows):
    def __len__(self):
        return 10


class Augmented(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"id": number, "noise": torch.rand(())} for number in self.numbers)


def weighted_mix(few):
    """Each epoch ends with `few`, and the next goes on in the other source."""
    sources = {"few": aioloader.source(few).shuffle(), "many": aioloader.source(range(500, 560)).shuffle()}
    return aioloader.mix(sources, {"few": 1, "many": 1})


PARTS = {
    "sized": lambda numbers: aioloader.Loader(aioloader.source(numbers).shuffle().batch(2)),
    "filtered": lambda numbers: aioloader.Loader(aioloader.source(numbers).shuffle().filter(lambda _: True).batch(2)),
    "mix": lambda numbers: aioloader.Loader(weighted_mix(numbers[::2]).batch(2)),
    "dataloader": lambda numbers: aioloader.DataLoader(numbers, 2, shuffle=True),
    "iterable": lambda numbers: aioloader.DataLoader(Augmented(numbers), 2),
}


@contextmanager
def combined(parts, mode):
    """`parts` has the kind and the length of each loader."""
    with ExitStack() as loaders:
        made = [PARTS[kind](range(100 * at, 100 * at + length)) for at, (kind, length) in enumerate(parts)]
        yield lightning.pytorch.utilities.CombinedLoader(list(map(loaders.enter_context, made)), mode)


def make_loader(kind):
    if callable(kind):
        return kind()
    numbers = aioloader.source(Numbers(6 * WORLD)).shuffle()
    own = aioloader.source(range(100 * RANK, 100 * RANK + 6))
    return {
        "loader": lambda: aioloader.Loader(numbers.shard().batch(2)),
        "unsharded": lambda: aioloader.Loader(numbers.batch(2)),
        "unsized loader": lambda: aioloader.Loader(numbers.shard().filter(lambda _: True).batch(2)),
        "own data": lambda: aioloader.Loader(own.shuffle().shard(rank=0, world_size=1).batch(2)),
        "mix": lambda: aioloader.Loader(weighted_mix(range(3 * WORLD)).shard().batch(2)),
        "dataloader": lambda: aioloader.DataLoader(Numbers(6 * WORLD), 2, shuffle=True),
        "dataloader with workers": lambda: aioloader.DataLoader(Numbers(6), 2, shuffle=True, num_workers=1),
        "unsized dataloader": lambda: aioloader.DataLoader(Rows(), 2),
        "noisy": lambda: aioloader.DataLoader(Noisy(), 2),
        "overstated": lambda: aioloader.DataLoader(Overstated(), 2),
        "torch": lambda: nullcontext(torch.utils.data.DataLoader(Numbers(6 * WORLD), 2, shuffle=True)),
    }[kind]()


class Model(lightning.LightningModule):
    def __init__(self, estimates):
        super().__init__()
        self.layer, self.events, self.estimates = torch.nn.Linear(1, 1), [], estimates

    def training_step(self, batch, batch_idx):
        self.events.append(
            [self.current_epoch, batch_idx, self.global_step, batch.tolist() if torch.is_tensor(batch) else str(batch)]
        )
        return self.layer(torch.rand(1)).sum()  # It draws, as dropout does.

    def validation_step(self, batch):
        self.events.append("validation")

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fetching(count):
    """A model whose step takes so many batches from the iterator."""

    class Fetching(Model):
        def training_step(self, dataloader_iter):
            batches, indices, _ = zip(*[next(dataloader_iter) for _ in range(count)], strict=True)
            return super().training_step(batches, [*indices, dataloader_iter.done])

    return Fetching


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


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_trainer(callbacks=(), folder=None, **options):
    return lightning.Trainer(
        devices=WORLD,
        strategy="ddp" if WORLD > 1 else "auto",
        callbacks=[*callbacks] + [Saver(folder)] * bool(folder),
        enable_checkpointing=bool(folder),
        **QUIET | {"max_epochs": 3, "num_sanity_val_steps": 0} | options,
    )


def fit(kind, checkpoint=None, *, estimates=False, model=Model, seed=None, **options):
    torch.manual_seed(bool(checkpoint) if seed is None else seed)
    model = model(estimates)
    with warnings.catch_warnings(action="ignore"), ExitStack() as loaders:
        trainer = make_trainer(**options)
        model.train_dataloader = lambda: loaders.enter_context(make_loader(kind))
        trainer.fit(model, val_dataloaders=torch.utils.data.DataLoader([0] * WORLD), ckpt_path=checkpoint)
    return model.events, trainer


def restarting():
    return {"callbacks": [ResumeLoader(restart_epoch=True)]}


def wrong_resumes(folder, kind, **options):
    """For each checkpoint that does not go on as the unbroken run did: what came instead."""
    whole, _ = fit(kind, folder=folder, **options)
    paths = sorted(folder.glob("*.ckpt"))
    assert len(paths) >= 6 and len({str(event[3]) for event in whole if event != "validation"}) > 1
    found = {path.stem: fit(kind, path, **options)[0] for path in paths}
    return {name: rest for name, rest in found.items() if rest != whole[int(name.split("-")[0]) :]}


def released_checkpoints(folder):
    """What becomes of each one that release 0.1.0 wrote on this number of ranks."""
    fit("torch", folder=folder, max_steps=1)
    weights, outcomes = torch.load(folder / "1-batch.ckpt"), {}
    for case in json.loads(lzma.decompress(GOLDEN.read_bytes())):
        if case["world"] == WORLD:
            torch.save(weights | case["checkpoint"], path := folder / f"released-{RANK}.ckpt")
            kind, options, rest = case["kind"], case["options"], case["rest"][RANK]
            try:
                outcome = "exact" if fit(kind, path, **options)[0] == rest else "wrong"
            except aioloader.StateError as error:
                again, _ = fit(kind, path, **options, **restarting())
                from_the_start = again[0][:2] == [1, 0] and len(again) == 8
                outcome = "restarts" if from_the_start and "restart_epoch=True" in str(error) else "wrong"
            name = [kind, case["name"], *["callback"] * ("aioloader" in case["checkpoint"]), *options]
            outcomes[", ".join(name)] = outcome
    return outcomes


class Watcher(Model):
    """Notes whether its loader is told that it evaluates."""

    def training_step(self, batch, batch_idx):
        self.events.append(("train", self.trainer.train_dataloader._evaluates))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        self.events.append(("sanity" if self.trainer.sanity_checking else "val", self.loader._evaluates))

    def test_step(self, batch):
        self.events.append(("test", self.loader._evaluates))

    def predict_step(self, batch):
        self.events.append(("predict", self.loader._evaluates))


class Counter(Model):
    def validation_step(self, batch):
        self.events += batch.tolist()
        self.log("total", batch.float().sum(), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return batch.tolist()


def evaluated(keep):
    """What this rank validates and predicts of the numbers below 11 that it should `keep`, and the logged total."""
    model, trainer = Counter(False), make_trainer()
    numbers = aioloader.source(range(11)).shard()
    with (
        warnings.catch_warnings(action="ignore"),
        aioloader.Loader((numbers.filter(keep) if keep else numbers).batch(2)) as loader,
    ):
        (logged,) = trainer.validate(model, loader, verbose=False)
        return model.events, [n for batch in trainer.predict(model, loader) or () for n in batch], logged["total"]


def own_samples():
    return sorted({n for event in fit("own data")[0] if event != "validation" for n in event[3]})


def refusal(kind):
    try:
        fit(kind)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    scratch = Path(sys.argv[1])
    report = {
        "wrong": {kind: wrong_resumes(scratch / kind, kind) for kind in ON_TWO_RANKS},
        "released": released_checkpoints(scratch / "released"),
        "unsharded": refusal("unsharded"),
        "own samples": own_samples(),
        "evaluated": [evaluated(keep) for keep in (None, lambda n: n not in (1, 3, 5))],
    }
    (scratch / f"{RANK}.json").write_text(json.dumps(report))
