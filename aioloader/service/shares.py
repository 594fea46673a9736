"""Clients that get the same batches, each made once.

A batch is kept under the state that it follows, and a reader is only a state. So whatever a reader finds is the right
batch for it, and whatever it does not find, a loader can make by resuming there. Waiting only saves work.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from aioloader.errors import log
from aioloader.service.jobs import ServerLimits
from aioloader.service.protocol import Frame
from aioloader.service.served import ServedLoader, ServedLoaders

Place = tuple[int, str]  # an epoch, and the text of a state

_OVERHEAD = 2048  # about what keeping a batch takes, beyond its data and its state
_RETURN = 0.25  # seconds in which a client that has left its epoch early begins the next
_RECHECK = 0.5  # Nothing announces that a client has gone silent.


class _Kept(NamedTuple):
    frame: Frame
    nbytes: int
    follows: int | None  # if it is its epoch's first: the epoch before


class _Recording:
    """One loader, and the latest `memory` of what it has made."""

    def __init__(self, loader: ServedLoader) -> None:
        self.loader = loader
        self.at: Place | None = None  # where the loader stands, until its epoch ends
        self.kept: OrderedDict[Place, _Kept] = OrderedDict()
        self.dropped: OrderedDict[int, float] = OrderedDict()  # the hash of each place that was kept until lately
        self.nbytes = 0
        self.turn = asyncio.Lock()
        self.used = time.monotonic()

    def add(self, place: Place, frame: Frame, follows: int | None) -> None:
        self.at = (place[0], repr(frame.fields["state"])) if frame.kind == "batch" else None
        if frame.kind != "error":  # It may pass, so each reader gets a try.
            self.kept[place] = _Kept(frame, frame.nbytes + 2 * len(place[1]) + _OVERHEAD, follows)
            self.nbytes += self.kept[place].nbytes
            self.dropped.pop(hash(place), None)

    def drop_oldest(self, remember_for: float) -> None:
        place, kept = self.kept.popitem(last=False)
        self.nbytes -= kept.nbytes
        self.dropped[hash(place)] = now = time.monotonic()
        while self.dropped and next(iter(self.dropped.values())) <= now - remember_for:
            self.dropped.popitem(last=False)


class ShareReader:
    """Stands in for the loader of one client, or of one job."""

    def __init__(self, share: "Share") -> None:
        self.seed = share.seed
        self.epoch: int | None = None
        self.follows: int | None = None  # the epoch before, until this one's first batch
        self.state: Mapping[str, str] | None = None
        self.place: Place | None = None  # None between epochs
        self.recording: _Recording | None = None
        self._share = share

    def begin(self, epoch: int, state: Mapping[str, str] | None = None) -> None:
        self.follows = None if state and state != self.state else epoch - 1 if self.epoch is None else self.epoch
        if self.follows == epoch - 1:
            state = state or self.handed_on()
        self.epoch, self.state, self.place = epoch, state, (epoch, repr(state))
        self._share.seat(self)

    async def next_frame(self, *, with_state: bool) -> Frame:
        """Cancelling the wait loses nothing."""
        found = await self._share.frame_for(self)
        assert self.epoch is not None
        self.state, self.follows = found.fields.get("state", self.state), None
        self.place = (self.epoch, repr(self.state)) if found.kind == "batch" else None
        self._share.changed()
        return Frame(found.fields | {"state": self.state if with_state else None}, found.buffers)

    def handed_on(self) -> Mapping[str, str] | None:
        return self.state if self._share.loaders.continues else None

    def release(self) -> None:
        self._share.leave(self)


class Share:
    """The readers with one name and one seed. `listening` gives those whose clients can be heard."""

    def __init__(
        self, seed: int, loaders: ServedLoaders, limits: ServerLimits, listening: Callable[[], Collection[object]]
    ) -> None:
        self.seed = seed
        self.loaders = loaders
        self.readers: list[ShareReader] = []
        self.recordings: list[_Recording] = []
        self._limits = limits
        self._listening = listening
        self._gathers_until = self._left_at = -math.inf
        self._changed = asyncio.Event()

    def join(self) -> ShareReader:
        now, gather = time.monotonic(), self._limits.gather
        if now < self._gathers_until or (not self.readers and now > self._left_at + gather):
            self._gathers_until = now + gather
        self.readers.append(ShareReader(self))
        return self.readers[-1]

    def leave(self, reader: ShareReader) -> None:
        self.readers.remove(reader)
        self._left_at = time.monotonic()
        self.changed()

    def changed(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def seat(self, reader: ShareReader) -> _Recording:
        """The recording that has the reader's next batch, or will make it."""
        place, former = reader.place, reader.recording
        found = [each for each in self.recordings if place in each.kept]
        found += [each for each in self.recordings if place == each.at]
        recording = reader.recording = found[0] if found else self._begin(reader)
        recording.used = time.monotonic()
        if recording is not former:
            unread = self._unread()
            spare = max((each for each in unread if each is not former), key=lambda each: each.used, default=None)
            self._close([each for each in unread if each is not spare])
            self.changed()
        return recording

    async def frame_for(self, reader: ShareReader) -> Frame:
        place = reader.place
        assert place is not None
        while place not in (recording := self.seat(reader)).kept:
            async with recording.turn:
                if recording.at == place:
                    await self._make_room(recording, reader)
                    made = await recording.loader.next_frame(with_state=True)
                    recording.add(place, made, reader.follows)
                    return made
        return recording.kept[place].frame

    def close_unread(self, idle: float = 0.0) -> None:
        self._close([each for each in self._unread() if time.monotonic() - each.used >= idle])

    def _unread(self) -> list[_Recording]:
        return [each for each in self.recordings if all(reader.recording is not each for reader in self.readers)]

    def _close(self, recordings: list[_Recording]) -> None:
        for recording in recordings:
            self.recordings.remove(recording)
            recording.loader.release()

    def _begin(self, reader: ShareReader) -> _Recording:
        """A loader whose epoch has ended goes on, with its workers, unless it would carry a mix's place along."""
        assert reader.epoch is not None
        recording = reader.recording
        if recording is None or recording.at is not None or (reader.state is None and self.loaders.continues):
            self.recordings.append(recording := _Recording(self.loaders.make(self.seed)))
        try:
            recording.loader.begin(reader.epoch, reader.state)
        except Exception:
            self._close([recording] if recording is not reader.recording else [])
            raise
        recording.at = reader.place
        return recording

    async def _make_room(self, recording: _Recording, reader: ShareReader) -> None:
        began, limits = time.monotonic(), self._limits
        while recording.nbytes >= limits.memory:
            (oldest, kept), listening = next(iter(recording.kept.items())), self._listening()
            others = [each for each in self.readers if each in listening and each.place != reader.place]
            # One that has just missed its batches makes them again, and then finds the rest here.
            behind = any(each.place == oldest or hash(each.place) in recording.dropped for each in others)
            until = began + limits.stragglers if behind else began
            if kept.follows is not None and not behind:  # Whoever is about to begin the epoch would make it again.
                ending = any(each.epoch == kept.follows for each in others)
                until = max(self._gathers_until, self._left_at + _RETURN, began + limits.gather * ending)
                until = min(until, began + limits.stragglers)
            if (left := until - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(left, _RECHECK)):
                        await self._changed.wait()
                continue
            if behind:
                log.warning("a share has waited %g s for its slowest client, and goes on without it", limits.stragglers)
            recording.drop_oldest(remember_for=0 if behind else limits.stragglers)
