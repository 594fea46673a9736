"""The loaders that a server runs, and the totals of their stages."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from aioloader.engine.source import is_live, source_of
from aioloader.engine.stream import Skip
from aioloader.epoch import Iteration
from aioloader.executors.portals import Portal
from aioloader.loader import Loader
from aioloader.pipeline import Pipeline, stages_of
from aioloader.service import protocol
from aioloader.service.protocol import Frame, check_size, frame
from aioloader.sources.mix.stage import is_endless

StageTotals = Counter[tuple[str, float, str]]  # by a meter's field, and the stage's number and name


class Batches(Protocol):
    """Where a client's or a job's batches come from."""

    seed: int

    def begin(self, epoch: int, state: Mapping[str, str] | None = None) -> None: ...

    async def next_frame(self, *, with_state: bool) -> Frame: ...

    def handed_on(self) -> Mapping[str, str] | None:
        """The state that the next epoch goes on from, if it does."""

    def release(self) -> None: ...


class ServedLoader(Loader[Any]):
    """The server's loop waits for its batches."""

    def __init__(self, owner: "ServedLoaders", seed: int) -> None:
        self._skips: list[Skip] = []
        super().__init__(owner.pipeline, seed=seed, on_skip=self._skips.append, **owner.options)
        self.seed = seed
        self._owner = owner
        self._batches: Iteration[Any] | None = None

    def begin(self, epoch: int, state: Mapping[str, str] | None = None) -> None:
        if state is not None:
            self.load_state_dict(state)
        self.set_epoch(epoch)
        self._skips.clear()
        started = self._next_epoch(self._owner.caller)
        started.begin(self._owner.caller)
        self._batches = Iteration(self, started)

    async def next_frame(self, *, with_state: bool) -> Frame:
        """A batch, the end or an error, with the skips before it. Cancelling the wait loses nothing."""
        assert self._batches is not None
        try:
            value, buffers = protocol.pack(await anext(self._batches))
            state = self.state_dict() if with_state else None
            found = Frame({"type": "batch", "value": value, "state": state}, buffers)
            check_size(found.nbytes)
        except StopAsyncIteration:
            found = frame("end", state=self.state_dict() if with_state else None)
        except (Exception, SystemExit) as error:
            found = frame("error", error=protocol.describe_error(error))
        if self._skips:
            counts = {stage.name: stage.count for stage in self.stats().stages}
            found.fields["skips"] = [
                [each.sample, each.stage, each.index, counts.get(each.stage, 0), protocol.describe_error(each.error)]
                for each in self._skips
            ]
            self._skips.clear()
        return found

    def handed_on(self) -> Mapping[str, str] | None:
        return self.state_dict() if self._owner.continues else None

    def totals(self) -> StageTotals:
        meters, fields = self._meters.stages.copy().values(), ("count", "busy", "waiting", "retries", "skips")
        return Counter({(field, each.number, each.name): getattr(each, field) for each in meters for field in fields})

    def release(self) -> None:
        self._owner.release(self)


class ServedLoaders:
    """The pipeline's async functions run on `caller`, the user's loop."""

    def __init__(self, pipeline: Pipeline[Any], caller: Portal | None, options: Mapping[str, Any]) -> None:
        self.pipeline = pipeline
        self.caller = caller
        self.options = options
        self.live = is_live(stages_of(pipeline))
        self.continues = source_of(stages_of(pipeline)).continues
        self.endless = self.continues and is_endless(stages_of(pipeline))
        self.closing: set[asyncio.Task[None]] = set()
        self._open: set[ServedLoader] = set()
        self._released: StageTotals = Counter()

    def make(self, seed: int) -> ServedLoader:
        self._open.add(loader := ServedLoader(self, seed))
        return loader

    def release(self, loader: ServedLoader) -> None:
        self._open.remove(loader)
        self._released.update(loader.totals())
        self.closing.add(task := asyncio.get_running_loop().create_task(loader.aclose()))
        task.add_done_callback(self.closing.discard)

    def totals(self) -> StageTotals:
        totals = self._released.copy()
        for loader in self._open:
            totals.update(loader.totals())
        return totals

    def length(self) -> int | None:
        """It may block."""
        with Loader(self.pipeline) as loader, suppress(TypeError):
            return None if self.live else len(loader)
        return None
