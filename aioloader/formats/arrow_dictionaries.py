"""The dictionaries of an Arrow stream. A message replaces one or adds to it, and each is decoded only once."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from aioloader.errors import FormatError
from aioloader.formats.arrow_layout import BATCH, ArrowMessage

# A whole dictionary, and then what was added to it. Additions change no earlier index, so they may all come first.
Chain: TypeAlias = list[ArrowMessage]


def chains_of(messages: Iterable[ArrowMessage]) -> dict[int, list[Chain]]:
    """For each dictionary's id, in the stream's order."""
    chains: dict[int, list[Chain]] = {}
    for message in messages:
        if message.kind != BATCH:
            own = chains.setdefault(message.dictionary, [])
            if not (own and message.adds):
                own.append([])
            own[-1].append(message)
    return chains


def additions_first(messages: Iterable[tuple[ArrowMessage, bytes]]) -> Iterator[tuple[ArrowMessage, bytes]]:
    """pyarrow copies a dictionary whenever it has grown. So batches wait for as many bytes as it has."""
    waiting: list[tuple[ArrowMessage, bytes]] = []
    added = until = 0
    try:
        for message, data in messages:
            if message.kind == BATCH:
                waiting.append((message, data))
            if message.stop >= until or not (message.adds or message.kind == BATCH):
                yield from waiting
                waiting, until = [], message.stop + added
            if message.kind != BATCH:
                added += len(data) * message.adds
                yield message, data
    except FormatError:
        yield from waiting
        raise
    yield from waiting


class _Queue(io.RawIOBase):
    def __init__(self) -> None:
        self.messages: deque[memoryview] = deque()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not (size and self.messages):
            return b""
        data = self.messages.popleft()
        if size < len(data):
            self.messages.appendleft(data[size:])
        return data[:size]


class StreamDecoder:
    """Decodes a stream's batches in any order. After an error it is of no more use."""

    def __init__(self, arrow: Any, schema: bytes) -> None:
        self._queue = _Queue()
        self._queue.messages.append(memoryview(schema))
        self._reader = arrow.ipc.open_stream(self._queue)
        self._known: dict[int, tuple[int, int]] = {}  # for each id, where its chain begins, and how much of it is read

    def batch(self, data: bytes, chains: Iterable[Chain], bytes_of: Callable[[ArrowMessage], bytes]) -> Any:
        new = []
        for chain in chains:
            start, count = self._known.get(chain[0].dictionary, (0, 0))
            new += chain[count if start == chain[0].start else 0 :]
            self._known[chain[0].dictionary] = chain[0].start, len(chain)
        self._queue.messages.extend(map(memoryview, [*map(bytes_of, sorted(new)), data]))
        try:
            return self._reader.read_next_batch()
        except StopIteration:
            raise ValueError("its dictionary is missing") from None
