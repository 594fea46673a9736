"""A fetcher that tells its place with each batch, and can go back to one."""

from dataclasses import replace

from aioloader.dropin.fetcher import Fetcher
from aioloader.dropin.generators import GLOBALS, Snapshot, capture, changed_since, restore
from aioloader.dropin.orders import Loaded, Order, Recipe
from aioloader.dropin.places import Place, is_stateful, own_state


class Reader:
    """In a worker, the global generators are part of the place. In the user's process they are not ours."""

    def __init__(self, fetcher: Fetcher, recipe: Recipe, lane: int | None = None) -> None:
        self._fetcher = fetcher
        self._recipe = recipe
        self._iterable = recipe.iterable
        self._stateful = is_stateful(recipe.dataset)
        self._lane = lane or 0
        self._seeded = None if lane is None else capture(GLOBALS)
        self._place = Place(0)

    def _draws(self) -> Snapshot:
        return {} if self._seeded is None else changed_since(self._seeded)

    def restart(self, epoch: int, place: Place | None) -> None:
        """Begins an epoch, from `place` if that is in it, or after `place` if that is in an earlier one."""
        if place is not None:
            restore(GLOBALS, place.draws)
        if not self._iterable:
            return
        if place is not None:
            place.load_into(self._recipe.dataset)
            self._fetcher.restart(place.read)
            self._place = replace(place, made=place.since)
            for _ in range(place.made - place.since):
                self.load(Order(0, max(0, place.epoch), [None] * self._recipe.batch_size, self._lane))
            if place.epoch == epoch:
                return
        self._place = Place(epoch, self._draws())
        self._fetcher.restart(0)

    def load(self, order: Order) -> Loaded:
        if not self._iterable:
            loaded = self._fetcher.load(order, order.number)
            if self._seeded is not None:
                loaded.place = Place(order.epoch, self._draws())
            return loaded
        # An order's number depends on when other workers ended, so it cannot key the draws.
        loaded = self._fetcher.load(order, self._lane << 32 | self._place.made)
        made = self._place.made + 1
        # Once it has ended, a dataset's state may be that of its next epoch.
        state = own_state(self._recipe.dataset) if self._stateful and not self._fetcher.ended else None
        if state is None:
            self._place = replace(self._place, made=made)
        else:
            self._place = Place(self._place.epoch, self._draws(), state, self._fetcher.read, made, made)
        loaded.place = self._place
        return loaded
