"""The one fault policy: what becomes of a sample whose call failed, wherever it ran. No I/O."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from aioloader.errors import LoaderError, SampleTimeout
from aioloader.executors.stacks import raised_at
from aioloader.extras import MissingExtra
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
