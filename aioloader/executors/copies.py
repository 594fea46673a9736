"""What pickling tells about the user's objects: the generators that they hold, and whether they have changed."""

import copyreg
import pickle
import threading
import types
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from aioloader.executors.generators import is_generator
from aioloader.process.memory import holds_only_values
from aioloader.process.shared_pickle import ArrayPickler

_LONG = 1000  # items of a list or dict, beyond which looking at each in Python is too slow
_PICKLED_SPECIALLY = (type, types.FunctionType, types.CodeType, pickle.PickleBuffer, str, bytes, int, float, tuple)


class _Checksum:
    """A file that keeps only the checksum of what is written to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Inspector(ArrayPickler):
    def __init__(self, checksum: _Checksum, generators: list[Any], *, reads_arrays: bool) -> None:
        super().__init__(checksum, lambda buffer: checksum.write(buffer.raw()) if reads_arrays else None)
        self.checksum = checksum
        self.generators = generators
        self.reads_arrays = reads_arrays

    def reducer_override(self, value: Any) -> Any:
        if is_generator(value):
            self.generators.append(value)
        return super().reducer_override(value)


class _TolerantInspector(_Inspector):
    """What cannot be pickled counts as None, so a dataset that has since opened its file is still the same."""

    @cached_property
    def _long(self) -> dict[int, tuple[Any, int]]:
        """By id, each with its number. `ImageFolder` has two names for its list."""
        return {}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, dict):
            if len(value) < _LONG:
                return None
            with suppress(Exception):
                if id(value) not in self._long:
                    self._add_long(value)
                    self._long[id(value)] = (value, len(self._long) + 1)
                return self._long[id(value)][1]
        elif value is None:
            return 0
        elif not (isinstance(value, _PICKLED_SPECIALLY) or hasattr(kind, "__array__") or kind in self.dispatch_table):
            try:
                copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(5))(value)
            except Exception:
                return 0
        return None

    def _add_long(self, value: Any) -> None:
        if type(value) is list and holds_only_values(value):
            for at in range(0, len(value), _LONG):  # In one piece, pickle's table of what it has seen takes the time.
                self.checksum.write(pickle.dumps(value[at : at + _LONG], 5))
        else:
            _Inspector(self.checksum, self.generators, reads_arrays=self.reads_arrays).dump(value)


def _inspect(value: object, *, reads_arrays: bool) -> _Inspector:
    inspector = _TolerantInspector(_Checksum(), [], reads_arrays=reads_arrays)
    with suppress(Exception):  # Sending it says what cannot be pickled.
        inspector.dump(value)
    return inspector


def generators_in(value: object) -> list[Any]:
    """The random generators that a copy of `value` has copies of, in an order that is the same for every copy."""
    return list({id(each): each for each in _inspect(value, reads_arrays=False).generators}.values())


def _checksum(value: object) -> int:
    return _inspect(value, reads_arrays=True).checksum.value


class Copies:
    """The objects that other processes have copies of, by the key of the resource that owns those processes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sent: dict[tuple[Hashable, int], tuple[object, int | None]] = {}  # None once it is known to have changed

    def sending(self, key: Hashable, value: object) -> None:
        with self._lock:
            if (key, id(value)) not in self._sent:
                self._sent[key, id(value)] = (value, _checksum(value))

    def forget(self, key: Hashable) -> None:
        for entry in list(self._sent):
            if entry[0] == key:
                self._sent.pop(entry, None)

    def outdated(self) -> set[Hashable]:
        return {key for (key, _), (value, known) in self._sent.copy().items() if known != _checksum(value)}

    @contextmanager
    def changing_alike(self) -> Iterator[None]:
        """Around a change that the copies make too, as `set_epoch` is."""
        outdated = self.outdated()
        yield
        for entry, (value, _) in self._sent.copy().items():
            self._sent[entry] = (value, None if entry[0] in outdated else _checksum(value))
