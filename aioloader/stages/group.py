"""`group` and `batch(key=)`, and what they share with `bucket`: batches that are chosen among the samples at hand."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from aioloader.engine.blocks import GroupReader
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.errors import log
from aioloader.executors.job import Step
from aioloader.order.cursors import Counted, unpack
from aioloader.order.identity import LABEL, Identity, describe
from aioloader.stages.batch import Collate, batches_of, collate_step, is_default

Choose = Callable[[list[Any]], Iterable[Iterable[int]]]


@dataclass(frozen=True, kw_only=True)
class Grouped(Stage):
    """Each group of its `reader` becomes a batch."""

    collate: Collate | None

    @property
    def traits(self) -> Traits:
        traits = Traits(joins_items=True, makes_batches=True, needs_order=True, holds_blocks=True)
        return traits._replace(columns="takes" if is_default(self.collate) else None)

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def layers(self, planned: PlannedStage) -> int:
        return 2

    def reader(self, planned: PlannedStage, context: Context, saved: Any) -> GroupReader:
        raise NotImplementedError

    def step(self, planned: PlannedStage, context: Context) -> Step:
        return collate_step(planned, context, self.collate)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        number, inner = unpack(saved)
        context.meters.stage(planned.key, self.name, "collate")
        batches = _NumberedGroups(self.reader(planned, context, inner), number or 0)
        pool = pool_for(context, planned.key, [self.step(planned, context)], [CheckedOptions()])
        return ParallelMap(context, batches, pool, ordered=planned.ordered, reads_ahead=False)


class _NumberedGroups(Wrapper):
    def __init__(self, groups: GroupReader, number: int) -> None:
        super().__init__(groups, Counted(groups.cursor, number))
        self._number = number

    async def pull(self, want: int) -> Message:
        groups = await self._upstream.pull(want)
        if not isinstance(groups, Chunk):
            return groups
        self._number += len(groups)
        return batches_of(groups.values, self._number - len(groups))


# `group`: the user's function divides each window.


@dataclass(frozen=True, kw_only=True)
class Group(Grouped):
    choose: Choose
    window: int

    def signature(self) -> str:
        return f"group(window={self.window})"

    def reader(self, planned: PlannedStage, context: Context, saved: Any) -> GroupReader:
        key, choose = planned.key - planned.spacing / 2, partial(_chosen, self.choose)  # The collate has the stage's.
        step = Step(f"{self.name} (choose)", key, choose, watched=True, draw_key=planned.draw_key)
        return _Choosing(planned, context, saved, self.window, step)


def _chosen(choose: Choose, window: tuple[Sequence[Any], Sequence[Identity]]) -> list[list[int]]:
    samples, ids = list(window[0]), window[1]
    found = choose(given := list(samples))
    found = list(found) if isinstance(found, Iterable) else found
    if not isinstance(found, list) or not all(isinstance(each, Iterable) for each in found):
        raise TypeError(f"choose must return lists of positions, such as [[0, 2], [1]], not {found!r:.80}")
    if len(given) != len(samples) or any(map(operator.is_not, given, samples)):
        raise ValueError("choose has changed the list that it was given, so its positions are unclear: change a copy")
    groups, counts = [list(group) for group in found], [0] * len(samples)
    for position in (position for group in groups for position in group):
        if not (hasattr(position, "__index__") and 0 <= position < len(samples)):
            raise ValueError(f"choose must return positions from 0 to {len(samples) - 1}, not {position!r:.80}")
        counts[position] += 1
    for at, count in enumerate(counts):
        if count != 1:
            raise ValueError(
                f"choose {'repeats' if count else 'leaves out'} position {at}, which is {describe(ids[at])}. It must "
                "return each position once: to drop samples, filter them first"
            )
    return [list(map(int, group)) for group in groups]


class _Windows(Wrapper):
    """Each block is one item, whose key is the block itself."""

    async def pull(self, want: int) -> Message:
        block = await self._upstream.pull(want)
        if not isinstance(block, Chunk):
            return block
        identity = (LABEL, block.ids[0], f"the first of a window of {len(block)}")
        return Chunk([(block.values, block.ids)], [identity], [block], block.nbytes)


class _Choosing(GroupReader):
    def __init__(self, planned: PlannedStage, context: Context, saved: Any, size: int, step: Step) -> None:
        super().__init__(planned, context, saved, size)
        pool = pool_for(context, step.number, [step], [CheckedOptions()])
        windows = _Windows(self._upstream, self.cursor)
        self._upstream = ParallelMap(context, windows, pool, ordered=True, reads_ahead=False)

    async def read(self) -> Notice | End | None:
        chosen = await self._upstream.pull(1)
        if isinstance(chosen, Chunk):
            for block, groups in zip(chosen.keys, chosen.values, strict=True):
                self.add(block, groups)
            return None
        if isinstance(chosen, End) and chosen.culprit and chosen.culprit.cursor is self.cursor:
            return End(chosen.error)  # A live source must not lose the whole window.
        return chosen


# `batch(key=)`: each key's samples wait until they fill a batch.

# Both in batches, and part of the state format. The first bounds what a resume reads again, and the second the memory.
LONGEST_WAIT, MOST_WAITING = 256, 64


def with_key(key: Callable[[Any], Any], sample: Any) -> tuple[Hashable, Any]:
    """For the `map` that goes before the stage."""
    return _comparable(key(sample)), sample


def _comparable(key: Any) -> Hashable:
    """A tensor is hashed by its identity, so equal ones would never meet."""
    if isinstance(key, np.ndarray | torch.Tensor):
        key = key.tolist()
    if isinstance(key, list | tuple):
        return tuple(map(_comparable, key))
    if not isinstance(key, Hashable) or key != key:
        raise TypeError(f"the key must be hashable and equal to itself, such as a number or a tuple, not {key!r:.80}")
    hash(key)
    return key


@dataclass(frozen=True, kw_only=True)
class BatchByKey(Grouped):
    size: int
    drop_last: bool

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [self.show() if planned.counted else "batch(key=...)"]

    def show(self) -> str:
        return f"batch({self.size}, key=...)"

    def reader(self, planned: PlannedStage, context: Context, saved: Any) -> GroupReader:
        return _Matching(self, planned, context, saved)


class _Matching(GroupReader):
    """What is due follows from the positions and keys of the undelivered samples, and not from where blocks end."""

    def __init__(self, stage: BatchByKey, planned: PlannedStage, context: Context, saved: Any) -> None:
        # A full batch must not wait for a live source to fill a block.
        super().__init__(planned, context, saved, 1 if planned.live else stage.size)
        self._stage = stage
        self._meter = context.meters.stage(planned.key, stage.name)
        # For each key, its samples' positions, values and identities. The key that has waited longest is first.
        self._waiting: OrderedDict[Hashable, list[tuple[int, Any, Identity]]] = OrderedDict()
        self._count = 0
        self._item_size = 0

    async def read(self) -> Notice | End | None:
        block, size, waiting = await self._upstream.pull(1), self._stage.size, self._waiting
        if isinstance(block, End) and block.error is None and waiting:
            while waiting:
                self._release(next(iter(waiting)))
            return None
        if not isinstance(block, Chunk):
            return block
        self._item_size = block.size
        for position, (key, sample), identity in zip(block.keys, block.values, block.ids, strict=True):
            if position not in self.finished:
                (same := waiting.setdefault(key, [])).append((position, sample, identity))
                self._count += 1
                if len(same) == size:
                    self._release(key)
            while waiting:
                oldest, crowded = next(iter(waiting)), self._count > MOST_WAITING * size
                if not crowded and position - waiting[oldest][0][0] < LONGEST_WAIT * size:
                    break
                if (crowded or self._stage.drop_last) and not self._meter.warned:
                    self._warn(oldest)
                self._release(oldest)
        return None

    def _release(self, key: Hashable) -> None:
        positions, samples, ids = map(list, zip(*self._waiting.pop(key), strict=True))
        self._count -= len(samples)
        dropped = self._stage.drop_last and len(samples) < self._stage.size
        self.due.append(
            Notice(self.cursor, [positions]) if dropped else Chunk(samples, ids, positions, self._item_size)
        )

    def _warn(self, key: Hashable) -> None:
        self._meter.warned = True
        log.warning(
            "stage %r could not fill a batch for the key %.80r, one of %d that are waiting, so it %s such batches. "
            "Use fewer keys, or join the rare ones",
            *(self._stage.name, key, len(self._waiting), "drops" if self._stage.drop_last else "shortens"),
        )

    def close(self) -> None:
        self._waiting.clear()
        super().close()
