"""A `Loader` in transformers' evaluation loop: each sample once, in the data's order."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size, nested_concat

from aioloader.loader import Loader
from aioloader.trainers.places import Place, Places
from aioloader.trainers.sharding import check_replicas, is_divided, shard_of


class Evaluation:
    """Ranks may differ in their number of batches and in each one's size. One that has run out repeats another's."""

    def __init__(self, loader: Loader[Any], accelerator: Accelerator, replicas: int, *, predicts: bool) -> None:
        check_replicas(loader, replicas)
        self.samples = 0
        self._loader = loader
        self._accelerator = accelerator
        self._rows: list[int] = []  # for each rank, those of its batch that count
        self._places: list[Place] | None = []  # of all rows so far, if each has one
        self._losses: list[tuple[float, int]] = []  # of this rank's batches, with their weights
        self._loss_is_next = False
        shard, rank = shard_of(loader), accelerator.process_index
        self._needs_places = predicts and shard is not None and max(shard.spec().world, shard.lanes or 1) > 1
        replica = rank * replicas // accelerator.num_processes  # Ranks that hold parts of one model are neighbours.
        has_own_data = shard is not None and shard.world_size == 1
        self._data = replica if has_own_data else 0
        share = shard.spec().rank if shard and not has_own_data else replica if is_divided(loader) else 0
        self._counts = gather_object([share]).index(share) == rank

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(0)  # so that each evaluation has the same draws
        self._loader._evaluates = True
        self.samples, self._places, self._losses = 0, [], []
        try:
            yield from self._in_step(iter(self._loader), Places(self._loader))
        finally:
            self._loader._evaluates = False

    def _in_step(self, batches: Iterator[Any], places: Places) -> Iterator[Any]:
        while True:
            batch = next(batches, None)
            rows = 0 if batch is None or not self._counts else find_batch_size(batch) or 1
            own = (found := places.of_latest(rows) if rows else []) and [(self._data, *each) for each in found]
            have_batch, self._rows, all_places = map(
                list, zip(*gather_object([(batch is not None, rows, own)]), strict=True)
            )
            if not any(have_batch):
                return
            if not all(have_batch):
                spare = next(each for each in gather_object([batch]) if each is not None)
                batch = spare if batch is None else batch
            self.samples += sum(self._rows)
            if None in all_places:
                self._lose_places("a batch does not have one row for each of its samples")
            if self._places is not None:
                self._places += (place for each in all_places for place in each)
            yield batch

    def _lose_places(self, problem: str) -> None:
        if self._needs_places:
            raise ValueError(
                f"the predictions cannot be put into the data's order, because {problem}. Make each row a sample with "
                "flat_map() before batch(), leave other outputs out with ignore_keys=, or predict without shard()"
            )
        self._places = None

    def add_loss(self, loss: torch.Tensor, learned: int | None) -> None:
        """Of this rank's batch. It is a mean over the `learned` labels, or else over the rows."""
        self._loss_is_next, rows = True, self._rows[self._accelerator.process_index]
        if rows and learned != 0:
            self._losses.append((loss.item(), learned or rows))

    def mean_loss(self, *, only_finite: bool) -> float | None:
        losses = gather_object(self._losses)
        if only_finite:
            losses = [each for each in losses if math.isfinite(each[0])] or losses
        return float(np.average([loss for loss, _ in losses], weights=[n for _, n in losses])) if losses else None

    def gather(self, data: Any) -> Any:
        if self._loss_is_next:  # Each row gets its batch's loss.
            self._loss_is_next, data = False, data[:1].repeat(max(1, self._rows[self._accelerator.process_index]))
        return recursively_apply(self._gather_rows, data)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        counts = gather_object([len(tensor) if self._rows[self._accelerator.process_index] else 0])
        if counts != self._rows:
            self._lose_places("an output of the model does not have one row for each row of the batch")
        if len(counts) == 1:
            return tensor
        padded = self._accelerator.gather(self._accelerator.pad_across_processes(tensor))
        return torch.cat([part[:count] for part, count in zip(padded.chunk(len(counts)), counts, strict=True)])

    def in_order(self, gathered: Any, *, joined: bool) -> Any:
        """`gathered` is nested arrays with all rows if `joined`, and else a list with those of each step."""
        places = self._places or []
        order = sorted(range(len(places)), key=places.__getitem__)
        if gathered is None or order == list(range(len(order))):
            return gathered
        if joined:
            return _take(gathered, order)
        whole, ends = reduce(nested_concat, gathered), np.cumsum(list(map(find_batch_size, gathered)))
        return [_take(whole, rows) for rows in np.split(order, ends[:-1])]


def _take(arrays: Any, rows: Any) -> Any:
    return recursively_apply(lambda array: array[rows], arrays, test_type=lambda each: isinstance(each, np.ndarray))
