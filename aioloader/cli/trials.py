"""The steps that `doctor` tries, in a process of their own. Each is announced before it begins."""

import dataclasses
import faulthandler
import itertools
import json
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset

import aioloader
from aioloader import Loader, Pipeline, source, to_device
from aioloader.cli.targets import resolve
from aioloader.executors import pickling
from aioloader.executors.stacks import raised_at
from aioloader.pipeline import stages_of
from aioloader.process.child import STACK_SIGNAL
from aioloader.stages.batch import Batch
from aioloader.stages.map import Map
from aioloader.workers.stage import WorkerCount, sendable

Trial = tuple[str, Callable[[], str]]

_ELSEWHERE = ("process", "ray")
REMEDIES = {
    "load with 0 workers": "torch itself does not work here: reinstall it in a fresh environment",
    "load with 2 workers": "processes cannot start here: check the limits on processes and memory",
    "device copy": "check that the driver and torch's CUDA agree, or use device='cpu'",
    "import": "give module:name or file.py:name, importable from this folder, with its work under a __main__ guard",
    "one sample": "the fault is in the dataset or a stage's function, not in the loader: mend the line shown",
    "send to a worker": "only fork or threads can share that: make it inside the worker",
    "collate": "give every sample the same fields and shapes, or pass a collate function that pads them",
    "workers": "it works in one process only: open files, connections and CUDA inside the worker, or use 'spawn'",
    "device": "return tensors, in containers or in objects with a .to(device) method, and check the GPU's free memory",
}


def _own_trials() -> Iterator[Trial]:
    data = TensorDataset(torch.arange(64.0))

    def load(workers: int) -> str:
        batches = [batch for (batch,) in aioloader.DataLoader(data, 8, num_workers=workers)]
        if not torch.equal(torch.cat(batches), data.tensors[0]):
            raise RuntimeError("the batches are wrong")
        return f"{len(batches)} batches"

    def copy() -> str:
        with Loader(source(data).batch(64), device="auto") as loader:
            if not torch.equal(next(iter(loader))[0].cpu(), data.tensors[0]):
                raise RuntimeError("the copy is wrong")
            return f"to {loader.device}"

    yield "load with 0 workers", lambda: load(0)
    yield "load with 2 workers", lambda: load(2)
    yield "device copy", copy


class _TargetTrials:
    """The user's object, and what each step leaves for the next."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._found: Any = None
        self._torch_options: dict[str, Any] = {"batch_size": 2}
        self._context: Any = None
        self._worker_count: WorkerCount = 0
        self._batch: Any = None

    def trials(self) -> Iterator[Trial]:
        yield "import", self._import
        yield "one sample", self._sample
        yield "send to a worker", self._send
        yield "collate", self._collate
        yield "workers", self._workers
        yield "device", self._device

    def _import(self) -> str:
        found = resolve(self._target)
        kind = type(found).__name__
        if isinstance(found, torch.utils.data.DataLoader):
            self._torch_options = {"collate_fn": found.collate_fn, "worker_init_fn": found.worker_init_fn}
            self._torch_options.update(_sampling(found))
            # A dataset that `worker_init_fn` prepares cannot be read without a worker.
            self._torch_options["num_workers"] = int(bool(found.worker_init_fn and found.num_workers))
            self._context = found.multiprocessing_context
            found = found.dataset
        self._worker_count = found._workers if isinstance(found, Loader) else 0
        self._found = found.pipeline if isinstance(found, Loader) else found
        return f"a {kind}"

    def _in_threads(self, *, batched: bool) -> Pipeline[Any]:
        """The pipeline without processes, and up to its first `batch` unless `batched`."""
        stages = list(itertools.takewhile(lambda each: batched or not isinstance(each, Batch), stages_of(self._found)))
        for at, stage in enumerate(stages):
            if isinstance(stage, Map) and stage.options.on in _ELSEWHERE:
                stages[at] = dataclasses.replace(stage, options=dataclasses.replace(stage.options, on="thread"))
        return Pipeline(stages)

    def _sample(self) -> str:
        if isinstance(self._found, Pipeline):
            return f"a {type(_first(Loader(self._in_threads(batched=False), prefetch=0))).__name__}"
        options = {**self._torch_options, "collate_fn": _itself}
        if "batch_sampler" in options:
            options["batch_sampler"] = [next(iter(options["batch_sampler"]))[:1]]
        elif options["batch_size"] is not None:
            options["batch_size"] = 1
        _first(aioloader.DataLoader(self._found, **options))
        return "read"

    def _send(self) -> str:
        parts = {type(self._found).__name__: self._found}
        if isinstance(self._found, Pipeline):
            sent = [each for each in stages_of(self._found) if isinstance(each, Map) and each.options.on in _ELSEWHERE]
            parts = {stage.name: stage.fn for stage in sent}
            if self._worker_count:
                return f"{len(sendable(stages_of(self._found)))} stages"
        try:
            return f"{len(pickling.pack(parts)):,} bytes" if parts else "no stage runs in processes"
        except Exception as error:
            if "through inheritance" in str(error) and not isinstance(self._found, Pipeline):
                return "it holds a shared value or lock, which a worker gets as it starts"
            raise pickling.unsendable_among(parts, error) from None

    def _collate(self) -> str:
        if isinstance(self._found, Pipeline):
            self._batch = _first(Loader(self._in_threads(batched=True), prefetch=0))
        else:
            self._batch = _first(aioloader.DataLoader(self._found, **self._torch_options))
        return f"a {type(self._batch).__name__}"

    def _workers(self) -> str:
        if isinstance(self._found, Pipeline):
            loader: Any = Loader(self._found, workers=self._worker_count)
        else:
            options = {**self._torch_options, "num_workers": 2, "multiprocessing_context": self._context}
            loader = aioloader.DataLoader(self._found, **options)
        with loader:
            return f"{len(list(itertools.islice(loader, 4)))} batches"

    def _device(self) -> str:
        to_device(self._batch, "auto")
        return "moved"


def _sampling(loader: Any) -> dict[str, Any]:
    if isinstance(loader.dataset, IterableDataset):
        return {"batch_size": loader.batch_size}
    if loader.batch_sampler is None:
        return {"batch_size": None, "sampler": loader.sampler}
    return {"batch_sampler": loader.batch_sampler}


def _itself(samples: Any) -> Any:
    return samples


def _first(loader: Any) -> Any:
    with loader:
        for batch in loader:
            return batch
    raise ValueError("it has no samples")


def main(reports: str, stacks: str, target: str) -> None:
    """Appends a JSON line to `reports` as each step begins and ends. Stacks of a crash or a hang go to `stacks`."""
    with open(reports, "a", buffering=1) as report, open(stacks, "a") as dumps:
        faulthandler.enable(dumps)
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, dumps)
        for name, trial in _TargetTrials(target).trials() if target else _own_trials():
            print(json.dumps([name, "begun", ""]), file=report)
            try:
                outcome = ("ok", trial())
            except BaseException as error:
                outcome = ("FAULT", (raised_at(error) + "".join(traceback.format_exception_only(error))).rstrip())
            print(json.dumps([name, *outcome]), file=report)
            if outcome[0] != "ok":
                break
