"""A thread that tells the other ranks how far this one has got, and listens to them when that matters."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from aioloader.errors import LoaderError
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
