"""Whose turn it is in a mix. The engine's thread takes turns, and the consumer's settles them."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from aioloader.order.draws import Draw
from aioloader.order.ledger import Ledger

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

    def dump(self) -> Any: ...

    def flushed(self) -> Any:
        """A dump from which either schedule can go on, with any weights."""


class RandomTurns:
    """The weights are shares of the items. A key is a draw's number."""

    def __init__(self, weights: Sequence[float], seed: int, saved: Any) -> None:
        self._draw = Draw(weights, seed)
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

    def dump(self) -> Any:
        return self._settled.dump()

    def flushed(self) -> Any:
        return [self._settled.high]


class _MeasuredTurn(NamedTuple):
    source: int
    number: int  # among that source's turns
    amount: float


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

    def __init__(self, weights: Sequence[float], saved: Any) -> None:
        self._weights = {source: weight for source, weight in enumerate(weights) if weight}
        accounts = saved["accounts"] if isinstance(saved, dict) else [None] * len(weights)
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
        turn = _MeasuredTurn(source, account.low, amount)
        account.add(account.low, amount)
        self._due[source] = account.total / self._weights[source]
        return turn

    def retire(self, source: int) -> None:
        del self._due[source]

    def settle(self, turns: Sequence[_MeasuredTurn]) -> None:
        for source, number, amount in turns:
            self._settled[source].add(number, amount)

    def dump(self) -> Any:
        return {"accounts": [[each.low, each.total, list(map(list, each.above.items()))] for each in self._settled]}

    def flushed(self) -> Any:
        return None
