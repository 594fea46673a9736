"""What every stage is: an immutable description that can be opened as a stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from aioloader.engine.context import Context
from aioloader.engine.passes import Resharded, parts_of_resharded, renew_resharded, reshard_blocks
from aioloader.engine.stream import Stream
from aioloader.order.cursors import unpack
from aioloader.order.flushing import Flushed
from aioloader.order.sharding import DONE, ShardSpec

ENDLESS = math.inf
Length = float | None  # a count, ENDLESS, or None when it cannot be known before running


class Batching(NamedTuple):
    """A stage makes one item from each `size` of its input."""

    size: int
    drops_last: bool
    stacks: bool  # with the default collate, so the stage before it may begin that work
    whole: bool  # every batch but the last has `size` samples


class Traits(NamedTuple):
    """What a stage does to the items, as far as the plan and other stages must know."""

    one_to_one: bool = False  # it passes each item on by itself, without waiting for later ones
    joins_items: bool = False  # it makes one item from several
    cuts_items: bool = False  # a state may be from when only part of one of its inputs had been delivered
    makes_batches: bool = False
    batching: Batching | None = None
    takes_first: bool = False  # it gives the first items of its input
    shuffles: bool = False
    scatters: bool = False  # it parts samples from their neighbours at random
    shards: bool = False  # it takes this rank's share, in the source's place
    columns: Literal["keeps", "takes", None] = None  # its input may be `Columns`: if its output may, or in any case
    needs_order: bool = False  # `ordered=False` applies only after the last such stage
    holds_blocks: bool = False  # a resume reads part of its delivered input again
    spans_ranks: bool = False  # after a change of world size, it takes old ranks' blocks with this rank's
    calls_function: bool = False  # through `open_map`, so a later stage can spare it the calls
    serial: bool = False  # its function must get the items one at a time, in order


_NO_TRAITS = Traits()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage that maps needs only `open`. One that regroups adds `traits`, `length` and `signature`."""

    name: str

    @property
    def traits(self) -> Traits:
        return _NO_TRAITS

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
        passes_all = self.traits.one_to_one and self.length(1) is not None
        return planned.upstream.remaining(saved, spec) if planned.upstream and passes_all else None

    def carried(self, flushed: Sequence[Any]) -> Any:
        """After a named mix: from the own part of each old rank's flushed dump to that of every new rank's."""
        return None

    def in_worker(self) -> Self:
        """As it is sent to a process of `Loader(workers=)`. Raises ValueError if it cannot move there."""
        return self

    def fuses_with(self, following: "Stage") -> bool:
        """Whether one call can run both."""
        return False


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
    collation: Batching | None  # of the stage that follows it directly, if that stacks
    tables: bool  # its chunks may hold `Columns` and `Record`s, since only a default collate will use them up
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
            context = replace(context, within_bound=None)
            return Resharded(partial(self.stage.open, self), context, saved, continues=self.continues)
        return self.stage.open(self, context, saved)

    def open_upstream(self, context: Context, saved: Any) -> Stream:
        assert self.upstream is not None
        if not ((traits := self.stage.traits).one_to_one or traits.takes_first):
            context = context.for_input(traits.batching.size if traits.batching else math.inf)
        if traits.batching and not traits.batching.whole:  # Its size is the most that it needs, but not the least.
            context = replace(context, within_bound=None)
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
