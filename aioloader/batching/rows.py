"""Splitting a batch's result into one row for each caller. A row is on the CPU and owns its memory."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from aioloader.errors import LoaderError

_PLAIN = (str, bytes, int, float, type(None))


def split(result: Any, count: int) -> list[Any]:
    """Tensors, arrays and lists hold rows; tuples, mappings and dataclasses hold fields.

    The type alone decides. Were lengths to decide, a result's meaning would change with the load.
    """
    if isinstance(result, _PLAIN):
        raise LoaderError(f"the result is {result!r:.40}, which has no rows. Return one row for each sample.")
    return _split(result, count, "result")


def _split(value: Any, count: int, path: str) -> list[Any]:
    if isinstance(value, _PLAIN):
        return [value] * count
    if isinstance(value, torch.Tensor | np.ndarray):
        _check(_height(value), count, path)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            # One call, because each call into torch lets go of the GIL and a busy loop is slow to return it.
            return list(torch.ops.aten.unbind_copy(value.detach().cpu()))
        return [_own(row) for row in (value.unbind() if isinstance(value, torch.Tensor) else value)]
    # `collate` leaves a column of strings as a tuple, and such a tuple has no field with rows in it.
    if isinstance(value, list) or (type(value) is tuple and value and all(isinstance(v, _PLAIN) for v in value)):
        _check(len(value), count, path, " A list holds rows: return several outputs as a tuple or a dict.")
        return [_own(row) for row in value]
    if (fields := _fields(value)) is None:
        raise LoaderError(
            f"{path} is a {type(value).__name__}, which cannot be split into rows. "
            "Return only tensors, arrays and lists, or tuples, dicts and dataclasses of them."
        )
    columns = {key: _split(field, count, f"{path}[{key!r}]") for key, field in fields.items()}
    return [_like(value, {key: column[at] for key, column in columns.items()}) for at in range(count)]


def _height(value: Any) -> int | None:
    if not value.ndim:
        return None
    return value.size(0) if isinstance(value, torch.Tensor) else len(value)  # a nested tensor has no len()


def _check(found: int | None, count: int, path: str, hint: str = "") -> None:
    if found != count:
        has = "is a single number" if found is None else f"has length {found}"
        raise LoaderError(f"{path} {has} for a batch of {count}. Return one row for each sample.{hint}")


def _own(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if isinstance(value, list):
        return [_own(item) for item in value]
    if (fields := _fields(value)) is None:
        return value
    return _like(value, {key: _own(field) for key, field in fields.items()})


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return None


def _like(model: Any, fields: dict[Any, Any]) -> Any:
    """`fields` in a container of `model`'s type, or in a plain one if that type cannot be made from them."""
    kind = type(model)
    if kind is dict:
        return fields
    if isinstance(model, tuple):
        with suppress(TypeError):
            row = getattr(kind, "_make", kind)(fields.values())
            if len(row) == len(fields):
                return row
        return tuple(fields.values())
    if isinstance(model, Mapping):
        # Not a copy, which could keep the whole batch in an attribute or share an inner dict between rows.
        with suppress(Exception):
            row = kind(**fields) if dataclasses.is_dataclass(model) else kind(fields)
            if len(row) == len(fields) and all(row[key] is field for key, field in fields.items()):
                return row
        return fields
    # Not the constructor: `__post_init__` checks are written for a batch.
    row = copy.copy(model)
    for name, field in fields.items():
        object.__setattr__(row, name, field)
    return row
