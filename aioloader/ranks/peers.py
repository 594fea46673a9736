"""What ranks tell each other: how far each has got, and whether they have the same samples."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from aioloader.errors import LoaderError, StateError
from aioloader.order.fingerprint import FIRST, Fingerprint, is_reordered, marks_of
from aioloader.ranks.world import POLL, Rendezvous, attempt

# From how far each rank has got to how many steps all will take.


class Status(NamedTuple):
    count: int = 0  # type: ignore[assignment]  # steps that it has data for so far
    ended: bool = False  # and it has no more
    gone: bool = False  # it says nothing further: it knows the last step, or has left early
    heartbeat: int = 0  # changes while its process lives
    attempt: str = ""  # torchrun keeps the store when it restarts the ranks

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, data: bytes) -> "Status":
        return cls(*json.loads(data))


class Verdict(NamedTuple):
    sure: int  # every rank will take at least this many steps
    last: bool  # and no more


def verdict(statuses: Sequence[Status], even: Literal["pad", "drop"]) -> Verdict:
    """Once given, a verdict holds: later statuses can only raise `sure`, and not after `last`."""
    if even == "pad":
        return Verdict(max(each.count for each in statuses), all(each.ended for each in statuses))
    least = min(each.count for each in statuses)
    return Verdict(least, any(each.ended and each.count == least for each in statuses))


def awaited(statuses: Sequence[Status], even: Literal["pad", "drop"]) -> list[int]:
    """The ranks whose next status could take the verdict further."""
    sure = verdict(statuses, even).sure
    return [rank for rank, each in enumerate(statuses) if not each.ended and (even == "pad" or each.count == sure)]


# A thread that tells the other ranks how far this one has got, and listens to them when that matters.

_HEARTBEAT = 1.0
_SLOWEST_POLL = 0.05


class Peers:
    """The engine writes `own` and `waiting`, and reads `verdict`, `error` and `over`. `changed` is for any thread."""

    def __init__(self, rendezvous: Rendezvous, even: Literal["pad", "drop"], count: int, changed: Callable[[], None]):
        self.own = Status(count, attempt=attempt())
        self.verdict = Verdict(0, False)
        self.error: LoaderError | None = None
        self.waiting = False
        self.awaited: list[int] = []
        self.over = False
        self._rendezvous = rendezvous
        self._even = even
        self._changed = changed
        self._statuses = [Status()] * rendezvous.world
        self._seen: dict[int, bytes] = {}
        self._heard_at = [time.monotonic()] * rendezvous.world
        self._posted: Status | None = None
        self._woken = threading.Event()
        self._stopped = False

    def report(self, count: int, *, ended: bool = False) -> None:
        self.own = self.own._replace(count=count, ended=ended)
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def run(self) -> None:
        try:
            self._exchange()
        except LoaderError as error:
            self.error = error
        except Exception as error:
            if not self.verdict.last:
                self.error = LoaderError(f"the store of torch.distributed failed, so a rank has probably died: {error}")
        finally:
            if self._posted is not None and not self._posted.gone:
                with suppress(Exception):
                    self._post(gone=True)
            self.over = True
            self._changed()

    def _exchange(self) -> None:
        pause = POLL
        while not self._stopped:
            self._woken.clear()
            own = self._post(gone=False)
            # To pad, a rank needs no other's status until its own data has ended.
            if listens := own.ended or self._even == "drop":
                self._statuses[self._rendezvous.rank] = own
                self._listen([rank for rank in awaited(self._statuses, self._even) if rank != self._rendezvous.rank])
                before, self.verdict = self.verdict, verdict(self._statuses, self._even)
                if self.verdict != before:
                    pause = POLL
                    self._changed()
                if self.verdict.last:
                    return self._finish()
                self.awaited = [rank for rank in awaited(self._statuses, self._even) if rank != self._rendezvous.rank]
                self._check(self.awaited if self.waiting and self.verdict == before else [])
            time.sleep(POLL)
            if self._woken.wait(pause if listens and (own.ended or own.count > self.verdict.sure) else _HEARTBEAT):
                pause = POLL
            else:
                pause = min(1.2 * pause, _SLOWEST_POLL)

    def _post(self, *, gone: bool) -> Status:
        period = min(_HEARTBEAT, (self._rendezvous.timeout or 9) / 4)
        own = self.own._replace(gone=gone, heartbeat=int(time.monotonic() / period))
        if own != self._posted:
            self._rendezvous.store.set(self._rendezvous.key(self._rendezvous.rank), own.encode())
            self._posted = own
        return own

    def _listen(self, ranks: list[int]) -> None:
        for rank, data in self._rendezvous.read(ranks).items():
            if data != self._seen.get(rank):
                status = Status.decode(data)
                if rank in self._seen or status.attempt == self.own.attempt:  # Else it may be from before a restart.
                    self._statuses[rank], self._heard_at[rank] = status, time.monotonic()
                self._seen[rank] = data

    def _check(self, ranks: list[int]) -> None:
        timeout = self._rendezvous.timeout
        if ranks and (problem := self._rendezvous.problem()):
            raise LoaderError(problem)
        for rank in ranks:
            if self._statuses[rank].gone:
                raise LoaderError(
                    f"rank {rank} left the epoch after {self._statuses[rank].count} steps, by an error or a break, "
                    "so the ranks cannot end together. For ranks that go their own ways, use shard(even=None)"
                )
            if timeout is not None and time.monotonic() - self._heard_at[rank] > timeout:
                raise LoaderError(
                    f"rank {rank} has been silent for {timeout:g} s: it has died, or is not in this epoch of this "
                    "pipeline. Every rank must iterate equally often; for ranks that do not, use shard(even=None)"
                )

    def _finish(self) -> None:
        """Rank 0 stays until the others know too, because the store may live in its process."""
        self._post(gone=True)
        timeout = self._rendezvous.timeout or float("inf")
        while not (self._rendezvous.rank or self._stopped):
            self.awaited = [rank for rank, each in enumerate(self._statuses) if rank and not each.gone]
            if not self.awaited:
                return self._rendezvous.clear()
            self._listen(self.awaited)
            if all(time.monotonic() - self._heard_at[rank] > timeout for rank in self.awaited):
                return None
            time.sleep(POLL)
        return None


# Ranks and lanes take their shares by position, so they must all have the same samples in the same order.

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
