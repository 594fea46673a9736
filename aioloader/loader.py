"""Running a pipeline: epochs, state and closing."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
import torch

from aioloader.closing import Closing
from aioloader.engine.budget import parse_bytes
from aioloader.engine.host import Host
from aioloader.engine.run import Run, Settings
from aioloader.engine.skips import MaxSkipped, SkipLimit
from aioloader.engine.stream import Skip
from aioloader.engine.watchdog import STALL
from aioloader.errors import LoaderError
from aioloader.executors.crew import CALL_GRACE, EXIT_GRACE, log, use_gpu
from aioloader.executors.job import Draws
from aioloader.executors.portals import Portal, portal_to, running_loop
from aioloader.iteration import Epoch, Iteration
from aioloader.observe.meters import Meters
from aioloader.observe.progress import ProgressBar
from aioloader.observe.stats import Stats, snapshot
from aioloader.order.deal import DONE, Deal
from aioloader.order.state import State, decode, decode_world, ranks_in
from aioloader.pipeline import Pipeline, stages_of
from aioloader.ranks.world import Meeting, Shard, own_rank
from aioloader.stages import options
from aioloader.stages.base import ENDLESS
from aioloader.stages.plan import Plan
from aioloader.stages.source import forward_epoch
from aioloader.stages.streamed import Streamed
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.choice import DeviceChoice

T = TypeVar("T")

SKIPS_KEPT = 1000
_SAMPLES_FOR_A_BATCH = 64  # what `prefetch` counts as one, in a pipeline without batches


class Loader(Closing, Generic[T]):
    """Runs a pipeline. Each `async for` or `for` is the next epoch, and ends the iterator before it."""

    def __init__(
        self,
        pipeline: Pipeline[T],
        *,
        device: str | int | torch.device | None = None,
        seed: int = 0,
        ordered: bool = True,
        prefetch: int = 4,
        memory: int | str = "1GiB",
        max_skipped: MaxSkipped = "auto",
        on_skip: Callable[[Skip], object] | None = None,
        progress: bool = False,
        stall_warning: float | None = STALL,
    ) -> None:
        stages = stages_of(pipeline)
        self.pipeline = pipeline
        self._device = DeviceChoice(device)
        self._plan = Plan(stages, ordered=ordered, device=self._device)
        self._seed = options.whole("seed", seed, least=-(2**63))
        per_batch = 1 if self._plan.batched or self._plan.live else _SAMPLES_FOR_A_BATCH
        self._settings = Settings(
            ahead=options.whole("prefetch", prefetch, least=0) * per_batch,
            memory=parse_bytes("memory", memory),
            stall=options.seconds("stall_warning", stall_warning),
            live=self._plan.live,
        )
        self._max_skipped = _check_max_skipped(max_skipped)
        if on_skip is not None and options.is_async(options.function("on_skip", on_skip)):
            raise TypeError("on_skip must be a plain function: it is called between batches, and not awaited")
        self._on_skip = _FirstSkip() if on_skip is None else on_skip
        self._progress = progress
        self._meters = Meters()
        self._skipped: deque[Skip] = deque(maxlen=SKIPS_KEPT)
        self._parts = _Parts(BufferPool(self._settings.memory))
        self._finalizer = weakref.finalize(self, self._parts.close)
        self._loaded: State | None = None
        self._warned = False
        self._chosen: int | None = None  # by `set_epoch`, for the next iteration
        self._caller: Portal | None = None

    def __repr__(self) -> str:
        return f"<Loader of {self.pipeline!r}, device={self._device.fixed or self._device.name}, seed={self._seed}>"

    def __iter__(self) -> Iteration[T]:
        epoch = self._next_epoch()
        epoch.begin(None)
        return Iteration(self, epoch)

    def __aiter__(self) -> Iteration[T]:
        epoch = self._next_epoch()
        if caller := self._portal():
            epoch.begin(caller)
        return Iteration(self, epoch)

    def __len__(self) -> int:
        """How many batches a whole epoch has. TypeError if that cannot be known beforehand."""
        length = self._plan.length()
        if length is None or length == ENDLESS:
            raise TypeError(f"this loader has no len(): {self._plan.why_no_length()}")
        return int(length)

    def __bool__(self) -> bool:
        return True

    @property
    def device(self) -> torch.device | None:
        """Where the latest iteration's batches go. Before the first, where they would go if it began now."""
        return self._device.fixed or self._device.resolve()

    @device.setter
    def device(self, device: torch.device | None) -> None:
        """For subclasses that store their own `device` argument. It does not move the batches."""
        self._device.fixed = device

    @property
    def skipped(self) -> list[Skip]:
        """This epoch's latest thousand skips."""
        return list(self._skipped)

    def stats(self) -> Stats:
        epoch = self._parts.epoch
        return snapshot(self._meters, epoch.running_for if epoch else 0.0)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Records a timeline inside the `with` block, and writes it to `path` as JSON that Perfetto opens."""
        return self._meters.tap.writing(path)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch."""
        self._chosen = options.whole("epoch", epoch, least=0)

    def state_dict(self, *, all_ranks: bool = False) -> dict[str, str]:
        """The position after the last batch that was delivered. Read-ahead is not in it.

        With `all_ranks`, which every rank must then ask for, it has the positions of them all.
        """
        epoch, shard = self._parts.epoch, self._plan.shard or Shard()
        if self._loaded is None and epoch is not None and (self._chosen is None or not epoch.over):
            state = replace(epoch.start, cursor=epoch.dump(), finished=epoch.finished)
        else:
            state = self._upcoming()[0]
        own = state.encode(shard.deal().rank)
        return shard.gather(own, self._settings.stall) if all_ranks else own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from `state`, and ends the current one.

        Given the merged states of all ranks of another world size, it takes its part of what they had left.
        """
        deal, ranks = self._plan.deal(), ranks_in(state)
        rank = deal.rank if deal else own_rank()
        loaded = decode(state, rank if rank in ranks or deal is None else ranks[0])
        loaded.check_fits(self._seed, self._plan.signature())
        if deal is not None:
            same = loaded.world == deal.world
            loaded = decode(state, rank) if same else self._redealt(decode_world(state, loaded.world or 1), deal)
        if any(isinstance(source, Streamed) and source.is_queue for source in self._plan.sources):
            # What a queue gave cannot be read again, so all that it holds now is new.
            loaded = self._state(loaded.epoch, loaded.draws + 1, None, loaded.finished)
        if self._parts.epoch is not None:
            self._parts.epoch.stop()
        self._loaded, self._chosen = loaded, None

    def close(self) -> None:
        """Ends the iteration and every thread and connection. It does not wait for the caller's loop."""
        self._finalizer()

    async def aclose(self) -> None:
        """As `close`, without blocking the loop, and it waits for the async `setup`s to be left."""
        portal, host = self._portal(), self._parts.host
        self._parts.begin_close()
        with anyio.move_on_after(CALL_GRACE + EXIT_GRACE, shield=True):
            if portal is not None and host is not None:
                closed = anyio.Event()
                host.closed.add_done_callback(lambda _: portal.call(closed.set))
                await closed.wait()
                while portal.tasks:
                    await anyio.sleep(0.001)
        self.close()

    def _portal(self) -> Portal | None:
        """The way to the loop that is calling, if one is."""
        loop = running_loop()
        if loop is not None and (self._caller is None or self._caller.loop is not loop):
            self._caller = portal_to(loop)
        return None if loop is None else self._caller

    def _state(self, epoch: int, draws: int, cursor: Any, finished: bool = False) -> State:
        deal = self._plan.deal()
        return State(self._seed, self._plan.signature(), epoch, draws, finished, cursor, deal and deal.world)

    def _redealt(self, states: list[State], deal: Deal) -> State:
        for state in states:
            state.check_fits(self._seed, self._plan.signature())
        dumps = [DONE if state.finished and not self._plan.live else state.cursor for state in states]
        cursor, finished = self._plan.redeal(dumps, deal) if any(dumps) else None, all(each.finished for each in states)
        return replace(states[0], cursor=cursor, finished=finished, world=deal.world, redealt=cursor is not None)

    def _meeting(self, state: State) -> Meeting | None:
        """Ranks whose parts have a known length end together without a word."""
        shard = self._plan.shard
        if shard is None or shard.even is None or state.world == 1:
            return None
        length = self._plan.length()
        if length == ENDLESS or (length is not None and not state.redealt):
            return None
        meeting = shard.meet(state.seed, state.stages, state.epoch)
        if meeting is None and not self._warned:
            self._warned = True
            log.warning(
                "the ranks may end at different steps: the length is not known beforehand, and shard(even=%r) can "
                "agree on it only among the ranks of torch.distributed or of group=. Pass even=None to accept that",
                shard.even,
            )
        return meeting

    def _upcoming(self) -> tuple[State, bool]:
        """Where the next iteration starts, and whether that is a live stream going on in a new epoch."""
        loaded, latest, chosen = self._loaded, self._parts.epoch, self._chosen
        if loaded is not None:
            if chosen == loaded.epoch or (chosen is None and not loaded.finished):
                return loaded, False
            number, draws, cursor = loaded.epoch, loaded.draws, loaded.cursor
        elif latest is not None:
            number, draws, cursor = latest.start.epoch, latest.start.draws, latest.dump() if self._plan.live else None
        else:
            return self._state(chosen or 0, chosen or 0, None), False
        number = number + 1 if chosen is None else chosen
        if self._plan.live:
            return self._state(number, draws, cursor), True
        return self._state(number, number, None), False

    def _next_epoch(self) -> Epoch:
        parts = self._parts
        if parts.closed:
            raise LoaderError("this loader is closed: make a new one")
        if parts.host is not None and parts.host.forked:
            raise LoaderError("this loader was started before the process forked: make a new one here")
        if parts.epoch is not None:
            parts.epoch.displaced = not (parts.epoch.over or self._plan.live)
            parts.epoch.stop()
        gpu = self._device.fix()
        parts.pool.pinned = str(self._device.fixed).startswith("cuda")
        state, continues_live = self._upcoming()
        for source in self._plan.sources:
            forward_epoch(source, state.epoch)
        self._loaded = self._chosen = None
        self._skipped.clear()
        run = partial(
            Run,
            settings=self._settings,
            meters=self._meters,
            epoch=state.epoch,
            draws=Draws(self._seed, state.draws),
            continues_live=continues_live,
            deal=self._plan.deal(),
            meeting=self._meeting(state),
            open_stream=partial(self._plan.open, saved=state.cursor),
        )
        epoch = parts.epoch = Epoch(
            state,
            open_run=partial(_start, parts, run, gpu),
            meters=self._meters,
            limit=SkipLimit(self._max_skipped),
            on_skip=partial(_report_skip, self._skipped, self._on_skip),
        )
        if self._progress:
            length = self._plan.length() if state.cursor is None else None
            epoch.bar = ProgressBar(state.epoch, None if length is None or length == ENDLESS else int(length))
        return epoch


class _Parts:
    """What must be closed. Nothing here refers to the loader, so dropping the loader closes it."""

    def __init__(self, pool: BufferPool) -> None:
        self.pool = pool
        self.host: Host | None = None
        self.epoch: Epoch | None = None
        self.closed = False

    def begin_close(self) -> None:
        self.closed = True
        if self.host is not None and self.host.forked:
            return
        if self.epoch is not None:
            self.epoch.stop()
        if self.host is not None:
            self.host.begin_close()

    def close(self) -> None:
        self.begin_close()
        if self.host is not None:
            self.host.close()
        self.pool.close()


def _start(parts: _Parts, run: Callable[..., Run], gpu: int, caller: Portal | None) -> Run:
    reused = parts.host is not None
    host = parts.host = parts.host or Host()
    if gpu != host.crew.gpu:
        host.crew.gpu = gpu
        host.post(use_gpu, gpu)
        if reused:
            host.post(lambda _: host.background().call(partial(use_gpu, gpu)))
    return run(host, pool=parts.pool, caller=caller)


def _report_skip(kept: deque[Skip], on_skip: Callable[[Skip], object], skip: Skip) -> None:
    kept.append(skip)
    on_skip(skip)


class _FirstSkip:
    """Without `on_skip`, a loader logs its first skip: a mistake in a function looks just like a bad sample."""

    logged = False

    def __call__(self, skip: Skip) -> None:
        if not self.logged:
            self.logged = True
            log.warning(
                "skipped %r in stage %r (%s: %.500s). For later skips see loader.skipped, or pass on_skip=",
                skip.sample,
                skip.stage,
                type(skip.error).__name__,
                str(skip.error),
            )


def _check_max_skipped(value: MaxSkipped) -> MaxSkipped:
    if value is None or value == "auto" or (isinstance(value, float) and 0 <= value <= 1):
        return value
    if isinstance(value, float | str):
        raise ValueError(f"max_skipped must be a count, a fraction from 0 to 1, 'auto' or None, not {value!r}")
    return options.whole("max_skipped", value, least=0)
