"""What becomes of a sample whose call failed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from aioloader.errors import LoaderError
from aioloader.executors.stacks import raised_at
from aioloader.order.identity import Identity, describe

Errors = Literal["raise", "skip"] | Callable[[Exception], str]


@dataclass(frozen=True)
class FaultPolicy:
    timeout: float | None = None
    retries: int = 0
    errors: Errors = "raise"

    def skips(self, error: BaseException) -> bool:
        """Raises if the user's function does, or answers something else."""
        if not isinstance(error, Exception):
            return False
        choice = self.errors(error) if callable(self.errors) else self.errors
        if choice not in ("raise", "skip"):
            raise ValueError(f"an errors= function must return 'raise' or 'skip', not {choice!r}") from error
        return choice == "skip"


def explained(error: BaseException, stage: str, identity: Identity) -> BaseException:
    return explained_at(error, f"in stage {stage!r}, on {describe(identity)}", with_frames=True)


def explained_at(error: BaseException, where: str, *, with_frames: bool = False) -> BaseException:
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


def forget_frames(error: BaseException | None) -> None:
    """The record of a skip must not keep samples alive through its traceback. Its note has that as text."""
    chain, seen = [error], set()
    while chain:
        if (link := chain.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            chain += [link.__cause__, link.__context__, *getattr(link, "exceptions", ())]
