"""`map`, `filter` and `flat_map`, and the fusing of neighbours into one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from aioloader.engine.context import Context
from aioloader.engine.faults import Policy
from aioloader.engine.station import Station
from aioloader.engine.stream import Stream
from aioloader.executors.job import Step
from aioloader.order.cursors import unpack
from aioloader.stages.base import ENDLESS, Length, Site, Stage, undelivered
from aioloader.stages.batch import seating_after
from aioloader.stages.blocks import BlockReader, finished_in
from aioloader.stages.options import Running, is_async
from aioloader.stages.reshape import Sieve, Spread
from aioloader.stages.staffing import team_for
from aioloader.tensors.stacking import Stacker


@dataclass(frozen=True, kw_only=True)
class Apply(Stage):
    fn: Callable[..., Any]
    running: Running
    kind: Literal["map", "filter", "flat_map"] = "map"
    list_size: int | None = None

    def length(self, upstream: Length) -> Length:
        if upstream in (0, ENDLESS) or (self.kind == "map" and self.running.policy.errors == "raise"):
            return upstream
        return None

    def signature(self) -> str:
        return self.kind + (f"(batch_size={self.list_size})" if self.list_size else "")

    def step(self, site: Site) -> Step:
        return Step(self.name, site.key, self.fn, self.kind, is_async(self.fn), self.running.setup, self.list_size)

    def replays_lists(self, site: Site) -> bool:
        """Whether a resume must rebuild the very same lists, which it can when they do not depend on timing."""
        return self.list_size is not None and site.ordered and not site.live

    def layers(self, site: Site) -> int:
        return int(self.kind == "flat_map" or self.replays_lists(site))

    def open_input(self, site: Site, context: Context, saved: Any) -> Stream:
        return site.open_upstream(context, saved)

    def open(self, site: Site, context: Context, saved: Any) -> Stream:
        sites = _fused_with(site)
        stages = [each.stage for each in sites if isinstance(each.stage, Apply)]
        steps = [stage.step(each) for stage, each in zip(stages, sites, strict=True)]
        team = team_for(context, site.key, steps, [stage.running for stage in stages])
        own = None
        if self.layers(site):
            own, saved = unpack(saved)
        stream = stages[0].open_input(sites[0], context, saved)
        if self.list_size and self.replays_lists(site):
            stream = BlockReader(context, stream, self.list_size, own)
        drops = any(stage.kind != "map" for stage in stages)
        seating = None if drops or steps[0].is_async or team.list_size else seating_after(site, context)
        stacker = None
        exact = (
            site.ordered
            and not (site.live or context.inherits)
            and all(stage.running.policy == Policy() for stage in stages)
        )
        if seating is not None and seating.size > 1 and exact and self.running.place(is_async=False) == "thread":
            stacker = Stacker(seating.size, context.pool)
        stream = Station(context, stream, team, ordered=site.ordered, live=site.live, seating=seating, stacker=stacker)
        if self.replays_lists(site):
            return undelivered(stream, finished_in(own))
        if drops:
            stream = Sieve(stream, live=site.live)
        return Spread(stream, own) if self.kind == "flat_map" else stream


def _fused_with(site: Site) -> list[Site]:
    """The stages that run in one call with this one, which is the last of them."""
    sites = [site]
    while sites[0].number and _fuses(before := site.at(sites[0].number - 1), sites[0]):
        sites.insert(0, before)
    return sites


def _fuses(first: Site, second: Site) -> bool:
    one, two = first.stage, second.stage
    if not (isinstance(one, Apply) and isinstance(two, Apply)):
        return False
    steps = (one.step(first), two.step(second))
    return (
        one.kind != "flat_map"
        and not any(step.is_async or step.list_size for step in steps)
        and one.running.place(is_async=False) == two.running.place(is_async=False)
        and one.running.concurrency == two.running.concurrency == "auto"
        # A retry starts from the job's input, which an earlier function may have changed in place.
        and not two.running.policy.retries
        # A thread that is given up takes its resources with it, and the tuner would multiply them.
        and not (one.running.setup or two.running.setup)
    )
