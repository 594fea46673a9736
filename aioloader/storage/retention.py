"""Which entries a full cache may give up for a new one. No I/O.

Every entry is needed once in each epoch, so the one that has waited longest is the one that is due soonest. To evict
it, as least-recently-used caches do, loses most hits. So an entry stays unless there is a sign that nobody reads it.
"""

from collections import OrderedDict

_USEFUL = 1 / 16  # of the lookups
_REMEMBERED = 1 << 16


class Retention:
    """Times are those of files, in nanoseconds."""

    def __init__(self, started: int) -> None:
        self.started = started
        self._lookups = self._inherited_hits = 0
        self._refusals: OrderedDict[int, tuple[int, int]] = OrderedDict()  # the last two times for each key

    def looked_up(self, last_used: int | None) -> None:
        """None for a miss."""
        self._lookups += 1
        self._inherited_hits += last_used is not None and last_used < self.started

    def refused(self, key: str, now: int) -> None:
        self._refusals[hash(key)] = (self._refusals.pop(hash(key), (0, 0))[1], now)
        if len(self._refusals) > _REMEMBERED:
            self._refusals.popitem(last=False)

    def unused_since(self, key: str) -> int:
        """An entry that was last used before this time may make room for `key`."""
        # A whole epoch lies between one read of a key and its next but one.
        epoch_ago = self._refusals.get(hash(key), (0, 0))[0]
        of_other_data = self._inherited_hits <= _USEFUL * self._lookups
        return max(epoch_ago, self.started if of_other_data else 0)
