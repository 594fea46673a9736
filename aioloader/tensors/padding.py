"""Collating samples whose arrays differ in shape."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from aioloader.errors import CollateError
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator, as_tensor

Fill = float | Mapping[Any, float]

IGNORED = -100  # the label that cross-entropy leaves out
LABEL_MASKS = ("assistant_masks", "completion_mask")  # 1 for the tokens that are learned
_LABELS = re.compile(r"(?:\['|\.)(?:labels?|label_ids)(?:'\])?$").search
_MASK = re.compile(rf"(?:attention_mask|loss_mask|{'|'.join(LABEL_MASKS)})(?:'\])?$").search
_NUMBERS = (int, float, np.number)


class Padding:
    """`fill` is a value for the inputs, or one for each of some fields by key or position.

    Unless they are named, labels get what a loss leaves out, and masks get 0.
    """

    def __init__(self, fill: Fill) -> None:
        if not all(isinstance(each, _NUMBERS) for each in (fill.values() if isinstance(fill, Mapping) else [fill])):
            raise TypeError(f"pad must be a number, or a dict of numbers such as {{'labels': -100}}, not {fill!r}")
        self._fill = dict(fill) if isinstance(fill, Mapping) else fill

    def batch(
        self, samples: list[Any], lengths: list[int], pool: BufferPool, describe: Callable[[int], str], where: str
    ) -> Any:
        """A dict gains "lengths", a tuple gains them as its last field, and anything else becomes (batch, lengths)."""
        padder = _Padder(self._value_for, pool, describe, where)
        batch, sizes = padder.batch(samples), torch.tensor(lengths)
        self._check(padder)
        if isinstance(batch, Mapping):
            _apply_masks(batch, self._value_for("['labels']", torch.int64))
            return {"lengths": sizes, **batch} if "lengths" in batch else {**batch, "lengths": sizes}
        return [*batch, sizes] if isinstance(samples[0], tuple) else [batch, sizes]

    def _value_for(self, path: str, kind: torch.dtype) -> float:
        fill = self._fill
        if isinstance(fill, dict):
            if named := [key for key in fill if _names(key, path)]:
                return fill[max(named, key=lambda key: path.rfind(repr(key)))]
            fill = 0
        if _LABELS(path):  # A negative value is the user's own index to ignore.
            return 0 if kind is torch.bool else fill if fill < 0 else IGNORED
        return 0 if _MASK(path) else fill

    def _check(self, padder: "_Padder") -> None:
        for key in self._fill if isinstance(self._fill, dict) else ():
            if not any(_names(key, path) for path in padder.paths):
                fields = ", ".join(filter(None, padder.paths)) or "none"
                raise CollateError(f"pad= names the field {key!r}, but the samples' fields are: {fields}")


def _apply_masks(batch: Mapping[Any, Any], ignored: float) -> None:
    labels = batch.get("labels")
    for mask in map(batch.get, LABEL_MASKS):
        if isinstance(labels, torch.Tensor) and isinstance(mask, torch.Tensor) and mask.shape == labels.shape:
            labels.masked_fill_(mask == 0, ignored if ignored < 0 else IGNORED)


def _holds(kind: torch.dtype, fill: float) -> bool:
    """A mask of booleans takes any value as true or false."""
    return kind is torch.bool or torch.iinfo(kind).min <= fill <= torch.iinfo(kind).max


def _names(key: object, path: str) -> bool:
    if isinstance(key, int):
        return path.startswith(f"[{key}]")
    return f"[{key!r}]" in path or f".{key}." in path.replace("[", ".") + "."


class _Padder(Collator):
    def __init__(
        self,
        value_for: Callable[[str, torch.dtype], float],
        pool: BufferPool,
        describe: Callable[[int], str],
        where: str,
    ) -> None:
        super().__init__(pool, describe, where)
        self._value_for = value_for
        self.paths: list[str] = []

    def _field(self, values: Sequence[Any], path: str) -> Any:
        self.paths.append(path)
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
        kind = kind if len(kinds) == 1 else self._common_dtype(tensors, path, kind)
        fill = self._value_for(path, kind) if shape else 0
        shape.insert(0, len(tensors))
        if not (kind.is_floating_point or kind.is_complex or _holds(kind, fill)):
            kind = torch.int64
        if self._pool is not None and self._pool.pinned and math.prod(shape):
            batch = self._pool.tensor(tuple(shape), kind).fill_(fill)
        else:
            batch = torch.full(shape, fill, dtype=kind)
        for at, tensor in enumerate(tensors):
            batch[at][tuple(slice(size) for size in tensor.shape)] = tensor
        return batch
