"""Stacking samples into a batch, with the results of torch's `default_collate`."""

import copy
import dataclasses
import numbers
import re
import warnings
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter, itemgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import default_collate

from aioloader.errors import CollateError
from aioloader.tensors.buffers import BufferPool, Bytes, tensor_of
from aioloader.tensors.placement import PlacedRow, plain_array

# It is in a private module of torch, so it is reached through the public function that uses it.
default_collate_fn_map: dict[Any, Any] = default_collate.__globals__.get("default_collate_fn_map", {})
_TORCH_OWN = frozenset({torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes})
_NUMERIC = (torch.Tensor, np.ndarray, np.number, np.bool_, int, float, PlacedRow)
_JOINED_UP_TO = 1 << 20
_LONG_LIST = 8
_POSITIONS = r"(?<=.)(\[\d+\])+$"
_dtype = attrgetter("dtype")
_shape = attrgetter("shape")


def collate(samples: Sequence[Any]) -> Any:
    """Stacks `samples` field by field, as torch's `default_collate` does.

    A dataclass keeps its type, a class with a `__collate__(samples)` class method collates itself, and
    other values (UUIDs, dates, decimals) stay lists. The result shares no array memory with `samples`.
    """
    return Collator().batch(samples)


def has_custom_types() -> bool:
    """Whether the user has registered a function of their own with torch's `default_collate`."""
    return not _TORCH_OWN.issuperset(default_collate_fn_map)


def own_collate(value: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The user's function for values of this type, if there is one."""
    if hasattr(type(value), "__collate__"):
        return lambda values: type(value).__collate__(list(values))
    if has_custom_types():
        for registered, function in default_collate_fn_map.items():
            if registered not in _TORCH_OWN and isinstance(value, registered):
                return partial(function, collate_fn_map=default_collate_fn_map)
    return None


class Collator:
    """Collates one batch. `describe` names the sample at a position, and `where` the batch."""

    # The words for the remedies in its errors.
    option, option_of, in_map, by_filter = "collate=", "batch()", "in a map stage", "with filter()"

    def __init__(
        self,
        pool: BufferPool | None = None,
        describe: Callable[[int], str] = "sample {}".format,
        where: str = "",
    ) -> None:
        self._pool = pool
        self._describe = describe
        self._where = where

    def batch(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise CollateError("there are no samples to collate")
        for sample in samples:
            if sample is None:
                self._fail(
                    f"{self._describe([each is None for each in samples].index(True))} is None",
                    f"Return a value from every function, or drop such samples {self.by_filter}.",
                )
        return self._field(samples, "")

    def stack(self, tensors: Sequence[Any]) -> torch.Tensor:
        return self._stack(tensors, "")

    def _field(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        if own := own_collate(first):
            return own(values)
        if isinstance(first, str | bytes):
            return values
        if isinstance(first, torch.Tensor | PlacedRow) or (
            isinstance(first, np.ndarray) and first.dtype.kind in "biufc"
        ):
            return self._stack(values, path)
        if isinstance(first, _NUMERIC) and not isinstance(first, np.ndarray | np.timedelta64):
            return self._numbers(values, path)
        if isinstance(first, Mapping):
            return self._mapping(values, path)
        if isinstance(first, Sequence):
            return self._sequence(values, path)
        if dataclasses.is_dataclass(first) and not isinstance(first, type):
            return self._dataclass(values, path)
        if first is None:
            self._check_none(values, path)
        return [value.array.copy() if type(value) is PlacedRow else value for value in values]

    def _stack(self, values: Sequence[Any], path: str) -> torch.Tensor:
        kinds = set(map(type, values))
        if PlacedRow in kinds:
            if len(kinds) == 1:
                slab = values[0].slab
                if all(row.slab is slab and row.index == at for at, row in enumerate(values)):
                    return tensor_of(slab[: len(values)])
            values = [value.array if type(value) is PlacedRow else value for value in values]
            kinds = set(map(type, values))
        try:
            if kinds <= {np.ndarray, np.memmap} and _same(_dtype, values) and plain_array(values[0]) is not None:
                return self._stack_arrays(values)
            return self._stack_tensors(values if kinds == {torch.Tensor} else list(map(as_tensor, values)), path)
        except CollateError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            self._check_kinds(values, path, _NUMERIC)
            self._check_equal([tuple(np.shape(value)) for value in values], path, "shape")
            self._fail(f"{field_name(path)} cannot be stacked: {error}", f"Pass {self.option} to {self.option_of}.")

    def _stack_arrays(self, values: Sequence[Any]) -> torch.Tensor:
        first = values[0]
        nbytes = first.nbytes * len(values)
        if not _same(_shape, values):
            raise ValueError("the shapes differ")
        if nbytes <= _JOINED_UP_TO:
            with suppress(TypeError):  # not contiguous
                return tensor_of(self._joined(values).view(first.dtype).reshape(len(values), *first.shape))
        if self._pool is None or not self._pool.wants(nbytes):
            return torch.from_numpy(np.array(values, first.dtype))
        out = self._pool.array((len(values), *first.shape), first.dtype)
        if first.ndim:
            np.concatenate(values, out=out.reshape(-1, *first.shape[1:]))
        else:
            out[:] = values
        return tensor_of(out)

    def _joined(self, arrays: Sequence[Any]) -> Bytes:
        """NumPy does more for each row than copy it, and from 500 items on also lets go of the GIL and waits for it."""
        joined = bytearray().join(arrays)
        if self._pool is None or not self._pool.wants(len(joined)):
            return np.frombuffer(joined, np.uint8)
        # The allocator reuses what is freed at once, and a second copy within the cache costs less than fresh pages.
        out = self._pool.array((len(joined),), np.dtype(np.uint8))
        out.data[:] = joined
        return out

    def _stack_tensors(self, values: Sequence[torch.Tensor], path: str) -> torch.Tensor:
        if not _same(_dtype, values):
            kind = self._common_dtype(values, path)
            values = [value.to(kind) for value in values]
        first = values[0]
        if (
            self._pool is not None
            and type(first) is torch.Tensor
            and first.is_cpu
            and first.layout is torch.strided
            and not (first.is_quantized or first.is_nested)
            and self._pool.wants(first.nbytes * len(values))
            and not any(value.requires_grad for value in values)
        ):
            return torch.stack(tuple(values), out=self._pool.tensor((len(values), *first.shape), first.dtype))
        return torch.stack(tuple(values))

    def _numbers(self, values: Sequence[Any], path: str) -> torch.Tensor:
        first = values[0]
        try:
            if _same(type, values) and (type(first) in (int, float, bool) or isinstance(first, np.generic)):
                # Several times faster than torch.tensor, and it keeps the GIL.
                return torch.from_numpy(np.array(values, np.int64 if type(first) is int else type(first)))
            if isinstance(first, np.generic):
                batch = torch.as_tensor(values)
            else:
                batch = torch.tensor(values, dtype=torch.float64 if isinstance(first, float) else None)
            tensors = [
                torch.from_numpy(np.array(value)) if np.isscalar(value) else as_tensor(value) for value in values
            ]
            kind = self._common_dtype(tensors, path, batch.dtype)
            return batch if kind is batch.dtype else torch.stack([each.to(kind).reshape(()) for each in tensors])
        except CollateError:
            raise
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            self._check_kinds(values, path, (*_NUMERIC, numbers.Number))
            self._check_equal([tuple(np.shape(value)) for value in values], path, "shape")
            self._fail(f"{field_name(path)} does not fit a tensor: {error}", f"Convert it {self.in_map}.")

    def _common_dtype(
        self, tensors: Sequence[torch.Tensor], path: str, usual: torch.dtype | None = None
    ) -> torch.dtype:
        """The one that torch chooses, unless that would round a value."""
        usual = usual or reduce(torch.promote_types, map(_dtype, tensors))
        for kind in (usual, torch.promote_types(usual, torch.float64)):
            if (rounded := next((at for at, each in enumerate(tensors) if not _fits(each, kind)), -1)) < 0:
                return kind
        self._fail(
            f"{field_name(path)} has floats, and in {self._describe(rounded)} an integer that no float can hold",
            f"Give it one type {self.in_map}.",
        )

    def _mapping(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        fields = {}
        for key in first:
            try:
                column = list(map(itemgetter(key), values))
            except (KeyError, TypeError, IndexError):
                self._check_kinds(values, path, (Mapping,))
                missing = next(at for at, value in enumerate(values) if key not in value)
                self._fail(
                    f"field {path}[{key!r}] is in {self._describe(0)} but not in {self._describe(missing)}",
                    f"Give every sample the same keys {self.in_map}.",
                )
            fields[key] = self._field(column, f"{path}[{key!r}]")
        with suppress(TypeError):  # A later sample need only answer to the first one's keys.
            if not _same(len, values):
                self._check_surplus(values, path)
        if type(first) is dict:
            return fields
        try:
            if isinstance(first, MutableMapping):
                clone = copy.copy(first)
                clone.update(fields)
                return clone
            return type(first)(fields)
        except TypeError:
            return fields

    def _check_surplus(self, values: Sequence[Any], path: str) -> None:
        for position, value in enumerate(values):
            for key in value:
                if key not in values[0]:
                    return self._surplus(f"{path}[{key!r}]", position)

    def _surplus(self, path: str, position: int) -> None:
        self._fail(
            f"field {path} is in {self._describe(position)} but not in {self._describe(0)}",
            f"Give every sample the same keys {self.in_map}.",
        )

    def _long_list(self, path: str) -> None:
        """Python shows a warning once for each text."""
        warnings.warn(
            f"{field_name(re.sub(_POSITIONS, '', path))} is a list of numbers, so its batch is a list with one tensor "
            "for each position, as in torch, which is slow. For one tensor with a row for each sample, pass "
            "arrays=True to read(), or make it an array in a map stage",
            stacklevel=1,
        )

    def _sequence(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        try:
            columns = _transposed(values)
        except (TypeError, ValueError):
            self._check_kinds(values, path, (Sequence, np.ndarray, torch.Tensor))
            self._check_equal([len(value) for value in values], path, "length")
            raise
        if isinstance(first, tuple) and hasattr(first, "_fields"):
            named = zip(first._fields, columns, strict=True)
            return type(first)(*[self._field(column, f"{path}.{name}") for name, column in named])
        if type(first) is list and len(first) >= _LONG_LIST and all(type(item) in (int, float) for item in first):
            self._long_list(path)
        fields = [self._field(column, f"{path}[{at}]") for at, column in enumerate(columns)]
        if isinstance(first, tuple) or type(first) is list:
            return fields
        try:
            if isinstance(first, MutableSequence):
                clone = copy.copy(first)
                for at, field in enumerate(fields):
                    clone[at] = field
                return clone
            return type(first)(fields)
        except TypeError:
            return fields

    def _dataclass(self, values: Sequence[Any], path: str) -> Any:
        self._check_kinds(values, path, (type(values[0]),))
        # A copy, not the constructor: `__post_init__` checks are written for one sample.
        batch = copy.copy(values[0])
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                column = [getattr(value, field.name) for value in values]
                stacked = self._field(column, f"{path}.{field.name}")
                object.__setattr__(batch, field.name, stacked)
        return batch

    def _check_none(self, values: Sequence[Any], path: str) -> None:
        """None may stand among values that stay a list anyway, but not among those that are stacked."""
        for position, value in enumerate(values):
            if isinstance(value, (*_NUMERIC, Mapping, list, tuple)) or dataclasses.is_dataclass(value):
                self._mismatch(values, path, position)

    def _check_kinds(self, values: Sequence[Any], path: str, kinds: tuple[type, ...]) -> None:
        for position, value in enumerate(values):
            if not isinstance(value, kinds):
                self._mismatch(values, path, position)

    def _mismatch(self, values: Sequence[Any], path: str, position: int) -> NoReturn:
        first, other = (_kind_name(values[at]) for at in (0, position))
        self._fail(
            f"{field_name(path)} is {first} in {self._describe(0)} but {other} in {self._describe(position)}",
            f"Give it one type {self.in_map}, or drop such samples {self.by_filter}.",
        )

    def _check_equal(self, found: Sequence[object], path: str, what: str) -> None:
        for position, other in enumerate(found):
            if other != found[0]:
                self._fail(
                    f"{field_name(path)} has {what} {found[0]} in {self._describe(0)} "
                    f"but {other} in {self._describe(position)}",
                    f"Make the {what}s equal {self.in_map}, or pass {self.option} to pad them.",
                )

    def _fail(self, problem: str, remedy: str) -> NoReturn:
        raise CollateError(f"{problem}{self._where}. {remedy}") from None


def _same(aspect: Callable[..., object], values: Sequence[Any]) -> bool:
    found = list(map(aspect, values))
    return found.count(found[0]) == len(found)


def _fits(tensor: torch.Tensor, kind: torch.dtype) -> bool:
    if tensor.dtype is kind or kind.is_complex or tensor.is_meta:
        return True
    return bool(((tensor.to(kind).to(tensor.dtype) == tensor) | (tensor != tensor)).all())


def _transposed(rows: Sequence[Any]) -> list[tuple[Any, ...]]:
    if (width := len(rows[0])) < len(rows) and _same(len, rows):
        # `zip` makes an iterator for each row, which is enough to set off the garbage collector.
        items: list[Any] = []
        for row in rows:
            items.extend(row)
        if len(items) == width * len(rows):
            return [tuple(items[at::width]) for at in range(width)]
    return list(zip(*rows, strict=True))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        # torch refuses reversed and byte-swapped arrays, and warns about read-only ones.
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(value)


def field_name(path: str) -> str:
    return f"field {path}" if path else "the value"


def _kind_name(value: object) -> str:
    return "None" if value is None else "an array" if type(value) is PlacedRow else f"a {type(value).__name__}"
