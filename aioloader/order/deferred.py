"""Identities that are made only if someone asks. Most are never looked at, and each would cost the collector."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from aioloader.order.identity import Identity

Part = tuple[Callable[[int], Identity], range]


class DeferredIds(Sequence[Identity]):
    """Each part is a function and the numbers to call it with. Slicing and joining call none."""

    __slots__ = ("_length", "_made", "_parts")

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._length = sum([len(numbers) for _, numbers in parts])
        self._made: list[Identity] | None = None

    @classmethod
    def join(cls, columns: Iterable["DeferredIds"]) -> "DeferredIds":
        return cls([part for column in columns for part in column._parts])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Identity]:
        return chain.from_iterable(map(make, numbers) for make, numbers in self._parts)

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            start, stop, _ = at.indices(self._length)
            parts = []
            for make, numbers in self._parts:
                if kept := numbers[max(0, start) : max(0, stop)]:
                    parts.append((make, kept))
                start, stop = start - len(numbers), stop - len(numbers)
            return DeferredIds(parts)
        if at == 0 and self._parts:
            return self._parts[0][0](self._parts[0][1][0])
        if self._made is None:
            self._made = list(self)
        return self._made[at]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
