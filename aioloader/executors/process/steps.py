"""What a worker of `on="process"` does: a stage's functions, with the global generators seeded for each call."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader.executors import calls, pickling
from aioloader.executors.generators import seed_globals
from aioloader.executors.job import Draws, Failure, Job, ResultHook, Step, current_job
from aioloader.executors.process.child import exit_as_asked
from aioloader.executors.process.status import CALLS, INDEX, STEP, STOP
from aioloader.order.identity import Identity
from aioloader.tensors.buffers import BufferPool

NOT_RNG = 0x9E3779B97F4A7C15_F39CC0605CEDC834  # keeps the global generators apart from `rng()`


class JobRequest(NamedTuple):
    values: list[Any]
    ids: Sequence[Identity]
    draws: Draws
    attempt: int
    hook: ResultHook | None = None

    def job(self, steps: Sequence[Step]) -> Job:
        job = Job(steps, self.values, self.ids, self.draws)
        job.attempt = self.attempt
        return job


class JobResult(NamedTuple):
    results: list[Any]
    seconds: float
    cpu: float
    timings: Sequence[list[float]]
    drew: bool

    def fill(self, job: Job) -> None:
        job.results, job.seconds, job.timings, job.drew = self.results, self.seconds, self.timings, self.drew
        job.irregular = True


@dataclass(frozen=True)
class StepService:
    steps: Sequence[Step]

    def open(self, board: "memoryview[int]", pool: BufferPool, stack: ExitStack) -> Callable[[JobRequest], JobResult]:
        seed_globals(0)  # so that a `setup` builds the same thing in every worker
        functions = [_reporting(call, at, board) for at, call in enumerate(calls.enter(self.steps, stack))]
        epochs = calls.EpochForwarder(self.steps)

        def answer(request: JobRequest) -> JobResult:
            started, job = time.process_time(), request.job(self.steps)
            job.hook = request.hook and request.hook.in_process(pool)
            if epochs.enter(job):
                calls.run(job, functions)
            results = list(map(pickling.portable, job.results)) if job.irregular else job.results
            return JobResult(results, job.seconds, time.process_time() - started, job.timings, job.drew)

        return answer

    def host(self, answer_requests: Callable[[], None]) -> None:
        answer_requests()

    def salvage(self, reply: JobResult) -> JobResult:
        last, results = len(self.steps) - 1, []
        for result in reply.results:
            try:
                pickling.pack(result)
            except Exception as why:
                result = Failure(last, pickling.unsendable("the result", result, why, "back from a worker process"))
            results.append(pickling.ByValue(result))
        return reply._replace(results=results)


def _reporting(call: Callable[[Any], Any], step: int, board: "memoryview[int]") -> Callable[[Any], Any]:
    def reporting(value: Any) -> Any:
        job = current_job.get()
        assert job is not None
        index = len(job.results)
        board[INDEX], board[STEP] = index, step
        board[CALLS] += 1
        seed_globals(job.key(index, step) ^ NOT_RNG)
        try:
            return call(value)
        except SystemExit as request:
            exit_as_asked(request)
        finally:
            if board[STOP]:
                del job.values[index + 1 :]

    return reporting
