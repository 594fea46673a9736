"""The default for sync functions: threads, unless a function draws from the global random generators.

Threads share those generators with each other and with the training step, so such draws cannot repeat. The generators
are therefore compared around a function's first calls in each epoch. If they have moved, the call is made again in a
seeded process, where nothing else draws. If it draws there too, all its later calls go to such processes.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, LifoQueue
from typing import Any

import numpy as np
import torch

from aioloader.errors import log
from aioloader.executors import calls, generators, limits, pickling
from aioloader.executors.base import ExecutorContext
from aioloader.executors.copies import generators_in
from aioloader.executors.job import Dropped, Failure, FinalError, Job, Position, Step, current_job
from aioloader.executors.thread import Threads, datasets_in
from aioloader.executors.thread_group import OwnThread
from aioloader.process.executor import JobSupervisor, StepService
from aioloader.process.worker import ProcessLauncher

# Watching a call takes about 50 microseconds and a copy of its sample. It stops at whichever limit comes first.
_FIRST_EPOCH_CALLS, _LATER_CALLS, _MOST_SECONDS = 512, 4, 0.05
_STILL = 0.1  # seconds without a draw, after which the first call does not wait for the consumer
_MOST_MISTAKEN = 1.0  # seconds for calls that are made again only because something else drew
_TRIALS = 5


class WatchedThreads(Threads):
    def __init__(self, steps: Sequence[Step], context: ExecutorContext, concurrency: int | None) -> None:
        super().__init__(steps, context)
        processes = concurrency or min(limits.cores(), 8)
        self._watches = [_Watch(step, context, processes) if step.watched else None for step in steps]

    @property
    def one_at_a_time(self) -> bool:
        """Once a dataset has moved, each process has a copy of its own."""
        return super().one_at_a_time and not (self._watches[0] and self._watches[0].moved)

    def position(self, job: Job) -> Position:
        starting = (supervisor := self._supervisor(job)) is not None and supervisor.call() is None
        return Position(len(job.results), None if starting else job.step)

    def stack(self, job: Job) -> str:
        return supervisor.stack() if (supervisor := self._supervisor(job)) else super().stack(job)

    def evict(self, job: Job) -> None:
        for watch in filter(None, self._watches):
            watch.processes.kill(job)
        super().evict(job)

    async def close(self) -> None:
        await super().close()
        for watch in filter(None, self._watches):
            watch.processes.close()

    def _calls_plainly(self) -> bool:
        return not any(watch.wanted() for watch in filter(None, self._watches))

    def _supervisor(self, job: Job) -> JobSupervisor | None:
        busy = (watch.processes.busy.get(job) for watch in filter(None, self._watches))
        return next((each[0] for each in busy if each), None)

    def _call(self, functions: calls.Calls, job: Job) -> None:
        pairs = zip(self._watches, functions, strict=True)
        super()._call([watch.wrap(job, call) if watch else call for watch, call in pairs], job)


class _SeededProcesses:
    """They start when first needed. A thread borrows one for each call.

    Handing the call to the threads of `Processes` would cost about 80 microseconds more each time.
    """

    def __init__(self, step: Step, context: ExecutorContext, most: int) -> None:
        self.busy: dict[Job, tuple[JobSupervisor, Job]] = {}
        self._step = step
        self._context = context
        self._stopping = threading.Lock()
        self._launcher = ProcessLauncher(StepService([step]), partial(context.sending, step))
        self._uses = ExitStack()
        self._used: set[JobSupervisor] = set()
        self._most = most
        self._idle: LifoQueue[JobSupervisor] = LifoQueue()
        for _ in range(most):
            self._idle.put(JobSupervisor(self._launcher))

    def call(self, job: Job, value: Any, *, reports_draws: bool = False) -> Job:
        """A job of the one call that `job` is at, with its outcome."""
        at, index, listed = job.step, len(job.results), self._step.list_size
        own = Job([self._step], value if listed else [value], job.ids if listed else [job.ids[index]], job.draws)
        own.attempt, own.epoch, own.reports_draws = 0 if at else job.attempt, job.epoch, reports_draws
        job.step = None  # The wait for a process does not count against the timeout.
        supervisor = self._borrow(job)
        try:
            self.busy[job] = (supervisor, own)
            if supervisor not in self._used:
                self._used.add(supervisor)
                self._uses.enter_context(self._launcher)
            job.step = at
            if not self._launcher.closing.is_set():
                supervisor.run(own)
        finally:
            del self.busy[job]
            self._idle.put(supervisor)
        if not own.results:
            raise FinalError("the call was given up")
        return own

    def _borrow(self, job: Job) -> JobSupervisor:
        while not (job.abandoned or self._launcher.closing.is_set()):
            with suppress(Empty):
                return self._idle.get(timeout=0.1)
        raise FinalError("the call was given up")

    def kill(self, job: Job) -> None:
        if found := self.busy.get(job):
            found[1].abandon()
            found[0].kill()

    def close(self) -> None:
        self._launcher.closing.set()
        for job in list(self.busy):
            self.kill(job)
        if self._used:
            self._context.thread_group.start(OwnThread("close", self.stop))

    def stop(self) -> None:
        """Ends the processes, once they are idle. A later call starts them again."""
        if not self._used:
            return
        with self._stopping:
            supervisors = [self._idle.get() for _ in range(self._most)]
            for supervisor in supervisors:
                supervisor.close()
            self._used.clear()
            self._uses.close()
            for supervisor in supervisors:
                self._idle.put(supervisor)


class _Watch:
    """One function's calls: watched, then left alone or moved."""

    undone = 0  # how often any watch has put the generators back, which could hide a draw from another

    def __init__(self, step: Step, context: ExecutorContext, processes: int) -> None:
        self.moved = False
        self.processes = _SeededProcesses(step, context, processes)
        self._step = step
        self._generators: generators.Generators | None = None
        self._counts = threading.Lock()
        self._verdict = threading.Lock()  # No new call begins while one is being judged.
        self._epoch: object = None
        self._calls_left = self._clean = self._calling = self._open = 0
        self._seconds_left = 0.0
        self._mistaken = 0.0
        self._unsent: BaseException | None = None  # why it cannot go to a process
        self._attributes: _Attributes | None = None
        self._first = self._latest = generators.GeneratorStates()  # before and after the calls that are open

    def wrap(self, job: Job, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if job.waiters is not self._epoch:
            # Where something else draws all the time, each epoch would begin with the start of a process.
            self._calls_left = _FIRST_EPOCH_CALLS if self._epoch is None else 0 if self._mistaken else _LATER_CALLS
            self._epoch, self._clean, self._seconds_left = job.waiters, 0, _MOST_SECONDS
        return partial(self._call, call) if self.wanted() else call

    def wanted(self) -> bool:
        unsure = self._calls_left > 0 and self._seconds_left > 0 and self._mistaken < _MOST_MISTAKEN
        return self.moved or unsure or self._verdict.locked()

    def _states(self) -> generators.GeneratorStates:
        if self._generators is None:  # A cache would freeze the draws of a function's own generators too.
            held = generators_in(self._step.fn) if self._step.cached else []
            self._generators = {**generators.GLOBALS, **{str(at): each for at, each in enumerate(held)}}
        return generators.capture(self._generators)

    def _call(self, call: Callable[[Any], Any], value: Any) -> Any:
        if not self.wanted():
            return call(value)
        job = current_job.get()
        assert job is not None
        if not self.moved:
            self._wait_for_quiet(job)
        if self.moved:
            return self._result(job, self.processes.call(job, value))
        try:
            return self._watched(job, partial(calls.whole, self._step, call), value)
        finally:
            with self._counts:
                self._open -= 1
                if self.moved and not self._open and self._latest and self._states() == self._latest:
                    _Watch.undone += 1
                    generators.restore(generators.GLOBALS, self._first)  # Nothing else has drawn since.
                done = not (self._open or self.wanted())
            if done:
                self.processes.stop()

    def _wait_for_quiet(self, job: Job) -> None:
        """The first call waits until the consumer does, so that the two do not draw at once."""
        at, job.step = job.step, None
        seen, since = None, 0.0
        while not (self._clean or job.waiters or job.abandoned):
            if seen != (seen := self._states()):
                since = time.monotonic()
            elif time.monotonic() - since > _STILL:
                break
            time.sleep(0.0005)
        with self._verdict:
            job.step = at

    def _watched(self, job: Job, call: Callable[[Any], Any], value: Any) -> Any:
        with self._counts:
            before, undone = self._states(), _Watch.undone
            self._first = self._first if self._open else before
            self._attributes = self._attributes or _Attributes(self._step.fn)
            self._open += 1
            self._calling += 1
        started, waiters, first = time.thread_time(), tuple(job.waiters), not self._clean
        copy = _Copy(value)  # The call may change its sample.
        self._seconds_left -= time.thread_time() - started
        called, outcome, error = time.perf_counter(), None, None
        try:
            outcome = call(value)
        except Exception as raised:
            error = raised
        seconds = time.perf_counter() - called
        with self._counts:
            self._calling -= 1
            self._latest = after = self._states()
        if self.moved or after != before or undone != _Watch.undone:
            alone = first or bool(waiters and waiters == tuple(job.waiters))
            if again := self._judge(job, call, copy, seconds, alone=alone):
                copy.undo_changes()
                return self._result(job, again)
        self._clean += 1
        self._calls_left -= 1
        if error is not None:
            try:
                raise error
            finally:
                del error  # Or this frame and the error would keep each other alive.
        return outcome

    def _judge(self, job: Job, call: Callable[[Any], Any], copy: "_Copy", seconds: float, *, alone: bool) -> Job | None:
        """The call as a process makes it, or None if the function did not draw. `alone`: the consumer did not run."""
        at, job.step = job.step, None
        with self._verdict:
            job.step = at
            if not self.moved and self._mistaken < _MOST_MISTAKEN:
                if self._unsent is None and (again := self._in_process(job, copy)):
                    self.moved = True
                    log.warning(
                        "stage %r draws from torch's, NumPy's or Python's global generator, so it now runs in seeded "
                        "processes, where its draws repeat. Loader(workers='auto') is quicker",
                        self._step.name,
                    )
                    return again
                if self._unsent is not None and alone:
                    if self._draws_here(job, lambda: call(copy.value()), seconds):
                        raise FinalError(
                            "this function draws from torch's, NumPy's or Python's global generator, which threads "
                            "share, and it cannot move to a seeded process. Draw from aioloader.rng(), or make it "
                            "picklable and pass on='process', or pass on='thread' to accept draws that do not repeat. "
                            f"The process said: {self._unsent}"
                        ) from self._unsent
                    self._mistaken = _MOST_MISTAKEN
        return self.processes.call(job, copy.value()) if self.moved else None

    def _in_process(self, job: Job, copy: "_Copy") -> Job | None:
        """The call, if it draws there."""
        again = self.processes.call(job, copy.value(), reports_draws=True)
        if _is_fatal(again.results[0]) and self._attributes is not None:  # A call may have opened a file.
            self._wait_for_calls(job)
            self._attributes.swap()
            again = self.processes.call(job, copy.value(), reports_draws=True)
            if not again.drew_globally:
                self._attributes.swap()
        if again.drew_globally:
            return again
        if _is_fatal(failure := again.results[0]) or (copy.packed is None and type(failure) is Failure):
            self._unsent = failure.error
        self._mistaken += max(again.seconds, 0.001)
        return None

    def _wait_for_calls(self, job: Job) -> None:
        at, job.step = job.step, None
        while self._calling and not job.abandoned:
            time.sleep(0.001)
        job.step = at

    def _draws_here(self, job: Job, call: Callable[[], object], seconds: float) -> bool:
        """Without a process to ask: whether the generators move during each of several calls, and never between."""
        at = job.step
        self._wait_for_calls(job)
        try:
            for _ in range(_TRIALS):
                job.step, before = None, self._states()
                time.sleep(min(max(2 * seconds, 0.02), 1.0))
                if self._states() != before:
                    return False
                job.step = at
                try:
                    call()
                except Exception:
                    log.debug("a trial call of stage %r failed", self._step.name, exc_info=True)
                if self._states() == before:
                    return False
            return True
        finally:
            job.step = at

    def _result(self, job: Job, done: Job) -> Any:
        """As the function would have returned it."""
        step, result = self._step, done.results[0]
        job.drew |= done.drew
        if type(result) is Failure:
            if result.fatal:
                raise FinalError(str(result.error)) from result.error
            raise result.error
        if step.list_size:
            return done.results
        if step.kind == "map":
            return result
        return result is not Dropped if step.kind == "filter" else [] if result is Dropped else result


def _is_fatal(result: object) -> bool:
    return isinstance(result, Failure) and result.fatal


class _Attributes:
    """Those that a dataset or a callable object had before its first call."""

    def __init__(self, fn: object) -> None:
        owner = getattr(fn, "__self__", fn)
        self._others = [
            (vars(each), {name: _shallow(value) for name, value in vars(each).items()})
            for each in datasets_in(owner)
            if type(getattr(each, "__dict__", None)) is dict
        ]

    def swap(self) -> None:
        for own, other in self._others:
            now = own.copy()
            own.update(other)
            for name in now.keys() - other.keys():
                del own[name]
            other.clear()
            other.update(now)


def _shallow(value: object) -> object:
    """A dict of open files begins empty."""
    return {} if type(value) is dict and not value else value


class _Copy:
    """A sample as it was before a call."""

    def __init__(self, sample: Any) -> None:
        self._sample = sample
        try:
            self.packed: bytes | None = pickling.pack_samples(sample)
        except Exception:
            self.packed = None

    def value(self) -> Any:
        return self._sample if self.packed is None else pickling.unpack(self.packed)

    def undo_changes(self) -> None:
        """The sample may be the source's own, which the next epoch reads again."""
        if self.packed is not None:
            _put_back(self._sample, self.value())


def _put_back(sample: Any, before: Any) -> Any:
    """`sample` with the contents of `before`, or `before` if it cannot be changed in place."""
    if type(sample) is not type(before):
        return before
    if isinstance(sample, dict):
        for key in sample.keys() - before.keys():
            del sample[key]
        sample.update({key: _put_back(sample.get(key), value) for key, value in before.items()})
    elif isinstance(sample, tuple | list):
        items = [_put_back(*pair) for pair in zip(sample, before, strict=False)]
        if isinstance(sample, list):
            sample[:] = items + before[len(items) :]
    elif isinstance(sample, np.ndarray | torch.Tensor) and before.shape == sample.shape:
        if ((before != sample) & (before == before)).any():  # What is unchanged may be read-only.
            sample[...] = before
    else:
        return before
    return sample
