"""Which idle connections stay open. Plain code: time is an argument."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

KEEP_ALIVE = 15.0


class Closes(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closes)


class ConnectionPool(Generic[C]):
    """Idle connections never take the number of open ones past `most`. The one that has been idle longest goes first.

    aiohttp's own pool bounds only the connections in use, and thousands of hosts would each leave an idle one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._in_use = 0
        self._by_route: dict[Hashable, list[C]] = {}  # oldest first
        self._idle: OrderedDict[C, tuple[Hashable, float]] = OrderedDict()

    def take(self, route: Hashable) -> C | None:
        """The route's latest idle connection, or None and room for a new one. Either way, `give` must follow."""
        self._in_use += 1
        if route in self._by_route:
            return self._remove(route, -1)
        self._trim()
        return None

    def give(self, route: Hashable, connection: C | None, now: float) -> None:
        """None, if there is no connection that can be used again."""
        self._in_use -= 1
        if connection is not None:
            self._by_route.setdefault(route, []).append(connection)
            self._idle[connection] = (route, now)
            self._trim()

    def expire(self, now: float) -> float | None:
        """Closes those that have been idle too long. Returns the seconds until the next has, if there is one."""
        while self._idle:
            route, since = next(iter(self._idle.values()))
            if (left := since + KEEP_ALIVE - now) > 0:
                return left
            self._remove(route, 0).close()
        return None

    def close(self) -> None:
        self._most = 0
        self._trim()

    def _trim(self) -> None:
        while self._in_use + len(self._idle) > self._most and self._idle:
            route, _ = next(iter(self._idle.values()))
            self._remove(route, 0).close()

    def _remove(self, route: Hashable, at: int) -> C:
        own = self._by_route[route]
        del self._idle[connection := own.pop(at)]
        if not own:
            del self._by_route[route]
        return connection
