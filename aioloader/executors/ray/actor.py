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
from aioloader.process.child import dump_stacks_to, exit_as_asked
from aioloader.process.memory import ReplyPickler
from aioloader.process.status import BOARD_BYTES, NOWHERE, STEP, STOP, open_board
from aioloader.process.steps import JobRequest, JobResult, StepService
from aioloader.tensors.buffers import BufferPool, Bytes

# More slots of the board: the number of the request that it is about, and whether its calls are still running.
TICKET, BUSY = STOP + 1, STOP + 2
SLOTS = BUSY + 1
_APART_FROM = 1 << 16


class ActorInfo(NamedTuple):
    node: str
    pid: int
    board_path: str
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
    _board: "memoryview[int]"

    def __init__(self) -> None:
        self._stack = ExitStack()

    def prepare(self, path: list[str]) -> ActorInfo:
        """`path` is the loader's `sys.path`, which finds its modules where the nodes share a file system."""
        import ray

        sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        torch.set_num_threads(1)
        board, board_path = tempfile.mkstemp(prefix="aioloader-")
        os.ftruncate(board, BOARD_BYTES)
        self._board = open_board(board)
        os.close(board)
        made, dumps_path = tempfile.mkstemp(prefix="aioloader-")
        os.close(made)
        dump_stacks_to(os.open(dumps_path, os.O_WRONLY | os.O_APPEND))
        return ActorInfo(ray.get_runtime_context().get_node_id(), os.getpid(), board_path, dumps_path)

    def begin(self, packed: bytes) -> ActorReply:
        """Holds None, or the error."""
        try:
            self._service = pickling.unpack(packed)
            self._answer = self._service.open(self._board, BufferPool(0), self._stack)
        except BaseException as error:
            if isinstance(error, ImportError):
                error.add_note("every node needs the stage's modules: install them, or send them in a runtime_env")
            return ActorReply.of(pickling.portable_error(error))
        return ActorReply.of(None)

    def ask(self, ticket: int, packed: bytes) -> ActorReply:
        board = self._board
        board[STEP], board[STOP], board[BUSY], board[TICKET] = NOWHERE, 0, 1, ticket
        # Rows would travel with the whole of their batch's buffer.
        request = pickling.unpack(packed)._replace(hook=None)
        try:
            reply = self._answer(request)
        except SystemExit as request_to_exit:
            exit_as_asked(request_to_exit)
        board[BUSY] = 0
        try:
            return ActorReply.of(reply)
        except Exception:
            return ActorReply.of(self._service.salvage(reply))

    def leave(self) -> None:
        self._stack.close()
