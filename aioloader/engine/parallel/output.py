"""Where a parallel map's finished work waits for its reader."""

from collections import deque
from dataclasses import dataclass

from aioloader.engine.stream import Chunk, End, Message, Notice, SampleCounts, merge
from aioloader.order.reorder import Reorder


@dataclass(frozen=True)
class _Gone:
    """In the place of something that was released ahead of its turn."""


class OutputQueue:
    """Turns the outcomes for input positions into messages: in position order, or as they come.

    Notices from upstream keep their place between the positions, and the end comes after everything.
    """

    def __init__(self, counts: SampleCounts, *, ordered: bool) -> None:
        self.ready: deque[Message] = deque()
        self.count = 0  # items and notices in `ready`
        self.nbytes = 0  # in `ready`, or waiting for their turn
        self.ended = False
        self._counts = counts
        self.ordered = ordered
        self._reorder: Reorder[Message | _Gone] = Reorder()
        self._notices: deque[tuple[int, Notice]] = deque()
        self._end: tuple[int, End] | None = None

    @property
    def oldest(self) -> int:
        """The first position without an outcome."""
        return self._reorder.next_position

    @property
    def notices_held(self) -> int:
        return len(self._notices)

    def held_up_by(self, position: int) -> bool:
        """Whether the reader has nothing, while later results wait for this position."""
        return self.ordered and not self.ready and self.nbytes > 0 and position == self.oldest

    def put(self, position: int, outcome: Message) -> None:
        """A chunk covers as many positions as it has items; a skip or an error covers one."""
        length = 1
        if type(outcome) is Chunk:
            length = len(outcome.ids)
            self.nbytes += outcome.size * length
        if not self.ordered:
            self._release(outcome)
        for start, due in self._reorder.add(position, length, outcome if self.ordered else _Gone()):
            if not isinstance(due, _Gone):
                self._release_at(start, due)
        if self._notices or self._end:
            self._catch_up(self.oldest)

    def pass_on(self, position: int, message: Notice | End) -> None:
        """A message from upstream, which came just before the input at `position`."""
        if isinstance(message, End):
            self._end = (position, message)
        else:
            self._notices.append((position if self.ordered else 0, message))
        self._catch_up(self.oldest)

    def take(self) -> Message:
        """The next message, with neighbouring chunks joined."""
        message = self.ready[0]
        if isinstance(message, End):
            return message
        self.ready.popleft()
        if isinstance(message, Notice):
            self.count -= 1
            return message
        parts = [message]
        while self.ready and type(following := self.ready[0]) is Chunk:
            parts.append(following)
            self.ready.popleft()
        for part in parts:
            self.count -= len(part.ids)
            self.nbytes -= part.nbytes
        return message if len(parts) == 1 else merge(parts)

    def discard(self) -> None:
        self.ready.clear()
        self._reorder = Reorder()

    def _release_at(self, start: int, outcome: Message) -> None:
        while self._notices:
            self._catch_up(start)
            before = self._notices[0][0] - start if self._notices else 0
            if not isinstance(outcome, Chunk) or not 0 < before < len(outcome):
                break
            self._release(outcome.cut(0, before))
            start, outcome = start + before, outcome.cut(before, len(outcome))
        self._release(outcome)

    def _catch_up(self, position: int) -> None:
        while self._notices and self._notices[0][0] <= position:
            self._append(self._notices.popleft()[1], 1)
        if self._end and self._end[0] <= position:
            self._release(self._end[1])

    def _release(self, outcome: Message) -> None:
        counts = self._counts
        if isinstance(outcome, Chunk):
            counts.seen += len(outcome.ids)
            self._append(outcome, len(outcome.ids))
        elif isinstance(outcome, Notice):
            self._append(counts.skip(outcome), 1)
        else:
            self._append(outcome, 0)
            self.ended = True

    def _append(self, message: Message, count: int) -> None:
        if not self.ended:
            self.ready.append(message)
            self.count += count
