"""Where each row of a batch belongs in the data's order, whichever rank or lane has made it."""

from typing import Any

from aioloader.engine.stage import Stage
from aioloader.loader import Loader
from aioloader.order.identity import CHILD, DRAW, MIXED, PARTS, PASS, RECORD, Identity
from aioloader.sources.dataset import Indexed
from aioloader.sources.mix.stage import Mix

Place = tuple[int, ...]  # the pass, then the position in the source. Places sort in the data's order


class Places:
    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader
        self._slots: dict[int, dict[int, int]] = {}  # by `id` of a part of a `split`, which has an order of its own

    def of_latest(self, rows: int) -> list[Place] | None:
        """For the batch last delivered. None if its `rows` cannot be matched with its samples."""
        epoch = self._loader._parts.epoch
        assert epoch is not None
        batch = epoch.latest()
        assert batch is not None
        samples = _samples_in(batch)
        if samples is None or (rows == 1 and all(map(_is_packed, samples))):
            samples = [batch] * rows
        return [self._place(each, self._loader._plan.source) for each in samples] if len(samples) == rows else None

    def _place(self, identity: Identity, source: Stage) -> Place:
        if isinstance(identity, int):
            return 0, self._position(identity, source)
        tag, inner, detail = identity
        if tag == DRAW:
            return 0, detail
        if tag == RECORD:  # A lane that has part of a file counts the records from that part's offset.
            return 0, *(detail[0] if isinstance(detail[0], tuple) else (detail[0], 0)), inner
        passes, *position = self._place(inner, source.part(detail) if tag == MIXED else source)
        if tag == MIXED and isinstance(source, Mix):
            position.insert(0, next(part.written for part in source.parts if part.name == detail))
        return passes + (detail if tag == PASS else 0), *position, *[detail] * (tag == CHILD)

    def _position(self, index: int, source: Stage) -> int:
        if not isinstance(source, Indexed) or source.selection is None:
            return index
        if id(source) not in self._slots:
            indices = source.selection.indices(range(source.selection.count), 0)
            self._slots[id(source)] = {each: slot for slot, each in enumerate(indices)}
        return self._slots[id(source)][index]


def _samples_in(batch: Identity) -> list[Identity] | None:
    """Each with what later stages have added to the batch. None if the batch is one sample of the source."""
    if isinstance(batch, int):
        return None
    tag, inner, detail = batch
    if tag == PARTS:
        return list(detail) if detail.are_rows else None
    samples = _samples_in(inner)
    return samples and [(tag, each, detail) for each in samples]


def _is_packed(sample: Identity) -> bool:
    return not isinstance(sample, int) and (not sample[2].are_rows if sample[0] == PARTS else _is_packed(sample[1]))
