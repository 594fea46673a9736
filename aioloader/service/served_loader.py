"""A loader whose batches come as frames."""

from collections.abc import Mapping
from typing import Any

from aioloader.engine.stream import Skip
from aioloader.executors.portals import Portal
from aioloader.iteration import Iteration
from aioloader.loader import Loader
from aioloader.pipeline import Pipeline
from aioloader.service import payload
from aioloader.service.protocol import Frame, check_size, frame


class ServedLoader(Loader[Any]):
    """The server's loop waits for its batches, but the pipeline's async functions run on `caller`, the user's."""

    def __init__(self, pipeline: Pipeline[Any], caller: Portal | None, seed: int, options: Mapping[str, Any]) -> None:
        self._skips: list[Skip] = []
        super().__init__(pipeline, seed=seed, on_skip=self._skips.append, **options)
        self.seed = seed
        self._caller = caller
        self._batches: Iteration[Any] | None = None

    def begin(self, epoch: int, state: Mapping[str, str] | None = None) -> None:
        if state is not None:
            self.load_state_dict(state)
        self.set_epoch(epoch)
        self._skips.clear()
        started = self._next_epoch(self._caller)
        started.begin(self._caller)
        self._batches = Iteration(self, started)

    async def next_frame(self, *, with_state: bool) -> Frame:
        """A batch, the end or an error, with the skips before it. Cancelling the wait loses nothing."""
        assert self._batches is not None
        try:
            value, buffers = payload.pack(await anext(self._batches))
            state = self.state_dict() if with_state else None
            found = Frame({"type": "batch", "value": value, "state": state}, buffers)
            check_size(found.nbytes)
        except StopAsyncIteration:
            found = frame("end")
        except (Exception, SystemExit) as error:
            found = frame("error", error=payload.describe_error(error))
        if self._skips:
            counts = {stage.name: stage.count for stage in self.stats().stages}
            found.fields["skips"] = [
                [each.sample, each.stage, each.index, counts.get(each.stage, 0), payload.describe_error(each.error)]
                for each in self._skips
            ]
            self._skips.clear()
        return found
