"""Decoded blocks of records, such as row groups, kept for random access."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class BlockCache:
    """Holds the blocks last used, up to `room` bytes and at least one. Several threads may use it."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._lock = threading.Lock()
        self._blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._held = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._blocks

    def get(self, key: Hashable, load: Callable[[], tuple[Any, int]]) -> Any:
        """`load` gives the block and its size."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key][0]
        block, size = load()
        with self._lock:
            self._held += size * (key not in self._blocks)
            self._blocks[key] = block, size
            while self._held > self.room and len(self._blocks) > 1:
                _, (_, freed) = self._blocks.popitem(last=False)
                self._held -= freed
        return block
