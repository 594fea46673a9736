"""The one fault policy: what becomes of a sample whose call failed, wherever it ran. No I/O."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from aioloader.checks import MissingExtra, function, is_async, whole
from aioloader.engine.stream import Notice, SampleCounts, Skip
from aioloader.errors import LoaderError, SampleTimeout, log
from aioloader.executors.stacks import raised_at
from aioloader.order.identity import Identity, describe

Errors = Literal["raise", "skip"] | Callable[[Exception], str]


class Decision(NamedTuple):
    action: Literal["retry", "skip", "raise"]
    error: BaseException  # to report or to raise, with a note on where it happened


@dataclass(frozen=True)
class FaultPolicy:
    timeout: float | None = None
    retries: int = 0
    errors: Errors = "raise"

    def decide(self, error: BaseException, where: str, tries: int = 0, *, final: bool = False) -> Decision:
        """After `tries` retries. `where` completes "raised ...". `final`: no retry or skip can get past this error."""
        final = final or not isinstance(error, Exception) or isinstance(error, MissingExtra)
        if not final and tries < self.retries:
            return Decision("retry", error)
        error = explained(error, where)
        if final or not isinstance(error, Exception):
            return Decision("raise", error)
        try:
            choice = self.errors(error) if callable(self.errors) else self.errors
            if choice not in ("raise", "skip"):
                raise ValueError(f"an errors= function must return 'raise' or 'skip', not {choice!r}") from error
        except Exception as policy_error:
            return Decision("raise", explained(policy_error, where))
        if choice == "raise":
            return Decision("raise", error)
        _forget_frames(error)
        return Decision("skip", error)


def in_stage(stage: str, identity: Identity) -> str:
    return f"in stage {stage!r}, on {describe(identity)}"


def timed_out(what: str, timeout: float, stage: str | None, sample: object, stack: str) -> SampleTimeout:
    where = "" if stage is None else f" in stage {stage!r}"
    return SampleTimeout(f"{what} took more than {timeout:g} s{where}. It was at:\n{stack.rstrip()}", sample, stack)


def explained(error: BaseException, where: str, *, with_frames: bool = True) -> BaseException:
    """The error with a note on where it happened, in a form that cannot pass for the end of the epoch."""
    note = f"aioloader: raised {where}"
    if with_frames and not isinstance(error, LoaderError) and (frames := raised_at(error)):
        note += f"; worker's traceback:\n{frames.rstrip()}"
    if isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError | GeneratorExit):
        cause = error
        if isinstance(error, asyncio.CancelledError):
            error = LoaderError(f"the call was cancelled {where}, by its own code or as its event loop ended")
        else:
            error = LoaderError(f"{type(error).__name__} was raised {where}")
        error.__cause__ = cause
    # One exception object can be raised for many samples; it keeps only the latest of our notes.
    kept = [each for each in getattr(error, "__notes__", ()) if not each.startswith("aioloader: raised")]
    error.__dict__["__notes__"] = [note, *kept]
    return error


def _forget_frames(error: BaseException | None) -> None:
    """The record of a skip must not keep samples alive through its traceback. Its note has that as text."""
    chain, seen = [error], set()
    while chain:
        if (link := chain.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            chain += [link.__cause__, link.__context__, *getattr(link, "exceptions", ())]


# When skipping stops being a few bad samples and becomes a broken run.

MaxSkipped = int | float | Literal["auto"] | None

STREAK = 1000
SKIPS_KEPT = 1000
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


def check_max_skipped(value: MaxSkipped) -> MaxSkipped:
    if value is None or value == "auto" or (isinstance(value, float) and 0 <= value <= 1):
        return value
    if isinstance(value, float | str):
        raise ValueError(f"max_skipped must be a count, a fraction from 0 to 1, 'auto' or None, not {value!r}")
    return whole("max_skipped", value, least=0)


class SkipLog:
    """Without `on_skip`, it logs the first skip: a mistake in a function looks just like a bad sample."""

    def __init__(self, on_skip: Callable[[Skip], object] | None) -> None:
        if on_skip is not None and is_async(function("on_skip", on_skip)):
            raise TypeError("on_skip must be a plain function: it is called between batches, and not awaited")
        self.latest: deque[Skip] = deque(maxlen=SKIPS_KEPT)
        self._on_skip = on_skip
        self._logged = False

    def add(self, skip: Skip) -> None:
        self.latest.append(skip)
        if self._on_skip is not None:
            self._on_skip(skip)
        elif not self._logged:
            self._logged = True
            log.warning(
                "skipped %r in stage %r (%s: %.500s). For later skips see loader.skipped, or pass on_skip=",
                *(skip.sample, skip.stage, type(skip.error).__name__, str(skip.error)),
            )
