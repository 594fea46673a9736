"""A set of finished positions that stays small because most of it is one run from zero."""

from collections import UserList
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

_WIDE = 512  # positions from the low end to the high one

# Set where dumps are taken after every item, and nearly all of them are only pickled and thrown away.
packs_dumps: ContextVar[bool] = ContextVar("packs_dumps", default=False)


class Ledger:
    """Every position below `low` is finished, and a few from there on are."""

    __slots__ = ("_flags", "low")

    def __init__(self, saved: Sequence[int] | None = None) -> None:
        self.low = saved[0] if saved else 0
        self._flags = bytearray()  # for each position from `low` up to the last finished one
        for gap, run in zip(saved[1::2], saved[2::2], strict=True) if saved else ():
            self._flags += bytes(gap) + b"\1" * run

    def add(self, positions: Sequence[int]) -> None:
        """They may be finished already."""
        low, flags = self.low, self._flags
        if type(positions) is range and positions.start <= low:
            low = max(low, positions.stop)
            del flags[: low - self.low]
        elif type(positions) is range and positions:
            flags += bytes(max(0, positions.stop - low - len(flags)))
            flags[positions.start - low : positions.stop - low] = b"\1" * len(positions)
        elif positions:
            flags += bytes(max(0, max(positions) + 1 - low - len(flags)))
            for position in positions:
                if position >= low:
                    flags[position - low] = 1
        if flags:
            run = len(flags) if (first_gap := flags.find(0)) < 0 else first_gap
            del flags[:run]
            low += run
        self.low = low

    def __iter__(self) -> Iterator[int]:
        return chain(range(self.low), (position for position, flag in enumerate(self._flags, self.low) if flag))

    def __contains__(self, position: int) -> bool:
        at = position - self.low
        return at < 0 or (at < len(self._flags) and self._flags[at] == 1)

    @property
    def count(self) -> int:
        return self.low + self._flags.count(1)

    @property
    def high(self) -> int:
        """One past the last finished position."""
        return self.low + len(self._flags)

    def dump(self, start: int | None = None) -> Any:
        """`[low, gap, run, gap, run, ...]`, or None when nothing is finished. It is loaded with `low` at `start`."""
        low = self.low if start is None else start
        flags = b"\1" * (self.low - low) + self._flags
        if len(flags) > _WIDE and packs_dumps.get():
            return _PackedDump(low, np.packbits(np.frombuffer(flags, np.uint8)).tobytes())
        return _runs(low, flags) if flags else [low] if low else None


def _runs(low: int, flags: Any) -> list[int]:
    edges = np.flatnonzero(np.diff(np.frombuffer(flags, np.int8), prepend=0, append=0))
    return [low, *np.diff(edges, prepend=0).tolist()]


def _unpacked(low: int, bits: bytes) -> list[int]:
    return _runs(low, np.unpackbits(np.frombuffer(bits, np.uint8)))


class _PackedDump(UserList[int]):
    """It is unpickled as the list that it stands for."""

    def __init__(self, low: int, bits: bytes) -> None:
        self._packed = low, bits

    @cached_property
    def data(self) -> list[int]:  # type: ignore[override]
        return _unpacked(*self._packed)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: object) -> Any:
        return _unpacked, self._packed
