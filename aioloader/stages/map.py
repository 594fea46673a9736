"""`map`, `filter` and `flat_map`, and the fusing of neighbours into one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from aioloader.checks import is_async
from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel.map import ParallelMap
from aioloader.engine.parallel.start import pool_for
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, undelivered
from aioloader.engine.stream import Stream
from aioloader.executors.job import Step
from aioloader.order.cursors import unpack
from aioloader.stages.batch import seating_after
from aioloader.stages.reshape import DropFiltered, Flatten
from aioloader.tensors.stacking import Stacker


@dataclass(frozen=True, kw_only=True)
class Map(Stage):
    fn: Callable[..., Any]
    options: CheckedOptions
    kind: Literal["map", "filter", "flat_map"] = "map"
    list_size: int | None = None

    def length(self, upstream: Length) -> Length:
        if upstream in (0, ENDLESS) or (self.kind == "map" and self.options.policy.errors == "raise"):
            return upstream
        return None

    def signature(self) -> str:
        return self.kind + (f"(batch_size={self.list_size})" if self.list_size else "")

    def step(self, planned: PlannedStage) -> Step:
        return Step(self.name, planned.key, self.fn, self.kind, is_async(self.fn), self.options.setup, self.list_size)

    def replays_lists(self, planned: PlannedStage) -> bool:
        """Whether a resume must rebuild the very same lists, which it can when they do not depend on timing."""
        return self.list_size is not None and planned.ordered and not planned.live

    def layers(self, planned: PlannedStage) -> int:
        return int(self.kind == "flat_map" or self.replays_lists(planned))

    def open_input(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return planned.open_upstream(context, saved)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        fused = _fused_with(planned)
        stages = [each.stage for each in fused if isinstance(each.stage, Map)]
        steps = [stage.step(each) for stage, each in zip(stages, fused, strict=True)]
        pool = pool_for(context, planned.key, steps, [stage.options for stage in stages])
        own = None
        if self.layers(planned):
            own, saved = unpack(saved)
        stream = stages[0].open_input(fused[0], context, saved)
        if self.list_size and self.replays_lists(planned):
            stream = BlockReader(context, stream, self.list_size, own)
        drops = any(stage.kind != "map" for stage in stages)
        seating = None if drops or steps[0].is_async or pool.list_size else seating_after(planned, context)
        stacker = None
        exact = (
            planned.ordered
            and not (planned.live or context.resharded)
            and all(stage.options.policy == FaultPolicy() for stage in stages)
        )
        if seating is not None and seating.size > 1 and exact and self.options.place(is_async=False) == "thread":
            stacker = Stacker(seating.size, context.buffers)
        stream = ParallelMap(
            context, stream, pool, ordered=planned.ordered, live=planned.live, seating=seating, stacker=stacker
        )
        if self.replays_lists(planned):
            return undelivered(stream, finished_in(own))
        if drops:
            stream = DropFiltered(stream, live=planned.live)
        return Flatten(stream, own) if self.kind == "flat_map" else stream


def _fused_with(planned: PlannedStage) -> list[PlannedStage]:
    """The stages that run in one call with this one, which is the last of them."""
    fused = [planned]
    while fused[0].number and _fuses(before := planned.at(fused[0].number - 1), fused[0]):
        fused.insert(0, before)
    return fused


def _fuses(first: PlannedStage, second: PlannedStage) -> bool:
    one, two = first.stage, second.stage
    if not (isinstance(one, Map) and isinstance(two, Map)):
        return False
    steps = (one.step(first), two.step(second))
    return (
        one.kind != "flat_map"
        and not any(step.is_async or step.list_size for step in steps)
        and one.options.place(is_async=False) == two.options.place(is_async=False)
        and one.options.concurrency == two.options.concurrency == "auto"
        # A retry starts from the job's input, which an earlier function may have changed in place.
        and not two.options.policy.retries
        # A thread that is given up takes its resources with it, and the tuner would multiply them.
        and not (one.options.setup or two.options.setup)
    )
