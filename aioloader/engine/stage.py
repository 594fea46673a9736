"""What every source and stage is: an immutable description that can be opened as a stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from aioloader.engine.context import Context
from aioloader.engine.resharding import Resharded, reshard_blocks
from aioloader.engine.stream import Stream
from aioloader.order.cursors import unpack
from aioloader.order.sharding import DONE, ShardCursor, ShardSpec
from aioloader.ranks.world import Shard

ENDLESS = math.inf
Length = float | None  # a count, ENDLESS, or None when it cannot be known before running


class Collation(NamedTuple):
    """A stage stacks its input with the default collate, so the stage before it may begin that work."""

    size: int
    whole: bool  # every batch but the last has `size` samples


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A new stage needs only `open`, and `length` if it changes the count. The rest tells the plan what it is like."""

    name: str
    shard: Shard | None = None  # only on a pipeline's source

    needs_order: ClassVar[bool] = False  # `ordered=False` applies only after the last such stage
    spans_ranks: ClassVar[bool] = False  # after a change of world size, it takes old ranks' blocks with this rank's
    added_by_loader: ClassVar[bool] = False
    indexed: ClassVar[bool] = False  # a source that has `open_indices`

    def open(self, planned: "PlannedStage", context: Context, saved: Any) -> Stream:
        """Starts at `saved`, a dump of the stream's cursor. Runs on the engine's thread and must not block."""
        raise NotImplementedError

    def length(self, upstream: Length) -> Length:
        return upstream

    def signature(self) -> str:
        """Whatever about this stage gives a saved cursor its meaning."""
        return type(self).__name__

    def signatures(self, planned: "PlannedStage") -> list[str]:
        """What a state holds for it, where that depends on its place in the plan."""
        return [self.signature()]

    def show(self) -> str:
        """For `repr`. It reads no data and shows no secret."""
        return self.signature()

    def layers(self, planned: "PlannedStage") -> int:
        """How many times its dump wraps its upstream's, as [its own part, the rest]."""
        return 0

    def reshard(self, planned: "PlannedStage", dumps: Sequence[Any], spec: ShardSpec) -> Any:
        """From the dumps of all ranks of another world size, where `spec` starts on what none of them has begun."""
        if planned.upstream is None:
            return ShardCursor.reshard(dumps)
        for _ in range(self.layers(planned)):
            dumps = [DONE if dump == DONE else unpack(dump)[1] for dump in dumps]
        saved = planned.reshard_upstream(dumps, spec)
        for _ in range(self.layers(planned)):
            saved = [None, saved]
        return saved

    def in_worker(self) -> Self:
        """As it is sent to a process of `Loader(workers=)`. Raises ValueError if it cannot move there."""
        return replace(self, shard=None)

    @property
    def serial(self) -> bool:
        """Its function must get the items one at a time, in order."""
        return False

    def fuses_with(self, following: "Stage") -> bool:
        """Whether one call can run both."""
        return False

    @property
    def one_to_one(self) -> bool:
        """It passes each item on by itself, without waiting for later ones."""
        return False

    @property
    def splits_items(self) -> bool:
        """It gives several items for one."""
        return False

    @property
    def counts_input(self) -> bool:
        """Its cursor means something else when its input is cut up in another way."""
        return self.needs_order

    @property
    def holds_blocks(self) -> bool:
        """A resume reads part of its delivered input again."""
        return self.counts_input

    @property
    def shuffles_window(self) -> bool:
        return False

    @property
    def makes_batches(self) -> bool:
        return False

    @property
    def batch_size(self) -> int | None:
        return None

    @property
    def collation(self) -> Collation | None:
        return None

    # For sources alone.

    def own_length(self, spec: ShardSpec | None) -> Length:
        """For one rank."""
        length = self.length(None)
        return length if spec is None or length is None else spec.count(int(length))

    def why_no_length(self) -> str:
        return f"its source {self.name!r} is endless, has no length, or skips samples"

    def open_indices(self, context: Context, saved: Any) -> Stream:
        """A stream with the keys and the cursor that `open` would give, which reads no sample."""
        raise NotImplementedError

    def measured(self, length_of: Callable[[Any], int] = len) -> "Stage":
        """The same, having called the user's `__len__` for the last time, since that may be slow."""
        return self

    def shuffled(self, *, must: bool) -> "Stage | None":
        """The same in a new order each epoch, or None if it can only be read from the start."""
        return None

    def interleaved(self, files: int) -> "Stage | None":
        """The same with this many files taking turns, or None if it streams no files."""
        return None

    def warnings(self, later: Sequence["Stage"], lanes: int | None) -> list[str]:
        """What a loader logs when it is made, about this source and the stages that come after it."""
        return []

    def prepare_to_shard(self) -> None:
        """Called by `shard()`, where it may block. Raises ValueError if it cannot be sharded."""

    def set_epoch(self, epoch: int) -> None:
        """On the consumer's thread, before an epoch."""

    def sources(self) -> Sequence["Stage"]:
        return [self]

    @property
    def live(self) -> bool:
        """It cannot be read again, so a new iteration goes on where the last one stopped."""
        return False

    @property
    def never_replays(self) -> bool:
        """It is live, and a new one gives new items, so a saved position in it means nothing."""
        return False


def is_live(stages: Sequence[Stage]) -> bool:
    return any(source.live for source in stages[0].sources())


def length_of(stages: Sequence[Stage], spec: ShardSpec | None) -> Length:
    length = stages[0].own_length(spec)
    for stage in stages[1:]:
        length = stage.length(length)
    return length


def lane_lengths(stages: Sequence[Stage]) -> list[float] | None:
    """How many items each lane gives, if there are lanes and that is known."""
    lanes = stages[0].shard.lanes or 0 if stages[0].shard else 0
    lengths = [length_of(stages, ShardSpec(lane, lanes)) for lane in range(lanes)]
    return [length for length in lengths if length is not None] if lanes and None not in lengths else None


def show(stages: Sequence[Stage]) -> str:
    shard = stages[0].shard
    return " -> ".join([stages[0].show(), *([shard.show()] if shard else []), *(each.show() for each in stages[1:])])


@dataclass(frozen=True, kw_only=True)
class PlannedStage:
    """A stage in its place in one loader's pipeline, as `plan_stages` has decided."""

    stage: Stage
    number: int
    key: float  # tells it from every other stage of the loader, and seeds `rng()`: it is part of the state format
    spacing: float  # from the key before
    upstream: "PlannedStage | None"
    live: bool  # the pipeline's source is
    ordered: bool  # it must give its items in order
    fused: bool  # it runs in one call with the stage before
    collation: Collation | None  # of the stage that follows it directly
    batch_size: int | None  # of the next `batch`, however far on
    counted: bool  # a later cursor counts its items
    passed_on: bool  # each of its items reaches the consumer by itself
    joins_ranks: bool  # after a change of world size, old ranks' blocks join in here
    is_last: bool

    @property
    def stages(self) -> list[Stage]:
        """From the source to this one."""
        return [*(self.upstream.stages if self.upstream else ()), self.stage]

    def open(self, context: Context, saved: Any) -> Stream:
        if isinstance(saved, dict):
            return Resharded(partial(self.stage.open, self), context, saved)
        return self.stage.open(self, context, saved)

    def open_upstream(self, context: Context, saved: Any) -> Stream:
        assert self.upstream is not None
        return self.upstream.open(context, saved)

    def reshard(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = partial(self.stage.reshard, self, spec=spec)
        return reshard_blocks(dumps, spec, own) if self.joins_ranks else own(dumps)

    def reshard_upstream(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        assert self.upstream is not None
        return self.upstream.reshard(dumps, spec)
