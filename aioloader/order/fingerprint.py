"""Telling whether an iterable that is read again gives the samples that it gave before.

A few samples are hashed field by field: the first 16, and then ever fewer. Augmentations change some fields, so one
field that tells samples apart and repeats is proof enough. If none repeats, it is an error only where augmentations
cannot be the cause: an *identifier* (an index, path or id) has changed and no data has, or it is named as an id or
label.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from aioloader.errors import StateError
from aioloader.log import log

_MOST_FIELDS = 8
_LOOKED_AT = 64  # fields, among which the identifiers are preferred
_MARKED = 4096  # fields of a dataset
_ID = "#"  # begins the path of an identifier
_NAMED = re.compile(r"#.*[/_](id|idx|index|key|label|class|target|path|file|filename|url)_*", re.IGNORECASE)
_REFERENCE = re.compile(r"[!-~]*[0-9/.][!-~]*")  # one ASCII word with a digit, a slash or a dot


_Field = tuple[str, bytes, list[int]]  # its path, what is hashed, and the integers in it


def _following(position: int) -> int:
    return position + 1 if position < 16 else position + position // 4


class Fingerprint:
    """Give `add` the sample at position `due`, whenever the reader gets there. Any other costs nothing."""

    def __init__(self) -> None:
        self.due = 0
        self._samples: list[tuple[int, dict[str, int]]] = []  # each one's position, and the hash of each field
        self._values: dict[str, list[int]] = {}  # of the fields that are integers, or short lists of them

    def add(self, sample: object) -> None:
        """For a position that gave no sample, pass None."""
        try:
            fields = sorted(islice(_fields(sample, ""), _LOOKED_AT), key=_preference)[:_MOST_FIELDS]
        except Exception:  # An unusual sample must not stop a run that never resumes.
            fields = []
        self._samples.append((self.due, {path: zlib.crc32(data) >> 16 for path, data, _ in fields}))
        for path, _, integers in fields:
            self._values.setdefault(path, []).extend(integers)
        self.due = _following(self.due)

    def dump(self, below: int) -> dict[str, list[int | None]]:
        """JSON data for the samples before position `below`."""
        samples = [hashes for position, hashes in self._samples.copy() if position < below]
        return {path: [hashes.get(path) for hashes in samples] for path in next(filter(None, samples), {})}

    def check(self, saved: Mapping[str, list[int | None]], what: str, remedy: str) -> None:
        """Once `what` has been read again as far as `saved` goes: raises if it differs, and warns if it may."""
        changed, counts, constant = [], False, False
        for path, before in saved.items():
            again = [hashes.get(path, -1) if hashes else None for _, hashes in self._samples]
            pairs = [pair for pair in zip(before, again, strict=False) if None not in pair]
            varies = len({old for old, _ in pairs}) > 1
            if not _repeats(pairs):
                changed.append(path)
            elif varies and not self._counts_positions(path):
                return
            else:
                counts |= varies
                constant |= not varies and bool(_NAMED.fullmatch(path)) and len(pairs) > 1
        only_ids = bool(changed) and all(path.startswith(_ID) or self._never_repeats(path) for path in changed)
        if counts and not (only_ids and all(map(self._never_repeats, changed))):
            return  # It is an id. Beside nothing but other ids, it might come from `enumerate`.
        if not (counts or constant) and (only_ids or any(map(_NAMED.fullmatch, changed))):
            raise StateError(
                f"{what} is resumed by reading it again, but it did not repeat the samples that it gave before the "
                f"state was saved, so some would be lost and others repeated. {remedy}"
            )
        if changed:
            log.warning(
                "%s is resumed by reading it again, and its samples have changed. That is harmless if "
                "augmentations did it, and a field named 'id' in each sample would show so. If its order has changed, "
                "samples are lost and repeated. %s",
                *(what, remedy),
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


def _repeats(pairs: list[tuple[Any, Any]]) -> bool:
    """Noise may change a few values here and there, while a row that was added or removed changes all after it."""
    same = [old == new for old, new in pairs]
    if all(same):
        return True
    by_chance = sum(count**2 for count in Counter(old for old, _ in pairs).values()) / len(pairs) ** 2
    return any(same[same.index(False) :]) and sum(same) / len(same) >= (1 + 2 * by_chance) / 3 > by_chance


def _preference(field: _Field) -> tuple[bool, bool]:
    return not _NAMED.fullmatch(field[0]), not field[0].startswith(_ID)


def _fields(value: Any, path: str, *, private: bool = False) -> Iterator[_Field]:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().numpy() if value.is_cpu else None
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    elif isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64:
        value = value[:256].tolist()
    if isinstance(value, int):
        yield _ID + path, str(value).encode(), [value]
    elif isinstance(value, str):
        is_id = _REFERENCE.fullmatch(value[:256]) or _NAMED.fullmatch(_ID + path)
        yield _ID * bool(is_id) + path, value[:1024].encode(errors="replace"), []
    elif isinstance(value, bytes):
        yield path, value[:: len(value) // 256 + 1], []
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
        for name, item in (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items():
            if private or not (isinstance(name, str) and name.startswith("_") and not name.startswith("__")):
                yield from _fields(item, f"{path}/{name}", private=private)
