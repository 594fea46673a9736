"""Telling whether samples that are read again, or by another rank, are the same ones in the same order.

A few samples of an iterable are hashed field by field: the first 16, and then ever fewer. Augmentations change some
fields, so one field that tells the samples apart and repeats is proof enough.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from itertools import islice, pairwise
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from aioloader.checks import attributes_of
from aioloader.errors import StateError

FIRST = 16
_MARKS = 16  # of a list's samples
_LEAST_SEARCHED = 100_000
_LEAST_VARIED = 4
_MOST_FIELDS = 8
_LOOKED_AT = 64  # fields, among which the identifiers are preferred
_MARKED = 4096  # fields of a dataset
_ID = "#"  # begins the path of an identifier
_NAMED = re.compile(r"#.*[/_](id|idx|index|key|label|class|target|path|file|filename|url)_*", re.IGNORECASE)
_NAMED_ID = re.compile(r"#.*[/_](id|idx|index|key|path|file|filename|url)_*", re.IGNORECASE)
_REFERENCE = re.compile(r"[!-~]*[0-9/.][!-~]*")  # one ASCII word with a digit, a slash or a dot


_Field = tuple[str, bytes, list[int] | None]  # its path, what is hashed, and the integers in it, or None for text


def _following(position: int) -> int:
    return position + 1 if position < FIRST else position + position // 4


class Fingerprint:
    """Give `add` the sample at position `due`, whenever the reader gets there. Any other costs nothing."""

    def __init__(self) -> None:
        self.due = 0
        self._samples: list[tuple[int, dict[str, int]]] = []  # each one's position, and the hash of each field
        self._values: dict[str, list[int]] = {}  # of the fields that are integers, or short lists of them
        self._texts: set[str] = set()

    @classmethod
    def of(cls, samples: Sequence[Any]) -> "Fingerprint":
        found = cls()
        while found.due < min(FIRST, len(samples)):
            found.add(samples[found.due])
        return found

    def add(self, sample: object) -> None:
        """For a position that gave no sample, pass None."""
        try:
            fields = sorted(islice(_fields(sample, ""), _LOOKED_AT), key=_preference)[:_MOST_FIELDS]
        except Exception:  # An unusual sample must not stop a run that never resumes.
            fields = []
        self._samples.append((self.due, {path: zlib.crc32(data) >> 16 for path, data, _ in fields}))
        for path, _, integers in fields:
            if integers is None:
                self._texts.add(path)
            self._values.setdefault(path, []).extend(integers or ())
        self.due = _following(self.due)

    def dump(self, below: int) -> dict[str, list[int | None]]:
        """JSON data for the samples before position `below`."""
        samples = [hashes for position, hashes in self._samples.copy() if position < below]
        return {path: [hashes.get(path) for hashes in samples] for path in next(filter(None, samples), {})}

    def matches(self, saved: Mapping[str, list[int | None]]) -> bool:
        """Whether these are the samples of that dump, as far as both go."""
        changed, distinct, varied, counts = [], False, False, False
        for path, before in saved.items():
            again = [hashes.get(path, -1) if hashes else None for _, hashes in self._samples]
            pairs = [pair for pair in zip(before, again, strict=False) if None not in pair]
            if any(old != new for old, new in pairs):
                changed.append(path)
            elif self._counts_positions(path):
                counts = True
            else:
                distinct |= len(set(pairs)) == len(pairs) >= (1 if _NAMED_ID.fullmatch(path) else 2)
                varied |= 2 * sum(one != two for one, two in pairwise(pairs)) >= max(_LEAST_VARIED, len(pairs) // 2)
        if distinct or not changed:
            return True
        # A position may come from `enumerate`, and labels may take turns, so these vouch only for what is not an id.
        return (counts or varied) and not any(path in self._texts or self._never_repeats(path) for path in changed)

    def check(self, saved: Mapping[str, list[int | None]], what: str, remedy: str) -> None:
        """Once `what` has been read again as far as `saved` goes."""
        if not self.matches(saved):
            raise StateError(
                f"{what} is resumed by reading it again, but it did not repeat the samples that it gave before the "
                f"state was saved. In another order, some would be lost and others repeated. {remedy.rstrip('.')}. If "
                "only augmentations differ, give each sample a field named 'id'"
            )

    def _counts_positions(self, path: str) -> bool:
        positions = [position for position, hashes in self._samples if path in hashes]
        return self._values.get(path) == positions and not _NAMED.fullmatch(path)

    def _never_repeats(self, path: str) -> bool:
        """As indices do, and as tokens, pixels and the choices of an augmentation do not."""
        values = self._values.get(path, ())
        return len(set(values)) == len(values) >= 8


def mark_of(contents: Iterable[object]) -> str:
    """A hash of some of these objects' fields."""
    try:
        fields = [field[:2] for each in contents for field in islice(_fields(each, "", private=True), _MARKED)]
    except Exception:  # An unusual object must not stop a run that never resumes.
        fields = []
    return f"{zlib.crc32(repr(fields).encode(errors='replace')):08x}"


def marks_of(samples: Sequence[Any]) -> list[str]:
    """Of some samples of a list, from all over it."""
    count = 2 if isinstance(samples, range) else _MARKS
    return [mark_of([samples[at]]) for at in range(0, len(samples), len(samples) // count + 1)]


def is_reordered(marks: Sequence[str], samples: Sequence[Any]) -> bool:
    """Whether the marked samples are now elsewhere. Samples that have only changed, as moved paths have, are not."""
    missing = [old for old, new in zip(marks, marks_of(samples), strict=False) if old != new]
    searched = range(min(len(samples), max(_LEAST_SEARCHED, len(samples) // 4)))
    return len(missing) > 1 and not set(missing).isdisjoint(mark_of([samples[at]]) for at in searched)


def _preference(field: _Field) -> tuple[bool, bool]:
    return not _NAMED.fullmatch(field[0]), not field[0].startswith(_ID)


def _fields(value: Any, path: str, *, private: bool = False) -> Iterator[_Field]:
    if isinstance(value, PurePath | UUID | date):
        value = str(value)
    elif isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().numpy() if value.is_cpu else None
    elif not isinstance(value, np.generic | np.ndarray) and hasattr(type(value), "__array_interface__"):  # an image
        value = np.asarray(value)
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    elif isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64:
        value = value[:256].tolist()
    if isinstance(value, int):
        yield _ID + path, str(value).encode(), [value]
    elif isinstance(value, str):
        is_id = _REFERENCE.fullmatch(value[:256]) or _NAMED.fullmatch(_ID + path)
        yield _ID * bool(is_id) + path, value[:1024].encode(errors="replace"), None
    elif isinstance(value, bytes | bytearray):
        yield path, bytes(value[:: len(value) // 256 + 1]), []
    elif isinstance(value, range):
        yield path, repr(value).encode(), []
    elif isinstance(value, float):
        yield path, value.hex().encode(), []
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield path, value.flat[:: value.size // 256 + 1].tobytes(), []
    elif isinstance(value, list) and all(isinstance(item, int | float) for item in value[:256]):
        yield path, repr(value[:256]).encode(), [item for item in value[:256] if isinstance(item, int)]
    elif path.count("/") < 4:
        if isinstance(value, tuple | list):
            value = dict(enumerate(value[:_LOOKED_AT]))
        for name, item in (value if isinstance(value, Mapping) else attributes_of(value)).items():
            if private or not (isinstance(name, str) and name.startswith("_") and not name.startswith("__")):
                yield from _fields(item, f"{path}/{name}", private=private)
