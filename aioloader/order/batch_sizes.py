"""How one rank's or lane's samples are cut into as many batches as the longest share gives."""

import sys
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple


class BatchSizes(NamedTuple):
    """Batches are full until the last few, which share the rest evenly: one of a single sample would break BatchNorm.

    Each size follows from what is left, so a resume cuts the same batches.
    """

    size: int
    left: int = 0  # samples of this share
    longest: int = 0  # samples that the longest share has left, or 0 if the shares are not evened in this way

    @property
    def steps(self) -> int:
        return -(-self.longest // self.size)

    @property
    def possible(self) -> bool:
        return self.left >= self.steps

    @property
    def full(self) -> int:
        """How many batches come before the first that is made smaller."""
        half = -(-self.size // 2)
        if self.left > (self.steps - 1) * self.size or self.size == 1:
            return sys.maxsize
        return max(0, (self.left - self.steps * half) // (self.size - half))

    def each(self) -> Iterator[int]:
        """Without an end."""
        if (full := self.full) != sys.maxsize:
            yield from repeat(self.size, full)
            left = self.left - full * self.size
            for steps in range(self.steps - full, 0, -1):
                size = self.size if BatchSizes(self.size, left, steps * self.size).full else max(1, -(-left // steps))
                left -= size
                yield size
        yield from repeat(self.size)
