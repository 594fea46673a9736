"""Which packets of a video must be decoded to get certain frames. Nothing is decoded here.

Times are in the stream's own ticks. A frame is shown from its timestamp until the next frame's.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aioloader.media.containers import packets_of

_REORDERED = 16  # the most frames that may be stored before a frame and shown after it
_FAR = 10  # seconds that are sought over even if no index says that there is a keyframe in them


class Unplannable(Exception):
    """The packets do not tell which frames they hold. The video has to be decoded from its start."""


class PacketRun(NamedTuple):
    """Packets from a keyframe on, and the timestamps of the frames wanted from them, in order, perhaps repeated."""

    packets: list[Any]
    wanted: list[int]


class PacketPlanner:
    """Holds the packets that have been read since some keyframe, and knows the order in which they are shown."""

    def __init__(self, container: Any, stream: Any, fully_indexed: bool) -> None:
        self._container = container
        self._stream = stream
        self._fully_indexed = fully_indexed
        self._second = float(1 / stream.time_base)
        self._packets: list[Any] = []  # in stored order; None for those that are no longer needed
        self._begin(None)
        self._read_past(-math.inf)
        if not self._shown:
            raise Unplannable
        self.origin = self._shown[0][0]

    def runs(self, times: Iterable[float]) -> Iterator[PacketRun]:
        """For the frame that is shown at each time. They stop where the video does."""
        return self._runs(times, consecutive=False)

    def runs_from(self, time: float, count: int) -> Iterator[PacketRun]:
        """For `count` frames in a row, from the one that is shown at `time`."""
        return self._runs((time for _ in range(count)), consecutive=True)

    def end(self) -> float:
        """When the last frame stops being shown."""
        self.time_of_last(2)
        return self._end()

    def time_of_last(self, count: int) -> int:
        """The timestamp of the first of the last `count` frames."""
        time = self.origin + (self._stream.duration or (self._container.duration or 0) * self._second / 1e6)
        back = self._second
        while True:
            self._seek(time)
            self._read_past(math.inf, keep=False)
            if len(self._shown) >= count or self._shown[0][0] <= self.origin:
                self._packets = []
                return self._shown[max(0, len(self._shown) - count)][0]
            time, back = self._shown[0][0] - back, 2 * back

    def _runs(self, times: Iterable[float], consecutive: bool) -> Iterator[PacketRun]:
        run, first = PacketRun([], []), 0  # `first`: where the run starts among the packets
        stamp = None
        for time in times:
            if consecutive and stamp is not None:
                self._read_past(stamp, more=1)
                if (place := bisect.bisect(self._shown, (stamp, math.inf))) == len(self._shown):
                    break
            else:
                if self._is_far(time):
                    if run.wanted:
                        yield run
                    run = PacketRun([], [])
                    self._seek(time)
                self._read_past(time)
                if self._source is None and time >= self._end():
                    break
                if (place := bisect.bisect(self._shown, (time, math.inf)) - 1) < 0:
                    raise Unplannable
            stamp, number = self._shown[place]
            # In an open group, frames that follow a keyframe but are shown before it need the keyframe before.
            key = self._keys[bisect.bisect(self._keys, (stamp, math.inf)) - 1][1]
            if not run.wanted or key >= first + len(run.packets):
                if run.wanted:
                    yield run
                run, first = PacketRun([], []), key
                self._forget(key)
            run.packets.extend(self._packets[first + len(run.packets) : number + 1])
            run.wanted.append(stamp)
        if run.wanted:
            yield run

    def _begin(self, before: float | None) -> None:
        """Reads up to the next keyframe, and gives up if that would come after `before`."""
        self._source: Iterator[Any] | None = packets_of(self._container, self._stream)
        self._packets = []
        self._forgotten = 0
        self._shown: list[tuple[int, int]] = []  # timestamps in order, with their packets' numbers
        self._keys: list[tuple[int, int]] = []
        self._last_length = 0
        for packet in self._source:
            if packet.pts is None:
                raise Unplannable
            if before is not None and packet.pts > before:
                return
            if packet.is_keyframe:
                return self._add(packet)

    def _add(self, packet: Any) -> None:
        entry = (packet.pts, len(self._packets))
        if entry[0] is None:
            raise Unplannable
        self._packets.append(packet)
        if packet.is_keyframe:
            if self._keys and entry < self._keys[-1]:
                raise Unplannable
            self._keys.append(entry)
        # An edit list hides some frames, and those that are shown before the first keyframe cannot be decoded.
        if not packet.is_discard and entry >= self._keys[0]:
            place = bisect.bisect(self._shown, entry)
            if len(self._shown) - place > _REORDERED or (place and self._shown[place - 1][0] == entry[0]):
                raise Unplannable
            if place == len(self._shown):
                self._last_length = packet.duration or 0
            self._shown.insert(place, entry)

    def _forget(self, stop: int) -> None:
        self._packets[self._forgotten : stop] = [None] * (stop - self._forgotten)
        self._forgotten = max(self._forgotten, stop)

    def _read_past(self, time: float, *, more: int = 0, keep: bool = True) -> None:
        """Until no frame can still come that is shown by `time`, or is among the `more` after it."""
        enough = _REORDERED + 1 + more
        while self._source is not None and (len(self._shown) < enough or self._shown[-enough][0] <= time):
            if (packet := next(self._source, None)) is None:
                self._source = None
                return
            self._add(packet)
            if not keep:
                self._packets[-1] = None

    def _end(self) -> float:
        last = self._shown[-1][0]
        return last + (self._last_length or (last - self._shown[-2][0] if len(self._shown) > 1 else self._second))

    def _is_far(self, time: float) -> bool:
        if not self._packets:
            return True
        if self._source is None or time <= (reached := self._shown[-1][0]):
            return False
        index = self._stream.index_entries
        if (entry := index.search_timestamp(int(time))) >= 0 and index[entry].timestamp > reached:
            return True
        return not self._fully_indexed and time - reached > _FAR * self._second

    def _seek(self, time: float) -> None:
        """To a keyframe that is shown by `time`. FFmpeg goes by stored order, or only roughly, and may land later."""
        back = 0.0
        while True:
            self._container.seek(math.floor(time - back), stream=self._stream)
            self._begin(time)
            if self._keys:
                self._read_past(-math.inf)
                if self._shown and self._shown[0][0] <= time:
                    return
            if time - back < self.origin - _FAR * self._second:
                raise Unplannable
            back = max(2 * back, self._second / 4)
