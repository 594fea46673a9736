"""Clients that split each epoch among themselves."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from aioloader.errors import LoaderError
from aioloader.service.protocol import Frame, frame
from aioloader.service.served import Batches

T = TypeVar("T")
_MOST_HELD = 4096
# Unfinished epochs without a client, each with its loader: before the slowest client's, and after it.
_KEPT_BEHIND = 2
_KEPT_AHEAD = 16


class Claims(Generic[T]):
    """A batch that was given out is held by one client, or in `returned`, or acknowledged: never two of these."""

    def __init__(self) -> None:
        self.returned: deque[T] = deque()
        self.held: dict[str, dict[int, T]] = {}  # by client, and by the number that it has for that client

    def join(self, client: str, received: int) -> None:
        """What was sent to it beyond `received` was lost with a connection."""
        held = self.held.setdefault(client, {})
        self.returned.extend(held.pop(number) for number in list(held) if number >= received)

    def give(self, client: str, number: int, batch: T) -> None:
        self.held[client][number] = batch

    def acknowledge(self, client: str, numbers: Container[int]) -> None:
        held = self.held.get(client, {})
        for number in [number for number in held if number in numbers]:
            del held[number]

    def leave(self, client: str) -> None:
        self.returned.extend(self.held.pop(client, {}).values())

    def held_by_others(self, client: str) -> int:
        return sum(len(held) for other, held in self.held.items() if other != client)


@dataclass(frozen=True)
class ServerLimits:
    """The last five are seconds to wait."""

    clients: int
    memory: int
    hello: float = 5.0  # for a new connection to prove that it has the token
    reconnect: float = 5.0  # for a client whose connection dropped, before its batches go to the others
    stragglers: float = (
        30.0  # at the end of an epoch, for the others to acknowledge theirs; in a share, for the slowest
    )
    gather: float = 3.0  # for more clients of a share, before an epoch's first batch is dropped
    idle_job: float = 60.0  # for a job or a share without clients, before it is forgotten


class SharedEpoch:
    def __init__(self, loader: Batches | None, limits: ServerLimits) -> None:
        self.name = secrets.token_hex(8)
        self.claims: Claims[Frame] = Claims()
        self.loader = loader
        self.last: Frame | None = None if loader else frame("end")
        self.early: set[str] = set()  # the readers that acknowledge a batch before their loop has had it
        self.ended_early = False  # for a client, while another held batches
        self.lost_batches = False  # that other client has died since
        self._limits = limits
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    def changed(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def acknowledge(self, client: str, numbers: Container[int]) -> None:
        self.claims.acknowledge(client, numbers)
        self.changed()

    async def next_frame(self, client: str, number: int) -> Frame:
        held = self.claims.held[client]
        while len(held) >= _MOST_HELD or sum(each.nbytes for each in held.values()) >= self._limits.memory:
            await self._changed.wait()
        while not self.claims.returned:
            if self.last is not None:
                if ending := await self._ending(client, self.last):
                    return ending
                continue
            async with self._turn:
                if self.last is None and self.loader is not None and not self.claims.returned:
                    made = await self.loader.next_frame(with_state=False)
                    if made.kind == "batch":
                        self.claims.returned.append(made)
                    else:
                        self.last = made
        self.claims.give(client, number, batch := self.claims.returned.popleft())
        return batch

    async def _ending(self, client: str, last: Frame) -> Frame | None:
        """None if a batch has come back meanwhile: somebody must be there to take it."""
        with suppress(TimeoutError):
            while last.kind == "end" and self.claims.held_by_others(client) and not self.claims.returned:
                async with asyncio.timeout(self._limits.stragglers):
                    await self._changed.wait()
        if self.claims.returned:
            return None
        self.early.discard(client)
        self.ended_early |= bool(self.claims.held_by_others(client))
        skips = last.fields.pop("skips", [])  # One client hears of them.
        return Frame(last.fields | {"skips": skips, "unacknowledged": self.claims.held_by_others(client)})


class SharedJob:
    """An epoch that everyone has left is kept for slower clients, as long as few are."""

    def __init__(self, name: str, make_loader: Callable[[], Batches], limits: ServerLimits, *, live: bool) -> None:
        self._live = live
        self.name = name
        self.epochs: dict[int, SharedEpoch] = {}
        self._make_loader = make_loader
        self._limits = limits
        self._over: dict[int, bool] = {}  # the epochs that are not kept, and whether all of each was delivered
        self._loss: str | None = None
        self._disconnected: dict[str, asyncio.TimerHandle] = {}

    @property
    def is_idle(self) -> bool:
        return not any(epoch.claims.held for epoch in self.epochs.values())

    def join(self, client: str, number: int, received: int) -> SharedEpoch:
        if number not in self.epochs and not (self._live or self._over.get(number, True)):
            raise LoaderError(
                f"the other clients of job {self.name!r} left epoch {number} unfinished, and it is no longer kept. "
                "Keep the clients at about the same epoch, and give each new run a new job name"
            )
        self.leave(client, but=number)
        if number not in self.epochs:
            before = self.epochs.get(number - 1)
            state = before.loader.handed_on() if before and before.loader else None
            loader = None if number in self._over else self._reused() or self._make_loader()
            self.epochs[number] = SharedEpoch(loader, self._limits)
            for earlier in self.epochs.values() if self._live else ():  # The stream goes on with what came back.
                if earlier is not self.epochs[number]:
                    self.epochs[number].claims.returned += earlier.claims.returned
                    earlier.claims.returned.clear()
            if loader is not None:
                loader.begin(number, state)
        epoch = self.epochs[number]
        epoch.claims.join(client, received)
        epoch.changed()
        slowest = min(at for at, each in self.epochs.items() if each.claims.held)
        left = sorted(at for at, each in self.epochs.items() if not each.claims.held)
        spent = {at for at in left if self.epochs[at].loader is None and not self.epochs[at].claims.returned}
        passed = [at for at in left if at < slowest and at not in spent]
        for at in spent | {*passed[:-_KEPT_BEHIND], *[at for at in left if at > slowest][_KEPT_AHEAD:]}:
            self._end(at)
        return epoch

    def dropped(self, client: str) -> None:
        self._disconnected[client] = asyncio.get_running_loop().call_later(self._limits.reconnect, self._died, client)

    def take_loss(self) -> LoaderError | None:
        """For batches that went with a dead client. One of the others hears of them, as its epoch ends."""
        for number, epoch in self.epochs.items():
            if epoch.lost_batches and epoch.claims.returned and not epoch.claims.held:
                epoch.lost_batches = False
                self._loss = (
                    f"died with {len(epoch.claims.returned)} batches of epoch {number}, which the others had ended "
                    f"after waiting {self._limits.stragglers:g} s for it. Run that epoch again, under a new job name"
                )
        loss, self._loss = self._loss, None
        return None if loss is None else LoaderError(f"a client of job {self.name!r} {loss}")

    def leave(self, client: str, *, but: int | None = None) -> None:
        if timer := self._disconnected.pop(client, None):
            timer.cancel()
        for number, epoch in self.epochs.items():
            if number != but:
                epoch.claims.leave(client)
                epoch.early.discard(client)
                epoch.changed()

    def close(self) -> None:
        for timer in self._disconnected.values():
            timer.cancel()
        for number in list(self.epochs):
            self._end(number)

    def _died(self, client: str) -> None:
        for number, epoch in self.epochs.items():
            epoch.lost_batches |= epoch.ended_early and bool(epoch.claims.held.get(client)) and not self._live
            if client in epoch.early:
                self._loss = (
                    f"died in epoch {number}, and what its own stages held is lost. So that its batches go to the "
                    "others instead, move the stages after connect(), apart from map and fetch, to the server"
                )
        self.leave(client)

    def _reused(self) -> Batches | None:
        """The loader of an epoch that needs it no more, with its workers and, on a live source, its position."""
        for epoch in self.epochs.values():
            if epoch.loader is not None and (epoch.last is not None or self._live):
                loader, epoch.loader, epoch.last = epoch.loader, None, epoch.last or frame("end")
                return loader
        return None

    def _end(self, number: int) -> None:
        epoch = self.epochs.pop(number)
        self._over[number] = epoch.last is not None and epoch.last.kind == "end" and not epoch.claims.returned
        if epoch.loader is not None:
            epoch.loader.release()
