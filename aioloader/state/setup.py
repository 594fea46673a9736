"""What must be found out before an epoch's stages open: its length, and whether the ranks agree."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, TypeVar

from aioloader.engine.context import Context
from aioloader.engine.plan import Plan
from aioloader.engine.source import source_of
from aioloader.engine.stage import ENDLESS, Stage
from aioloader.engine.stream import Stream
from aioloader.observe.progress import ProgressBar
from aioloader.order.fingerprint import marks_of
from aioloader.order.notes import rounded
from aioloader.ranks.peers import Comparison
from aioloader.ranks.world import Rendezvous
from aioloader.state.format import VERSION, State

T = TypeVar("T")


def once(make: Callable[[], T]) -> Callable[[], T]:
    lock, cached = threading.RLock(), cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get


def orders_of(plan: Plan) -> dict[str, list[str]]:
    return {name: marks_of(samples) for name, samples in plan.source.orders().items()}


class Meetings(NamedTuple):
    """Where the ranks of a process group meet: for this epoch, and whatever its number if it is the loader's first."""

    epoch: Rendezvous | None = None
    first: Rendezvous | None = None

    @classmethod
    def of(cls, stages: Sequence[Stage], epoch: int, *, is_first: bool) -> "Meetings":
        """The ranks' loaders are matched by what they have in common even if their seeds or their data differ."""
        source = source_of(stages)
        if (shard := source.shard) is None:
            return cls()
        later = [(each.name, each.signature()) for each in stages[1:]]
        shape = type(source).__name__, source.shuffles, later, shard.even, shard.timeout
        return cls(shard.rendezvous(shape, epoch), shard.rendezvous(shape) if is_first else None)


class EpochSetup:
    """It may call the user's `__len__`, so a thread does it."""

    def __init__(
        self, plan: Plan, start: State, meetings: Meetings | None, *, exact: bool, within: bool = False
    ) -> None:
        """`exact`: a trainer evaluates with it. A peek has no `meetings`, since the other ranks may not peek."""
        rendezvous, self._first = meetings or Meetings()
        self.measured = once(plan.measured)
        self.orders = once(lambda: orders_of(self.measured()))
        self.comparison = Comparison(rendezvous, start.first_samples)
        self.longest = start.longest
        self.continues = start.continues
        self._start = start
        self._rendezvous = rendezvous
        self._exact = exact
        self._peeks = meetings is None
        self._within = within  # its epoch is running already, so the workers keep the data that they began it with

    def check_ranks(self) -> None:
        """Raises now what `open` would, if the ranks could not end together."""
        if not self._peeks:
            self._evened(self.measured())

    async def open(self, bar: ProgressBar | None, context: Context) -> Stream:
        if not self._within:
            outdated = context.engine.copies.outdated
            for key in await context.in_thread(outdated, "comparing the data with the workers' copy"):
                context.engine.discard(key)
        plan, agrees = await context.in_thread(partial(self._prepare, bar), "in the source's __len__")
        context = replace(context, spec=plan.spec(), rendezvous=self._rendezvous if agrees else None)
        context = replace(context, compare=lambda found: self.comparison.first_samples(*found))
        context = replace(context, keep_places=self._keep_places)
        return plan.last.open(context, self._start.cursor)

    def _keep_places(self) -> bool:
        self.continues = True
        return True

    def _prepare(self, bar: ProgressBar | None) -> tuple[Plan, bool]:
        plan, start = self.measured(), self._start
        self.orders()  # before any stage can change a sample
        shuffled = any(source.shuffles for source in plan.source.sources())
        stages, shard = plan.signature(), plan.source.shard
        if start.weights and shard and shard.even:
            stages.append(f"set_weights({ {name: rounded(share) for name, share in start.weights.items()} })")
        self.comparison.pipelines(start.seed if shuffled else None, stages, plan.source.orders())
        if shuffled and self._first is not None:
            self.comparison.epochs(self._first, start.epoch)
        plan, agrees = self._evened(plan)
        if bar is not None and (length := plan.without_skips().length()) is not None and length != ENDLESS:
            bar.set_total(int(length), exact=plan.length() is not None)
        return plan, agrees

    def _evened(self, plan: Plan) -> tuple[Plan, bool]:
        """With "auto" decided, and whether the ranks must agree on the last step as they go."""
        start, shard, spec = self._start, plan.source.shard, plan.spec()
        if shard is None or spec is None:
            return plan, False
        redealt, batched = start.redealt and not shard.lanes, any(stage.traits.batching for stage in plan.stages)
        if redealt and batched and shard.even == "auto" and plan.last.remaining(start.cursor, spec) is not None:
            return plan.with_shard(replace(shard, even=None)), False  # Its state has the sizes of the last batches.
        disturbed, exact = redealt or start.remixed, self._exact or (self._peeks and shard.even == "auto")
        plan = plan.evened(disturbed=disturbed, exact=exact, longest=start.longest if start.cursor else None)
        length, spec = plan.length(), plan.spec()
        assert spec is not None
        self.longest = spec.longest if shard.lanes else None
        if spec.even is None or spec.world == 1 or length == ENDLESS:
            return plan, False
        unknown = (
            length is None or start.remixed or (redealt and any(stage.traits.holds_blocks for stage in plan.stages))
        )
        if unknown and self._rendezvous is None and not self._peeks and start.format == VERSION:
            raise ValueError(
                "the ranks must agree on their last step, because the length of the epoch is not known beforehand, and "
                "they can do so only as the ranks of torch.distributed or of shard(group=). Call init_process_group() "
                "first, or pass shard(even=None) for ranks that need not take the same number of steps"
            )
        return plan, unknown or redealt
