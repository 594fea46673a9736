"""Calling a stage's functions in a process that makes one call at a time, so that each can have the generators."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from aioloader.executors import calls, pickling
from aioloader.executors.copies import generators_in
from aioloader.executors.generators import GLOBALS, capture, moved_since, restore, seed_globals, seed_one
from aioloader.executors.job import Job, Step
from aioloader.order.permutation import digest
from aioloader.process.child import exit_as_asked
from aioloader.process.status import CALLS, INDEX, STEP, STOP, TIMEOUT, Status, microseconds
from aioloader.tensors.samples import mean_size

_NOT_RNG = 0x9E3779B97F4A7C15_F39CC0605CEDC834  # keeps the global generators apart from `rng()`
_SEEDING = 10e-6  # about the seconds that it takes for one call
_TRIAL_CALLS = 512  # in which functions must not draw, before they are called without seeding
_FEWEST_UNSEEDED = 16
_LARGEST_COPIED = 8192  # bytes of a sample


class SeededSteps:
    """Every call gives what it would with all the generators that it can reach seeded for it alone.

    Seeding takes longer than a quick function does. So once such functions have made many calls without a draw, a job
    is tried without it. If a generator has moved after all, the job is run again, seeded, on a copy of its samples.
    """

    def __init__(
        self, steps: Sequence[Step], stack: ExitStack, status: Status, timeouts: Sequence[float | None] = ()
    ) -> None:
        seed_globals(0)  # so that a `setup` builds the same thing in every worker
        self._status = status
        self._timeouts = timeouts or [None] * len(steps)
        self._plain = [
            partial(calls.whole, step, call) if step.kind == "flat_map" or step.list_size else call
            for step, call in zip(steps, calls.enter(steps, stack), strict=True)
        ]
        found = [generators_in(step.fn) if pickling.received_generators else [] for step in steps]
        self._held = [{str(at): each for at, each in enumerate(held)} for held in found]
        self._may_draw = any(self._held) or any(step.cached or step.list_size for step in steps)
        self._trials = _TRIAL_CALLS
        self._seeded_jobs = 0  # to come, because leaving the seeding out would gain little

    def run(self, job: Job, before: Callable[[int], None] | None = None) -> None:
        """`before` gets the step of each call that is about to be made, and may raise in its place."""
        self._seeded_jobs, started = self._seeded_jobs - 1, time.thread_time()
        if before or job.reports_draws or self._may_draw or self._trials > 0 or not self._ran_unseeded(job):
            seeded = [partial(self._seeded, job, at, before) for at in range(len(job.steps))]
            calls.run(job, self._shown(job, seeded))
        if time.thread_time() - started > 10 * _SEEDING * len(job.results):
            self._seeded_jobs = max(1, self._seeded_jobs + 1)

    def _ran_unseeded(self, job: Job) -> bool:
        values, started = job.values.copy(), time.thread_time()
        if self._seeded_jobs >= 0 or len(values) < _FEWEST_UNSEEDED or mean_size(values) > _LARGEST_COPIED:
            return False
        try:
            copy = pickling.pack_samples(values)  # A function may change its sample.
        except Exception:
            self._may_draw = True
            return False
        if time.thread_time() - started > _SEEDING / 2 * len(values):
            self._seeded_jobs = 4
        trial, job.step = job.trial(values), 0  # Nobody may see its results until they are known to be right.
        seed_globals(0)
        with _reads_of_torchs_generator() as reads:
            calls.run(trial, self._shown(trial, self._plain))
        if reads or moved_since(0):
            self._may_draw = True
            job.values[:] = pickling.unpack(copy)[: len(job.values)]
            return False
        job.adopt(trial)
        return True

    def _shown(self, job: Job, functions: calls.Calls) -> calls.Calls:
        """They write each call to the status page, and end the job early if that page says so."""
        status, results = self._status, job.results

        def shown(at: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
            # A dataset's `__getitems__` has the time of all its samples.
            timeout = microseconds(self._timeouts[at], 1 if job.steps[at].fixed_lists else len(job.ids))

            def call(value: Any) -> Any:
                status[INDEX], status[TIMEOUT] = len(results), timeout
                status[CALLS] += 1
                status[STEP] = at
                try:
                    return function(value)
                except SystemExit as request:
                    exit_as_asked(request)
                finally:
                    if status[STOP]:
                        del job.values[len(results) + 1 :]

            return call

        return [shown(at, function) for at, function in enumerate(functions)]

    def _seeded(self, job: Job, at: int, before: Callable[[int], None] | None, value: Any) -> Any:
        if before is not None:
            before(at)
        seed, step = job.key(len(job.results), at), job.steps[at]
        seed_globals(seed ^ _NOT_RNG)
        # A cache must not keep draws, and lists that depend on timing must not share them.
        reports = step.cached or not step.fixed_lists
        if self._held[at] or reports or job.reports_draws:
            return self._watched(job, at, seed, value, reports=reports)
        if self._may_draw or self._trials <= 0:
            return self._plain[at](value)
        self._trials -= at == 0
        try:
            with _reads_of_torchs_generator() as reads:
                return self._plain[at](value)
        finally:
            self._may_draw = bool(reads) or moved_since(seed ^ _NOT_RNG)

    def _watched(self, job: Job, at: int, seed: int, value: Any, *, reports: bool) -> Any:
        held = self._held[at]
        # `set_epoch` must find them alike in every worker, since it may shuffle with them.
        kept = capture(held) if job.steps[at].set_epoch else {}
        for name, generator in held.items():
            seed_one(generator, digest(seed, name))
        watched = {**GLOBALS, **held} if reports else GLOBALS if job.reports_draws else {}
        before = capture(watched)
        try:
            return self._plain[at](value)
        finally:
            if capture(watched) != before:
                job.drew = job.drew_globally = True
            restore(held, kept)


@contextmanager
def _reads_of_torchs_generator() -> Iterator[list[str]]:
    """`torch.initial_seed()` and `fork_rng()` depend on the seeding, and leave the generator as it was."""
    reads: list[str] = []
    torch.random.default_generator = _Noting(reads)  # type: ignore[attr-defined, assignment]
    try:
        yield reads
    finally:
        torch.random.default_generator = torch.default_generator  # type: ignore[attr-defined]


class _Noting:
    def __init__(self, reads: list[str]) -> None:
        self._reads = reads

    def __getattr__(self, name: str) -> Any:
        self._reads.append(name)
        return getattr(torch.default_generator, name)
