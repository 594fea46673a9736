"""transformers' `Trainer`, taking a `Loader` as its dataset."""

import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from aioloader.errors import StateError
from aioloader.extras import require
from aioloader.loader import Loader
from aioloader.log import log
from aioloader.order.state import decode, ranks_in
from aioloader.pipeline import stages_of
from aioloader.ranks.world import Shard, warn_if_unsharded

if not TYPE_CHECKING:
    require("transformers", "transformers", "aioloader.transformers")
    require("accelerate", "transformers", "aioloader.transformers")
import transformers
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length

STATE_FILE = "aioloader_state.json"

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError('aioloader.transformers needs a newer transformers: pip install -U "aioloader[transformers]"')


class Trainer(transformers.Trainer):
    """Takes a `Loader` as `train_dataset` or `eval_dataset`, or in `evaluate` and `predict`.

    The loader makes the batches, so the batch sizes, `data_collator` and `dataloader_` arguments do not apply to it.
    Each checkpoint holds its state, and a resume goes on from there without reading the earlier batches.
    """

    _resumes = False
    _evaluation: "_Evaluation | None" = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader: Any = self.train_dataset
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumes = isinstance(loader, Loader) and bool(folder) and not self.args.ignore_data_skip
        if self._resumes and os.path.isdir(folder):
            if not (path := Path(folder) / STATE_FILE).exists():
                raise StateError(
                    f"{folder} has no {STATE_FILE}, so it was saved by another Trainer. To go on from its weights "
                    "and read the data from the start, pass TrainingArguments(ignore_data_skip=True)"
                )
            loader.load_state_dict(json.loads(path.read_bytes()))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        warn_if_unsharded(_shard_of(loader), self.args.world_size)
        return (_SizedTraining if has_length(loader) else _Training)(loader, self._resumes)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Training):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.passed_over = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        data = own if eval_dataset is None else own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return _Evaluation(data, self) if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return _Evaluation(test_dataset, self)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual = self.gather_function, self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False  # That would count the tokens of repeated batches.
        self.gather_function, self._evaluation = dataloader.gather, dataloader
        try:
            return (
                super().evaluation_loop(cast(Any, dataloader), *args, **kwargs)._replace(num_samples=dataloader.samples)
            )
        finally:
            (self.gather_function, self.args.average_tokens_across_devices), self._evaluation = usual, None

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        if self._evaluation is not None:
            self._evaluation.loss_is_next = loss is not None
        return loss, logits, labels

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The loader's state is written first, so that no checkpoint is complete without it."""
        loader: Any = self.train_dataset
        if isinstance(loader, Loader):
            state = {key: value for own in gather_object([loader.state_dict()]) for key, value in own.items()}
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)


def _shard_of(loader: Loader[Any]) -> Shard | None:
    return stages_of(loader.pipeline)[0].shard


class _Training:
    """It has no `set_epoch`: after a resume, transformers counts the epochs of a loader without a length from 0."""

    def __init__(self, loader: Loader[Any], resumes: bool) -> None:
        self.passed_over = 0  # the batches of this epoch that transformers takes for delivered
        self._loader = loader
        self._resumes = resumes

    def __iter__(self) -> Iterator[Any]:
        resumes, self._resumes = self._resumes, False
        if not resumes:
            return iter(self._loader)
        self._check_position()
        rest = iter(self._loader)
        for first in rest:
            return chain([first], rest)
        return iter(self._loader)  # The state is from after its epoch's last batch.

    def _check_position(self) -> None:
        pass


class _SizedTraining(_Training):
    def __len__(self) -> int:
        return len(self._loader)

    def _check_position(self) -> None:
        saved = self._loader.state_dict()
        state = decode(saved, ranks_in(saved)[0])
        if (delivered := 0 if state.finished else state.delivered % max(1, len(self))) != self.passed_over:
            log.warning(
                "the loader resumes after %d batches of its epoch, but from its count of steps Trainer expects %d, so "
                "it may end this epoch early. Keep ranks x batch size x gradient_accumulation_steps as they were",
                *(delivered, self.passed_over),
            )


class _Evaluation:
    """Ranks may differ in their number of batches and in each one's size. One that has run out repeats another's."""

    def __init__(self, loader: Loader[Any], trainer: Trainer) -> None:
        if trainer.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics must know the last batch beforehand, so it cannot evaluate a Loader")
        if trainer.is_in_train and loader is trainer.train_dataset:
            raise ValueError("evaluating the Loader that is being trained on would end its epoch: make a second one")
        self.samples = 0
        self.loss_is_next = False
        self._loader = loader
        self._accelerator = trainer.accelerator
        self._rows = 0  # of this rank's batch, that count
        shard = _shard_of(loader)
        self._counts = shard is not None or self._accelerator.is_main_process
        if shard is not None and shard.even is not None and self._accelerator.num_processes > 1:
            log.warning("shard(even=%r) may repeat or drop samples: evaluate with shard(even=None)", shard.even)

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(0)  # so that each evaluation has the same draws
        batches = iter(self._loader)
        while True:
            batch = next(batches, None)
            self._rows = 0 if batch is None or not self._counts else find_batch_size(batch) or 1
            ranks = gather_object([(batch is not None, self._rows)])
            if not any(has_batch for has_batch, _ in ranks):
                return
            if not all(has_batch for has_batch, _ in ranks):
                spare = next(each for each in gather_object([batch]) if each is not None)
                batch = spare if batch is None else batch
            self.samples += sum(rows for _, rows in ranks)
            yield batch

    def gather(self, data: Any) -> Any:
        if self.loss_is_next:  # A batch's loss weighs as much as its samples.
            self.loss_is_next, data = False, data[:1].repeat(max(1, self._rows))
        return data if self._accelerator.num_processes == 1 else recursively_apply(self._gather_rows, data)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        counts = gather_object([len(tensor) if self._rows else 0])
        padded = self._accelerator.gather(self._accelerator.pad_across_processes(tensor))
        return torch.cat([part[:count] for part, count in zip(padded.chunk(len(counts)), counts, strict=True)])
