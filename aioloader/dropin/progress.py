"""How far an epoch of a `DataLoader` has come, and its saved form."""

import operator
import zlib
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from aioloader.dropin.positions import DatasetPosition
from aioloader.executors.generators import GeneratorStates, from_text, to_text

_PRIME = 2**61 - 1
_COUNTS = ("number", "seed", "workers", "drawn", "checksum", "delivered", "turn", "samples")
_FLAGS = ("persistent", "drained", "finished", "reopens")


@dataclass
class EpochProgress:
    """`edges`, `checksum` and `positions` count only what the consumer has received.

    A field is replaced and never changed in place, so a shallow copy stays as it was.
    """

    workers: int
    persistent: bool
    reopens: bool  # torch calls `iter` on the sampler twice, as it does for workers
    number: int = 0  # among the epochs of the same persistent workers
    seed: int = 0  # torch's base seed
    sampler_epochs: dict[str, int] = field(default_factory=dict)
    samplers: dict[str, bytes] = field(default_factory=dict)  # their own states before the iterator was made
    opening: GeneratorStates = field(default_factory=dict)  # the generators before the iterator was made
    first: GeneratorStates = field(
        default_factory=dict
    )  # and before the sampler was first read, which may be much later
    drawn: int = 0  # batches of indices, read-ahead included
    samples: int = 0  # in those batches
    drained: bool = False  # the sampler has ended
    edges: frozenset[int] = frozenset({0})  # where each run of batches that are not delivered starts and stops
    checksum: int = 0
    delivered: int = 0
    turn: int = 0  # the worker whose batch is next
    positions: dict[int, DatasetPosition] = field(default_factory=dict)
    stream: dict[str, str] | None = None  # the engine's state, where it reads an iterable by itself
    finished: bool = False

    def copy(self) -> "EpochProgress":
        copy = object.__new__(EpochProgress)  # several times as quick as `replace`, and this runs for each batch
        copy.__dict__ = self.__dict__.copy()
        return copy

    def has_delivered(self, number: int) -> bool:
        return sum(edge <= number for edge in self.edges) % 2 == 0

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_COUNTS, *_FLAGS, "sampler_epochs", "stream")} | {
            "ledger": [stop - start for start, stop in pairwise([0, *sorted(self.edges)])],
            "samplers": to_text(self.samplers),
            "places": [[worker, position.dump()] for worker, position in sorted(self.positions.items())],
            "opening": to_text(self.opening),
            "first": to_text(self.first),
        }

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> "EpochProgress":
        plain: dict[str, Any] = {name: int(saved[name]) for name in _COUNTS}
        plain |= {name: bool(saved[name]) for name in _FLAGS}
        return cls(
            **plain,
            sampler_epochs=dict(saved["sampler_epochs"]),
            stream=saved["stream"],
            edges=frozenset(accumulate(map(int, saved["ledger"] or [0]))),
            samplers=from_text(saved["samplers"]),
            positions={int(worker): DatasetPosition.parse(position) for worker, position in saved["places"]},
            opening=from_text(saved["opening"]),
            first=from_text(saved["first"]),
        )


def fingerprint(number: int, indices: list[Any]) -> int:
    """Of one batch. Sums of these do not depend on the order of delivery."""
    value = _number_for(indices[0]) if indices else 0
    mixed = (value * 0x9E3779B97F4A7C15 + number * 0xBF58476D1CE4E5B9 + len(indices)) % _PRIME
    return mixed * mixed * mixed % _PRIME


def _number_for(index: Any) -> int:
    if type(index) is int:
        return index
    if isinstance(index, str):
        return zlib.crc32(index.encode(errors="replace"))
    if isinstance(index, tuple | list):
        return _number_for(index[0]) if index else 0
    try:
        return operator.index(index)
    except TypeError:
        return 0  # Its hash or repr may differ from one process to the next.
