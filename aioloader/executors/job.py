"""A chunk of samples, the functions to call on each, and the record of how that went."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from aioloader.errors import LoaderError, WorkerDied
from aioloader.order.identity import Identity, describe, essence
from aioloader.order.permutation import digest
from aioloader.tensors.buffers import BufferPool


class Dropped:
    """The class itself is the result for a sample that a filter refused."""


class Redo:
    """The class itself is the result for a sample that was lost through no fault of its own."""


class FinalError(LoaderError):
    """Raised in a call's place. No retry or skip can get past it."""


class Position(NamedTuple):
    """The call that a running job is in."""

    sample: int
    step: int | None  # None until its worker is ready
    member: str = ""  # when one sample is a whole batch: where in it


@dataclass(frozen=True)
class Step:
    """What a worker needs to know about one stage."""

    name: str
    number: float  # its place in the pipeline, which keys its random draws
    fn: Callable[..., Any]
    kind: Literal["map", "filter", "flat_map"] = "map"
    is_async: bool = False
    setup: Callable[[], Any] | None = None
    list_size: int | None = None  # `fn` takes and returns a list of up to this many samples
    fixed_lists: bool = True  # the lists do not depend on timing, so they may share random draws
    set_epoch: Callable[[int], object] | None = None  # for a worker that has its own copy of the dataset
    dataset: object = None  # the user's own, which threads must call one at a time
    watched: bool = False  # the user's function, with no `on=`: it leaves the threads if it draws globally
    cached: bool = False  # a cache keeps its results, so it must not draw
    draw_key: int | None = None  # keys its random draws in place of `number`
    torch_draws: bool = False  # the media functions draw from torch's generator, as under torch's `DataLoader`


@dataclass(frozen=True)
class Failure:
    """The result for a sample whose call failed."""

    step: int
    error: BaseException
    fatal: bool = False  # not the sample's fault: neither retried nor skipped

    @property
    def same_draws(self) -> bool:
        """Whether a retry repeats the random draws."""
        return isinstance(self.error, WorkerDied)


class Draws(NamedTuple):
    """What random draws depend on, apart from the stage and the sample."""

    seed: int
    epoch: int
    passes: tuple[int, ...] = ()


class ResultHook(Protocol):
    """Work that a worker does on its results while they are fresh, for whatever follows the stage."""

    @property
    def first(self) -> int:
        """How many results there must be for its first call."""

    def __call__(self, results: list[Any], failed: bool) -> int:
        """May replace the latest results, among which a `Failure` may be if `failed`. It must not raise.

        Returns how many there must be for its next call.
        """

    def part(self, start: int, stop: int) -> "ResultHook":
        """For a job of some of these samples."""

    def in_process(self, buffers: BufferPool) -> "ResultHook":
        """In a worker process that has been sent it: the same, with that worker's buffers."""


class Job:
    """Consecutive samples for one worker.

    The worker appends to `results`, so `len(results)` and `step` say which call it is in, at no cost for
    each sample. The engine may shorten `values` at any time to take the rest away.
    """

    __slots__ = (
        "_generator", "abandoned", "attempt", "began", "cpu", "draws", "drew", "drew_globally", "epoch", "gil_taken",
        "handle", "hook", "ids", "irregular", "on_done", "reports_draws", "results", "seconds", "step", "steps",
        "timed", "timings", "values", "waiters",
    )  # fmt: skip

    def __init__(
        self,
        steps: Sequence[Step],
        values: list[Any],
        ids: Sequence[Identity],
        draws: Draws,
        on_done: Callable[[Any], None] = lambda job: None,
    ) -> None:
        self.steps = steps
        self.values = values
        self.ids = ids
        self.draws = draws
        self.epoch = draws.epoch  # for a copy of the dataset
        self.on_done = on_done  # runs on the engine's thread
        self.attempt = 0  # of the first step: a stage with retries is never fused behind another
        self.hook: ResultHook | None = None
        self.timed = True  # time each call, not only the whole job
        self.results: list[Any] = []
        self.step: int | None = None  # None while it is in no call
        self.irregular = False  # `results` may hold a Failure or Redo
        self.began = 0.0  # by `perf_counter`, if it ran in this process
        self.seconds = 0.0
        self.cpu = 0.0  # if it ran in one of our threads
        self.gil_taken: bool | None = None  # what a probe after it found, if there was one
        self.timings: Sequence[list[float]] = ()  # for each step, the seconds of each call
        self.drew = False  # `rng()` was called, or a call was seen to draw from another generator
        self.drew_globally = False  # the latter
        self.reports_draws = False  # a process must look for that
        self.waiters: Collection[object] = ()  # one for each wait that the consumer is in
        self.abandoned = False
        self.handle: Any = None  # the executor's own
        self._generator: tuple[tuple[int, int], np.random.Generator] | None = None

    def fail(self, failure: Failure) -> None:
        """Gives the same failure to every sample that has no result yet."""
        self.irregular = True
        self.results += [failure] * (len(self.values) - len(self.results))

    def trial(self, values: list[Any]) -> "Job":
        """The same work, with results of its own."""
        trial = Job(self.steps, values, self.ids, self.draws)
        trial.attempt, trial.hook, trial.timed = self.attempt, self.hook, self.timed
        return trial

    def adopt(self, trial: "Job") -> None:
        self.irregular, self.drew, self.timings = trial.irregular, trial.drew, trial.timings
        self.began, self.seconds = trial.began, trial.seconds
        self.results += trial.results

    def abandon(self) -> None:
        """Nobody wants the results: the worker stops after its current call."""
        self.abandoned = True
        self.values.clear()

    def key(self, index: int, step: int) -> int:
        """The seed of one call."""
        attempt, stage = 0 if step else self.attempt, self.steps[step]
        key = stage.number if stage.draw_key is None else stage.draw_key
        return digest(*self.draws, key, essence(self.ids[index]), attempt)

    def generator(self) -> np.random.Generator:
        call = (min(len(self.results), len(self.ids) - 1), self.step or 0)
        if self._generator is None or self._generator[0] != call:
            self._generator = (call, np.random.Generator(np.random.PCG64(self.key(*call))))
        self.drew = True
        return self._generator[1]


def next_wanted(queue: deque[Job]) -> Job | None:
    while queue:
        if not (job := queue.popleft()).abandoned:
            return job
    return None


current_job: ContextVar[Job | None] = ContextVar("aioloader_job", default=None)


def rng() -> np.random.Generator:
    """Inside a stage's function: a generator fixed by the seed, the epoch, the stage and the sample.

    Calling it again for the same sample returns the same generator.
    """
    job = current_job.get()
    if job is None or job.step is None:
        raise LoaderError(
            "rng() works only inside a stage's function or a dataset's __getitem__, while a loader calls it"
        )
    return job.generator()


def whereabouts(job: Job, position: Position) -> str:
    """The stage and the sample that a job is at."""
    if position.step is None:
        return f"in the setup of stage {job.steps[0].name!r}"
    sample = position.member or describe(job.ids[min(position.sample, len(job.ids) - 1)])
    return f"in stage {job.steps[position.step].name!r}, on {sample}"
