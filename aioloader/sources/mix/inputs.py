"""The running sources of a mix."""

import asyncio
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stage import Stage
from aioloader.engine.stream import Message, Stream
from aioloader.log import log
from aioloader.observe.meters import Meter

_TICK = 0.02


@dataclass
class MixInput:
    name: int | str
    weight: float
    stream: Stream
    sources: Sequence[Stage]
    ready: deque[tuple[Any, Any, Any, int]] = field(default_factory=deque)  # each item's value, identity, key and size


class LivePulls:
    """Where all sources are live, the turn of one that is idle goes to one that has something."""

    def __init__(self, context: Context, meter: Meter, inputs: Mapping[int, MixInput]) -> None:
        self._context = context
        self._meter = meter
        self._inputs = inputs
        self._pulling: dict[int, asyncio.Task[Message]] = {}  # A pull outlives the wait, so nothing is lost.
        self._idle: set[int] = set()
        self._was_idle: set[int] = set()

    async def pull(self, winner: int, want: int, running: Sequence[int]) -> tuple[int, Message | None]:
        """A source that has something, with its message unless it has items ready."""
        task, waited = self._start(winner, want), 0.0
        while not task.done() and winner not in self._idle:
            await asyncio.wait([task], timeout=_TICK)
            waited += _TICK
            if not task.done() and waited >= self._patience(winner):
                self._give_up_on(winner, waited)
        at = winner
        while at not in self._pulling or not self._pulling[at].done():
            for other in running:
                if not self._inputs[other].ready:
                    self._start(other, want)
            if able := [each for each in running if each not in self._pulling or self._pulling[each].done()]:
                at = winner if winner in able else min(able, key=self._served)
                if at not in self._pulling:
                    return at, None
            else:
                await asyncio.wait(self._pulling.values(), return_when=asyncio.FIRST_COMPLETED)
        self._idle.discard(at)
        return at, self._pulling.pop(at).result()

    def close(self) -> None:
        for task in self._pulling.values():
            task.cancel()
        self._pulling.clear()

    def _start(self, at: int, want: int) -> "asyncio.Task[Message]":
        if at not in self._pulling:
            self._pulling[at] = self._context.spawn(self._inputs[at].stream.pull(want))
        return self._pulling[at]

    def _served(self, at: int) -> float:
        return self._meter.mixed_amounts[self._inputs[at].name] / self._inputs[at].weight

    def _patience(self, at: int) -> float:
        patience = max(source.patience() for source in self._inputs[at].sources)
        return 0 if at in self._was_idle and patience < math.inf else patience

    def _give_up_on(self, at: int, waited: float) -> None:
        self._idle.add(at)
        self._was_idle.add(at)
        if (
            waited > _TICK
            and not self._meter.warned
            and not any(each.never_replays for each in self._inputs[at].sources)
        ):
            self._meter.warned = True
            log.warning(
                "the mix's pipeline %r gave nothing for %.0f s, so the others take its turns while it is idle, and "
                "the order depends on timing. If it is a stream, say so with source(..., live=True). To wait for it, "
                "pass a function that makes it: source(lambda epoch: ...)",
                *(self._inputs[at].name, waited),
            )
