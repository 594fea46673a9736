"""From the identity of a batch to the samples of the source that went into it."""

from collections.abc import Iterator
from dataclasses import dataclass

from aioloader.engine.source import Source
from aioloader.order.identity import LABEL, MIXED, PARTS, RECORD, Identity


@dataclass(frozen=True)
class Origin:
    """Where one sample came from.

    `source` is its name or position in a `mix`, or else the source stage's name. After `read`, `file` is its file and
    `index` the number of its record there, from 0. After `tokens`, `index` is the number of its row in `file`, so it
    begins at token `index * row_length`. Otherwise `index` is its index in the source, and `file` is what `files`
    listed or `fetch` read, or None. `row` is its place in the batch, which the documents of a packed row share.
    """

    source: str | int
    file: str | None
    index: int
    row: int


def origins_of(identity: Identity, source: Source) -> list[Origin]:
    return list(_walk(identity, source, (), None, None))


def _walk(
    identity: Identity, source: Source, names: tuple[str | int, ...], row: int | None, label: object
) -> Iterator[Origin]:
    if isinstance(identity, int) or identity[0] == RECORD:
        file, index = source.locate(identity)
        name = names[0] if len(names) == 1 else "/".join(map(str, names)) or source.name
        yield Origin(name, file or (None if label is None else str(label)), index, row or 0)
        return
    tag, inner, detail = identity
    if tag == PARTS:
        for at, member in enumerate(detail):
            yield from _walk(member, source, names, at if row is None and detail.are_rows else row, label)
    elif tag == MIXED:
        yield from _walk(inner, source.part(detail), (*names, detail), row, label)
    else:
        yield from _walk(inner, source, names, row, detail if tag == LABEL else label)
