"""The checks that make bad use fail at the call: of arguments, and of a package that only some users need."""

import functools
import importlib
import inspect
import numbers
import re
from collections.abc import Callable
from typing import Any, Literal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)
}


def whole(option: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{option} must be at least {least}, not {value}")
    return int(value)


def seconds(option: str, value: object, *, zero: bool = False) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number of seconds or None, not {value!r}")
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{option} must be a positive number of seconds, or None for no limit, not {value}")
    return None if float(value) == float("inf") else float(value)


def function(what: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{what} must be a function, not {value!r}")
    found: Callable[..., Any] = value
    return found


def is_async(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (fn, None if isinstance(fn, type) else getattr(fn, "__call__", None))  # noqa: B004
    )


def name_for(fn: object, name: str | None) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return name or str(getattr(fn, "__name__", type(fn).__name__))


def parse_bytes(option: str, value: object) -> int:
    """A positive size from a number of bytes or from text such as "512MiB"."""
    size = 0.0
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?|)b?", value.strip().lower())):
        size = float(match[1]) * _UNITS[match[2]]
    if not 1 <= size < 2**63:
        raise ValueError(f"{option} must be a positive number of bytes or a size like '512MiB', not {value!r}")
    return int(size)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(value) if hasattr(value, "__dict__") or hasattr(value, "__slots__") else None
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


# Importing a package that only some users need.


class MissingExtra(ImportError):
    """It is no sample's fault, so it is never skipped."""


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtra(f'{purpose} needs {package}: pip install "aioloader[{extra}]"', name=module) from error


def auto_or_whole(name: str, value: object) -> int | Literal["auto"]:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be a number or 'auto', not {value!r}")
        return "auto"
    return whole(name, value, least=0)
