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

from aioloader.engine.source import Source
from aioloader.loader import Loader
from aioloader.order.identity import CHILD, DRAW, MIXED, PARTS, PASS, RECORD, Identity
from aioloader.sources.indexed import Indexed
from aioloader.sources.mix.stage import Mix
from aioloader.trainers.sharding import check_replicas, is_divided, shard_of

Place = tuple[int, ...]  # the pass, then the position in the source. Places sort in the data's order


class Places:
    """Where each row of a batch belongs in the data's order, whichever rank or lane has made it."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader
        self._slots: dict[int, dict[int, int]] = {}  # by `id` of a part of a `split`, which has an order of its own

    def of_latest(self, rows: int) -> list[Place] | None:
        """For the batch last delivered. None if its `rows` cannot be matched with its samples."""
        epoch = self._loader._parts.epoch
        assert epoch is not None
        batch = epoch.latest()
        assert batch is not None
        samples = _samples_in(batch)
        if samples is None or (rows == 1 and all(map(_is_packed, samples))):
            samples = [batch] * rows
        return [self._place(each, self._loader._plan.source) for each in samples] if len(samples) == rows else None

    def _place(self, identity: Identity, source: Source) -> Place:
        if isinstance(identity, int):
            return 0, self._position(identity, source)
        tag, inner, detail = identity
        if tag == DRAW:
            return 0, detail
        if tag == RECORD:  # A lane that has part of a file counts the records from that part's offset.
            return 0, *(detail[0] if isinstance(detail[0], tuple) else (detail[0], 0)), inner
        passes, *position = self._place(inner, source.part(detail) if tag == MIXED else source)
        if tag == MIXED and isinstance(source, Mix):
            position.insert(0, next(part.written for part in source.parts if part.name == detail))
        return passes + (detail if tag == PASS else 0), *position, *[detail] * (tag == CHILD)

    def _position(self, index: int, source: Source) -> int:
        if not isinstance(source, Indexed) or source.selection is None:
            return index
        if id(source) not in self._slots:
            indices = source.selection.indices(range(source.selection.count), 0)
            self._slots[id(source)] = {each: slot for slot, each in enumerate(indices)}
        return self._slots[id(source)][index]


def _samples_in(batch: Identity) -> list[Identity] | None:
    """Each with what later stages have added to the batch. None if the batch is one sample of the source."""
    if isinstance(batch, int):
        return None
    tag, inner, detail = batch
    if tag == PARTS:
        return list(detail) if detail.are_rows else None
    samples = _samples_in(inner)
    return samples and [(tag, each, detail) for each in samples]


def _is_packed(sample: Identity) -> bool:
    return not isinstance(sample, int) and (not sample[2].are_rows if sample[0] == PARTS else _is_packed(sample[1]))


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
