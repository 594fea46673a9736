"""Older versions of a `DataLoader`'s state."""

from typing import Any

from aioloader.sources.iterable.stateful import from_base64
from aioloader.tensors.codec import loads


def upgraded(cursor: dict[str, Any]) -> dict[str, Any]:
    """The cursor of a saved state, in version 2 or later.

    Version 1 has no number. It lacks the own states of samplers, indexed datasets and iterators, and the fingerprints
    of iterables.
    """
    if cursor.get("version", 1) != 1:
        return cursor
    if (progress := cursor["progress"]) is not None:
        places: list[Any] = []
        for worker, (epoch, draws, state, read, since, made) in progress["places"]:
            own = loads(data) if (data := from_base64(state)) else None
            if isinstance(own, dict) and own.keys() == {"examples_iterable", "epoch"}:
                # A Hugging Face dataset's. It lacks the rows in a shuffle buffer, so the dataset is read again.
                draws, state, read, since = {}, None, 0, 0
            place = {"epoch": epoch, "draws": draws, "state": state, "read": read, "since": since, "made": made}
            places.append([worker, place | {"reached": 0, "fingerprint": {}, "opening": {}, "iterator_state": None}])
        progress = {"samples": 0, "reopens": progress["workers"], "samplers": {}} | progress | {"places": places}
    return cursor | {"version": 2, "progress": progress, "samplers": {}, "pending": None, "dataset": None}
