"""The loops that call a stage's functions on a job's samples, wherever the worker is."""

import asyncio
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from itertools import islice
from time import perf_counter
from types import CoroutineType, GeneratorType
from typing import Any

from aioloader.errors import log
from aioloader.executors.job import Dropped, Failure, Job, Step, current_job
from aioloader.tensors.samples import own_copy
from aioloader.tensors.table import Table

Calls = Sequence[Callable[[Any], Any]]


def _with_resource(fn: Callable[..., Any], resource: object) -> Callable[[Any], Any]:
    return lambda sample: fn(sample, resource)


def _context_manager(step: Step) -> Any:
    assert step.setup is not None
    manager = step.setup()
    if not (hasattr(manager, "__enter__") or hasattr(manager, "__aenter__")):
        if isinstance(manager, CoroutineType):
            manager.close()
        raise TypeError(
            f"setup must return a context manager, not a {type(manager).__name__}: "
            "use contextlib.contextmanager, or wrap the value in contextlib.nullcontext"
        )
    return manager


def enter(steps: Sequence[Step], stack: ExitStack) -> Calls:
    """Enters the steps' `setup` on `stack`, and returns their functions of one argument."""
    calls = []
    for step in steps:
        if step.setup is None:
            calls.append(step.fn)
            continue
        manager = _context_manager(step)
        if hasattr(manager, "__enter__"):
            resource = stack.enter_context(manager)
        else:
            runner = stack.enter_context(asyncio.Runner())
            resource = runner.run(_result(manager.__aenter__()))
            stack.callback(lambda r, m: r.run(_result(m.__aexit__(None, None, None))), runner, manager)
        calls.append(_with_resource(step.fn, resource))
    return calls


def leave(steps: Sequence[Step], stack: ExitStack) -> None:
    """Nobody waits for this any more, so a failure is logged."""
    try:
        stack.close()
    except Exception:
        log.exception("the setup of stage %r failed as it was left", steps[-1].name)


async def _result(awaitable: Any) -> Any:
    return await awaitable


async def enter_async(step: Step, stack: AsyncExitStack) -> Callable[[Any], Any]:
    manager = _context_manager(step)
    if hasattr(manager, "__aenter__"):
        return _with_resource(step.fn, await stack.enter_async_context(manager))
    return _with_resource(step.fn, stack.enter_context(manager))


class EpochForwarder:
    """Tells a worker's own copy of the dataset each new epoch."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._set_epoch = steps[0].set_epoch
        self._epoch: int | None = None

    def enter(self, job: Job) -> bool:
        """False if that failed, and the job with it."""
        try:
            if self._set_epoch is not None and self._epoch != job.epoch:
                self._set_epoch(job.epoch)
                self._epoch = job.epoch
        except Exception as error:
            job.fail(Failure(0, error, fatal=True))
            return False
        return True


def survives_errors(iterator: object) -> bool:
    """A generator that has raised is over: reading on would look like a complete epoch."""
    return not (hasattr(iterator, "throw") or hasattr(iterator, "athrow"))


def setup_failure(error: BaseException) -> Failure:
    if not getattr(error, "__notes__", None):
        error.add_note("raised by the stage's setup")
    return Failure(0, error, fatal=True)


def run(job: Job, calls: Calls) -> None:
    """Calls sync functions on each sample that the job still has."""
    token = current_job.set(job)
    job.step = 0
    started = job.began = perf_counter()
    if job.steps[0].list_size:
        count = len(job.values)
        try:
            job.results = _as_long(calls[0](job.values.copy()), count)
        except BaseException as error:
            job.fail(Failure(0, error))
    else:
        quick = not job.timed and all(step.kind == "map" for step in job.steps)
        loop, hook = _run_fused if len(calls) > 1 else _run_one, job.hook
        job.timings = () if quick else [[] for _ in calls]
        values, due = iter(job.values), hook.first if hook else sys.maxsize
        while True:
            (loop if quick else _run_timed)(job, calls, islice(values, due - len(job.results)))
            if hook is None or len(job.results) < due:
                break
            job.step = None  # A result that is read before the hook has replaced it costs a second copy of its batch.
            due = hook(job.results, job.irregular)
            job.step = 0
    job.seconds = perf_counter() - started
    current_job.reset(token)


# For the cheapest samples every instruction in these loops shows, so there is one for each case.


def _run_one(job: Job, calls: Calls, values: Iterable[Any]) -> None:
    append, call = job.results.append, calls[0]
    for value in values:
        try:
            append(call(value))
        except BaseException as error:
            job.irregular = True
            append(Failure(0, error))


def _run_fused(job: Job, calls: Calls, values: Iterable[Any]) -> None:
    append, first, second, later = job.results.append, calls[0], calls[1], tuple(enumerate(calls))[2:]
    for value in values:
        try:
            job.step = 0
            value = first(value)
            job.step = 1
            value = second(value)
            if later:
                for job.step, call in later:
                    value = call(value)
        except BaseException as error:
            job.irregular = True
            value = Failure(job.step or 0, error)
        append(value)


def _run_timed(job: Job, calls: Calls, values: Iterable[Any]) -> None:
    steps = tuple(zip(range(len(calls)), calls, job.steps, job.timings, strict=True))
    before = perf_counter()
    for value in values:
        for job.step, call, step, timings in steps:
            try:
                value = _outcome(step, value, call(value))
            except BaseException as error:
                job.irregular = True
                value = Failure(job.step or 0, error)
            now = perf_counter()
            timings.append(now - before)
            before = now
            if value is Dropped or type(value) is Failure:
                break
        job.results.append(value)


def _outcome(step: Step, sample: Any, result: Any) -> Any:
    if type(result) is CoroutineType:
        result.close()
        raise TypeError("the function returned a coroutine: write it with `async def`")
    if step.kind == "map":
        return result
    return _children(result) if step.kind == "flat_map" else sample if result else Dropped


async def run_async(job: Job, call: Callable[[Any], Any]) -> None:
    """Awaits an async function on each sample that the job still has. Cancellation passes through."""
    current_job.set(job)
    job.step = 0
    step, results = job.steps[0], job.results
    started = job.began = perf_counter()
    if step.list_size:
        count = len(job.values)
        try:
            results += _as_long(await call(job.values.copy()), count)
        except Exception as error:
            job.fail(Failure(0, error))
    else:
        for value in job.values:
            try:
                if step.kind == "map":
                    value = await call(value)
                elif step.kind == "flat_map":
                    value = await _children_async(call(value))
                elif not await call(value):
                    value = Dropped
            except Exception as error:
                job.irregular = True
                value = Failure(0, error)
            results.append(value)
    job.seconds = perf_counter() - started


def whole(step: Step, call: Callable[[Any], Any], value: Any) -> Any:
    """The call with all of its work, which a generator would leave for later."""
    result = call(value)
    return _listed(result) if (step.kind == "flat_map" or step.list_size) and isinstance(result, Iterator) else result


def _listed(samples: Iterable[Any]) -> list[Any]:
    return list(map(own_copy, samples) if isinstance(samples, GeneratorType) else samples)


def _children(result: Any) -> Any:
    if result is None or isinstance(result, str | bytes | Mapping):
        raise TypeError(
            f"a flat_map function must return or yield its samples, but it returned {type(result).__name__}"
        )
    return _listed(result) or Dropped


async def _children_async(result: Any) -> Any:
    if not isinstance(result, AsyncIterable):
        result = await result
    return _children([own_copy(child) async for child in result] if isinstance(result, AsyncIterable) else result)


def _as_long(result: Any, count: int) -> list[Any]:
    if not hasattr(result, "__iter__") or isinstance(result, str | bytes | Mapping):
        raise WrongList(f"it returned a {type(result).__name__}")
    found: list[Any] = result if isinstance(result, Table) else _listed(result)  # type: ignore[assignment]
    if len(found) != count:
        raise WrongList(f"it returned {len(found)} for {count}")
    return found


class WrongList(ValueError):
    """A list function broke its contract. Retrying singly could hide that, so it ends the run."""

    def __str__(self) -> str:
        return f"a function that takes a list must return a list of the same length, but {self.args[0]}"
