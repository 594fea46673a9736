"""Collating samples whose arrays differ in shape."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator, as_tensor

_NUMBERS = (int, float, np.number)


def padded_batch(
    samples: list[Any], lengths: list[int], fill: float, pool: BufferPool, describe: Callable[[int], str], where: str
) -> Any:
    """A dict gains "lengths", a tuple gains them as its last field, and anything else becomes (batch, lengths)."""
    batch, sizes = _Padder(fill, pool, describe, where).batch(samples), torch.tensor(lengths)
    if isinstance(batch, Mapping):
        return {"lengths": sizes, **batch} if "lengths" in batch else {**batch, "lengths": sizes}
    return [*batch, sizes] if isinstance(samples[0], tuple) else [batch, sizes]


class _Padder(Collator):
    def __init__(self, fill: float, pool: BufferPool, describe: Callable[[int], str], where: str) -> None:
        super().__init__(pool, describe, where)
        self._fill = fill

    def _field(self, values: Sequence[Any], path: str) -> Any:
        if all(type(value) is list and (not value or isinstance(value[0], _NUMBERS)) for value in values):
            arrays = [np.array(value) for value in values]
            kind = np.result_type(*({array.dtype for array in arrays if array.size} or {np.dtype(np.int64)}))
            if kind.kind in "biufc":
                return self._stack([array.astype(kind) for array in arrays], path)
        if all(type(value) is list and (not value or isinstance(value[0], str)) for value in values):
            return list(values)
        return super()._field(values, path)

    def _stack(self, values: Sequence[Any], path: str) -> torch.Tensor:
        self._check_kinds(values, path, (torch.Tensor, np.ndarray, *_NUMBERS))
        tensors = list(map(as_tensor, values))
        self._check_equal([tensor.ndim for tensor in tensors], path, "dimension count")
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        kinds = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
        kind = reduce(torch.promote_types, kinds)
        shape.insert(0, len(tensors))
        if self._pool is not None and self._pool.pinned and math.prod(shape):
            batch = self._pool.tensor(tuple(shape), kind).fill_(self._fill)
        else:
            batch = torch.full(shape, self._fill, dtype=kind)
        for at, tensor in enumerate(tensors):
            batch[at][tuple(slice(size) for size in tensor.shape)] = tensor
        return batch
