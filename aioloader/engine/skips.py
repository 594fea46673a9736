"""When skipping stops being a few bad samples and becomes a broken run."""

from typing import Literal

from aioloader.engine.stream import Notice, SampleCounts
from aioloader.errors import LoaderError

MaxSkipped = int | float | Literal["auto"] | None

STREAK = 1000
_FEWEST_TO_JUDGE = 10
_EARLY = 1000  # a fraction is of at least this many samples until the epoch has ended


def _seen_elsewhere(counts: SampleCounts) -> int:
    return sum(each.seen for each in counts.in_other_lanes)


class SkipLimit:
    """Judges one epoch's skips, in delivery order."""

    def __init__(self, limit: MaxSkipped) -> None:
        self._limit = limit
        self._count = 0
        self._streaks: dict[SampleCounts, tuple[int, int]] = {}  # the latest skip's position, and its streak
        self._latest: Notice | None = None

    def add(self, notice: Notice) -> LoaderError | None:
        assert notice.counts is not None
        self._count += 1
        self._latest = notice
        position, streak = self._streaks.get(notice.counts, (0, 0))
        streak = streak + 1 if notice.seen == position + 1 else 1
        self._streaks[notice.counts] = (notice.seen, streak)
        if self._limit == "auto":
            return self._error(f"{streak} samples in a row were skipped") if streak >= STREAK else None
        if isinstance(self._limit, float):
            return self._judge_fraction(max(_EARLY, notice.seen + _seen_elsewhere(notice.counts)))
        if self._limit is not None and self._count > self._limit:
            return self._error(f"{self._count} samples were skipped")
        return None

    def finish(self) -> LoaderError | None:
        """The verdict on a whole epoch."""
        if isinstance(self._limit, float) and self._streaks:
            return self._judge_fraction(max(counts.seen + _seen_elsewhere(counts) for counts in self._streaks))
        if self._limit == "auto":
            for counts in self._streaks:
                seen = counts.seen + _seen_elsewhere(counts)
                if sum(each.skipped for each in (counts, *counts.in_other_lanes)) == seen >= _FEWEST_TO_JUDGE:
                    return self._error(f"all {seen} samples were skipped")
        return None

    def _judge_fraction(self, seen: int) -> LoaderError | None:
        assert isinstance(self._limit, float)
        too_many = self._count > self._limit * seen + 1e-9
        return self._error(f"{self._count} of {seen} samples were skipped") if too_many else None

    def _error(self, problem: str) -> LoaderError:
        assert self._latest is not None and self._latest.skip is not None
        skip = self._latest.skip
        error = LoaderError(
            f"{problem}, more than max_skipped={self._limit!r} allows. The latest was {skip.sample!r} in "
            f"stage {skip.stage!r}: {type(skip.error).__name__}: {skip.error}"
        )
        error.__cause__ = skip.error
        return error
