"""What a loader asks a worker, and what it gets back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from aioloader.engine.context import FirstSamples
from aioloader.engine.stream import Skip
from aioloader.executors.job import Draws
from aioloader.observe.meters import MeterChange
from aioloader.observe.trace import Track
from aioloader.order.sharding import ShardSpec, Stride
from aioloader.process.supervisor import Death


class Start(NamedTuple):
    """A worker's share of an epoch, from some point on."""

    epoch: int
    draws: Draws
    spec: ShardSpec | None
    saved: Any
    stride: Stride | None
    faults: Mapping[int, Sequence[Death]]  # by the key of a call: its next tries fail in these ways, without being made


class WorkerRequest(NamedTuple):
    run: int  # A new number ends the run before it, and 0 starts none.
    start: Start | None = None  # with a new number
    room: int = 0  # bytes, for items beyond the first
    traces: bool = False


class SkipReport(NamedTuple):
    skip: Skip
    meter: float
    counts: Hashable
    behind: int  # how many samples its stage had finished after it, when the reply was made


class LaneEntry(NamedTuple):
    """One message of a lane. A pipeline without lanes has one for each worker."""

    kind: Literal["item", "notice", "end", "error"]
    lane: int
    value: Any = None  # the item, a notice's `SkipReport` if it has one, or the error
    dump: bytes | None = None  # the lane's pickled dump, once this is delivered
    identity: Any = 0
    size: int = 0


class Report(NamedTuple):
    """What has changed in a worker's counters since its last report."""

    meters: list[MeterChange]
    samples: list[tuple[Hashable, int, int, int]]  # a stage and a lane, and how many more it has seen and skipped
    evening: Mapping[str, int]
    spans: list[tuple[Track, float, float, int]]
    cpu: float


class Delivery(NamedTuple):
    entries: list[LaneEntry]
    report: Report | None = None
    logs: Sequence[tuple[int, str]] = ()
    held: int = 0  # the bytes that it has read ahead
    progress: bool = False
    stalled: bool = False  # one of the logs is a stall warning
    first_samples: Sequence[FirstSamples] = ()
