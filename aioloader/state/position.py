"""A loader's position between and within epochs: saving it, loading it, and where the next iteration starts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from aioloader.engine.plan import Plan
from aioloader.engine.source import is_live
from aioloader.engine.stage import Stage
from aioloader.epoch import Epoch
from aioloader.errors import StateError, log
from aioloader.order import fingerprint
from aioloader.order.flushing import flush
from aioloader.order.notes import (
    Notes,
    SourceNote,
    changes,
    check_sources,
    is_reordered,
    rounded,
    with_removed,
    with_weights,
)
from aioloader.order.sharding import DONE
from aioloader.ranks.world import Shard
from aioloader.state.format import VERSION, State, decode, decode_world, ranks_in
from aioloader.state.migrate import migrate
from aioloader.state.setup import EpochSetup, orders_of


class EpochPosition:
    """Each method takes the latest epoch, which holds the position unless a state has been loaded since."""

    def __init__(self, stages: Sequence[Stage], make_plan: Callable[[Sequence[Stage]], Plan], seed: int) -> None:
        self.plan = make_plan(stages)
        self.loaded: State | None = None
        self.chosen: int | None = None  # by `set_epoch`, for the next iteration
        self.setup: EpochSetup | None = None  # of the latest epoch
        self.weights: dict[str, float] | None = None  # by `set_weights`
        self._stages = stages
        self._make_plan = make_plan
        self._seed = seed
        self._live = is_live(stages)

    def plan_for(self, state: State) -> Plan:
        stages = migrate(state, self._stages)
        return (self.plan if stages is self._stages else self._make_plan(stages)).reweighted(state.weights)

    def save(self, latest: Epoch | None) -> State:
        if self.loaded is None and latest is not None and (self.chosen is None or not latest.over):
            assert self.setup is not None
            return self._described(self._reached(latest), self.setup.measured(), self.setup.orders())
        state, _ = self.upcoming(latest)
        plan = self.plan_for(state)
        return state if state.stages else self._described(state, plan, orders_of(plan))

    def _reached(self, latest: Epoch) -> State:
        assert self.setup is not None
        state = replace(latest.start, finished=latest.finished, cursor=latest.dump(), delivered=latest.delivered)
        state = replace(state, longest=self.setup.longest, continues=self.setup.continues)
        return replace(state, first_samples=self.setup.comparison.saved.copy())

    def _described(self, state: State, plan: Plan, orders: dict[str, list[str]]) -> State:
        notes = with_weights(plan.notes(), self.plan.source.weights)
        return replace(state, stages=plan.signature(), sources=with_removed(state.sources, notes), orders=orders)

    def has_weights(self, weights: Mapping[str, float]) -> bool:
        ours = self.weights or self.plan.source.weights
        return all(rounded(share) == rounded(ours[name]) for name, share in weights.items())

    def reweighted(self, weights: dict[str, float], latest: Epoch | None) -> State:
        """The position, as a resume with these weights would make it."""
        if (state := self.loaded) is None:
            assert latest is not None
            state = self._reached(latest) if latest.has_moved else latest.start
        remixed = self._is_remixed(state, self.weights or self.plan.source.weights, weights)
        return replace(self._flushed(state), weights=weights, remixed=remixed)

    def _is_remixed(self, state: State, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
        """Other weights alone keep an epoch's length, unless a flush undoes what a `batch` or `take` has counted."""
        pairs = combinations((stage.traits for stage in self._stages[1:]), 2)
        undoes = any(later.holds_blocks and not (one.one_to_one or one.holds_blocks) for one, later in pairs)
        same_sources = set(filter(old.get, old)) == set(filter(new.get, new))
        return state.remixed or (state.cursor is not None and (undoes or not same_sources))

    def load(self, saved: Mapping[str, Any], latest: Epoch | None) -> None:
        ranks, shard = ranks_in(saved), self.plan.source.shard
        rank = (shard or Shard()).savers.spec().rank
        state = decode(saved, rank if rank in ranks or shard is None else ranks[0])
        plan = self.plan_for(replace(state, weights=None))
        spec, signature, notes = plan.spec(), plan.signature(), plan.notes()
        if state.stages != signature or notes or self._reordered(state, plan):  # A dataset may depend on the epoch.
            plan.set_epoch(state.epoch)
            signature, notes = plan.signature(), plan.notes()
        state.check_fits(self._seed, signature)
        check_sources(state.sources or {}, notes)
        if self._reordered(state, plan):
            raise StateError(
                "the source has its samples in another order than when the state was saved, so some would be lost and "
                "others repeated. Sort them, or seed what shuffles or splits them, and shuffle with shuffle()"
            )
        if same_world := spec is None or state.world == spec.world:
            states = [decode(saved, spec.rank if spec and rank not in ranks else rank)]
        else:
            states = decode_world(saved, state.world or 1, self.following)
        before, set_before = state.sources or {}, states[0].weights
        weights = None if set_before and changes(before, notes) else set_before  # The later decision holds.
        changed = self._report_changes(with_weights(before, set_before), with_weights(notes, weights))
        changed |= any(each.weights != set_before for each in states)
        if changed or (not same_world and plan.source.changeable and not plan.lanes):
            states = list(map(self._flushed, states))
        state = states[0] if same_world else self._resharded(states, plan.reweighted(weights), signature)
        old: Mapping[str, Any] = set_before or {name: SourceNote(*note).weight for name, note in before.items()}
        remixed = self._is_remixed(state, old, weights or plan.source.weights) if changed else state.remixed
        state = replace(state, sources=with_removed(state.sources, notes), remixed=remixed)
        if any(source.never_replays for source in plan.source.sources()):
            state = self._without_replay(state, plan, latest)
        if latest is not None:
            latest.stop()
        self.loaded, self.chosen, self.weights = replace(state, weights=weights), None, weights

    def _reordered(self, state: State, plan: Plan) -> bool:
        orders = plan.source.orders() if state.cursor and (plan.source.continues or not state.finished) else {}
        return any(fingerprint.is_reordered(state.orders.get(name, ()), samples) for name, samples in orders.items())

    def is_loaded(self, latest: Epoch | None) -> bool:
        """Whether a state has been loaded, and no iteration has been asked for a batch since."""
        return self.loaded is not None or (latest is not None and latest.holds_loaded)

    def _report_changes(self, saved: Notes, ours: Notes) -> bool:
        """Whether the mix now gives another order."""
        if not self.plan.source.changeable:
            return False
        found = changes(saved, ours)
        if told := found + ["the sources are in another order, which changes nothing"] * is_reordered(saved, ours):
            log.warning("the mix has changed since the state was saved: %s. Each keeps its place", "; ".join(told))
        return bool(found)

    def _flushed(self, state: State) -> State:
        if state.cursor is not None and not state.finished:
            self.plan.check_can_flush()
        return replace(state, cursor=flush(state.cursor))

    def upcoming(self, latest: Epoch | None) -> tuple[State, bool]:
        """Where the next iteration starts, and whether that is a live stream going on in a new epoch."""
        loaded, chosen = self.loaded, self.chosen
        if loaded is None and latest is not None and latest.holds_loaded and chosen in (None, latest.start.epoch):
            return latest.start, latest.continues_live
        if loaded is not None:
            if chosen == loaded.epoch or (chosen is None and not loaded.finished):
                return loaded, False
        elif latest is not None:
            assert self.setup is not None
            goes_on = self._live or self.plan.source.continues or self.setup.continues
            loaded = replace(latest.start, cursor=latest.dump() if goes_on else None, continues=self.setup.continues)
        else:
            return self._fresh(chosen or 0), False
        if self._live:
            number = loaded.epoch + 1 if chosen is None else chosen
            return self._going_on(loaded, number, loaded.cursor), True
        return self.following(loaded) if chosen in (None, loaded.epoch + 1) else self._fresh(chosen or 0), False

    def following(self, state: State) -> State:
        """The start of the epoch after `state`'s."""
        if state.format == VERSION and (self.plan.source.continues or state.continues):
            return self._going_on(state, state.epoch + 1, self.plan.last.renewed(state.cursor))
        return self._fresh(state.epoch + 1)

    def _going_on(self, before: State, epoch: int, cursor: Any) -> State:
        state = replace(self._fresh(epoch), draws=before.draws, cursor=cursor, sources=before.sources)
        if before.format == VERSION:
            return replace(state, continues=before.continues)
        return replace(state, format=before.format, stages=before.stages, world=before.world)

    def _fresh(self, epoch: int) -> State:
        """Its `stages` are left for `save` to fill in, because they take the dataset's length."""
        spec = self.plan.spec()
        return State(self._seed, [], epoch, epoch, False, None, spec and spec.world, weights=self.weights)

    def _without_replay(self, state: State, plan: Plan, latest: Epoch | None) -> State:
        """What a queue or a `live=True` source gave cannot be read again, so a new one goes on in its place."""
        stored = [each.name for each in plan.source.sources() if not each.never_replays]
        holds_blocks = not (state.finished or plan.ordered) or any(stage.traits.holds_blocks for stage in plan.stages)
        if stored and state.cursor and latest is None and (state.finished or not holds_blocks):
            return state
        if stored and state.cursor and not state.finished:
            raise StateError(
                f"a mix with a queue or a live=True source keeps the place of {', '.join(map(repr, stored))} only in a "
                "new loader with ordered=True, and with no window, pack or flat_map after the mix, since those would "
                "need its samples again. Write such stages before the mix, or give the live source a Loader of its own"
            )
        if latest is not None:  # This loader may hold what it has read ahead.
            latest.stop()
            return replace(self._going_on(latest.start, state.epoch, latest.dump()), finished=state.finished)
        return replace(self._fresh(state.epoch), draws=state.draws + 1, finished=state.finished)

    def _resharded(self, states: list[State], plan: Plan, signature: list[str]) -> State:
        for state in states:
            state.check_fits(self._seed, signature)
        goes_on, plan = self._live or plan.source.continues, plan.measured()
        dumps = [DONE if state.finished and not goes_on else state.cursor for state in states]
        longest = next((state.longest for state in states if state.longest is not None), None)
        if (
            plan.lanes and longest is not None and plan.length() is not None
        ):  # Lanes keep their lengths, which "auto" may have evened.
            plan = plan.evened(longest=longest)
        spec = plan.spec()
        assert spec is not None
        cursor = plan.last.reshard(dumps, spec) if any(dumps) else None
        finished = all(each.finished for each in states)
        delivered = sum(each.delivered for each in states) // spec.world
        state = replace(states[0], cursor=cursor, finished=finished, world=spec.world, redealt=cursor is not None)
        return replace(state, delivered=delivered, longest=longest, remixed=any(each.remixed for each in states))
