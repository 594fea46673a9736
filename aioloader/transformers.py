"""transformers' `Trainer`, taking a `Loader` as its dataset."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from aioloader.checks import require
from aioloader.errors import StateError
from aioloader.loader import Loader
from aioloader.tensors.padding import IGNORED
from aioloader.trainers.checkpoint import Snapshot, first_rank, snapshot
from aioloader.trainers.epochs import EpochSteps, count_batches
from aioloader.trainers.sharding import check_divided

if not TYPE_CHECKING:
    require("transformers", "transformers", "aioloader.transformers")
    require("accelerate", "transformers", "aioloader.transformers")
import transformers

if not all(hasattr(transformers.Trainer, name) for name in ("get_resumed_dataloader", "_init_training_state")):
    raise ImportError(
        f"aioloader.transformers does not support transformers {transformers.__version__}: "
        'pip install -U "aioloader[transformers]"'
    )
from accelerate.utils import gather_object
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length, unwrap_peft_model

from aioloader.trainers.evaluation import Evaluation

STATE_FILE = "aioloader_state.json"
_FROM_THE_START = (
    "To go on from its weights and read the data from the start, pass TrainingArguments(ignore_data_skip=True)"
)
_DONE_BY_TRL = ("packing", "assistant_only_loss", "completion_only_loss", "formatting_func")

# The types of model that take the boundaries of packed documents, and ignore them without a word.
_MIX_DOCUMENTS = frozenset(
    {"bloom", "falcon_mamba", "inkling_text", "jamba", "mamba", "minimax", "mpt", "recurrent_gemma", "rwkv", "xlstm"}
)


class Trainer(transformers.Trainer):
    """Takes a `Loader` as `train_dataset` or `eval_dataset`, or in `evaluate` and `predict`.

    The loader makes the batches, so the batch sizes, `data_collator` and `dataloader_` arguments do not apply to it.
    Each checkpoint holds its state, and a resume goes on from there without reading the earlier batches.
    For TRL, write `class Mine(aioloader.transformers.Trainer, SFTTrainer)`.
    """

    _saved: dict[str, Any] | None = None  # the state that this run resumes from
    _steps_per_epoch = 0
    _before_step: tuple[int, Snapshot] | None = None  # a step, and the state before its batches were taken
    _evaluation: Evaluation | None = None
    _epochs: EpochSteps | None = None  # under `num_train_epochs`, if the loader has no length
    _stand_in: Any = None  # for the loader, while the base classes check the dataset's type and length

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("model", "args", "data_collator", "train_dataset"), args, strict=False)) | kwargs
        if not isinstance(loader := given.get("train_dataset"), Loader):
            super().__init__(*args, **kwargs)
            return
        if hasattr(super(), "_prepare_dataset"):
            if asked := [name for name in _DONE_BY_TRL if given.get(name) or getattr(given.get("args"), name, None)]:
                raise ValueError(
                    f"TRL cannot apply {asked[0]} to a Loader, whose batches are final: leave it out, and tokenize, "
                    "mask and pack in the pipeline"
                )
            self._stand_in = import_module("datasets").Dataset.from_dict({"input_ids": [[0]]})
        if len(args) > 3:
            super().__init__(*(*args[:3], self._stand_in, *args[4:]), **kwargs)
        else:
            super().__init__(*args, **kwargs | {"train_dataset": self._stand_in})
        self.train_dataset: Any = loader

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's."""
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *args: Any) -> None:
        """TRL's."""
        others = {name: each for name, each in datasets.items() if not isinstance(each, Loader)}
        super()._reject_skip_prepare_without_labels(others, *args)  # type: ignore[misc]

    @property
    def _replicas(self) -> int:
        return int(self.args.world_size // self.get_tp_size() // self.get_cp_size())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader: Any = self.train_dataset
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._saved = self._before_step = self._epochs = None
        if isinstance(loader, Loader):
            check_divided(loader, self._replicas)
            callbacks = self.callback_handler.callbacks
            callbacks[:] = [_AfterStep(each) if type(each) is JITCheckpointCallback else each for each in callbacks]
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
        return (_SizedTraining if has_length(loader) else _Training)(
            loader, self._saved is not None and self.args.max_steps > 0
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if type(dataloader) is not _Training or args.max_steps > 0:
            return super().set_initial_training_values(args, dataloader)
        epochs, at_once = args.num_train_epochs, args.gradient_accumulation_steps
        if self._saved and "epochs" in self._saved:
            self._epochs = EpochSteps(*self._saved["epochs"])
        else:
            batches = max(gather_object([count_batches(self.train_dataset)]))
            self._epochs = EpochSteps(max(1, math.ceil(batches / at_once)))
        steps, size = self._epochs.counted, self.get_total_train_batch_size(args)
        planned = math.ceil(epochs * steps)
        # An epoch's steps have no bound: `get_batch_samples` ends it.
        return math.ceil(epochs), sys.maxsize, steps * size, planned * size, size, steps * at_once, planned

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any) -> tuple[int, int]:
        """The epochs, and the batches of the next one, that are done. transformers infers them from its steps."""
        inferred = super()._init_training_state(max_steps, steps_per_epoch, *args)
        loader: Any = self.train_dataset
        self._steps_per_epoch = steps_per_epoch
        if (epochs := self._epochs) is not None:
            step = self.state.global_step
            if "epochs" not in (self._saved or {}):
                epochs.epoch, epochs.first_step = step // epochs.counted, step
            epochs.ended = step > epochs.first_step and first_rank(self._saved or {}).finished
            return epochs.epoch, (step - epochs.first_step) * self.args.gradient_accumulation_steps
        if self._saved is None or not has_length(self.train_dataset):
            is_done = isinstance(loader, Loader) and self.state.global_step >= max_steps
            return (sys.maxsize, 0) if is_done else inferred  # Without a length, transformers would take one more step.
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

    def _run_epoch(self, model: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        if self._epochs is not None:  # A callback may have ended the one before.
            self._epochs.begin(epoch, self.state.global_step)
        super()._run_epoch(model, epoch, *args, **kwargs)  # type: ignore[no-untyped-call]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """A callback may stop and save in mid-step. That step's batches then come again, as its gradients are lost."""
        if not isinstance(self.train_dataset, Loader):
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        step, epochs = self.state.global_step, self._epochs
        if epochs and (epochs.ended or epochs.is_cut(step, self.args.num_train_epochs)):
            epoch_iterator = iter(())
        self._before_step = step, snapshot(self.train_dataset)
        batches, items = super().get_batch_samples(epoch_iterator, *args, **kwargs)
        for batch in batches:
            self._check_packing(batch)
            if self._stand_in is not None and not {"attention_mask", "position_ids"} & batch.keys():
                batch["attention_mask"] = torch.ones_like(batch["input_ids"])  # TRL counts tokens by one of them.
        if not batches:  # A checkpoint from here on must have what `on_epoch_end` does to the loader.
            self._before_step, self.control.should_epoch_stop = None, True
        if epochs:
            (self._plan_step if batches else self._end_epoch)(epochs, step)
        return batches, items

    def _plan_step(self, epochs: EpochSteps, step: int) -> None:
        """transformers stops at `max_steps`, so that stays ahead until the last epoch has ended."""
        self.state.max_steps = max(step + 2, epochs.last_step(self.args.num_train_epochs))
        schedule = self.lr_scheduler if self._created_lr_scheduler else None
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR) and schedule.last_epoch != epochs.in_schedule(step):
            schedule.last_epoch = epochs.in_schedule(step) - 1
            schedule.step()

    def _end_epoch(self, epochs: EpochSteps, step: int) -> None:
        args, state, control = self.args, self.state, self.control
        if epochs.epoch + 1 >= args.num_train_epochs:  # What transformers does after its last step.
            state.max_steps = step
            control.should_save = args.save_strategy == "steps"
            control.should_evaluate = args.eval_strategy == "steps" and bool(step % state.eval_steps)
        if not epochs.is_cut(step, args.num_train_epochs):
            epochs.begin(epochs.epoch + 1, step)
            state.epoch = float(epochs.epoch)

    def _check_packing(self, batch: Any) -> None:
        kind = getattr(getattr(self.model, "config", None), "model_type", None)
        if kind in _MIX_DOCUMENTS and isinstance(batch, Mapping) and "seq_idx" in batch:
            raise ValueError(
                f"a model of the type {kind!r} cannot keep packed documents apart: pad them with bucket() in place of "
                "pack(). To let the documents of a row see each other, leave out collate_packed and add 'labels'"
            )
        grids = isinstance(batch, Mapping) and "seq_idx" in batch and {"image_grid_thw", "video_grid_thw"} & {*batch}
        modules = self.model.modules() if self.model and grids and batch["position_ids"].ndim == 2 else ()
        if any(hasattr(module, "get_rope_index") for module in modules):
            raise ValueError(
                f"a model of the type {kind!r} needs 'position_ids' on three axes for packed images: add them as "
                "'Packing with images' in the recipes shows, or pad the documents with bucket() in place of pack()"
            )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        data = own if eval_dataset is None else own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if isinstance(data, Loader):
            return self._evaluation_of(data, predicts=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation_of(test_dataset, predicts=True)
        return super().get_test_dataloader(test_dataset)

    def _evaluation_of(self, loader: Loader[Any], *, predicts: bool) -> Evaluation:
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics must know the last batch beforehand, so it cannot evaluate a Loader")
        if self.is_in_train and loader is self.train_dataset:
            raise ValueError("evaluating the Loader that is being trained on would end its epoch: make a second one")
        return Evaluation(loader, self.accelerator, self._replicas, predicts=predicts)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loop = partial(
            super().evaluation_loop, dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        if not isinstance(dataloader, Evaluation):
            return loop()
        args, in_order = self.args, partial(dataloader.in_order, joined=self.args.eval_do_concat_batches)
        usual = self.gather_function, args.average_tokens_across_devices, self.compute_metrics
        self.gather_function, self._evaluation = dataloader.gather, dataloader
        args.average_tokens_across_devices = False  # That would count the tokens of repeated batches.
        self.compute_metrics = self.compute_metrics and partial(_metrics_in_order, self.compute_metrics, in_order)
        try:
            predictions, labels, metrics, _ = output = loop()
        finally:
            self.gather_function, args.average_tokens_across_devices, self.compute_metrics = usual
            self._evaluation = None
        if metrics and (loss := dataloader.mean_loss(only_finite=args.logging_nan_inf_filter)) is not None:
            metrics[f"{metric_key_prefix}_loss"] = loss
        return type(output)(in_order(predictions), in_order(labels), metrics, dataloader.samples)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self._check_packing(inputs)
        learned = self._learned_in(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            self._evaluation.add_loss(loss, learned)
        return loss, logits, labels

    def _learned_in(self, batch: Any) -> int | None:
        """How many labels the loss is a mean over. None if it is one over the rows, as CTC's is."""
        model = unwrap_peft_model(self.accelerator.unwrap_model(self.model))
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor) or hasattr(getattr(model, "config", None), "ctc_loss_reduction"):
            return None
        # transformers' own flag misses GPT-2.
        causal = any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(model).__mro__)
        shifts = (causal or self._loss_shifts_labels) and "shift_labels" not in batch
        return int((labels[..., 1:] if shifts else labels).ne(IGNORED).sum())

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """What the model divides its loss by. In an evaluation that must be the weight that the loss then gets."""
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._evaluation is None or items is None or (learned := self._learned_in(*batch_samples)) is None:
            return items
        return torch.full_like(torch.as_tensor(items), learned / max(1, self.args.n_gpu))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The loader's state is written first, so that no checkpoint is complete without it."""
        loader: Any = self.train_dataset
        if isinstance(loader, Loader):
            step, before = self._before_step or (None, loader.state_dict)
            own = before() if step == self.state.global_step else loader.state_dict()
            state = {key: value for each in gather_object([own]) for key, value in each.items()}
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                folder.mkdir(parents=True, exist_ok=True)
                if epochs := self._epochs:
                    state["epochs"] = [epochs.counted, epochs.epoch, epochs.first_step]
                (folder / STATE_FILE).write_text(json.dumps({**state, "steps_per_epoch": self._steps_per_epoch}))
        super()._save_checkpoint(model, trial)


class _AfterStep(JITCheckpointCallback):
    """Each rank has its own timer for a just-in-time checkpoint, so the ranks agree on it, at the end of a step."""

    def __init__(self, usual: JITCheckpointCallback) -> None:
        vars(self).update(vars(usual))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self.jit_manager and any(gather_object([self.jit_manager.is_checkpoint_requested])):
            self.jit_manager.is_checkpoint_requested = True
            super().on_step_end(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _wait(self, *_: Any, **__: Any) -> None:
        return None

    on_step_begin = on_pre_optimizer_step = on_epoch_end = _wait


def _metrics_in_order(compute: Callable[[Any], Any], in_order: Callable[[Any], Any], found: Any) -> Any:
    return compute(type(found)(*map(in_order, (found.predictions, found.label_ids, found.inputs, found.losses))))


class _Training:
    """It has no `set_epoch`: after a resume, transformers counts the epochs of a loader without a length from 0."""

    def __init__(self, loader: Loader[Any], resumes: bool) -> None:
        self._loader = loader
        self._resumes = resumes
        self._planned = len(loader) if has_length(loader) else None

    def __iter__(self) -> Iterator[Any]:
        resumes, self._resumes = self._resumes, False
        for batch in self._loader:
            resumes = False
            yield batch
        if resumes:  # The state is from after its epoch's last batch.
            yield from self._loader


class _SizedTraining(_Training):
    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            if self._loader._position.weights and len(self) != self._planned:
                raise ValueError(
                    f"set_weights() has changed the loader's length from {self._planned} to {len(self)}, but "
                    "transformers has planned by it. Use a small weight in place of 0, or repeat() the mix and pass "
                    "max_steps"
                )
            yield batch
