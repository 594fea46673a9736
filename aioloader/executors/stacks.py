"""Showing where a user's code is, without our own frames above it."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _format(frames: Iterable[tuple[FrameType, int]]) -> str:
    return format_entries(traceback.StackSummary.extract(frames))


def format_entries(entries: list[traceback.FrameSummary]) -> str:
    theirs = entries
    while theirs and theirs[-1].filename.startswith(_PACKAGE):  # their code called ours
        theirs = theirs[:-1]
    ours = [at for at, entry in enumerate(theirs) if entry.filename.startswith(_PACKAGE)]
    theirs = theirs[ours[-1] + 1 :] if ours else theirs
    return "".join(traceback.format_list(theirs or entries))


def thread_stack(ident: int | None) -> str:
    frame = sys._current_frames().get(ident or 0)
    return _format(reversed(list(traceback.walk_stack(frame)))) if frame else ""


def coroutine_stack(coroutine: Any) -> str:
    return _format(_awaits(coroutine))


def _awaits(awaited: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "ag_frame", None):
        yield frame, frame.f_lineno
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "ag_await", None)


def raised_at(error: BaseException) -> str:
    """The frames that `error` came through in its worker."""
    return _format(traceback.walk_tb(error.__traceback__))
