"""Seeding the global random generators, and reading and setting the state of any generator as bytes."""

import base64
import json
import random
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Generators = Mapping[str, Any]
GeneratorStates = dict[str, bytes]

GLOBALS: Generators = {"torch": torch.default_generator, "random": random, "numpy": np.random}
KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

_PYTHON = struct.Struct("<625I?d")
_NUMPY = struct.Struct("<i?d")


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed >> 64) % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)  # torch.manual_seed takes a hundred times as long


def moved_since(seed: int) -> bool:
    """Whether a global generator has been used since `seed_globals(seed)`. It is quicker than `capture`, but draws."""
    found = _next_draws()
    seed_globals(seed)
    return found != _next_draws()


def _next_draws() -> tuple[object, ...]:
    return random.random(), np.random.random(), torch.default_generator.get_state().numpy().tobytes()


def is_generator(value: object) -> bool:
    return issubclass(type(value), KINDS) and not isinstance(value, random.SystemRandom)


def seed_one(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        if isinstance(bits, np.random.MT19937):  # Its own `seed` takes a hundredth of the time.
            generator.seed(seed % 2**32)
        else:
            generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed % 2**63)


def _get(generator: Any) -> Any:
    if generator is torch.default_generator or isinstance(generator, torch.Generator):  # Its `isinstance` is slow.
        return generator.get_state()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    modern = isinstance(generator, np.random.Generator)
    return generator.bit_generator.state if modern else generator.get_state(legacy=False)


def _encode(state: Any) -> bytes:
    if isinstance(state, bytes):
        return state
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    if isinstance(state, tuple):
        _, words, gauss = state
        return _PYTHON.pack(*words, gauss is not None, gauss or 0.0)
    if "has_gauss" not in state or state["bit_generator"] != "MT19937":
        return b"J" + json.dumps(state, default=np.ndarray.tolist).encode()
    key: bytes = state["state"]["key"].tobytes()
    return b"M" + key + _NUMPY.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])


def _set(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        *words, has_gauss, gauss = _PYTHON.unpack(state)
        generator.setstate((3, tuple(words), gauss if has_gauss else None))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state[1:])
    elif state.startswith(b"J"):
        generator.set_state(json.loads(state[1:]))
    else:
        key = np.frombuffer(state[1 : -_NUMPY.size], np.uint32)
        generator.set_state(("MT19937", key, *_NUMPY.unpack(state[-_NUMPY.size :])))


def peek(generators: Generators) -> dict[str, Any]:
    """The quick half of `capture`, for states that will seldom be needed."""
    return {name: _get(generator) for name, generator in generators.items()}


def encoded(states: Mapping[str, Any]) -> GeneratorStates:
    return {name: _encode(state) for name, state in states.items()}


def capture(generators: Generators) -> GeneratorStates:
    return encoded(peek(generators))


def restore(generators: Generators, snapshot: GeneratorStates) -> None:
    for name in generators.keys() & snapshot.keys():
        _set(generators[name], snapshot[name])


def changed_since(before: GeneratorStates) -> GeneratorStates:
    return {name: state for name, state in capture(GLOBALS).items() if state != before[name]}


@contextmanager
def drawing_from(copies: GeneratorStates) -> Iterator[None]:
    """Meanwhile the global generators that `copies` names draw from it, and advance it. Then they are as before."""
    swapped = {name: generator for name, generator in GLOBALS.items() if name in copies}
    real = capture(swapped)
    try:
        restore(swapped, copies)
        yield
    finally:
        copies.update(capture(swapped))
        restore(swapped, real)


class OwnGlobals:
    """Inside `with`, one user has the global generators, as it left them. Their other users must hold `lock`."""

    def __init__(self, lock: threading.Lock, seed: int) -> None:
        self._lock = lock
        self._seed = seed
        self._states: GeneratorStates = {}

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._states:
            restore(GLOBALS, self._states)
        else:
            seed_globals(self._seed)

    def __exit__(self, *_: object) -> None:
        self._states = capture(GLOBALS)
        self._lock.release()


def to_text(snapshot: GeneratorStates) -> dict[str, str]:
    return {name: base64.b64encode(state).decode() for name, state in snapshot.items()}


def from_text(saved: Mapping[str, str]) -> GeneratorStates:
    return {name: base64.b64decode(text, validate=True) for name, text in saved.items()}
