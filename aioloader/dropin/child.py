"""Inside a `DataLoader`'s worker process, which is set up as torch sets up its own."""

import asyncio
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import default_collate_fn_map

from aioloader.dropin.fetcher import SEVERAL, STAGE, BatchRequest, BatchResult, Fetcher, FetchOptions, TorchCollator
from aioloader.dropin.state import DatasetPosition
from aioloader.engine.faults import explained
from aioloader.executors import pickling
from aioloader.executors.generators import GLOBALS, capture, seed_globals
from aioloader.order.permutation import digest
from aioloader.process.child import Service
from aioloader.process.memory import SharedPool
from aioloader.process.status import STEP, Status


@dataclass(frozen=True)
class DatasetService(Service):
    options: FetchOptions
    worker_init_fn: Callable[[int], object] | None
    number: int
    count: int
    generation: int = 0  # how many workers of this number have died
    position: DatasetPosition | None = None  # to resume from

    def parts(self) -> Mapping[str, object]:
        options = self.options
        return {
            type(options.dataset).__name__: options.dataset,
            "collate_fn": options.collate_fn,
            "worker_init_fn": self.worker_init_fn,
            "errors": options.policy.errors,
        }

    def open(self, status: Status, pool: SharedPool, stack: ExitStack) -> Callable[[BatchRequest], BatchResult]:
        options, seed = self.options, self.options.base_seed + self.number
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(options.base_seed, self.number))  # type: ignore[no-untyped-call]
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self.number, num_workers=self.count, seed=seed, dataset=options.dataset
        )
        if getattr(default_collate_fn_map[torch.Tensor], "__name__", "") == "collate_tensor_fn":
            # Called from the user's collate_fn in a worker, torch's own would stack into /dev/shm.
            default_collate_fn_map[torch.Tensor] = lambda batch, collate_fn_map=None: TorchCollator(pool).stack(batch)
        if self.worker_init_fn is not None:
            self.worker_init_fn(self.number)
        if sniffio := sys.modules.get("sniffio"):
            sniffio.thread_local.name = None  # Forked from a trio task, anyio would take our asyncio loop for trio's.
        stack.callback((runner := asyncio.Runner()).close)
        fetcher = Fetcher(options, pool, status, runner)
        fetcher.worker, fetcher.seeded, fetcher.start = self.number, capture(GLOBALS), self.position
        if self.generation:  # or it would repeat the augmentations of the worker that it replaces
            seed_globals(digest(seed, self.generation))

        def answer(request: BatchRequest) -> BatchResult:
            try:
                if request.epoch != fetcher.epoch:
                    status[STEP] = SEVERAL
                    if isinstance(options.dataset, IterDataPipe) and request.shared_seed is not None:
                        generator = torch.Generator().manual_seed(request.shared_seed)
                        graph_settings.apply_random_seed(options.dataset, generator)
                result = fetcher.load(request)
            except Exception as error:
                result = BatchResult(request)
                result.error, result.fatal = explained(error, f"in stage {STAGE!r}", with_frames=False), True
            result.skips = [(index, pickling.portable_error(error)) for index, error in result.skips]
            result.error = result.error and pickling.portable_error(result.error)
            return result

        return answer

    def picklable(self, result: BatchResult) -> BatchResult:
        if error := pickling.unreturnable("the batch", result.batch):
            result.error, result.batch, result.has_batch = error, None, False
        return result
