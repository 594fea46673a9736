"""The timeline of `with loader.trace(path)`, and its Chrome trace format."""

import heapq
import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple, TextIO

Track = tuple[float, str]  # a stage's number in the pipeline, and its name

CONSUMER: Track = (math.inf, "consumer")
MOST_SPANS = 200_000


class Span(NamedTuple):
    start: float  # seconds since the trace began
    seconds: float
    items: int


class Trace:
    """The latest `most` spans. Any thread may add one."""

    def __init__(self, most: int = MOST_SPANS) -> None:
        self._began = perf_counter()
        self._spans: deque[tuple[Track, float, float, int]] = deque(maxlen=most)

    @property
    def full(self) -> bool:
        return len(self._spans) == self._spans.maxlen

    def add(self, track: Track, start: float, seconds: float, items: int) -> None:
        self._spans.append((track, start, seconds, items))

    def take(self) -> list[tuple[Track, float, float, int]]:
        """Removes the spans, as `add` takes them."""
        return [self._spans.popleft() for _ in range(len(self._spans))]

    def rows(self) -> dict[Track, list[list[Span]]]:
        """For each track in order, as many rows as it had spans at once. No two spans of a row overlap."""
        tracks: defaultdict[Track, list[Span]] = defaultdict(list)
        for track, start, seconds, items in self._spans.copy():
            start -= self._began
            if start + seconds > 0:
                tracks[track].append(Span(max(0.0, start), seconds + min(0.0, start), items))
        return {track: _in_rows(tracks[track]) for track in sorted(tracks)}

    def write(self, file: TextIO) -> None:
        file.write(f'{{"otherData": {json.dumps({"truncated": self.full})}, "traceEvents": [')
        for number, event in enumerate(self._events()):
            # Perfetto refuses a whole file over one escaped surrogate, which is how an emoji would be written.
            file.write(f"{',' if number else ''}\n{json.dumps(event, ensure_ascii=False)}")
        file.write("\n]}\n")

    def _events(self) -> Iterator[dict[str, Any]]:
        """A stage is shown as a process, and each of its rows as a thread."""
        tracks = self.rows()
        tid = len(tracks)  # Perfetto takes a thread whose id is a process's for that process's main thread.
        for pid, (track, rows) in enumerate(tracks.items(), 1):
            name, category = ("wait", "consumer") if track == CONSUMER else (track[1], "stage")
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": track[1]}}
            yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
            for number, row in enumerate(rows):
                tid += 1
                label = "waits" if track == CONSUMER else f"worker {number}"
                yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": label}}
                common = {"ph": "X", "pid": pid, "tid": tid, "name": name, "cat": category}
                for span in row:
                    start, end = round(span.start * 1e6), round((span.start + span.seconds) * 1e6)
                    yield common | {"ts": start, "dur": end - start, "args": {"items": span.items}}


def _in_rows(spans: list[Span]) -> list[list[Span]]:
    rows: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in sorted(spans):
        while busy and busy[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        row = heapq.heappop(free) if free else len(rows)
        if row == len(rows):
            rows.append([])
        rows[row].append(span)
        heapq.heappush(busy, (span.start + span.seconds, row))
    return rows


class Tap:
    """Where a loader's meters find the trace, while there is one."""

    def __init__(self) -> None:
        self.trace: Trace | None = None

    @contextmanager
    def recording(self) -> Iterator[Trace]:
        self._check_idle()
        trace = self.trace = Trace()
        try:
            yield trace
        finally:
            self.trace = None

    @contextmanager
    def writing(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """The file is opened first, so that a bad path fails before the run and not after it."""
        self._check_idle()
        with open(path, "w", encoding="utf-8", errors="replace") as file, self.recording() as trace:
            try:
                yield
            finally:
                trace.write(file)

    def _check_idle(self) -> None:
        if self.trace is not None:
            raise RuntimeError("this loader is already being traced: leave that `with` block first")
