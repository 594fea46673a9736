"""A `DataLoader`'s worker, set up as torch sets up its own."""

import asyncio
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import default_collate_fn_map

from aioloader.dropin.fetcher import SEVERAL, STAGE, Fetcher
from aioloader.dropin.orders import BatchRequest, BatchResult, Recipe, refuse_nested
from aioloader.dropin.places import Place
from aioloader.dropin.reader import Reader
from aioloader.engine.faults import explained
from aioloader.executors import pickling
from aioloader.executors.process.memory import SharedPool
from aioloader.executors.process.status import STEP
from aioloader.executors.process.steps import seed_globals
from aioloader.order.permutation import digest
from aioloader.tensors.collate import Collator


def _stack(pool: SharedPool, batch: list[Any], collate_fn_map: object = None) -> torch.Tensor:
    try:
        return Collator(pool).stack(batch)
    except RuntimeError:
        refuse_nested(batch)
        raise


@dataclass(frozen=True)
class DatasetService:
    recipe: Recipe
    worker_init_fn: Callable[[int], object] | None
    number: int
    count: int
    generation: int = 0  # how many workers of this number have died
    place: Place | None = None  # to resume from

    def open(
        self, board: "memoryview[int]", pool: SharedPool, stack: ExitStack
    ) -> Callable[[BatchRequest], BatchResult]:
        recipe, seed = self.recipe, self.recipe.base_seed + self.number
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(recipe.base_seed, self.number))  # type: ignore[no-untyped-call]
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self.number, num_workers=self.count, seed=seed, dataset=recipe.dataset
        )
        if getattr(default_collate_fn_map[torch.Tensor], "__name__", "") == "collate_tensor_fn":
            # Called from the user's collate_fn in a worker, torch's own would stack into /dev/shm.
            default_collate_fn_map[torch.Tensor] = partial(_stack, pool)
        if self.worker_init_fn is not None:
            self.worker_init_fn(self.number)
        runner = asyncio.Runner()
        stack.callback(runner.close)
        reader = Reader(Fetcher(recipe, pool, board, runner), recipe, self.number)
        if self.generation:  # or it would repeat the augmentations of the worker that it replaces
            seed_globals(digest(seed, self.generation))
        epoch, place = None, self.place

        def answer(order: BatchRequest) -> BatchResult:
            nonlocal epoch, place
            try:
                if order.epoch != epoch:
                    epoch, board[STEP] = order.epoch, SEVERAL
                    if isinstance(recipe.dataset, IterDataPipe) and order.shared_seed is not None:
                        graph_settings.apply_random_seed(
                            recipe.dataset, torch.Generator().manual_seed(order.shared_seed)
                        )
                    reader.restart(order.epoch, place)
                    place = None
                loaded = reader.load(order)
            except Exception as error:
                loaded = BatchResult(order)
                loaded.error, loaded.fatal = explained(error, f"in stage {STAGE!r}", with_frames=False), True
            loaded.skips = [(index, pickling.portable_error(error)) for index, error in loaded.skips]
            loaded.error = loaded.error and pickling.portable_error(loaded.error)
            return loaded

        return answer

    def salvage(self, loaded: BatchResult) -> Any:
        try:
            pickling.pack(loaded.batch)
        except Exception as why:
            loaded.error = pickling.unsendable("the batch", loaded.batch, why, "back from a worker process")
            loaded.batch, loaded.has_batch = None, False
        return pickling.ByValue(loaded)
