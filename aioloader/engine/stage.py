"""What every source and stage is: an immutable description that can be opened as a stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aioloader.engine.context import Context
from aioloader.engine.passes import Resharded, parts_of_resharded, renew_resharded, reshard_blocks
from aioloader.engine.stream import Stream
from aioloader.order.cursors import unpack
from aioloader.order.flushing import Flushed
from aioloader.order.identity import Identity, index_of
from aioloader.order.notes import SourceNote
from aioloader.order.permutation import Fold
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
    precedes_shard: ClassVar[bool] = False  # `shard` may be written after it
    limits_count: ClassVar[bool] = False  # it ends after so many items, whichever they are
    joins_items: ClassVar[bool] = False  # it makes one item from several
    indexed: ClassVar[bool] = False  # a source that has `open_indices`
    calls_function: ClassVar[bool] = False  # through `open_map`, so a later stage can spare it the calls

    def open(self, planned: "PlannedStage", context: Context, saved: Any) -> Stream:
        """Starts at `saved`, a dump of the stream's cursor. Runs on the engine's thread and must not block."""
        raise NotImplementedError

    def length(self, upstream: Length) -> Length:
        return upstream

    def without_skips(self) -> Self:
        """As it would be with errors="raise", to estimate a length."""
        return self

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
        own = None
        for _ in range(self.layers(planned)):
            own = self.carried([unpack(dump)[0] for dump in dumps if dump != DONE]) if planned.changeable else None
            dumps = [DONE if dump == DONE else unpack(dump)[1] for dump in dumps]
        saved = planned.reshard_upstream(dumps, spec)
        for _ in range(self.layers(planned)):
            saved = [own, saved]
        return saved

    def renewed(self, planned: "PlannedStage", saved: Any) -> Any:
        """After a mix that `continues`: from its dump in one epoch, to where the next epoch starts."""

        def inside(dump: Any, layers: int) -> Any:
            if dump is None or planned.upstream is None:
                return dump
            return [dump[0], inside(dump[1], layers - 1), *dump[2:]] if layers else planned.upstream.renewed(dump)

        return inside(saved, self.layers(planned))

    def remaining(self, planned: "PlannedStage", saved: Any, spec: ShardSpec) -> int | None:
        """How many items it gives from `saved` on, where that can be told."""
        passes_all = self.one_to_one and self.length(1) is not None
        return planned.upstream.remaining(saved, spec) if planned.upstream and passes_all else None

    def carried(self, flushed: Sequence[Any]) -> Any:
        """After a named mix: from the own part of each old rank's flushed dump to that of every new rank's."""
        return None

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
    def cuts_items(self) -> bool:
        """A state may be from when only part of one of its inputs had been delivered."""
        return self.splits_items

    @property
    def counts_input(self) -> bool:
        """Its cursor means something else when its input is cut up in another way."""
        return self.needs_order

    @property
    def holds_blocks(self) -> bool:
        """A resume reads part of its delivered input again."""
        return self.counts_input

    @property
    def shuffles(self) -> bool:
        return False

    @property
    def drops_last(self) -> bool:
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

    def measured(self) -> "Stage":
        """The same, having called the user's `__len__` for the last time, since that may be slow."""
        return self

    def shuffled(self, *, must: bool) -> "Stage | None":
        """The same in a new order each epoch, or None if it can only be read from the start."""
        return None

    def weighted(self, weights: NDArray[np.float64]) -> "Stage | None":
        """The same, drawn by weight with replacement, or None if it has no index."""
        return None

    def split(self, fold: Fold) -> "Stage | None":
        """The same with only that fold's samples, or None if their positions may change between epochs."""
        return None

    def locate(self, identity: Identity) -> tuple[str | None, int]:
        """The file of one of its own samples, and its index there. It may block."""
        return None, index_of(identity)

    def part(self, name: int | str) -> "Stage":
        """The source of one of the pipelines that it mixes."""
        raise NotImplementedError

    @property
    def contents(self) -> Sequence[object]:
        """What tells it from another source of the same length."""
        return [self.show()]

    @property
    def changeable(self) -> bool:
        """A state resumes on it with other sources and weights."""
        return False

    def notes(self, planned: "PlannedStage") -> dict[str, SourceNote]:
        """What a state holds about the pipelines that it mixes."""
        return {}

    def patience(self) -> float:
        """How many seconds a mix of live sources would now wait for its next item, before it takes another's."""
        return math.inf

    def interleaved(self, files: int) -> "Stage | None":
        """The same with this many files taking turns, or None if it streams no files."""
        return None

    def with_shuffled_files(self) -> "Stage | None":
        """The same with its files in a new order each epoch, one after another, or None if it streams no files."""
        return None

    def repeated(self, times: int | None) -> "Stage":
        """As it must be for a `repeat` after it to reach all its samples."""
        return self

    @property
    def continues(self) -> bool:
        """An epoch leaves part of it unread, so the next goes on from there."""
        return False

    def orders(self) -> dict[str, Any]:
        """The lists that decide which sample has which position, by a name that lasts."""
        return {}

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
    length, longest = stages[0].own_length(spec and spec._replace(longest=0)), spec.longest if spec else 0
    for stage in stages[1:]:
        if longest and stage.batch_size:
            length, longest = longest, 0
        length = stage.length(length)
    return length


def lane_lengths(stages: Sequence[Stage]) -> list[float] | None:
    """How many items each lane gives, if there are lanes and that is known."""
    lanes, longest = (shard.lanes or 0, shard.longest) if (shard := stages[0].shard) else (0, 0)
    lengths = [length_of(stages, ShardSpec(lane, lanes, longest=longest)) for lane in range(lanes)]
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
    continues: bool  # the next epoch goes on from its last dump
    evens: bool  # it is the first `batch` of the loader's own stages, which evens the ranks under "auto"
    ordered: bool  # it must give its items in order
    fused: bool  # it runs in one call with the stage before
    collation: Collation | None  # of the stage that follows it directly
    batch_size: int | None  # of the next `batch`, however far on
    counted: bool  # a later cursor counts its items
    passed_on: bool  # each of its items reaches the consumer by itself
    mixed: bool  # it is in one of the pipelines of a mix
    joins_ranks: bool  # after a change of world size, old ranks' blocks join in here
    is_last: bool
    changeable: bool  # the loader's source is, so cursors consume
    draw_key: int | None  # in a named source, whose `key` depends on the others: it seeds `rng()` instead

    @property
    def stages(self) -> list[Stage]:
        """From the source to this one."""
        return [*(self.upstream.stages if self.upstream else ()), self.stage]

    @property
    def draws_by(self) -> float:
        return self.key if self.draw_key is None else self.draw_key

    def flushed(self, saved: Any) -> Flushed | None:
        return Flushed.of(saved) if self.changeable else None

    def open(self, context: Context, saved: Any) -> Stream:
        if isinstance(saved, dict):
            return Resharded(partial(self.stage.open, self), context, saved, continues=self.continues)
        return self.stage.open(self, context, saved)

    def open_upstream(self, context: Context, saved: Any) -> Stream:
        assert self.upstream is not None
        return self.upstream.open(context, saved)

    def renewed(self, saved: Any) -> Any:
        if isinstance(saved, dict):
            return renew_resharded(saved, self.renewed)
        return saved and self.stage.renewed(self, saved)

    def remaining(self, saved: Any, spec: ShardSpec) -> int | None:
        parts = parts_of_resharded(saved, spec) if isinstance(saved, dict) else [(saved, spec)]
        counts = [self.stage.remaining(self, *part) for part in parts]
        return None if None in counts else sum(count or 0 for count in counts)

    def reshard(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = partial(self.stage.reshard, self, spec=spec)
        return reshard_blocks(dumps, spec, own) if self.joins_ranks else own(dumps)

    def reshard_upstream(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        assert self.upstream is not None
        return self.upstream.reshard(dumps, spec)
