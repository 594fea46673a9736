"""Giving up half-delivered blocks, for a mix that has changed and so cannot form them again.

After a named mix, each cursor *consumes* an item's input as soon as the item is delivered, though it settles it only
with the whole block. Its dump then has a third element: what its own part becomes if all blocks are given up.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader.order.ledger import Ledger

_FLUSHED = "flushed"


class Flushed(NamedTuple):
    """Given to a cursor that must consume."""

    own: Any

    @classmethod
    def of(cls, saved: Any) -> "Flushed":
        return cls(saved and (saved[2][_FLUSHED] if len(saved) == 3 else saved[0]))


def consume(cursor: Any, keys: Sequence[Any]) -> None:
    """Only the cursors from a named mix onwards can. A key may be consumed more than once."""
    if keys:
        cursor.consume(keys)


def with_flushed(dump: Any, own: Any) -> Any:
    return [*(dump or (None, None)), {_FLUSHED: own}] if dump or own else None


def flush(dump: Any) -> Any:
    if isinstance(dump, dict):
        return {name: flush(inner) for name, inner in dump.items()}
    if not isinstance(dump, list):
        return dump
    if len(dump) == 3 and isinstance(dump[2], dict) and dump[2].keys() == {_FLUSHED}:
        return [dump[2][_FLUSHED], flush(dump[1])]
    return list(map(flush, dump))


@dataclass(eq=False, slots=True)
class Divided:
    """An input that has `size` parts: the outputs of `flat_map`, or the tokens of a document."""

    name: str
    key: Any
    size: int
    consumed: bool = False


class PartsConsumed:
    """The consumed parts of each input that is begun. An input is consumed with its last part."""

    def __init__(self, upstream: Any, saved: Mapping[str, Any] | None) -> None:
        self._upstream = upstream
        self._begun = {name: Ledger(finished) for name, finished in (saved or {}).items()}

    def add(self, whole: Divided, parts: Sequence[int]) -> None:
        if not whole.consumed:
            ledger = self._begun.setdefault(whole.name, Ledger())
            ledger.add(parts)
            if ledger.low >= whole.size:
                self.finish(whole)
                consume(self._upstream, [whole.key])

    def finish(self, whole: Divided) -> None:
        whole.consumed = True
        self._begun.pop(whole.name, None)

    def dump(self) -> dict[str, Any]:
        return {name: ledger.dump() for name, ledger in self._begun.items()}


def parts_of_all(dumps: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """From every old rank's dump of `PartsConsumed`, since any new rank may be dealt such an input."""
    begun: dict[str, Ledger] = {}
    for dump in dumps:
        for name, finished in (dump or {}).items():
            begun.setdefault(name, Ledger()).add(list(Ledger(finished)))
    return {name: ledger.dump() for name, ledger in begun.items()}
