"""A long list that lies in shared memory, in a form that reading does not copy.

A real list cannot be shared: using an item changes its reference count, so each process ends up with its own pages.
"""

import pickle
import sys
from collections import UserList
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK = 16  # items that are pickled together
_IMMUTABLE = (str, bytes, int, float, complex, type(None), PurePath, np.number)


def _importable(kind: type) -> bool:
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, type(None))
    return found is kind and kind.__module__ != "__main__"


def holds_only_values(items: list[Any]) -> bool:
    """Whether nothing in it can be changed in place. Such a change would be lost in a `SharedList`."""
    kinds = set(map(type, items))
    if not all(issubclass(kind, (*_IMMUTABLE, tuple)) for kind in kinds):
        return False
    if not all(map(_importable, kinds)):
        return False
    if not any(issubclass(kind, tuple) for kind in kinds):
        return True
    return holds_only_values(list(chain.from_iterable(item for item in items if isinstance(item, tuple))))


class SharedList(UserList[Any]):
    """It passes for a list. Anything but indexing, `len` and iteration first makes this process a real one."""

    def __init__(self, blocks: NDArray[np.uint8], bounds: NDArray[np.int64], length: int) -> None:
        self._blocks = blocks
        self._bounds = bounds
        self._length = length

    @classmethod
    def of(cls, items: list[Any]) -> "SharedList":
        blocks = [pickle.dumps(items[at : at + _BLOCK], 5) for at in range(0, len(items), _BLOCK)]
        bounds = np.fromiter(accumulate(map(len, blocks), initial=0), np.int64)
        return cls(np.frombuffer(b"".join(blocks), np.uint8), bounds, len(items))

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._length

    def __iter__(self) -> Iterator[Any]:
        if "data" in vars(self):
            return iter(self.data)
        return chain.from_iterable(map(self._block, range(len(self._bounds) - 1)))

    def __getitem__(self, at: Any) -> Any:
        if "data" in vars(self):
            return self.data[at]
        if isinstance(at, slice):
            return list(map(self.__getitem__, range(self._length)[at]))
        block, within = divmod(range(self._length)[at], _BLOCK)
        return self._block(block)[within]

    def __copy__(self) -> Any:
        return list(self)

    def __reduce_ex__(self, protocol: object) -> Any:
        if "data" in vars(self):
            return list, (self.data,)
        return SharedList, (self._blocks, self._bounds, self._length)

    def _block(self, number: int) -> Any:
        return pickle.loads(self._blocks.data[self._bounds[number] : self._bounds[number + 1]])
