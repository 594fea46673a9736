"""`shuffle`: the source's permutation is the source's own business; this is the window."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar

from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.source import Source, source_of
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, Stream
from aioloader.engine.wrappers import undelivered
from aioloader.errors import log
from aioloader.order.columns import Indices
from aioloader.order.cursors import BlocksDump, unpack
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import Permutation, digest
from aioloader.order.sharding import ShardSpec


def check_comes_first(stages: Sequence[Stage], what: str) -> None:
    if joining := next((stage for stage in stages if stage.traits.joins_items), None):
        earlier = "" if joining.traits.shards else f"To shuffle the samples, write it before {joining.name!r}. "
        raise ValueError(
            f"{what} would change which samples {joining.name!r} puts together. {earlier}To shuffle what that has "
            "made, pass only a window: shuffle(window=100)"
        )


def shuffled_source(stages: Sequence[Stage], *, must: bool) -> Source | None:
    """The source as a `shuffle` after these stages makes it. `must`: that has no window."""
    if must:
        check_comes_first(stages[1:], "shuffle() without a window")
    late = any(stage.traits.joins_items for stage in stages[1:])
    return source_of(stages).with_shuffled_files() if late else source_of(stages).shuffled(must=must)


@dataclass(frozen=True, kw_only=True)
class Window(Stage):
    size: int

    traits: ClassVar[Traits] = Traits(
        shuffles=True, scatters=True, needs_order=True, holds_blocks=True, columns="keeps"
    )

    def signature(self) -> str:
        return f"shuffle(window={self.size})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def remaining(self, planned: PlannedStage, saved: Any, spec: ShardSpec) -> int | None:
        assert planned.upstream is not None
        own, before = unpack(saved)
        start, _, finished, _ = BlocksDump(*own or ())
        unsettled = planned.upstream.remaining(before, spec)
        return None if unsettled is None else unsettled - (Ledger(finished).count - start)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        meter = context.meters.stage(planned.key, self.name)

        def arrange(start: int, block: Chunk) -> Indices:
            nbytes = block.nbytes * max(1, context.lanes)
            if nbytes > context.budget.limit and not meter.warned:
                meter.warned = True
                log.warning(
                    "shuffle(window=%d) holds about %.0f MiB%s, more than memory=%.0f MiB, which does not bound "
                    "it. Use a smaller window, or shuffle before the stage that makes samples large.",
                    *(self.size, nbytes / 2**20, f" in {context.lanes} lanes" * (context.lanes > 1)),
                    context.budget.limit / 2**20,
                )
            started, size = perf_counter(), len(block)
            order = Permutation(size, digest("window", *context.draws, planned.number, start)).whole()
            meter.record(size, perf_counter() - started)
            return order

        upstream = planned.open_upstream(context, before)
        return undelivered(BlockReader(planned, context, upstream, self.size, own, arrange), finished_in(own))
