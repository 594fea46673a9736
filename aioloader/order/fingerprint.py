"""Telling whether an iterable that is read again gives the samples that it gave before.

A few samples are hashed field by field: the first 16, and then ever fewer. Augmentations change some fields, so one
field that tells samples apart and repeats throughout is proof enough. If none repeats, the verdict depends on whether
there is a *key*: an index, label, path or id, which no augmentation would have changed.
"""

import dataclasses
import logging
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from aioloader.errors import StateError

log = logging.getLogger("aioloader")

_MOST_FIELDS = 8
_CHOICES = 4  # A number with no more values than this may be an augmentation's own record, such as a rotation.
_KEY = "#"  # begins the path of a key


def _following(position: int) -> int:
    return position + 1 if position < 16 else position + position // 4


class Fingerprint:
    """Give `add` the sample at position `due`, whenever the reader gets there. Any other costs nothing."""

    def __init__(self) -> None:
        self.due = 0
        self._samples: list[tuple[int, dict[str, int]]] = []  # each one's position, and the hash of each field

    def add(self, sample: object) -> None:
        """For a position that gave no sample, pass None."""
        try:
            hashes = {path: zlib.crc32(data) >> 16 for path, data in islice(_fields(sample, ""), _MOST_FIELDS)}
        except Exception:  # An unusual sample must not stop a run that never resumes.
            hashes = {}
        self._samples.append((self.due, hashes))
        self.due = _following(self.due)

    def dump(self, below: int) -> dict[str, list[int | None]]:
        """JSON data for the samples before position `below`."""
        samples = [hashes for position, hashes in self._samples.copy() if position < below]
        return {path: [hashes.get(path) for hashes in samples] for path in next(filter(None, samples), {})}

    def check(self, saved: Mapping[str, list[int | None]], what: str, remedy: str) -> None:
        """Once `what` has been read again as far as `saved` goes: raises if it differs, and warns if it may."""
        distinct, changed = {}, set()
        for path, before in saved.items():
            again = [hashes.get(path, -1) if hashes else None for _, hashes in self._samples]
            pairs = [pair for pair in zip(before, again, strict=False) if None not in pair]
            distinct[path] = len({old for old, _ in pairs})
            if any(old != new for old, new in pairs):
                changed.add(path)
            elif distinct[path] > 1:
                return
        keys = [path for path in changed if path.startswith(_KEY)]
        if keys and (len(keys) == len(changed) or any(distinct[path] > _CHOICES for path in keys)):
            raise StateError(
                f"{what} is resumed by reading it again, but it did not repeat the samples that it gave before the "
                f"state was saved, so some would be lost and others repeated. {remedy}"
            )
        if changed:
            log.warning(
                "%s is resumed by reading it again, and every field of its samples has changed. That is harmless if "
                "augmentations did it, and an id or a label in each sample would show so. If its order has changed, "
                "samples are lost and repeated. %s",
                *(what, remedy),
            )


def _fields(value: Any, path: str) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, torch.Tensor) and value.is_cpu:
        value = (value.float() if value.is_floating_point() else value).detach().numpy()
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, int | str):
        text = str(value)[:1024]
        yield _KEY * (len(text.split()) == 1) + path, text.encode(errors="replace")
    elif isinstance(value, bytes):
        yield path, value[:: len(value) // 256 + 1]
    elif isinstance(value, float):
        yield path, value.hex().encode()
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield path, value.flat[:: value.size // 256 + 1].tobytes()
    elif isinstance(value, list) and all(isinstance(item, int | float) for item in value[:256]):
        yield path, repr(value[:256]).encode()
    elif isinstance(value, Mapping | tuple | list) or dataclasses.is_dataclass(value):
        if isinstance(value, tuple | list):
            value = dict(enumerate(value[:_MOST_FIELDS]))
        for name, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _fields(item, f"{path}/{name}")
