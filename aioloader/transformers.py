"""transformers' `Trainer`, taking a `Loader` as its dataset."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

import torch

from aioloader.errors import StateError
from aioloader.extras import require
from aioloader.loader import Loader
from aioloader.trainers.checkpoint import first_rank
from aioloader.trainers.sharding import check_divided, check_replicas, is_divided, shard_of

if not TYPE_CHECKING:
    require("transformers", "transformers", "aioloader.transformers")
    require("accelerate", "transformers", "aioloader.transformers")
import transformers
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length

STATE_FILE = "aioloader_state.json"
_FROM_THE_START = (
    "To go on from its weights and read the data from the start, pass TrainingArguments(ignore_data_skip=True)"
)

if not all(hasattr(transformers.Trainer, name) for name in ("get_resumed_dataloader", "_init_training_state")):
    raise ImportError(
        f"aioloader.transformers does not support transformers {transformers.__version__}: "
        'pip install -U "aioloader[transformers]"'
    )


class Trainer(transformers.Trainer):
    """Takes a `Loader` as `train_dataset` or `eval_dataset`, or in `evaluate` and `predict`.

    The loader makes the batches, so the batch sizes, `data_collator` and `dataloader_` arguments do not apply to it.
    Each checkpoint holds its state, and a resume goes on from there without reading the earlier batches.
    """

    _saved: dict[str, Any] | None = None  # the state that this run resumes from
    _steps_per_epoch = 0
    _states: Mapping[int, dict[str, str]] = MappingProxyType(
        {}
    )  # by the number of steps, for a just-in-time checkpoint
    _evaluation: "_Evaluation | None" = None

    @property
    def _replicas(self) -> int:
        return int(self.args.world_size // self.get_tp_size() // self.get_cp_size())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader: Any = self.train_dataset
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._saved, self._states = None, {}
        if isinstance(loader, Loader):
            check_divided(loader, self._replicas)
        if isinstance(loader, Loader) and folder and os.path.isdir(folder) and not self.args.ignore_data_skip:
            if not (path := Path(folder) / STATE_FILE).exists():
                raise StateError(f"{folder} has no {STATE_FILE}, so it was saved by another Trainer. {_FROM_THE_START}")
            self._saved = saved = json.loads(path.read_bytes())
            loader.load_state_dict(saved)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        return (_SizedTraining if has_length(loader) else _Training)(loader, self._saved is not None)

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any) -> tuple[int, int]:
        """The epochs, and the batches of the next one, that are done. transformers infers them from its steps."""
        inferred = super()._init_training_state(max_steps, steps_per_epoch, *args)
        loader: Any = self.train_dataset
        self._steps_per_epoch = steps_per_epoch
        if self._saved is None or not has_length(self.train_dataset):
            return inferred
        state = first_rank(loader.state_dict())
        done = int(self.state.epoch or 0), 0 if state.finished else state.delivered % max(1, len(loader))
        aligned = not done[1] % self.args.gradient_accumulation_steps
        if done != inferred and not (aligned and self._saved.get("steps_per_epoch") == steps_per_epoch):
            raise StateError(
                f"the checkpoint is from after {done[0]} epochs and {done[1]} batches, but its count of steps now "
                f"means {inferred[0]} epochs and {inferred[1]} batches: keep ranks x batch size x "
                f"gradient_accumulation_steps as they were. {_FROM_THE_START}"
            )
        return done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        ours = isinstance(dataloader, _Training)
        return dataloader if ours else super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """A just-in-time checkpoint may come in mid-step, and at another moment on each rank: too late to gather."""
        if not (self.args.enable_jit_checkpoint and isinstance(self.train_dataset, Loader)):
            return super().get_batch_samples(*args, **kwargs)
        step = self.state.global_step
        before = self._states.get(step) or self._gathered_state()
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._states = {step: before, step + 1: self._gathered_state() if batches else before}
        return batches, items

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
            state = self._states.get(self.state.global_step) or self._gathered_state()
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps({**state, "steps_per_epoch": self._steps_per_epoch}))
        super()._save_checkpoint(model, trial)

    def _gathered_state(self) -> dict[str, str]:
        loader: Any = self.train_dataset
        return {key: value for own in gather_object([loader.state_dict()]) for key, value in own.items()}


class _Training:
    """It has no `set_epoch`: after a resume, transformers counts the epochs of a loader without a length from 0."""

    def __init__(self, loader: Loader[Any], resumes: bool) -> None:
        self._loader = loader
        self._resumes = resumes

    def __iter__(self) -> Iterator[Any]:
        resumes, self._resumes = self._resumes, False
        if not resumes:
            return iter(self._loader)
        rest = iter(self._loader)
        for first in rest:
            return chain([first], rest)
        return iter(self._loader)  # The state is from after its epoch's last batch.


class _SizedTraining(_Training):
    def __len__(self) -> int:
        return len(self._loader)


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
        check_replicas(loader, trainer._replicas)
        self._counts = is_divided(loader) or self._accelerator.is_main_process
        if (shard := shard_of(loader)) and trainer._replicas < trainer.args.world_size:
            shares = gather_object([shard.spec().rank])  # Ranks that hold parts of one model have the same share.
            self._counts = shares.index(shard.spec().rank) == self._accelerator.process_index

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(0)  # so that each evaluation has the same draws
        self._loader._evaluates = True
        try:
            yield from self._in_step(iter(self._loader))
        finally:
            self._loader._evaluates = False

    def _in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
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
