"""The queue from the engine to the consumer, which settles the cursors of what has been taken from it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from aioloader.engine.stream import Chunk, End, Message, Notice
from aioloader.order.cursors import Cursor
from aioloader.order.identity import Identity


class ReadyQueue:
    """An item is delivered at the moment when the consumer pops it from `items`.

    That is one step, so a signal handler or Ctrl-C sees it as done or not done. Settling takes many steps, so it is
    left to `settle`, which must not run on the main thread while the engine is at work.
    """

    def __init__(self) -> None:
        self.items: deque[Any] = deque()  # values, notices, and last the end
        self.cursor: Cursor | None = None  # set before the first value
        self.lock = threading.RLock()  # The consumer never takes it, so its signal handler may wait for it.
        self.on_ask: list[Callable[[], None]] = []  # called when the consumer is done with all that is settled
        # Of what has not been settled:
        self.values = self.nbytes = self.notices = 0
        self._unsettled: deque[Chunk | Notice | End] = deque()  # a chunk without its values
        self._offset = 0  # into the first of them
        self.latest: tuple[Sequence[Identity], int] | None = None  # the last settled value's identity is among these

    def put(self, message: Message) -> None:
        with self.lock:
            if isinstance(message, Chunk):
                self.values += len(message)
                self.nbytes += message.nbytes
                self._unsettled.append(Chunk([], message.ids, message.keys, message.size))
                self.items.extend(message.values)
            else:
                self.notices += 1
                # Not the error: once raised, it refers to the loader, and would keep it from being dropped.
                self._unsettled.append(message if isinstance(message, Notice) else message.culprit or End())
                self.items.append(message)

    def settle(self) -> None:
        with self.lock:
            while (taken := self.values + self.notices - len(self.items)) > 0:
                for hook in self.on_ask:
                    hook()
                oldest = self._unsettled[0]
                if isinstance(oldest, Chunk):
                    self._settle_values(oldest, 1 if self.on_ask else taken)
                    continue
                self.notices -= 1
                self._unsettled.popleft()
                if isinstance(oldest, Notice):
                    oldest.cursor.settle(oldest.keys)

    def _settle_values(self, chunk: Chunk, most: int) -> None:
        assert self.cursor is not None
        keys, size = chunk.keys, chunk.size
        taken = keys[self._offset : self._offset + most]
        self.values -= len(taken)
        self.nbytes -= len(taken) * size
        self._offset += len(taken)
        self.latest = (chunk.ids, self._offset - 1)
        if self._offset == len(keys):
            self._unsettled.popleft()
            self._offset = 0
        self.cursor.settle(taken)
