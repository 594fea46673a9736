"""A loader's position between and within epochs: saving it, loading it, and where the next iteration starts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from aioloader.engine.plan import Plan
from aioloader.engine.stage import is_live
from aioloader.iteration import Epoch
from aioloader.log import log
from aioloader.order.flushing import flush
from aioloader.order.notes import Notes, changes, check_sources, is_reordered, with_removed
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.order.state import State, decode, decode_world, ranks_in
from aioloader.ranks.world import own_rank


class EpochPosition:
    """Each method takes the latest epoch, which holds the position unless a state has been loaded since."""

    def __init__(self, plan: Plan, seed: int) -> None:
        self.loaded: State | None = None
        self.chosen: int | None = None  # by `set_epoch`, for the next iteration
        self.measured: Callable[[], Plan] = plan.measured  # the plan with the lengths that the latest epoch has
        self._plan = plan
        self._seed = seed
        self._live = is_live(plan.stages)

    def save(self, latest: Epoch | None) -> State:
        if self.loaded is None and latest is not None and (self.chosen is None or not latest.over):
            state = replace(latest.start, finished=latest.finished, cursor=latest.dump(), delivered=latest.delivered)
            return _described(state, self.measured())
        state, _ = self.upcoming(latest)
        return state if state.stages else _described(state, self._plan)

    def load(self, saved: Mapping[str, Any], latest: Epoch | None) -> None:
        spec, ranks = self._plan.spec(), ranks_in(saved)
        rank = spec.rank if spec else own_rank()
        state = decode(saved, rank if rank in ranks or spec is None else ranks[0])
        signature, notes = self._plan.signature(), self._plan.notes()
        if state.stages != signature or notes:  # A dataset's length may depend on the epoch.
            self._plan.set_epoch(state.epoch)
            signature, notes = self._plan.signature(), self._plan.notes()
        state.check_fits(self._seed, signature)
        check_sources(state.sources or {}, notes)
        changed = self._report_changes(state.sources or {}, notes)
        if spec is None or state.world == spec.world:
            state = decode(saved, rank)
            state = self._flushed(state) if changed else state
        else:
            states = decode_world(saved, state.world or 1)
            if changed or (self._plan.source.changeable and not self._plan.lanes):
                states = list(map(self._flushed, states))
            state = self._resharded(states, spec, signature)
        remixed = state.remixed or (changed and state.cursor is not None)
        state = replace(state, sources=with_removed(state.sources, notes), remixed=remixed)
        if latest is not None:
            latest.stop()
        if any(source.never_replays for source in self._plan.source.sources()):
            state = self._without_replay(state, latest)
        self.loaded, self.chosen = state, None

    def is_loaded(self, latest: Epoch | None) -> bool:
        """Whether a state has been loaded, and no iteration has been asked for a batch since."""
        return self.loaded is not None or (latest is not None and latest.holds_loaded)

    def _report_changes(self, saved: Notes, ours: Notes) -> bool:
        """Whether the mix now gives another order."""
        if not self._plan.source.changeable:
            return False
        found = changes(saved, ours)
        if told := found + ["the sources are in another order, which changes nothing"] * is_reordered(saved, ours):
            log.warning("the mix has changed since the state was saved: %s. Each keeps its place", "; ".join(told))
        return bool(found)

    def _flushed(self, state: State) -> State:
        if state.cursor is not None and not state.finished:
            self._plan.check_can_flush()
        return replace(state, cursor=flush(state.cursor))

    def upcoming(self, latest: Epoch | None) -> tuple[State, bool]:
        """Where the next iteration starts, and whether that is a live stream going on in a new epoch."""
        loaded, chosen = self.loaded, self.chosen
        if loaded is None and latest is not None and latest.holds_loaded and chosen in (None, latest.start.epoch):
            return latest.start, latest.continues_live
        if loaded is not None:
            if chosen == loaded.epoch or (chosen is None and not loaded.finished):
                return loaded, False
            number, draws, cursor = loaded.epoch, loaded.draws, loaded.cursor
        elif latest is not None:
            number, draws, cursor = latest.start.epoch, latest.start.draws, latest.dump() if self._live else None
        else:
            return self.fresh(chosen or 0), False
        number = number + 1 if chosen is None else chosen
        return (self._state(number, draws, cursor), True) if self._live else (self.fresh(number), False)

    def fresh(self, epoch: int) -> State:
        return self._state(epoch, epoch, None)

    def _state(self, epoch: int, draws: int, cursor: Any, finished: bool = False) -> State:
        """Its `stages` are left for `save` to fill in, because they take the dataset's length."""
        spec = self._plan.spec()
        return State(self._seed, [], epoch, draws, finished, cursor, spec and spec.world)

    def _without_replay(self, state: State, latest: Epoch | None) -> State:
        """What a queue or a `live=True` source gave cannot be read again, so only the epoch is restored."""
        if latest is not None:  # This loader may hold what it has read ahead.
            return self._state(state.epoch, latest.start.draws, latest.dump(), state.finished)
        if state.cursor and (others := [each.name for each in self._plan.source.sources() if not each.never_replays]):
            log.warning(
                "a mix with a queue or a live=True source cannot resume in mid-epoch, so %s will start again and "
                "repeat samples. To keep their place, give them a Loader of their own",
                ", ".join(map(repr, others)),
            )
        return self._state(state.epoch, state.draws + 1, None, state.finished)

    def _resharded(self, states: list[State], spec: ShardSpec, signature: list[str]) -> State:
        for state in states:
            state.check_fits(self._seed, signature)
        dumps = [DONE if state.finished and not self._live else state.cursor for state in states]
        cursor = self._plan.last.reshard(dumps, spec) if any(dumps) else None
        finished = all(each.finished for each in states)
        delivered = sum(each.delivered for each in states) // spec.world
        state = replace(states[0], cursor=cursor, finished=finished, world=spec.world, redealt=cursor is not None)
        return replace(state, delivered=delivered, remixed=any(each.remixed for each in states))


def _described(state: State, plan: Plan) -> State:
    return replace(state, stages=plan.signature(), sources=with_removed(state.sources, plan.notes()))
