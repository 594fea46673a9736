"""The turns of a mix, and its cursors."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from aioloader.order.cursors import Cursor, grouped, unpack
from aioloader.order.flushing import Flushed, consume, with_flushed
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import uniform

# Which of several weighted sources each draw goes to. Saved states depend on it.


class Draw:
    """Each draw is a race that a source wins in proportion to its weight. One that has ended does not run,
    which leaves the others' order as it was: so it does not matter when an end is found out."""

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._weights = np.array(weights, np.float64)
        self._seed = seed

    @property
    def running(self) -> bool:
        return bool(self._weights.any())

    def retire(self, source: int) -> None:
        self._weights[source] = 0

    def winners(self, start: int, stop: int) -> list[int]:
        width, running = len(self._weights), np.flatnonzero(self._weights)
        times = -np.log(uniform(self._seed, start * width, stop * width).reshape(-1, width)[:, running])
        found: list[int] = running[np.argmin(times / self._weights[running], axis=1)].tolist()
        return found


# Whose turn it is in a mix. The engine's thread takes turns, and the consumer's settles them.

_PAGE = 1024


class Schedule(Protocol):
    def winner(self) -> int | None:
        """The source whose turn it is, or None once all have retired."""

    def turns_of(self, source: int, among: int) -> int:
        """About how many of the next turns are that source's."""

    def take(self, amount: float) -> Any:
        """Ends the turn, in which an item of that measure was given, and returns its key."""

    def retire(self, source: int) -> None: ...

    def settle(self, turns: Sequence[Any]) -> None: ...

    def consume(self, turns: Sequence[Any]) -> None: ...

    def dump(self) -> Any: ...

    def flushed(self) -> Any:
        """A dump from which either schedule can go on, with any weights. The shares hold however often they change."""


class RandomTurns:
    """The weights are shares of the items. A key is a draw's number."""

    def __init__(self, weights: Sequence[float], seed: int, saved: Any, flushed: Flushed) -> None:
        saved, consumed = (None if isinstance(each, dict) else each for each in (saved, flushed.own))
        self._draw = Draw(weights, seed)
        self._consumed = Ledger(consumed).high
        self._settled = Ledger(saved)
        self._finished = Ledger(saved)
        self._planned: deque[tuple[int, int]] = deque()  # each draw's number and winner
        self._next = self._finished.low  # the first draw that is not planned

    def winner(self) -> int | None:
        while not self._planned:
            if not self._draw.running:
                return None
            start, self._next = self._next, self._next + _PAGE
            winners = enumerate(self._draw.winners(start, self._next), start)
            self._planned.extend(pair for pair in winners if pair[0] not in self._finished)
        return self._planned[0][1]

    def turns_of(self, source: int, among: int) -> int:
        return sum(winner == source for _, winner in islice(self._planned, among))

    def take(self, amount: float) -> int:
        return self._planned.popleft()[0]

    def retire(self, source: int) -> None:
        self._draw.retire(source)
        if self._planned:
            self._next = self._planned[0][0]
            self._planned.clear()

    def settle(self, turns: Sequence[int]) -> None:
        self._settled.add(turns)

    def consume(self, turns: Sequence[int]) -> None:
        self._consumed = max(self._consumed, max(turns) + 1)

    def dump(self) -> Any:
        return self._settled.dump()

    def flushed(self) -> Any:
        return [max(self._settled.high, self._consumed)]


class _MeasuredTurn(NamedTuple):
    source: int
    number: int  # among that source's turns
    amount: float
    due: float  # the source's total before it, over its weight


class _Account:
    """One source's turns: the sum of the amounts below `low`, and the amounts of those finished above it."""

    def __init__(self, saved: Any) -> None:
        dump: Any = saved or (0, 0, ())
        self.low: int = dump[0]
        self.total: float = dump[1]
        self.above: dict[int, float] = dict(dump[2])

    def add(self, number: int, amount: float) -> None:
        self.above[number] = amount
        while self.low in self.above:
            self.total += self.above.pop(self.low)
            self.low += 1


class MeasuredTurns:
    """The weights are shares of a measure, such as tokens. The source that is furthest behind its share goes next."""

    def __init__(self, weights: Sequence[float], names: Sequence[Any], saved: Any) -> None:
        self._weights = {source: weight for source, weight in enumerate(weights) if weight}
        self._names = names
        saved = saved if isinstance(saved, dict) else {}
        accounts = saved.get("accounts") or [(0, saved.get("ahead", {}).get(name, 0), ()) for name in names]
        self._reached: float = saved.get("reached", 0)  # the latest `due` that is settled
        self._settled, self._taken = list(map(_Account, accounts)), list(map(_Account, accounts))
        self._due = {source: self._taken[source].total / weight for source, weight in self._weights.items()}
        self._winner = 0

    def winner(self) -> int | None:
        if not self._due:
            return None
        self._winner = min(self._due, key=self._due.__getitem__)
        return self._winner

    def turns_of(self, source: int, among: int) -> int:
        return 1 + among * self._taken[source].low // (1 + sum(self._taken[each].low for each in self._due))

    def take(self, amount: float) -> _MeasuredTurn:
        source, account = self._winner, self._taken[self._winner]
        turn = _MeasuredTurn(source, account.low, amount, self._due[source])
        account.add(account.low, amount)
        self._due[source] = account.total / self._weights[source]
        return turn

    def retire(self, source: int) -> None:
        del self._due[source]

    def settle(self, turns: Sequence[_MeasuredTurn]) -> None:
        for source, number, amount, due in turns:
            self._settled[source].add(number, amount)
            self._reached = max(self._reached, due)

    def consume(self, turns: Sequence[_MeasuredTurn]) -> None:
        """A block has the right shares as a whole, so a random part of it puts no source ahead for long."""

    def dump(self) -> Any:
        accounts = [[each.low, each.total, list(map(list, each.above.items()))] for each in self._settled]
        return {"accounts": accounts, "reached": self._reached}

    def flushed(self) -> Any:
        ahead = {at: self._settled[at].total - weight * self._reached for at, weight in self._weights.items()}
        return {"ahead": {self._names[at]: max(0, amount) for at, amount in ahead.items()}}


# The cursors of `mix`. See `order.cursors` for what a cursor is, and `order.flushing` for what consuming is.

MixedKey = tuple[Any, int, Any]  # the turn, the source, and that source's key


class Mixed:
    """Its dump is [the schedule's, a list of each source's]."""

    def __init__(self, schedule: Schedule, sources: Mapping[int, Cursor]) -> None:
        self._schedule = schedule
        self._sources = sources

    def _by_source(self, keys: Sequence[MixedKey]) -> Iterator[tuple[Cursor, list[Any]]]:
        found = grouped((source, key) for _, source, key in keys)
        return ((self._sources[source], inner) for source, inner in found.items())

    def settle(self, keys: Sequence[MixedKey]) -> None:
        self._schedule.settle([turn for turn, _, _ in keys])
        for cursor, inner in self._by_source(keys):
            cursor.settle(inner)

    def touch(self, keys: Sequence[MixedKey]) -> None:
        for cursor, inner in self._by_source(keys):
            cursor.touch(inner)

    def dump(self) -> Any:
        dumps = [source.dump() for source in self._sources.values()]
        return [self._schedule.dump(), dumps] if any(dumps) else None


class MixedByName(Mixed):
    """Its dump has a dict in place of the list, which keeps the `saved` place of each source that is not running."""

    def __init__(self, schedule: Schedule, sources: Mapping[int, Cursor], names: Sequence[Any], saved: Any) -> None:
        super().__init__(schedule, sources)
        self._names = names
        self._saved = unpack(saved)[1] or {}
        self._flushed: Flushed | None = Flushed.of(saved)  # until it moves, as in a worker that has sent no dump

    def settle(self, keys: Sequence[MixedKey]) -> None:
        self._flushed = None if keys else self._flushed
        super().settle(keys)

    def consume(self, keys: Sequence[MixedKey]) -> None:
        self._flushed = None
        self._schedule.consume([turn for turn, _, _ in keys])
        for cursor, inner in self._by_source(keys):
            consume(cursor, inner)

    def dump(self) -> Any:
        dumps = {**self._saved, **{self._names[at]: source.dump() for at, source in self._sources.items()}}
        flushed = self._flushed.own if self._flushed else self._schedule.flushed()
        return with_flushed([self._schedule.dump(), dumps], flushed) if any(dumps.values()) else None


class Numbered:
    """A key is an item's number in its source. They are settled upstream in order, so a resume numbers them alike.

    The own part of its dump is a ledger's dump, of which `start` is where the source goes on: [start, finished].
    """

    NO_KEY = object()  # for a number whose sample was skipped when it was read again

    def __init__(self, upstream: Cursor, saved: Any, flushed: Flushed) -> None:
        start, finished = unpack(saved)
        self.start: int = start or 0
        self._upstream = upstream
        self._settled = Ledger(finished)
        self._consumed = Ledger(unpack(flushed.own)[1])
        self._keys: deque[Any] = deque()  # upstream's, from `start` on
        self._touched = self.start

    def note(self, upstream_keys: Sequence[Any]) -> None:
        self._keys.extend(upstream_keys)

    def settle(self, keys: Sequence[int]) -> None:
        self._consumed.add(keys)
        self._settled.add(keys)
        count = min(self._settled.low - self.start, len(self._keys))
        self.start += count
        if done := [key for _ in range(count) if (key := self._keys.popleft()) is not self.NO_KEY]:
            self._upstream.settle(done)

    def touch(self, keys: Sequence[int]) -> None:
        if (first := max(self._touched, self.start)) <= (last := max(keys, default=-1)):
            inner = list(islice(self._keys.copy(), first - self.start, last + 1 - self.start))
            self._touched = first + len(inner)
            self._upstream.touch([key for key in inner if key is not self.NO_KEY])

    def consume(self, keys: Sequence[int]) -> None:
        self._consumed.add(keys)

    def dump(self) -> Any:
        high = self._consumed.high
        self.touch([high - 1])
        before = self._upstream.dump()
        if not high:
            return before and [None, before]
        return with_flushed([[self.start, self._settled.dump()], before], [self.start, self._consumed.dump()])
