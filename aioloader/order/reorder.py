"""Putting finished work back in order."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Reorder(Generic[T]):
    """Releases items in position order, whatever order they arrive in.

    An item covers `length` positions. Everything below `next_position` has been released; nothing else has.
    """

    def __init__(self) -> None:
        self.next_position = 0
        self._waiting: dict[int, tuple[int, T]] = {}

    def add(self, position: int, length: int, item: T) -> list[tuple[int, T]]:
        """Takes one item and returns those that are now due, each with its position."""
        self._waiting[position] = (length, item)
        due = []
        while entry := self._waiting.pop(self.next_position, None):
            due.append((self.next_position, entry[1]))
            self.next_position += entry[0]
        return due
