"""Which client of a job has which batch. No I/O."""

from collections import deque
from collections.abc import Container
from typing import Generic, TypeVar

T = TypeVar("T")


class Claims(Generic[T]):
    """A batch that was given out is held by one client, or in `returned`, or acknowledged: never two of these."""

    def __init__(self) -> None:
        self.returned: deque[T] = deque()
        self.held: dict[str, dict[int, T]] = {}  # by client, and by the number that it has for that client

    def join(self, client: str, received: int) -> None:
        """What was sent to it beyond `received` was lost with a connection."""
        held = self.held.setdefault(client, {})
        self.returned.extend(held.pop(number) for number in list(held) if number >= received)

    def give(self, client: str, number: int, batch: T) -> None:
        self.held[client][number] = batch

    def acknowledge(self, client: str, numbers: Container[int]) -> None:
        held = self.held.get(client, {})
        for number in [number for number in held if number in numbers]:
            del held[number]

    def leave(self, client: str) -> None:
        self.returned.extend(self.held.pop(client, {}).values())

    def held_by_others(self, client: str) -> int:
        return sum(len(held) for other, held in self.held.items() if other != client)
