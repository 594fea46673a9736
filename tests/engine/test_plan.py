"""What the planning step decides, and that a stage or an executor needs nothing else to fit in."""

from dataclasses import dataclass

import numpy as np
import pytest

from aioloader import Loader, source
from aioloader.engine import options
from aioloader.engine.plan import plan_stages
from aioloader.engine.stage import Batching, Stage
from aioloader.engine.stream import Chunk
from aioloader.engine.wrappers import Wrapper
from aioloader.executors.registry import EXECUTORS
from aioloader.executors.thread import Threads
from aioloader.pipeline import stages_of
from aioloader.tensors.early import StackBatches
from tests.resume import check_resume
from tests.support import ListedNumbers, Numbers, load


def planned(pipeline, field, **options):
    return [getattr(each, field) for each in plan_stages(stages_of(pipeline), **options)]


@pytest.mark.parametrize(
    ("pipeline", "fused"),
    [
        (source(Numbers(1)).map(abs).filter(abs).flat_map(range).map(abs), [False, False, True, True, False]),
        (source(Numbers(1), on="process").map(abs, on="process"), [False, True]),
        (source(Numbers(1)).map(abs, retries=1).map(abs, concurrency=2).map(abs), [False] * 4),
        (source(Numbers(1)).map(abs, on="process").map(abs, on="process"), [False, False, True]),
        (source(ListedNumbers(1)).map(abs).map(list, batch_size=2), [False] * 3),
    ],
)
def test_neighbours_are_fused_where_one_call_can_run_both(pipeline, fused):
    assert planned(pipeline, "fused") == fused


def test_a_stage_is_told_of_the_batch_that_follows():
    pipeline = source([1]).map(abs).batch(4).batch(2, collate=list)
    assert planned(pipeline, "collation") == [None, Batching(4, False, stacks=True, whole=True), None, None]
    assert planned(pipeline, "batch_size") == [4, 4, 2, None]


def test_order_is_given_up_only_after_the_last_stage_that_needs_it():
    pipeline = source([1]).map(abs).shuffle(window=2).map(abs).batch(2)
    assert planned(pipeline, "ordered", ordered=False) == [True, True, False, False, False]


def test_fused_stages_stack_small_batches_in_the_worker_and_keep_their_own_counts(monkeypatch):
    stacked, stack = [], StackBatches.__call__
    monkeypatch.setattr(StackBatches, "__call__", lambda *arguments: stacked.append(1) or stack(*arguments))
    with Loader(source(Numbers(40_000)).shuffle().map(np.int64, name="cast").batch(4)) as loader:
        assert sorted(n for batch in loader for n in batch.tolist()) == list(range(40_000))
        assert stacked and loader.stats()["source"].count == loader.stats()["cast"].count >= 40_000


@dataclass(frozen=True, kw_only=True)
class Negate(Stage):
    def open(self, planned, context, saved):
        upstream = planned.open_upstream(context, saved)
        return Negating(upstream, upstream.cursor)


class Negating(Wrapper):
    async def pull(self, want):
        message = await self._upstream.pull(want)
        if isinstance(message, Chunk):
            message.values = [-value for value in message.values]
        return message


def test_a_new_stage_has_a_length_a_repr_and_a_resume():
    def build(concurrency):
        return source(Numbers(7), concurrency=concurrency)._then(Negate(name="negate")).batch(3, collate=list)

    assert check_resume(build) == [[0, -1, -2], [-3, -4, -5], [-6]]
    assert len(Loader(build(1))) == 3 and "Negate -> batch(3)" in repr(build(1))


def test_a_new_executor_is_one_class_and_one_entry(monkeypatch):
    jobs = []

    class Counting(Threads):
        def submit(self, job):
            jobs.append(len(job.values))
            super().submit(job)

    monkeypatch.setitem(EXECUTORS, "counting", Counting)
    assert load(source(range(5)).map(str, on="counting")) == list("01234") and sum(jobs) >= 5
    with pytest.raises(ValueError, match="'counting'"):
        options.CheckedOptions.of({"on": "elsewhere"})
