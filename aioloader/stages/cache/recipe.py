"""What a cache's entries were made with: a source, functions, and the settings that can be seen in them.

A recipe is a flat dict, from a path such as `1.fn.size` to a short text. What changes as a program runs, such as a
counter or a list of calls, must stay out of it. Libraries count by name, so that an upgrade keeps a cache.
"""

import dis
import inspect
import os
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from aioloader.order.permutation import digest

Recipe = dict[str, str]

GLOBAL = " global "  # in the path of a module's variable
PATH = "the path "  # begins the text of an absolute path

_DEEPEST = 6
_LOOKED_AT = 64
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.join(PurePath(__file__).parents[2], ""),
)
_SCALARS = (type(None), int, float, complex, str, bytes, range, PurePath, np.generic, np.dtype, torch.dtype)
_ARRAYS = (np.ndarray, torch.Tensor)
_CHANGES = frozenset({"STORE_SUBSCR", "append", "add", "add_", "extend", "update", "setdefault", "pop"})


def recipe_of(stages: Sequence[Mapping[str, object]]) -> Recipe:
    """From what each stage is made with, the source first."""
    recipe = {"stages": " -> ".join(str(each["kind"]) for each in stages)}
    for number, made_with in enumerate(stages):
        for name, value in made_with.items():
            recipe.update(_settings(value, f"{number}.{name}", ()))
    return recipe


def _settings(value: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if len(within) > _DEEPEST or id(value) in within:
        return
    parts: Iterable[tuple[str, Any]] = ()
    if isinstance(value, _SCALARS):
        yield path, PATH + str(value) if _is_path(value) else _short(repr(value))
    elif isinstance(value, _ARRAYS):
        yield path, _short(repr(_sample_of(value)))
    elif isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        if any(map(_is_described, islice(items, _LOOKED_AT))):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            parts = [(f"[{_sample_of(key)}]", item) for key, item in islice(pairs, _LOOKED_AT)]
        if value:  # An empty one is yet to be filled.
            yield path, _short(repr(_sample_of(value)))
    elif isinstance(value, partial):
        function, given = dict(_settings(value.func, path, within)), _arguments(value)
        yield from (function | {path: f"{function.get(path)}({', '.join(sorted(given))})"}).items()
        steady = _unchanged(given, [value.func] if _is_users(value.func) else [])
        parts = [(f".{name}", each) for name, each in steady.items()]
    elif isinstance(value, MethodType):
        yield from _settings(value.__func__, path, within)
        parts = [(".self", value.__self__)]
    elif isinstance(value, FunctionType):
        yield path, value.__name__
        if _is_users(value):
            yield f"{path}, its code,", _short(repr(_code_of(value.__code__)))
        parts = _variables(value)
    elif inspect.isroutine(value) or isinstance(value, type):
        yield path, getattr(value, "__name__", "")
    elif _is_described(value):
        yield path, type(value).__name__
        parts = _attributes(value)
    for name, part in parts:
        yield from _settings(part, path + name, (*within, id(value)))


def _is_described(value: object) -> bool:
    """Functions and datasets are. Other objects, such as clients and locks, hold state more than settings."""
    is_dataset = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return callable(value) or (is_dataset and not isinstance(value, (*_SCALARS, *_ARRAYS, tuple, list, Mapping)))


def _is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _is_path(value: object) -> bool:
    return isinstance(value, str | PurePath) and os.path.isabs(value)


def _short(text: str) -> str:
    return text if len(text) <= 40 else f"#{digest(text):032x}"[:13]


def _sample_of(value: Any, depth: int = 0) -> object:
    """Plain data that stands for it. A copy of some files in another folder gives the same."""
    if isinstance(value, _SCALARS):
        return PurePath(value).name if _is_path(value) else repr(value)  # type: ignore[arg-type]
    if isinstance(value, _ARRAYS):
        with suppress(Exception):  # It may be sparse, or hold no data.
            spread = np.linspace(0, np.prod(value.shape) - 1, _LOOKED_AT).astype(np.int64)
            return tuple(value.shape), _sample_of(value[np.unravel_index(spread, value.shape)].tolist())
    if depth < 3 and isinstance(value, dict):
        return len(value), _sample_of(list(islice(value.items(), _LOOKED_AT)), depth)
    if depth < 3 and isinstance(value, tuple | list):
        return len(value), [_sample_of(item, depth + 1) for item in value[:: len(value) // _LOOKED_AT + 1]]
    return type(value).__name__


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_of(code: CodeType) -> object:
    """Without its line numbers."""

    def shown(constant: object) -> object:
        if isinstance(constant, frozenset):
            return sorted(map(repr, constant))
        return None if isinstance(constant, CodeType) else constant

    return [(each.co_code, each.co_names, list(map(shown, each.co_consts))) for each in _nested(code)]


def _unchanged(variables: Mapping[str, Any], functions: Iterable[Any]) -> dict[str, Any]:
    """Without those that the functions assign to, or seem to change in place."""
    assigned: set[object] = set()
    lines: dict[object, set[object]] = defaultdict(set)
    for code in (each for one in functions if isinstance(one, FunctionType) for each in _nested(one.__code__)):
        for step in dis.get_instructions(code):
            if step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
                assigned.add(step.argval)
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            words = lines[id(code), step.positions and step.positions.lineno]
            words.update(name for name in (step.opname, *names) if isinstance(name, str))
    touched = {word for words in lines.values() if words & _CHANGES for word in words}
    return {
        name: value
        for name, value in variables.items()
        if name not in assigned and not (name in touched and isinstance(value, (list, dict, *_ARRAYS)))
    }


def _arguments(call: "partial[Any]") -> dict[str, Any]:
    try:
        return dict(inspect.signature(call.func).bind_partial(*call.args, **call.keywords).arguments)
    except (TypeError, ValueError):  # Not every function has a signature.
        return {str(at): value for at, value in enumerate(call.args)} | call.keywords


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    code, captured = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            captured[name] = cell.cell_contents
    if not _is_users(function):  # It may be a decorator's.
        return [(f".{name}", value) for name, value in captured.items() if _is_users(value)]
    names = reversed(code.co_varnames[: code.co_argcount])
    captured |= dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (function.__kwdefaults__ or {})
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
    shared = {name: function.__globals__[name] for name in sorted(used)}
    return [
        (mark + name, value)
        for mark, variables in ((".", captured), (GLOBAL, shared))
        for name, value in _unchanged(variables, [function]).items()
    ]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    methods = {name: each for base in reversed(type(value).__mro__) for name, each in vars(base).items()}
    own = {name: each for name, each in methods.items() if _is_users(each)}
    # A library's private attributes are its own business, apart from how `datasets` tells its tables apart.
    fields = {name: each for name, each in getattr(value, "__dict__", {}).items() if own or name[0] != "_"}
    fields = _unchanged(fields, [each for name, each in own.items() if name not in ("__init__", "__post_init__")])
    if isinstance(value, torch.nn.Module):
        fields = {name: each for name, each in fields.items() if name[0] != "_"}
        fields |= {"weights": list(value.parameters()), "layers": list(value.children())}
    fields |= {name: own[name] for name in ("__call__", "forward", "__getitem__", "__getitems__") if name in own}
    fields |= {"fingerprint": getattr(value, "__dict__", {}).get("_fingerprint")}
    return [(f".{name}", each) for name, each in fields.items()]
