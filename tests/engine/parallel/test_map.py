"""The parallel map by itself, on workers whose jobs end when and how the test says."""

import asyncio
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from aioloader.engine.context import Budget, Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import StagePool
from aioloader.engine.stream import Chunk, End, Notice
from aioloader.engine.watchdog import Watchdog
from aioloader.executors import calls
from aioloader.executors.base import Executor, Scaling
from aioloader.executors.job import Draws, Step
from aioloader.observe.meters import Meter, Meters
from aioloader.order.cursors import Positions
from aioloader.sources.indexed import Indices


class Manual(Executor):
    queued, splits = 0, True

    def __init__(self, steps):
        super().__init__(steps, None)
        self.jobs, self.most = [], 0

    def scaling(self):
        return Scaling(1, 1, 1, largest_job=3)

    def submit(self, job):
        self.jobs.append(job)
        self.most = max(self.most, len(self.jobs))

    def running(self):
        return []

    def finish(self, at):
        job = self.jobs.pop(at % len(self.jobs))
        calls.run(job, [self._steps[0].fn])
        job.on_done(job)


def start(fn, length, *, ordered=True, memory=1 << 30, **run):
    loop, steps, failures = asyncio.get_running_loop(), [Step("fn", 1, fn)], []
    context = Context(
        engine=SimpleNamespace(loop=loop), caller=None, epoch=0, draws=Draws(0, 0), budget=Budget(memory, id),
        reads_ahead=True, continues_live=False, meters=Meters(), buffers=None,
        calls_ahead=float("inf"),
        watchdog=Watchdog(loop, None, failures.append), fail=failures.append,
    )  # fmt: skip
    workers = Manual(steps)
    pool = StagePool(steps, [CheckedOptions.of(run)], [Meter("fn")], workers)
    return ParallelMap(context, Indices(length, None, 0, Positions(None)), pool, ordered=ordered), workers


async def drain(stream, workers, choices):
    """Every message, while the jobs end in the order that `choices` picks."""
    messages = []
    while not (messages and isinstance(messages[-1], End)):
        pull = asyncio.ensure_future(stream.pull(4))
        while not pull.done():
            await asyncio.sleep(0)
            if workers.jobs:
                workers.finish(choices.randrange(8))
        messages.append(pull.result())
    stream.close()
    return messages


def outcomes(messages):
    found = [each.values if isinstance(each, Chunk) else [f"skip {each.skip.index}"] for each in messages[:-1]]
    return [outcome for some in found for outcome in some]


@given(st.dictionaries(st.integers(0, 19), st.integers(1, 3)), st.integers(1, 4), st.booleans(), st.randoms())
def test_each_input_gets_one_outcome_however_its_job_ends(failures, concurrency, ordered, choices):
    left = dict(failures)

    def flaky(n):
        left[n] = left.get(n, 0) - 1
        return n if left[n] < 0 else 1 / 0

    async def main():
        stream, workers = start(flaky, 20, ordered=ordered, concurrency=concurrency, retries=1, errors="skip")
        return await drain(stream, workers, choices), workers.most

    messages, most = asyncio.run(main())
    found, expected = outcomes(messages), [f"skip {n}" if failures.get(n, 0) > 1 else n for n in range(20)]
    assert found == expected if ordered else sorted(found, key=str) == sorted(expected, key=str)
    assert messages[-1].error is None and most <= concurrency


@given(st.randoms())
def test_an_error_comes_after_all_that_precedes_it_and_names_its_culprit(choices):
    async def main():
        return await drain(*start(lambda n: 1 // (n - 9) * 0 + n, 20, concurrency=4), choices)

    messages = asyncio.run(main())
    assert outcomes(messages) == list(range(9)) and type(messages[-1].error) is ZeroDivisionError
    assert isinstance(messages[-1].culprit, Notice) and list(messages[-1].culprit.keys) == [9]


async def test_with_no_room_it_starts_what_is_wanted_and_nothing_more():
    stream, workers = start(bytes, 100, memory=1, concurrency=8)
    pull = asyncio.ensure_future(stream.pull(3))
    for _ in range(20):
        await asyncio.sleep(0)
    assert [value for job in workers.jobs for value in job.values] == [0, 1, 2]
    pull.cancel()
    stream.close()
    assert all(job.abandoned for job in workers.jobs)
