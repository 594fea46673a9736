"""What names a sample, whatever the timing or the concurrency.

An identity is the sample's index in its source, or `(tag, inner identity, detail)`. These are plain
tuples because one may be made for each sample.
"""

import pickle
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

from aioloader.order.columns import Column, Columns, value_at, values_of

Identity: TypeAlias = int | tuple[str, Any, Any]

CHILD = "child"  # detail: its number among what `flat_map` returned
PASS = "pass"  # detail: the pass of `repeat`
BATCH = "batch"  # inner: the first sample; detail: the batch's number
NAMED = "named"  # inner: its position; detail: the index or key that a sampler asked for
MIXED = "mixed"  # detail: the position or the name of a pipeline of a `mix`
DRAW = "draw"  # detail: which draw with replacement
PARTS = "parts"  # detail: the `Parts` that were put together
RECORD = "record"  # inner: its number in its file; detail: the file's number and name
LABEL = "label"  # detail: something whose `str()` a person would know it by, such as its URL
ENTRY = "entry"  # detail: its name in a `cache`


class Parts:
    """The identities in a batch or a packed row. Another process leaves them pickled until someone asks."""

    __slots__ = ("_ids", "are_rows")

    def __init__(self, ids: Sequence[Identity] | bytes, are_rows: bool) -> None:
        self._ids = ids
        self.are_rows = are_rows

    def __iter__(self) -> Iterator[Identity]:
        return iter(pickle.loads(self._ids) if isinstance(self._ids, bytes) else self._ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self._ids if isinstance(self._ids, bytes) else pickle.dumps(self._ids), self.are_rows)


def essence(identity: Identity) -> Identity:
    """The identity without the parts that are only for messages."""
    if isinstance(identity, int):
        return identity
    tag, inner, detail = identity
    if tag in (LABEL, NAMED, PARTS, ENTRY):
        return essence(inner)
    return (tag, essence(inner), 0 if tag == BATCH else detail[0] if tag == RECORD else detail)


def saved_name(identity: Identity) -> str:
    """What a state calls an item of which only part has been delivered."""
    return repr(essence(identity))


def index_of(identity: Identity) -> int:
    """The index in the source, or in its file, of the sample that this came from."""
    return identity if isinstance(identity, int) else index_of(identity[1])


def pass_of(identity: Identity) -> int:
    """Of the last `repeat` that it went through."""
    return 0 if isinstance(identity, int) else identity[2] if identity[0] == PASS else pass_of(identity[1])


def name_of(identity: Identity) -> Any:
    """What a user knows the sample by: its label if it has one, else its index."""
    if isinstance(identity, int):
        return identity
    tag, inner, detail = identity
    if tag == BATCH:
        return f"batch {detail}"
    if tag == NAMED:
        return detail
    if tag == RECORD:
        return describe(identity)
    return str(detail) if tag == LABEL else name_of(inner)


def describe(identity: Identity) -> str:
    if isinstance(identity, int):
        return f"sample {identity}"
    tag, inner, detail = identity
    if tag == BATCH:
        return f"batch {detail} (from {describe(inner)})"
    if tag == NAMED:
        return f"sample {detail!r}"
    if tag == RECORD:
        return f"record {inner} of {detail[1]}"
    if tag == CHILD:
        return f"item {detail} of {describe(inner)}"
    if tag == MIXED:
        return f"{describe(inner)} of the mix's pipeline {detail!r}"
    if tag in (PARTS, DRAW, ENTRY):
        return describe(inner)
    if tag == PASS:
        return f"{describe(inner)} in pass {detail}"
    return f"{describe(inner)} ({detail})"


class Tagged(Columns):
    """Identities of one tag, made only if someone asks. Most are never looked at, and each would cost the collector."""

    __slots__ = ()

    @classmethod
    def of(cls, tag: str, inner: Column, details: Column) -> "Tagged":
        return cls({tag: inner, "details": details})

    def row(self, at: int) -> Identity:
        (tag, inner), (_, details) = self.columns.items()
        return tag, value_at(inner, at), value_at(details, at)

    def __iter__(self) -> Iterator[Identity]:
        (tag, inner), (_, details) = self.columns.items()
        return zip(repeat(tag), values_of(inner), values_of(details))
