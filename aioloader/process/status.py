"""What a parent can see of a worker that does not answer: the call that it is in, and its stack."""

import linecache
import os
import re
import traceback

from aioloader.executors import thread_group
from aioloader.executors.stacks import format_entries
from aioloader.process.memory import map_file

# The slots of the board. The worker writes the first three, and the parent the others.
CALLS, INDEX, STEP, STOP, STACKS_ASKED = range(5)
OWN_SLOTS = 8  # From here on, it is the service's.
NOWHERE = -1  # in STEP: the worker is in no call
BOARD_BYTES = 4096

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def open_board(descriptor: int) -> "memoryview[int]":
    return map_file(descriptor, BOARD_BYTES).data.cast("q")


def write_dump(descriptor: int, frames: list[traceback.FrameSummary]) -> None:
    """In faulthandler's form."""
    lines = [f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in reversed(frames)]
    os.write(descriptor, "".join(["Stack (most recent call first):\n", *lines]).encode())


def read_dump(descriptor: int, start: int) -> str:
    """What faulthandler wrote from `start` on, as it wrote it."""
    os.lseek(descriptor, start, os.SEEK_SET)
    text = os.read(descriptor, 1 << 20).decode(errors="replace")
    os.lseek(descriptor, 0, os.SEEK_END)  # The worker shares this position.
    return text


def is_of_own_thread(text: str) -> bool:
    """Whether the last stack in faulthandler's output is of a thread of ours, and not of the main one."""
    return any(path == thread_group.__file__ for path, _, _ in _FRAME.findall(text.rpartition("most recent call")[2]))


def format_dump(text: str) -> str:
    """The last stack in faulthandler's output, as an ordinary traceback with its lines."""
    python = text.partition("Current thread's C stack trace")[0]  # From Python 3.14, that follows a crash's stack.
    frames = [
        traceback.FrameSummary(path, int(line), name, line=linecache.getline(path, int(line)))
        for path, line, name in _FRAME.findall(python.rpartition("most recent call first")[2])
    ]
    return format_entries(frames[::-1])
