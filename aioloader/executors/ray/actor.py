"""What runs in a Ray actor: the same service as in a worker process, with Ray for its channel."""

import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader.executors import pickling
from aioloader.process.child import dump_stacks_to
from aioloader.process.executor import JobRequest, JobResult, StepService
from aioloader.process.memory import ReplyPickler
from aioloader.process.status import STATUS_BYTES, STOP, Status, leave_call, open_status
from aioloader.tensors.buffers import BufferPool, Bytes

_APART_FROM = 1 << 16


class ActorInfo(NamedTuple):
    node: str
    pid: int
    status_path: str
    dumps_path: str


class ActorReply(NamedTuple):
    """A pickle, with its large buffers apart so that Ray moves them without another copy."""

    data: bytes
    buffers: list[Bytes]

    @classmethod
    def of(cls, value: object) -> "ActorReply":
        buffers: list[Bytes] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART_FROM:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        file = io.BytesIO()
        ReplyPickler(file, 5, buffer_callback=stays_inline).dump(value)
        return cls(file.getvalue(), buffers)

    def open(self) -> Any:
        # What Ray gives is a read-only view, which would also keep its whole object in the store.
        return pickle.loads(self.data, buffers=[buffer.copy() for buffer in self.buffers])


class StageActor:
    _service: StepService
    _answer: Callable[[JobRequest], JobResult]
    _status: Status

    def __init__(self) -> None:
        self._stack = ExitStack()

    def prepare(self, path: list[str]) -> ActorInfo:
        """`path` is the loader's `sys.path`, which finds its modules where the nodes share a file system."""
        import ray

        sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        torch.set_num_threads(1)
        descriptor, status_path = tempfile.mkstemp(prefix="aioloader-")
        os.ftruncate(descriptor, STATUS_BYTES)
        self._status = open_status(descriptor)
        os.close(descriptor)
        leave_call(self._status)
        made, dumps_path = tempfile.mkstemp(prefix="aioloader-")
        os.close(made)
        dump_stacks_to(os.open(dumps_path, os.O_WRONLY | os.O_APPEND))
        return ActorInfo(ray.get_runtime_context().get_node_id(), os.getpid(), status_path, dumps_path)

    def begin(self, packed: bytes) -> ActorReply:
        """Holds None, or the error."""
        try:
            self._service = pickling.unpack(packed)
            self._answer = self._service.open(self._status, BufferPool(0), self._stack)
        except BaseException as error:
            if isinstance(error, ImportError):
                error.add_note("every node needs the stage's modules: install them, or send them in a runtime_env")
            return ActorReply.of(pickling.portable_error(error))
        return ActorReply.of(None)

    def ask(self, packed: bytes) -> ActorReply:
        self._status[STOP] = 0
        # Rows would travel with the whole of their batch's buffer.
        reply = self._service.reply(self._answer, pickling.unpack(packed)._replace(hook=None), ActorReply.of)
        leave_call(self._status)
        return reply

    def leave(self) -> None:
        self._stack.close()
