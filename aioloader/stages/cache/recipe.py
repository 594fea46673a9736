"""What a cache's entries were made with: a source, functions, and the settings that can be seen in them.

A recipe is a flat dict, from a path such as `1.fn.size` to a short text. What changes as a program runs, such as a
counter or a list of calls, must stay out of it. Libraries count by name, so that an upgrade keeps a cache.
"""

import dis
import inspect
import math
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch

from aioloader.order.permutation import digest

Recipe = dict[str, str]
Names = frozenset[str]

GLOBAL = " global "  # in the path of a module's variable
PATH = "the path "  # begins the text of an absolute path

_DEEPEST = 14
_LOOKED_AT = (1024, 64, 16)  # items of a value, of those items, and of theirs
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.join(PurePath(__file__).parents[2], ""),
)
_SCALARS = (type(None), int, float, complex, str, bytes, range, Enum, PurePath, np.generic, np.dtype, torch.dtype)
_ARRAYS = (np.ndarray, torch.Tensor)
_CONTAINERS = (tuple, list, dict, set, frozenset)
_CHANGES = re.compile(r"append|extend|insert|add|update|setdefault|pop|popitem|remove|discard|clear|[a-z]+_")
_CALLED = frozenset({"__call__", "forward", "__getitem__", "__getitems__", "set_epoch"})
_SECRET = re.compile(r"secret|passw|key|token|auth", re.IGNORECASE)
_RANDOM_CLASS = re.compile(r"Rand(om)?[A-Z]\w+|ColorJitter|AutoAugment|TrivialAugmentWide|AugMix")
_SEEDING = re.compile(r"\b(random\.(seed|Random|RandomState|default_rng)|torch\.(manual_seed|Generator))$")
_RANDOM_CALL = re.compile(r"\b(random\.(rand\w*|uniform|choices?|shuffle|sample|normal|gauss)|torch\.rand\w*)$")


def recipe_of(stages: Sequence[Mapping[str, object]]) -> Recipe:
    """From what each stage is made with, the source first."""
    recipe = {"stages": " -> ".join(str(each["kind"]) for each in stages)}
    seen: dict[tuple[int, Names], object] = {}  # It holds the values, so that no id is used again.

    def add(value: object, path: str, used: Names, depth: int) -> None:
        text, parts, used = _described(value, used)
        if text is not None:
            is_secret = isinstance(value, str | bytes) and not _is_path(value) and _SECRET.search(path.split(".")[-1])
            recipe[path] = _hashed(text) if is_secret else text
        if parts and depth < _DEEPEST and (id(value), used) not in seen:
            seen[id(value), used] = value
            for name, part in parts.items():
                add(part, path + name, used, depth + 1)

    for number, made_with in enumerate(stages):
        for name, value in made_with.items():
            add(value, f"{number}.{name}", frozenset(), 0)
    return recipe


def varying_part(recipe: Recipe) -> str | None:
    """What seems to give another result in each epoch."""
    is_seeded = any(map(_SEEDING.search, recipe))
    for path, text in recipe.items():
        if path.startswith("0.") and text == "set_epoch":
            return "the dataset's set_epoch"
        if found := _RANDOM_CLASS.fullmatch(text) or (not is_seeded and _RANDOM_CALL.search(path)):
            return found[0]
    return None


def _described(value: Any, used: Names) -> tuple[str | None, dict[str, Any], Names]:
    """Its text, its parts, and the names that code reads of those. `used` are the names that code reads of it."""
    if isinstance(value, _SCALARS):
        return PATH + str(value) if _is_path(value) else _short(repr(value)), {}, used
    if isinstance(value, _CONTAINERS):
        pairs = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, Sequence) else ())
        items = {f"[{_sample_of(key)}]": item for key, item in islice(pairs, _LOOKED_AT[1])}
        text = _short(repr(_sample_of(value))) if value else None  # An empty one is yet to be filled.
        return text, items if any(map(_is_described, items.values())) else {}, used
    if isinstance(value, _ARRAYS) or _is_table(value):
        return _short(repr(_sample_of(value))), {}, used
    if isinstance(value, partial):
        given, code = _arguments(value), [value.func] if _is_users(value.func) else []
        steady = {f".{name}": each for name, each in _unchanged(given, code).items()}
        return _short(f"partial({', '.join(sorted(given))})"), {".func": value.func} | steady, _read_by(code)
    if isinstance(value, MethodType | BuiltinMethodType):
        name = getattr(value, "__name__", "")
        has_owner = not (isinstance(value.__self__, ModuleType | None) or _CHANGES.fullmatch(name))
        return name, {".self": value.__self__} if has_owner else {}, frozenset({name})
    if isinstance(value, FunctionType):
        if not _is_users(value):  # It may be a decorator's.
            inner = {f".{name}": each for name, each in _captured(value).items() if _is_users(each)}
            return value.__name__, inner, frozenset()
        return value.__name__, {", its code,": repr(_code_of(value.__code__))} | _variables(value), _read_by([value])
    if isinstance(value, ModuleType) and (vars(value).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES):
        named = {name: vars(value)[name] for name in sorted(used & vars(value).keys())}
        return None, {f".{name}": each if isinstance(each, ModuleType) else None for name, each in named.items()}, used
    if (inspect.isroutine(value) and not hasattr(value, "__wrapped__")) or isinstance(value, type):
        return getattr(value, "__name__", ""), {}, used
    return type(value).__name__ if _is_described(value) else None, *_attributes(value, used)


def _is_described(value: object) -> bool:
    """Functions and datasets are, in full. Of other objects, only what the code reads is taken for a setting."""
    is_dataset = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return callable(value) or (is_dataset and not isinstance(value, (*_SCALARS, *_ARRAYS, tuple, list, Mapping)))


def _is_table(value: object) -> bool:
    """Of pandas or Arrow."""
    return hasattr(type(value), "take") and (hasattr(type(value), "iloc") or hasattr(type(value), "to_pylist"))


def _is_users(function: object) -> TypeGuard[FunctionType]:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _is_path(value: object) -> bool:
    return isinstance(value, str | PurePath) and os.path.isabs(value)


def _hashed(text: str) -> str:
    return f"#{digest(text):032x}"[:13]


def _short(text: str) -> str:
    return text if len(text) <= 40 else _hashed(text)


def _sample_of(value: Any, depth: int = 0) -> object:
    """Plain data that stands for it. A copy of some files in another folder gives the same."""
    if isinstance(value, _SCALARS):
        return os.path.basename(value) if _is_path(value) else repr(value)  # type: ignore[arg-type]
    if depth == len(_LOOKED_AT):
        return type(value).__name__
    most = _LOOKED_AT[depth]

    def spread(length: int) -> Any:
        return np.linspace(0, length - 1, min(length, most)).astype(np.int64)

    with suppress(Exception):  # An array may be sparse, or hold no data.
        if isinstance(value, _ARRAYS):
            items = value[None][np.unravel_index(spread(math.prod(value.shape)), (1, *value.shape))].tolist()
            return tuple(value.shape), [_sample_of(item, depth + 1) for item in items]
        if _is_table(value):
            rows = value.take(spread(len(value)))
            return len(value), _sample_of(rows.to_numpy().tolist() if hasattr(rows, "iloc") else rows.to_pylist())
    if isinstance(value, dict):
        return len(value), [[_sample_of(each, depth + 1) for each in pair] for pair in islice(value.items(), most)]
    if isinstance(value, tuple | list):
        return len(value), [_sample_of(item, depth + 1) for item in value[:: len(value) // most + 1]]
    if isinstance(value, set | frozenset):
        return sorted(repr(_sample_of(item, depth + 1)) for item in value)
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


def _changed_by(functions: Iterable[FunctionType]) -> tuple[set[str], set[str]]:
    """The names that they assign to, and those in expressions that they seem to change in place."""
    assigned: set[str] = set()
    touched: set[str] = set()
    for code in (each for function in functions for each in _nested(function.__code__)):
        steps = list(dis.get_instructions(code))
        for at, step in enumerate(steps):
            calls = step.opname in ("LOAD_METHOD", "LOAD_ATTR") and _CHANGES.fullmatch(step.argval)
            is_new = steps[at - 1].opname in ("BINARY_OP", "CALL")  # as in `(x - mean).div_(deviation)`
            if step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
                assigned.add(step.argval)
            elif (calls and not is_new) or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
                # The steps that lie within its own text make up its target.
                target = filter(partial(_lies_within, step), steps[:at])
                for names in (each.argval for each in target if "CONST" not in each.opname):
                    touched.update(map(str, names if isinstance(names, tuple) else [names]))
    return assigned, touched


def _lies_within(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    around, here = outer.positions or dis.Positions(), inner.positions or dis.Positions()
    starts, ends = (
        (around.col_offset or 0, here.col_offset or 0),
        (here.end_col_offset or 0, around.end_col_offset or 0),
    )
    return here.lineno == around.lineno and starts[0] <= starts[1] and ends[0] <= ends[1]


def _unchanged(variables: Mapping[str, Any], functions: Iterable[FunctionType]) -> dict[str, Any]:
    assigned, touched = _changed_by(functions)
    return {
        name: value
        for name, value in variables.items()
        if name not in assigned and not (name in touched and isinstance(value, (list, dict, set, *_ARRAYS)))
    }


def _names_in(functions: Iterable[FunctionType]) -> Names:
    return frozenset(name for function in functions for code in _nested(function.__code__) for name in code.co_names)


def _read_by(functions: Sequence[FunctionType]) -> Names:
    return _names_in(functions).difference(*_changed_by(functions))


def _arguments(call: "partial[Any]") -> dict[str, Any]:
    try:
        return dict(inspect.signature(call.func).bind_partial(*call.args, **call.keywords).arguments)
    except (TypeError, ValueError):  # Not every function has a signature.
        return {str(at): value for at, value in enumerate(call.args)} | call.keywords


def _captured(function: FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            captured[name] = cell.cell_contents
    return captured


def _variables(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    captured = _captured(function) | dict(defaults) | (function.__kwdefaults__ or {})
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
    shared = {name: function.__globals__[name] for name in sorted(used)}
    return {
        mark + name: value
        for mark, variables in ((".", captured), (GLOBAL, shared))
        for name, value in _unchanged(variables, [function]).items()
    }


def _attributes(value: Any, used: Names) -> tuple[dict[str, Any], Names]:
    """Its settings and the user's methods that may run, and the names that are read of those settings."""
    of_class = {name: each for base in reversed(type(value).__mro__) for name, each in vars(base).items()}
    own = {name: inner for name, each in of_class.items() if _is_users(inner := _function_in(each))}
    reached: dict[str, FunctionType] = {}
    while more := sorted((_CALLED | used | _names_in(reached.values())) & (own.keys() - reached.keys())):
        reached |= {name: own[name] for name in more}
    used |= _read_by(list(reached.values()))
    state = getattr(value, "__dict__", {})
    named = {name: state.get(name, of_class.get(name)) for name in sorted(used) if name in state or name in of_class}
    # A library's private attributes are its own business, apart from how `datasets` tells its tables apart.
    fields = {name: each for name, each in state.items() if name[0] != "_"} if _is_described(value) else {}
    fields = _unchanged(fields, [each for name, each in own.items() if name not in ("__init__", "__post_init__")])
    fields |= _unchanged({name: each for name, each in named.items() if name in state or own}, reached.values())
    fields |= reached | {name: state[name] for name in ("_fingerprint", "__wrapped__") if name in state}
    if isinstance(value, torch.nn.Module):
        weights = _unchanged(dict(value.named_buffers()), reached.values()) | dict(value.named_parameters())
        fields |= {"weights": _hashed(repr([_sample_of(each, 1) for each in weights.values()]))}
        fields |= {"layers": list(value.children())}
    if "get_vocab" in of_class and not own:  # A tokenizer. Those of `transformers` change as they are called.
        fields.pop("deprecation_warnings", None)
        fields["vocabulary"] = value.to_str() if "to_str" in of_class else repr(sorted(value.get_vocab().items()))
    return {f".{name}": each for name, each in fields.items()}, used


def _function_in(attribute: object) -> Any:
    """Of a method of any kind, or a property, beneath its decorators."""
    if isinstance(attribute, property):
        return attribute.fget
    return inspect.unwrap(attribute) if isinstance(attribute, FunctionType | staticmethod | classmethod) else None  # type: ignore[arg-type]
