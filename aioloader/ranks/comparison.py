"""Ranks and lanes take their shares by position, so they must all have the same samples in the same order."""

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from aioloader.errors import LoaderError, StateError
from aioloader.order.fingerprint import FIRST, Fingerprint, is_reordered, marks_of
from aioloader.ranks.world import Rendezvous

_SAME_ORDER = (
    "Give it one order everywhere, such as by random.Random(epoch). If only augmentations differ, give each sample a "
    "field named 'id'"
)


class Comparison:
    """For one epoch. The first rank to get somewhere leaves what it has in the store, so no rank waits for another."""

    def __init__(self, rendezvous: Rendezvous | None, saved: Mapping[str, Any]) -> None:
        self.saved = dict(saved)  # the first samples of each list that a source's function has made
        self._resumed = set(saved)
        self._rendezvous = rendezvous
        self._first: dict[str, Any] = {}

    def pipelines(self, seed: int | None, stages: list[str], orders: Mapping[str, Sequence[Any]]) -> None:
        """`seed` is None if the shares do not depend on it."""
        if self._rendezvous is None:
            return
        marks = {name: marks_of(samples) for name, samples in orders.items()}
        rank, (their_seed, their_stages, their_marks) = self._exchange("pipeline", [seed, stages, marks])
        ours = f"rank {self._rendezvous.rank}"
        for theirs, own in zip_longest(their_stages, stages, fillvalue="nothing"):
            if theirs != own:
                self._fail(
                    f"rank {rank} has {theirs} where {ours} has {own}. Give every rank the same pipeline, and let all "
                    "of them iterate over each sharded one"
                )
        if their_seed != seed:
            self._fail(
                f"rank {rank} has seed={their_seed} and {ours} has seed={seed}, so their shares would overlap and "
                "leave samples out. Give every rank's Loader the same seed: each sample has its own draws anyway"
            )
        if any(is_reordered(their_marks.get(name, ()), samples) for name, samples in orders.items()):
            self._fail(
                f"rank {rank} and {ours} have the source's samples in different orders, so their shares would overlap. "
                "Sort them, or seed what shuffles or splits them alike on every rank"
            )

    def epochs(self, first: Rendezvous, epoch: int) -> None:
        """Of a shuffled source, when a loader first begins one."""
        rank, theirs = json.loads(first.first("epoch", json.dumps([first.rank, epoch])))
        if theirs != epoch:
            self._fail(
                f"rank {rank} begins with epoch {theirs} and rank {first.rank} with epoch {epoch}, so their shares "
                "would overlap. Call load_state_dict() and set_epoch() on every rank, and look at a batch with peek()"
            )

    def first_samples(self, key: str, name: str, found: Fingerprint, is_list: bool) -> None:
        """Of an iterable, or of a list that a source's function has made, as one lane or rank reads it."""
        own = found.dump(FIRST)
        if is_list and not found.matches(self.saved.setdefault(key, own)) and key in self._resumed:
            raise StateError(
                f"the function {name!r} gives other samples, or another order, than when the state was saved, so some "
                f"would be lost and others repeated. {_SAME_ORDER}"
            )
        if key not in self._first:
            self._first[key] = self._exchange(key, own)[1]
        if not found.matches(self._first[key]):
            self._fail(
                f"each rank and lane reads all of {name!r} and keeps its own share, but it gave them other samples or "
                f"another order, so some would be lost and others repeated. {_SAME_ORDER}. If each rank has its own "
                "data, write shard(rank=0, world_size=1)"
            )

    def _exchange(self, key: str, own: Any) -> tuple[int, Any]:
        """The rank that came first, and what it has."""
        if self._rendezvous is None:
            return 0, own
        rank, theirs = json.loads(self._rendezvous.first(key, json.dumps([self._rendezvous.rank, own])))
        return rank, theirs

    def _fail(self, problem: str) -> None:
        if self._rendezvous is not None:
            self._rendezvous.first("problem", problem)
        raise LoaderError(problem)
