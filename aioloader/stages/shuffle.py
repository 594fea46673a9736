"""`shuffle`: the source's permutation is the source's own business; this is the window."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar

from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Chunk, Stream
from aioloader.engine.wrappers import undelivered
from aioloader.log import log
from aioloader.order.cursors import unpack
from aioloader.order.permutation import Permutation, digest


@dataclass(frozen=True, kw_only=True)
class Window(Stage):
    size: int

    needs_order: ClassVar[bool] = True
    precedes_shard: ClassVar[bool] = True
    shuffles_window: ClassVar[bool] = True

    def signature(self) -> str:
        return f"shuffle(window={self.size})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        meter = context.meters.stage(planned.key, self.name)

        def arrange(start: int, block: Chunk) -> Sequence[int]:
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
            order = Permutation(size, digest("window", *context.draws, planned.number, start)).slice(0, size)
            meter.record(size, perf_counter() - started)
            return order

        upstream = planned.open_upstream(context, before)
        return undelivered(BlockReader(planned, context, upstream, self.size, own, arrange), finished_in(own))
