"""`bucket`: batches of samples of similar length, under a budget of tokens."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from aioloader.checks import is_async
from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel.map import ParallelMap
from aioloader.engine.parallel.pool import pool_for
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.engine.stream import Chunk, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.executors.job import Step
from aioloader.order.cursors import Counted, Groups, unpack
from aioloader.order.identity import describe
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import Permutation, digest
from aioloader.stages.batch import Gathered, batches_of
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.padding import padded_batch


def measure(length_fn: Callable[[Any], Any], max_tokens: int, sample: Any) -> tuple[int, Any]:
    """For the `map` that goes before a bucket."""
    length = length_fn(sample)
    if not hasattr(length, "__index__") or operator.index(length) < 0:
        raise TypeError(f"the length_fn of bucket() must return a whole number, 0 or more, not {length!r:.80}")
    if length > max_tokens:
        raise ValueError(f"its length of {length} is over max_tokens={max_tokens}: filter or cut such samples first")
    return operator.index(length), sample


def by_length(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Groups of positions, in each of which the count times the greatest length is within the budget."""
    groups: list[list[int]] = [[]]
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (len(groups[-1]) + 1) * max(1, lengths[at]) > max_tokens:
            groups.append([])
        groups[-1].append(at)
    return groups


@dataclass(frozen=True, kw_only=True)
class Bucket(Stage):
    max_tokens: int
    window: int
    pad: float
    collate: Callable[[list[Any]], Any] | None

    needs_order: ClassVar[bool] = True
    makes_batches: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [f"bucket(window={self.window})" + f"({self.max_tokens})" * planned.counted]

    def show(self) -> str:
        return f"bucket(max_tokens={self.max_tokens})"

    def layers(self, planned: PlannedStage) -> int:
        return 2

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        number, inner = unpack(saved)
        own, before = unpack(inner)
        blocks = BlockReader(context, planned.open_upstream(context, before), self.window, own)
        sorting = _Sorting(
            self, digest("bucket", *context.draws, planned.number), blocks, number or 0, finished_in(own)
        )
        waits = self.collate is not None and is_async(self.collate)
        step = Step(
            self.name,
            planned.key,
            partial(_await_collate if waits else _collate, self, context.buffers),
            is_async=waits,
        )
        context.meters.stage(planned.key, self.name, "collate")
        pool = pool_for(context, planned.key, [step], [CheckedOptions()])
        return ParallelMap(context, sorting, pool, ordered=planned.ordered, reads_ahead=False)


def _collate(stage: Bucket, buffers: BufferPool, members: Gathered) -> Any:
    pairs, ids, number = members
    lengths, samples = map(list, zip(*pairs, strict=True))
    if stage.collate is not None:
        return stage.collate(samples)
    return padded_batch(samples, lengths, stage.pad, buffers, lambda at: describe(ids[at]), f" (batch {number})")


async def _await_collate(stage: Bucket, buffers: BufferPool, members: Gathered) -> Any:
    return await _collate(stage, buffers, members)


class _Sorting(Wrapper):
    """Its keys are input positions. So if a fault changes the groups on a resume, each sample still comes once."""

    def __init__(self, stage: Bucket, key: int, blocks: BlockReader, number: int, finished: Any) -> None:
        super().__init__(blocks, Counted(Groups(blocks.cursor), number))
        self._stage = stage
        self._key = key
        self._number = number
        self._finished = Ledger(finished)
        self._groups: deque[Chunk] = deque()

    async def pull(self, want: int) -> Message:
        while not self._groups:
            block = await self._upstream.pull(self._stage.window)
            if not isinstance(block, Chunk):
                return block
            groups = by_length([length for length, _ in block.values], self._stage.max_tokens)
            for at in Permutation(len(groups), digest(self._key, block.keys[0])).slice(0, len(groups)):
                if positions := [position for position in groups[at] if block.keys[position] not in self._finished]:
                    self._groups.append(block.pick(positions))
        self._number += (count := min(want, len(self._groups)))
        return batches_of([self._groups.popleft() for _ in range(count)], self._number - count)
