"""`bucket`: batches of samples of similar length, under a budget of tokens."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from aioloader.engine.blocks import DividingReader, GroupReader, in_random_order
from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk
from aioloader.executors.job import Step
from aioloader.order.identity import describe
from aioloader.stages.batch import Gathered
from aioloader.stages.group import Grouped
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.padding import Padding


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


def _measured_channels(pairs: list[tuple[int, Any]]) -> bool:
    """Whether each length is the first axis of an array, such as a sound, and of nothing whose length it could be."""
    lengths = [length for length, _ in pairs]
    if len({*lengths}) != 1 and not {*lengths} <= {1, 2}:
        return False
    found = False
    for column in zip(*(_fields(sample) for _, sample in pairs), strict=False):
        shapes = list(map(_shape, column))
        if [shape[-1] for shape in shapes if shape] == lengths:
            return False
        if [shape[0] for shape in shapes if len(shape) > 1] == lengths:
            found |= len({shape[-1] for shape in shapes}) > 1 and max(shape[-1] for shape in shapes) > max(lengths)
    return found


def _shape(value: Any) -> tuple[int, ...]:
    return (
        tuple(value.shape)
        if isinstance(value, np.ndarray | torch.Tensor)
        else (len(value),)
        if type(value) is list
        else ()
    )


def _fields(sample: Any) -> Iterable[Any]:
    return sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else [sample]


@dataclass(frozen=True, kw_only=True)
class Bucket(Grouped):
    max_tokens: int
    window: int
    padding: Padding

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [f"bucket(window={self.window})" + f"({self.max_tokens})" * planned.counted]

    def show(self) -> str:
        return f"bucket(max_tokens={self.max_tokens})"

    def reader(self, planned: PlannedStage, context: Context, saved: Any) -> GroupReader:
        def divide(block: Chunk) -> list[list[int]]:
            if _measured_channels(pairs := block.values):
                raise ValueError(
                    f"the length_fn of {self.name!r} gives {pairs[0][0]}, the first axis of arrays that differ in "
                    "their last, so it counts channels, not the length. For (channels, samples), return shape[-1]"
                )
            if self.collate is not None:  # Only the padding needs the lengths.
                block.values = [sample for _, sample in pairs]
            return in_random_order(by_length([length for length, _ in pairs], self.max_tokens), block, planned, context)

        return DividingReader(planned, context, saved, self.window, divide)

    def step(self, planned: PlannedStage, context: Context) -> Step:
        if self.collate is not None:
            return super().step(planned, context)
        return Step(self.name, planned.key, partial(_pad, self.padding, context.buffers))


def _pad(padding: Padding, buffers: BufferPool, members: Gathered) -> Any:
    pairs, ids, number = members
    lengths, samples = map(list, zip(*pairs, strict=True))
    return padding.batch(samples, lengths, buffers, lambda at: describe(ids[at]), f" (batch {number})")
