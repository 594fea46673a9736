"""What a parent can see of a worker that does not answer: the call that it is in, and its stack.

The call is on a page of shared memory, and faulthandler writes the stack, so neither needs the worker's GIL.
"""

import linecache
import os
import pickle
import re
import traceback
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from aioloader.executors import thread_group
from aioloader.executors.job import Job
from aioloader.executors.stacks import format_entries
from aioloader.order.identity import NAMED, PARTS, Identity, describe, essence
from aioloader.order.permutation import digest
from aioloader.process.memory import map_file

Status: TypeAlias = "memoryview[int]"

# The page's slots. The worker writes those before STOP, and the parent the others. A job's names may follow them.
CALLS, STEP, INDEX, TIMEOUT, NAMES_BYTES, STOP, STACKS_ASKED = range(7)
NOWHERE, SETUP = -1, -2  # in STEP: the worker is in no call, or it is entering a `setup`
STATUS_BYTES = 48 << 10
_NAMES_AT = 64

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class CurrentCall(NamedTuple):
    number: int
    step: int
    sample: int  # its index in the request
    timeout: float | None
    key: int = 0  # the same whenever this call is made again
    label: str = ""  # completes "stuck ..."


class JobNames(NamedTuple):
    """What names each call of a job. A name is made only when something has gone wrong."""

    stages: list[tuple[str, float]]
    ids: Sequence[Identity] | dict[int, Identity]
    run: object  # whatever else tells these calls from others on the same samples

    @classmethod
    def of(cls, job: Job) -> "JobNames":
        listed = len(job.ids) if job.steps[0].list_size else 1  # A list and its first sample are different calls.
        ids = job.ids
        if type(ids[0]) is tuple and ids[0][0] == PARTS:  # A batch is named without its samples.
            ids = [each[1] if type(each) is tuple and each[0] == PARTS else each for each in ids]
        return cls([(step.name, step.number) for step in job.steps], ids, (job.draws, job.attempt, listed))

    def key(self, sample: int, step: int) -> int:
        return digest(self.run, self.stages[step][1], essence(self.ids[sample]))

    def complete(self, call: CurrentCall) -> CurrentCall:
        if call.step == SETUP:
            return call._replace(label=f"in the setup of stage {self.stages[0][0]!r}")
        label = f"in stage {self.stages[call.step][0]!r}, on {describe(self.ids[call.sample])}"
        return call._replace(key=self.key(call.sample, call.step), label=label)


def open_status(descriptor: int) -> Status:
    return map_file(descriptor, STATUS_BYTES).data.cast("q")


def microseconds(timeout: float | None, times: int) -> int:
    return int(min((timeout or 0) * times, 1e9) * 1e6)


def show_names(status: Status, names: JobNames) -> bool:
    """For a parent that cannot tell the job from its request. False if they do not fit."""
    if len(data := pickle.dumps(names)) > STATUS_BYTES - _NAMES_AT:
        return False
    status.cast("B")[_NAMES_AT : _NAMES_AT + len(data)] = data
    status[NAMES_BYTES] = len(data)
    return True


def show_one_name(status: Status, names: JobNames, sample: int) -> None:
    identity = names.ids[sample]
    if not show_names(status, names._replace(ids={sample: identity})):
        show_names(status, names._replace(ids={sample: (NAMED, essence(identity), describe(identity)[:1000])}))


def with_shown_names(call: CurrentCall, status: Status) -> CurrentCall:
    try:
        names: JobNames = pickle.loads(bytes(status.cast("B")[_NAMES_AT : _NAMES_AT + status[NAMES_BYTES]]))
        return names.complete(call)
    except Exception:  # The worker has just gone on to another job.
        return call._replace(label="in a sync function")


def leave_call(status: Status) -> None:
    status[STEP] = NOWHERE
    status[CALLS] += 1


def current_call(status: Status) -> CurrentCall | None:
    number, step, sample, timeout = status[:NAMES_BYTES].tolist()
    return None if step == NOWHERE else CurrentCall(number, step, sample, timeout / 1e6 or None)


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
