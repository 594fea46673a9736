"""The call that a worker is in, on the page that it shares with its loader. Reading it needs nothing of the worker."""

from typing import NamedTuple

from aioloader.process.status import BOARD_BYTES, CALLS, OWN_SLOTS

_KEY, _TIMEOUT, _LENGTH, _RUN = range(OWN_SLOTS, OWN_SLOTS + 4)
_TEXT = 512
SETUP = -1  # the key while a `setup` is entered


class CurrentCall(NamedTuple):
    number: int
    key: int  # the same whenever this call is made again
    timeout: float | None
    where: str  # completes "stuck ..."


class CallBoard:
    def __init__(self, slots: "memoryview[int]") -> None:
        self._slots = slots
        self._bytes = slots.cast("B")

    @property
    def run(self) -> int:
        """The one that the loader still wants. Only the loader writes it."""
        return self._slots[_RUN]

    @run.setter
    def run(self, number: int) -> None:
        self._slots[_RUN] = number

    def enter(self, key: int, timeout: float | None, where: str) -> None:
        slots, text = self._slots, where.encode(errors="replace")[: BOARD_BYTES - _TEXT]
        self._bytes[_TEXT : _TEXT + len(text)] = text
        slots[_LENGTH], slots[_TIMEOUT] = len(text), int(min(timeout, 1e9) * 1e6) if timeout else 0
        slots[CALLS] += 1
        slots[_KEY] = key

    def leave(self) -> None:
        self._slots[_KEY] = 0

    def call(self) -> CurrentCall | None:
        slots = self._slots
        number, key, timeout = slots[CALLS], slots[_KEY], slots[_TIMEOUT] / 1e6
        where = str(self._bytes[_TEXT : _TEXT + slots[_LENGTH]], errors="replace")
        return CurrentCall(number, key, timeout or None, where) if key else None
