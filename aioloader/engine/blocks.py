"""Reading consecutive blocks of a stream, so that a resume can read a half-delivered one again."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Backlog, Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.order.columns import Indices, picked, values_of
from aioloader.order.cursors import Blocks, BlocksDump, Groups, unpack
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import Permutation, digest
from aioloader.tensors.samples import stored_size

Arrange = Callable[[int, Chunk], Indices]  # from a block and its first position to its output order
Divide = Callable[[Chunk], list[list[int]]]  # from a block to its groups of positions


def finished_in(saved: Any) -> Sequence[int] | None:
    """The delivered positions in a dump of `Blocks`, which the caller leaves out when it sees fit."""
    return BlocksDump(*saved or ()).finished


class BlockReader(Wrapper):
    def __init__(
        self,
        planned: PlannedStage,
        context: Context,
        upstream: Stream,
        size: int,
        saved: Any,
        arrange: Arrange | None = None,
        most_bytes: int | None = None,
        ahead: bool = False,
    ) -> None:
        """`ahead`: it always asks for a whole block, so that a map before it goes on to make the next one."""
        self._ahead = ahead
        self._blocks = Blocks(upstream.cursor, saved, consumes=planned.changeable)
        super().__init__(upstream, self._blocks)
        self._context = context
        self._size = size
        self._arrange = arrange
        self._most_bytes = most_bytes
        self._weighed = (0, 0)  # of the next block: its first so many items, and about how many bytes they hold
        self._replays: list[int] = list(reversed(BlocksDump(*saved or ()).sizes))
        self._position = self._blocks.start
        self._input = Backlog()
        self._holes: list[int] = []
        self._output = Backlog()
        self._notice: Notice | None = None
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        while not self._output.count:
            if self._notice is not None:
                notice, self._notice = self._notice, None
                return notice
            size = self._replays[-1] if self._replays else self._next_size()
            have = self._input.count + len(self._holes)
            if have >= size or (have and self._end is not None and self._end.error is None):
                self._close_block(min(have, size))
            elif self._end is not None:
                return self._end
            else:
                message = await self._upstream.pull(size if self._ahead else size - have)
                if isinstance(message, Chunk):
                    self._input.add(message)
                    self._context.watchdog.progress += 1
                elif isinstance(message, End):
                    self._end = message
                else:
                    if message.skip is not None and self._replays:
                        # Earlier skips are not read again, so this sample was in the block the first
                        # time. It keeps its place, or every other sample would land on a wrong one.
                        self._holes.append(have)
                    return message
        return self._output.take(min(self._output.count, want if self._arrange else self._size))

    def close(self) -> None:
        self._input, self._output = Backlog(), Backlog()
        super().close()

    def _next_size(self) -> int:
        """Under a limit of bytes it grows as the input comes. Fixed positions are weighed, so timing has no part."""
        if self._most_bytes is None:
            return self._size
        count, nbytes = self._weighed
        while count < self._size and nbytes < self._most_bytes:
            following = min(self._size, count + 1 + count // 8)
            if following > self._input.count:
                self._weighed = count, nbytes
                return following
            count, nbytes = following, nbytes + (following - count) * stored_size(self._input.value(following - 1))
        return count

    def _close_block(self, size: int) -> None:
        holes, self._holes, self._weighed = self._holes, [], (0, 0)
        block = self._input.take(size - len(holes)) if size > len(holes) else Chunk([], [], [], 0)
        self._blocks.open(size, block.keys)
        positions = range(self._position, self._position + size)
        self._position += size
        if self._replays:
            self._replays.pop()
        for hole in holes:
            block = Chunk(_insert(block.values, hole), _insert(block.ids, hole), _insert(block.keys, hole), block.size)
        order = self._arrange(positions.start, block) if self._arrange else range(size)
        if self._blocks.consumes:
            pairs = zip(positions, values_of(order), strict=True)
            self._blocks.arranged({position: block.keys[at] for position, at in pairs if block.ids[at] is not None})
        block = Chunk(picked(block.values, order), picked(block.ids, order), positions, block.size)
        if holes:
            self._notice = Notice(self.cursor, [positions[at] for at in range(size) if block.ids[at] is None])
            block = block.pick([at for at in range(size) if block.ids[at] is not None])
        if block:
            self._output.add(block)


class GroupReader(Wrapper):
    """Each item is a group of inputs, as a `Chunk`. A subclass says in `read` which they are.

    A key is a group's input positions. So if a fault changes the groups on a resume, each sample still comes once.
    """

    def __init__(self, planned: PlannedStage, context: Context, saved: Any, size: int, *, ahead: bool = False) -> None:
        own, before = unpack(saved)
        blocks = BlockReader(planned, context, planned.open_upstream(context, before), size, own, ahead=ahead)
        super().__init__(blocks, Groups(blocks.cursor))
        self.finished = Ledger(finished_in(own))
        self.due: deque[Chunk | Notice] = deque()

    async def read(self) -> Notice | End | None:
        """Pulls a block, and adds to `due` what that allows. Any other message is returned."""
        raise NotImplementedError

    def add(self, block: Chunk, groups: Iterable[Sequence[int]]) -> None:
        for group in groups:
            if left := [at for at in group if block.keys[at] not in self.finished]:
                self.due.append(block.pick(left))

    async def pull(self, want: int) -> Message:
        while not self.due:
            if (message := await self.read()) is not None:
                return message
        groups: list[Chunk] = []
        while self.due and len(groups) < want and isinstance(group := self.due[0], Chunk):
            groups.append(group)
            self.due.popleft()
        if not groups:
            return self.due.popleft()
        return Chunk(groups, [each.ids[0] for each in groups], [each.keys for each in groups], groups[0].nbytes)

    def close(self) -> None:
        self.due.clear()
        super().close()


class DividingReader(GroupReader):
    """`divide` gives each block's groups. It runs on the engine's thread, so it cannot be the user's."""

    def __init__(
        self, planned: PlannedStage, context: Context, saved: Any, size: int, divide: Divide, *, ahead: bool = False
    ) -> None:
        super().__init__(planned, context, saved, size, ahead=ahead)
        self._divide = divide

    async def read(self) -> Notice | End | None:
        block = await self._upstream.pull(1)
        if not isinstance(block, Chunk):
            return block
        self.add(block, self._divide(block))
        return None


def in_random_order(groups: list[list[int]], block: Chunk, planned: PlannedStage, context: Context) -> list[list[int]]:
    key = digest(digest("bucket", *context.draws, planned.number), block.keys[0])
    return [groups[at] for at in Permutation(len(groups), key).slice(0, len(groups))]


def _insert(column: Sequence[Any], at: int) -> list[Any]:
    return [*column[:at], None, *column[at:]]
