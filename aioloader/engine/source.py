"""What the first stage of a pipeline answers, beyond what every stage does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.order.identity import Identity, index_of
from aioloader.order.notes import SourceNote
from aioloader.order.permutation import Fold
from aioloader.order.sharding import ShardCursor, ShardSpec
from aioloader.ranks.world import Shard
from aioloader.storage.reach import Reach
from aioloader.storage.store import Info


class Listing(NamedTuple):
    """What `files` knows about its samples."""

    digest: str  # of their names
    classes: list[str] | None
    storage: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Source(Stage):
    """A new source needs only `open`, and `length` if that is known."""

    data: Any = None  # the user's list, dataset or iterable
    listing: Listing | None = field(default=None, repr=False)
    shard: Shard | None = None

    has_files: ClassVar[bool] = False  # its samples are the records of files
    untrusted: ClassVar[bool] = False  # someone else may have written its samples, so `reach` limits their locations

    def length(self, upstream: Length) -> Length:
        return None

    def own_length(self, spec: ShardSpec | None) -> Length:
        """For one rank."""
        length = self.length(None)
        return length if spec is None or length is None else spec.count(int(length))

    def why_no_length(self) -> str:
        return f"its source {self.name!r} is endless, has no length, or skips samples"

    def measured(self) -> "Source":
        """The same, having called the user's `__len__` for the last time, since that may be slow."""
        return self

    def in_worker(self) -> Self:
        return replace(super().in_worker(), shard=None)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return ShardCursor.reshard(dumps)

    def set_epoch(self, epoch: int) -> None:
        """On the consumer's thread, before an epoch."""
        forward_epoch(self.data, epoch)

    # What `Pipeline`'s methods make of it. None means that it cannot be done.

    @property
    def shuffles(self) -> bool:
        return False

    @property
    def keeps_neighbours(self) -> bool:
        """Whether samples that are stored side by side come one after the other."""
        return not (self.shuffles or self.pipelines)

    @property
    def streamed_files(self) -> int:
        return 0

    def shuffled(self, *, must: bool) -> "Source | None":
        """In a new order each epoch. `must`: no window follows."""
        return None

    def with_shuffled_files(self) -> "Source | None":
        """With the files that it streams in a new order each epoch, one after another."""
        return None

    def interleaved(self, files: int) -> "Source | None":
        """With this many of those files taking turns."""
        return None

    def weighted(self, weights: NDArray[np.float64]) -> "Source | None":
        """Drawn by weight, with replacement."""
        return None

    def split(self, fold: Fold) -> "Source | None":
        """With only that fold's samples, if their positions stay the same between epochs."""
        return None

    def repeated(self, times: int | None) -> "Source":
        """As it must be for a `repeat` after it to reach all its samples."""
        return self

    def prepare_to_shard(self) -> None:
        """It may block. Raises ValueError if it cannot be sharded."""

    # Its samples.

    @property
    def classes(self) -> Mapping[str, list[str]]:
        """For each field that holds a label, the names of the labels."""
        return {} if self.listing is None or self.listing.classes is None else {"label": self.listing.classes}

    @property
    def contents(self) -> Sequence[object]:
        """What tells it from another source of the same length."""
        return [self.show()]

    def orders(self) -> dict[str, Any]:
        """The lists that decide which sample has which position, by a name that lasts."""
        return {}

    def locate(self, identity: Identity) -> tuple[str | None, int]:
        """A sample's file, and its index there. It may block."""
        return None, index_of(identity)

    def reach(self, identity: Identity) -> Reach:
        """What the locations in a sample may name."""
        return Reach.of_table(self.locate(identity)[0] or "")

    def versions(self) -> Sequence[tuple[str, Info]]:
        """The files that it reads by index, as they were when it was made."""
        return ()

    @property
    def live(self) -> bool:
        """It cannot be read again, so a new iteration goes on where the last one stopped."""
        return False

    @property
    def never_replays(self) -> bool:
        """It is live, and a new one gives new items, so a saved position in it means nothing."""
        return False

    def longest_wait(self) -> float:
        """How many seconds a mix of live sources would now wait for its next item, before it takes another's."""
        return math.inf

    # A source that mixes pipelines.

    @property
    def pipelines(self) -> Mapping[int | str, Sequence[Stage]]:
        return {}

    def part(self, name: int | str) -> "Source":
        return source_of(self.pipelines[name])

    def sources(self) -> Sequence["Source"]:
        """Those that read something, at any depth."""
        return [each for stages in self.pipelines.values() for each in source_of(stages).sources()] or [self]

    @property
    def changeable(self) -> bool:
        """A state resumes on it with other sources and weights."""
        return False

    @property
    def weights(self) -> dict[str, float]:
        """Of one that is `changeable`: the share of each of its pipelines."""
        return {}

    def reweighted(self, weights: Mapping[str, float]) -> "Source":
        raise NotImplementedError

    @property
    def continues(self) -> bool:
        """An epoch leaves part of it unread, so the next goes on from there."""
        return False

    def notes(self, planned: PlannedStage) -> dict[str, SourceNote]:
        """What a state holds about its pipelines."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Permutable(Source):
    """A source whose samples, or files, can be read in any order."""

    permuted: bool = False

    @property
    def shuffles(self) -> bool:
        return self.permuted

    def shuffled(self, *, must: bool) -> Self:
        return replace(self, permuted=True)


def source_of(stages: Sequence[Stage]) -> Source:
    return cast(Source, stages[0])


def is_live(stages: Sequence[Stage]) -> bool:
    return any(source.live for source in source_of(stages).sources())


def is_shuffled(stages: Sequence[Stage]) -> bool:
    return source_of(stages).shuffles or any(stage.traits.shuffles for stage in stages)


def makes_batches(stages: Sequence[Stage]) -> bool:
    mixed = source_of(stages).pipelines.values()
    return any(stage.traits.makes_batches for stage in stages) or any(map(makes_batches, mixed))


def length_of(stages: Sequence[Stage], spec: ShardSpec | None) -> Length:
    sharding = max((at for at, stage in enumerate(stages) if stage.traits.shards), default=0) if spec else 0
    if spec and sharding:  # It is not evened out there, but by the ranks' agreement.
        whole = None if spec.even and spec.world > 1 else length_of(stages[: sharding + 1], None)
        length = whole if whole is None or whole == ENDLESS else spec.count(int(whole))
    else:
        length = source_of(stages).own_length(spec and spec._replace(longest=0))
    longest = spec.longest if spec else 0
    for stage in stages[sharding + 1 :]:
        if longest and stage.traits.batching:
            length, longest = longest, 0
        length = stage.length(length)
    return length


def lane_lengths(stages: Sequence[Stage]) -> list[float] | None:
    """How many items each lane gives, if there are lanes and that is known."""
    lanes, longest = (shard.lanes or 0, shard.longest) if (shard := source_of(stages).shard) else (0, 0)
    lengths = [length_of(stages, ShardSpec(lane, lanes, longest=longest)) for lane in range(lanes)]
    return [length for length in lengths if length is not None] if lanes and None not in lengths else None


def show(stages: Sequence[Stage]) -> str:
    shard = source_of(stages).shard
    return " -> ".join([stages[0].show(), *([shard.show()] if shard else []), *(each.show() for each in stages[1:])])


def show_source(name: str, arguments: Sequence[str], permuted: bool = False) -> str:
    return f"{name}({', '.join(arguments)})" + " -> shuffle()" * permuted


def has_set_epoch(data: object) -> bool:
    return callable(getattr(data, "set_epoch", None))


def forward_epoch(data: Any, epoch: int) -> None:
    if has_set_epoch(data):
        data.set_epoch(epoch)
