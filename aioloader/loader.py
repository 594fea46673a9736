"""`Loader`: the public face of a running pipeline."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast

import torch

from aioloader import checks
from aioloader.checks import parse_bytes
from aioloader.engine.faults import MaxSkipped, SkipLimit, SkipLog, check_max_skipped
from aioloader.engine.plan import Plan
from aioloader.engine.run import Settings
from aioloader.engine.source import has_set_epoch, is_live, makes_batches, source_of
from aioloader.engine.stage import ENDLESS, Stage
from aioloader.engine.stream import Skip
from aioloader.engine.thread import Closing, EngineThread
from aioloader.engine.watchdog import STALL
from aioloader.epoch import Epoch, Iteration, LoaderParts, Nothing, Peek, PreparedEpoch, before_use, forked_error
from aioloader.errors import LoaderError
from aioloader.executors.portals import Portal, running_loop
from aioloader.observe.meters import Meters
from aioloader.observe.progress import ProgressBar
from aioloader.observe.stats import Stats, snapshot
from aioloader.pipeline import Pipeline, stages_of
from aioloader.process.worker import prepare_for_workers
from aioloader.ranks.world import Shard
from aioloader.sources.mix.stage import shares_by_name
from aioloader.sources.origins import Origin, origins_of
from aioloader.stages.device import ToDevice
from aioloader.stages.lanes import Lanes
from aioloader.stages.shard import EvenRanks
from aioloader.state.format import State
from aioloader.state.position import EpochPosition
from aioloader.state.setup import EpochSetup, Meetings
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import DeviceChoice
from aioloader.workers.stage import WorkerCount, WorkerStage, asks_for_processes

T = TypeVar("T")

_SAMPLES_FOR_A_BATCH = 64  # in a pipeline without batches
_READY = 4  # batches, with prefetch="auto"


class Loader(Closing, Generic[T]):
    """Runs a pipeline. Each `async for` or `for` is the next epoch, and the iterator before it can go no further.

    - `workers`: how many processes run the pipeline, so that it takes no time from your step. "auto" is this rank's
      cores less one. With 0 it runs in threads of this process. The batches are the same for any number.
    - `device`: where batches are copied, such as "cuda". "auto" is this rank's GPU, or else the CPU.
    - `seed`: fixes the shuffled order and the draws of `rng()`.
    - `ordered`: False delivers samples as they become ready, so that a slow one holds up no other.
    - `prefetch`: no call is begun for a sample that is more than this many batches ahead. With "auto", each stage
      reads ahead within `memory`, and four finished batches are kept ready.
    - `memory`: the limit on what is read ahead, in bytes or as text such as "512MiB".
    - `max_skipped`: raises when an epoch skips more than this count or fraction of its samples. "auto" raises
      after 1,000 skips in a row, or when a stage skipped every sample. None never raises.
    - `on_skip`: is called with each `Skip`, between batches. Without it, the first skip is logged.
    - `progress`: shows a progress bar on standard error.
    - `stall_warning`: seconds before a stuck call is logged with its sample and stack, or None for never.

    Use it in `with` or `async with`, or call `close`, to end its threads, workers and connections.
    """

    def __init__(
        self,
        pipeline: Pipeline[T],
        *,
        workers: WorkerCount = 0,
        device: str | int | torch.device | None = None,
        seed: int = 0,
        ordered: bool = True,
        prefetch: int | Literal["auto"] = "auto",
        memory: int | str = "1GiB",
        max_skipped: MaxSkipped = "auto",
        on_skip: Callable[[Skip], object] | None = None,
        progress: bool = False,
        stall_warning: float | None = STALL,
    ) -> None:
        stages = stages_of(pipeline)
        self.pipeline = pipeline
        self._device = DeviceChoice(device)
        batched, self._live = makes_batches(stages), is_live(stages)
        self._seed = checks.whole("seed", seed, least=-(2**63))
        per_batch = 1 if batched or self._live else _SAMPLES_FOR_A_BATCH
        self._settings = Settings(
            ahead=_READY * per_batch if (bound := checks.auto_or_whole("prefetch", prefetch)) == "auto" else bound,
            bounded=bound != "auto",
            memory=parse_bytes("memory", memory),
            stall=checks.seconds("stall_warning", stall_warning),
            live=self._live,
        )
        self._workers = checks.auto_or_whole("workers", workers)
        added = partial(_plan_of, self._workers, self._settings, None if device is None else self._device, ordered)
        self._position = EpochPosition(stages, added, self._seed)
        self._plan = self._position.plan
        self._max_skipped = check_max_skipped(max_skipped)
        self._skip_log = SkipLog(on_skip)
        self._progress = progress
        self._meters = Meters()
        self._parts = LoaderParts(BufferPool(self._settings.memory))
        weakref.finalize(self, self._parts.close)
        self._evaluates = False  # a trainer evaluates with it, so each sample must come exactly once

    def __repr__(self) -> str:
        return f"<Loader of {self.pipeline!r}, device={self._device.fixed or self._device.name}, seed={self._seed}>"

    def __iter__(self) -> Iteration[T]:
        iteration: Iteration[T] = Iteration(self, epoch := self._next_epoch(None))
        epoch.begin(None)
        return iteration

    def __aiter__(self) -> Iteration[T]:
        iteration: Iteration[T] = Iteration(self, epoch := self._next_epoch(caller := self._portal()))
        if caller:
            epoch.begin(caller)
        return iteration

    def __len__(self) -> int:
        """How many batches a whole epoch has. TypeError if that cannot be known beforehand."""
        before_use.get()(self)
        setup = self._position.setup if self._parts.running else None
        plan = setup.measured() if setup else self._plan.reweighted(self._position.weights).measured()
        with suppress(ValueError):  # The iteration says what to choose.
            plan = plan.evened(exact=self._evaluates)
        length = plan.length()
        if length is None or length == ENDLESS:
            raise TypeError(f"this loader has no len(): {plan.why_no_length()}")
        return int(length)

    def __bool__(self) -> bool:
        return True

    @property
    def device(self) -> torch.device | None:
        """Where the latest iteration's batches go. Before the first, where they would go if it began now."""
        return self._device.fixed or self._device.resolve()

    @property
    def epoch(self) -> int:
        """The number of the epoch that is running, or else of the next one."""
        running = self._parts.running
        return (running.start if running else self._position.upcoming(self._parts.epoch)[0]).epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        raise AttributeError(f"loader.epoch cannot be assigned: call loader.set_epoch({epoch!r})")

    @property
    def skipped(self) -> list[Skip]:
        """This epoch's latest thousand skips."""
        return list(self._skip_log.latest)

    def peek(self) -> T:
        """A copy of the next batch, which stays the next. Outside an iteration, that is the next epoch's first."""
        for epoch in self._epochs_to_peek_at(None):
            with Peek(epoch, SkipLimit(self._max_skipped)) as peek:
                while peek.must_wait():
                    if epoch.needs_loop(running_loop()):
                        raise LoaderError("peek() would block the loop that makes the batch: write await apeek()")
                    epoch.wait(math.inf)
            if peek.batch is not Nothing:
                return cast(T, peek.batch)
        raise self._nothing_to_peek_at()

    async def apeek(self) -> T:
        """As `peek`, without blocking the loop."""
        portal = self._portal()
        assert portal is not None
        for epoch in self._epochs_to_peek_at(portal):
            with Peek(epoch, SkipLimit(self._max_skipped)) as peek:
                while peek.must_wait():
                    await epoch.wait_on(portal)
            if peek.batch is not Nothing:
                return cast(T, peek.batch)
        raise self._nothing_to_peek_at()

    def origins(self) -> list[Origin]:
        """Where each sample of the batch last delivered came from. For packed rows, each document."""
        if self._parts.epoch is None or (identity := self._parts.epoch.latest()) is None:
            raise LoaderError("origins() describes the batch last delivered, and this epoch has not delivered one")
        return origins_of(identity, self._plan.source)

    def stats(self) -> Stats:
        """Counts and times for each stage over all epochs so far, with the bottleneck and what would help."""
        epoch = self._parts.epoch
        return snapshot(self._meters, epoch.running_for if epoch else 0.0)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Records a timeline inside the `with` block, and writes it to `path` as JSON that Perfetto opens."""
        return self._meters.tap.writing(path)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the number of the next `epoch`, and so its order and its draws. By default they count from 0."""
        self._position.chosen = checks.whole("epoch", epoch, least=0)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Gives the pipeline's named `mix` these weights, from the next batch on. Every rank must make the call.

        No sample is lost or repeated, and the state keeps them. What was read ahead is made again.
        """
        self._check_open()
        shares, position, latest = shares_by_name(self._plan.source, weights), self._position, self._parts.epoch
        self._plan.check_can_flush()
        if position.has_weights(shares):
            return
        if latest is None or position.loaded is not None:
            position.loaded = position.loaded and position.reweighted(shares, latest)
        else:
            with latest.lock:
                state = position.reweighted(shares, latest)
                meetings = None if latest.over else Meetings.of(stages_of(self.pipeline), state.epoch, is_first=False)
                epoch, setup, _ = self._make_epoch(
                    state, latest.continues_live and not latest.has_moved, meetings, within=True
                )
                setup.check_ranks()
                latest.go_on_as(epoch)
                position.setup = setup
        position.weights = shares
        self._parts.drop_peeked()

    def state_dict(self, *, all_ranks: bool = False) -> dict[str, str]:
        """The position after the last batch that was delivered, for `load_state_dict`. It holds no samples.

        With `all_ranks=True` it holds the positions of all ranks, and every rank must make the call.
        """
        shard = (self._plan.source.shard or Shard()).savers
        own = self._position.save(self._parts.epoch).encode(shard.spec().rank)
        return shard.gather(own, self._settings.stall) if all_ranks else own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from `state`, and ends the current one.

        To resume on another number of ranks, pass the state of all the old ranks: this rank takes its share of
        what they had left. Raises `StateError` if the seed, the source's length or the stages differ.
        """
        self._position.load(state, self._parts.epoch)
        self._parts.drop_peeked()

    def close(self) -> None:
        """Ends the iteration and every thread and connection. It does not wait for the caller's loop."""
        self._parts.close()

    async def aclose(self) -> None:
        """As `close`, without blocking the loop, and it waits for async `setup` context managers to exit."""
        await self._parts.aclose()
        self.close()

    def _portal(self) -> Portal | None:
        return self._parts.portal()

    def _epochs_to_peek_at(self, caller: Portal | None) -> Iterator[Epoch]:
        """The position knows nothing of an epoch that a peek began, until an iteration takes it over."""
        self._check_open()
        parts = self._parts
        if running := parts.running:
            running.begin(caller)
            yield running
            return
        state, continues_live = self._position.upcoming(parts.epoch)
        may_be_over = state.cursor is not None and not self._live  # It may be from after its epoch's last batch.
        for start in [state, self._position.following(state)] if may_be_over else [state]:
            if parts.peeked is None or not parts.has_peeked(start, caller):
                parts.drop_peeked()
                parts.peeked = self._make_epoch(start, continues_live, None)
            parts.peeked.epoch.begin(caller)
            yield parts.peeked.epoch

    def _nothing_to_peek_at(self) -> LoaderError:
        return LoaderError(f"there is no batch to peek at: epoch {self.epoch} has none left")

    def _check_open(self) -> None:
        if self._parts.closed:
            raise LoaderError("this loader is closed: make a new one")
        if self._parts.engine is not None and self._parts.engine.forked:
            raise forked_error()

    def _next_epoch(self, caller: Portal | None) -> Epoch:
        self._check_open()
        before_use.get()(self)
        parts, position = self._parts, self._position
        if parts.epoch is not None:
            parts.epoch.displaced = not parts.epoch.over
            parts.epoch.stop()
        state, continues_live = position.upcoming(parts.epoch)
        # A peek has not met the other ranks, since they may not peek.
        if parts.peeked is not None and state.world in (None, 1) and parts.has_peeked(state, caller):
            (epoch, setup, bar), parts.peeked = parts.peeked, None
            epoch.restart_clock()
        else:
            parts.drop_peeked()
            meetings = Meetings.of(stages_of(self.pipeline), state.epoch, is_first=parts.epoch is None)
            epoch, setup, bar = self._make_epoch(state, continues_live, meetings)
        epoch.holds_loaded = position.is_loaded(parts.epoch)
        self._skip_log.latest.clear()
        if bar is not None:
            epoch.bar = bar
            bar.start()
        # In one statement without a call, so that a signal handler finds the position in one place or the other.
        parts.epoch, position.setup, position.loaded, position.chosen = epoch, setup, None, None
        return epoch

    def _make_epoch(
        self, state: State, continues_live: bool, meetings: Meetings | None, *, within: bool = False
    ) -> PreparedEpoch:
        """`within`: it is the rest of the latest one."""
        parts, plan = self._parts, self._position.plan_for(state)
        parts.engine = parts.engine or EngineThread()
        if not within and any(has_set_epoch(source.data) for source in plan.source.sources()):
            with parts.engine.copies.changing_alike():
                plan.set_epoch(state.epoch)
        gpu = parts.engine.thread_group.gpu if within else self._device.fix()
        parts.buffers.pinned = str(self._device.fixed).startswith("cuda")
        setup = EpochSetup(plan, state, meetings, exact=self._evaluates, within=within)
        bar = ProgressBar(state.epoch, state.delivered) if self._progress and not within else None
        open_stream = partial(setup.open, bar if state.cursor is None or state.delivered else None)
        epoch = parts.new_epoch(
            state,
            open_stream,
            settings=self._settings,
            meters=self._meters,
            gpu=gpu,
            limit=SkipLimit(self._max_skipped),
            on_skip=self._skip_log.add,
            continues_live=continues_live,
        )
        return PreparedEpoch(epoch, setup, bar)


def _plan_of(
    workers: WorkerCount, settings: Settings, device: DeviceChoice | None, ordered: bool, stages: Sequence[Stage]
) -> Plan:
    """The user's stages, and those that the loader adds after them."""
    added: list[Stage] = []
    if (shard := source_of(stages).shard) and shard.lanes:
        shard.spec()  # It raises if the world size does not divide them.
        added.append(Lanes(name="lanes", count=shard.lanes))
    if workers:
        added.append(WorkerStage.of(stages, workers, settings, ordered=ordered))
    elif asks_for_processes(stages):
        prepare_for_workers()
    if shard:
        added.append(EvenRanks(name="shard", batched=makes_batches(stages), even=shard.even))
    if device is not None:
        added.append(ToDevice(name="device", device=device))
    return Plan((*stages, *added), ordered)
