"""A fetcher that tells its place with each batch, and can go back to one."""

from dataclasses import replace

from aioloader.dropin.fetcher import Fetcher
from aioloader.dropin.generators import GLOBALS, Snapshot, capture, changed_since, restore
from aioloader.dropin.orders import BatchRequest, BatchResult, Recipe
from aioloader.dropin.places import Place, is_due, own_state
from aioloader.order.stateful import has_exact_state, is_stateful


class Reader:
    """In a worker, the global generators are part of the place. In the user's process they are not ours."""

    def __init__(self, fetcher: Fetcher, recipe: Recipe, lane: int | None = None) -> None:
        self._fetcher = fetcher
        self._recipe = recipe
        self._iterable = recipe.iterable
        self._stateful = has_exact_state(recipe.dataset)
        self._lane = lane or 0
        self._seeded = None if lane is None else capture(GLOBALS)
        self._opening: Snapshot = {}
        self.place = Place(0)

    def _draws(self) -> Snapshot:
        return {} if self._seeded is None else changed_since(self._seeded)

    def restart(self, epoch: int, place: Place | None) -> None:
        """Begins an epoch, from `place` if that is in it, or after `place` if that is in an earlier one."""
        if not self._iterable:
            if place is not None:
                restore(GLOBALS, place.draws)
                place.load_into(self._recipe.dataset)
            return
        if place is not None:
            self._replay(place := place.usable_for(self._recipe.dataset))
            if place.epoch == epoch:
                ended_at = self._fetcher.read if self._fetcher.iterator is None else None
                place.check_replay(self._fetcher.fingerprint, ended_at, strict=self._recipe.strict)
                return
        self._opening = self._draws()
        self.place = Place(epoch, self._opening)
        self._fetcher.restart(self.place)
        # A generator has not started, so the dataset's state may still be that of its last epoch.
        if is_stateful(self._fetcher.iterator):
            self._take_states()

    def _replay(self, place: Place) -> None:
        # An iterator may have shuffled as it was made, with a state that tells only how far it has come since.
        self._opening = place.opening if place.iterator_state else place.draws
        restore(GLOBALS, self._opening)
        self._fetcher.restart(place)
        if place.iterator_state:
            restore(GLOBALS, place.draws)
        self.place = replace(place, made=place.since)
        for _ in range(place.made - place.since):
            self.load(BatchRequest(0, max(0, place.epoch), [None] * self._recipe.batch_size, self._lane))

    def _take_states(self) -> None:
        if place := self.place.with_states(self._recipe.dataset, self._fetcher.iterator):
            self.place = replace(place, draws=self._draws(), opening=self._opening if place.iterator_state else {})

    def load(self, order: BatchRequest) -> BatchResult:
        fetcher = self._fetcher
        if not self._iterable:
            loaded = fetcher.load(order, order.number)
            if self._seeded is not None:
                state = own_state(self._recipe.dataset) if self._stateful else None
                loaded.place = Place(order.epoch, self._draws(), state)
            return loaded
        place, due = self.place, fetcher.fingerprint.due
        # An order's number depends on when other workers ended, so it cannot key the draws.
        loaded = fetcher.load(order, self._lane << 32 | place.made)
        grew = fetcher.fingerprint.due != due and not place.has_state
        fingerprint = fetcher.fingerprint.dump(fetcher.read) if grew else place.fingerprint
        self.place = replace(place, made=place.made + 1, reached=fetcher.read, fingerprint=fingerprint)
        # Once it has ended, a dataset's state may be that of its next epoch.
        stateful = self._stateful or place.has_state
        if stateful and fetcher.iterator is not None and is_due(self.place.made, self._recipe.snapshot_every):
            self._take_states()
        loaded.place = self.place
        return loaded
