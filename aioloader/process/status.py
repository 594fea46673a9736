"""What a parent can see of a worker that does not answer: the call that it is in, and its stack.

The call is on a page of shared memory, and faulthandler writes the stack, so neither needs the worker's GIL.
"""

import linecache
import os
import re
import traceback
from typing import NamedTuple, TypeAlias

from aioloader.executors import thread_group
from aioloader.executors.stacks import format_entries
from aioloader.process.memory import map_file

Status: TypeAlias = "memoryview[int]"

# The page's slots. The worker writes those before STOP, and the parent the others. The call's label follows them.
CALLS, STEP, INDEX, KEY, TIMEOUT, LABEL_BYTES, STOP, STACKS_ASKED = range(8)
NOWHERE, SETUP = -1, -2  # in STEP: the worker is in no call, or it is entering a `setup`
STATUS_BYTES = 4096
_LABEL_AT = 64

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class CurrentCall(NamedTuple):
    number: int
    step: int
    sample: int  # its index in the request
    key: int  # the same whenever this call is made again
    timeout: float | None
    label: str  # completes "stuck ...", where the parent cannot tell that from its request


def open_status(descriptor: int) -> Status:
    return map_file(descriptor, STATUS_BYTES).data.cast("q")


def enter_call(status: Status, step: int, sample: int, key: int, timeout: float | None = None, label: str = "") -> None:
    if label:
        text = label.encode(errors="replace")[: STATUS_BYTES - _LABEL_AT]
        status.cast("B")[_LABEL_AT : _LABEL_AT + len(text)] = text
        status[LABEL_BYTES] = len(text)
    status[INDEX], status[KEY], status[TIMEOUT] = sample, key, int(min(timeout, 1e9) * 1e6) if timeout else 0
    status[CALLS] += 1
    status[STEP] = step


def leave_call(status: Status) -> None:
    status[STEP] = NOWHERE
    status[CALLS] += 1


def current_call(status: Status) -> CurrentCall | None:
    number, step, sample, key, timeout, length = status[:STOP].tolist()
    label = str(status.cast("B")[_LABEL_AT : _LABEL_AT + length], errors="replace")
    return None if step == NOWHERE else CurrentCall(number, step, sample, key, timeout / 1e6 or None, label)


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
