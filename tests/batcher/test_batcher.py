import asyncio
import collections
import dataclasses
import gc
import threading
import weakref
from pathlib import Path

import anyio
import numpy as np
import pytest
import torch

from aioloader import Batcher, CollateError, LoaderError, Overloaded
from aioloader.batcher import batcher as batcher_module
from aioloader.batcher.runner import split
from tests.support import PATIENCE, eventually, need_model, notes, run_script

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scores:
    values: object
    extra: object = None


class Held:
    """Doubles a batch, once the gate is open."""

    def __init__(self, gate):
        self.gate, self.batches = gate, []

    def __call__(self, batch):
        self.batches.append(batch.tolist())
        assert self.gate.wait(PATIENCE)
        return batch * 2


def double(batch):
    return batch * 2


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


async def start(batcher, *samples):
    tasks = [asyncio.create_task(batcher.submit(sample)) for sample in samples]
    await asyncio.sleep(0)
    return tasks


def outcomes(awaitables):
    return asyncio.gather(*awaitables, return_exceptions=True)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aioloader-batcher")]


@pytest.mark.parametrize("kind", ["sync", "async", "returns an awaitable"])
@pytest.mark.parametrize(
    ("backend", "options"), [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})], ids=str
)
def test_each_caller_gets_its_row_on_any_loop(backend, options, kind):
    calls, rows = [], {}

    def plain(batch):
        calls.append((len(batch), threading.current_thread() is threading.main_thread()))
        assert torch.is_inference_mode_enabled() == (kind == "sync")
        return batch * 2

    async def awaited(batch):
        await anyio.sleep(0)
        return plain(batch)

    async def call(batcher, number):
        rows[number] = int(await batcher.submit(number))

    async def main():
        fn = {"sync": plain, "async": awaited}.get(kind, lambda batch: awaited(batch))
        async with Batcher(fn, 8, None) as batcher, anyio.create_task_group() as group:
            with anyio.move_on_after(0):
                await batcher.submit(-1)
            for number in range(32):
                group.start_soon(call, batcher, number)
        assert not our_threads()

    anyio.run(main, backend=backend, backend_options=options)
    assert rows == {number: 2 * number for number in range(32)}
    assert calls == [(8, kind != "sync")] * 4


def test_an_unclosed_batcher_serves_one_loop_after_another_and_ends_when_dropped():
    batcher = Batcher(double, 8, 0)
    assert not our_threads()
    assert [anyio.run(batcher.submit, 2, backend=backend) for backend in ("asyncio", "trio", "asyncio")] == [4] * 3
    del batcher
    assert eventually(lambda: not our_threads())


async def test_a_trickle_of_later_samples_does_not_put_off_the_oldest():
    async with Batcher(double, 10**6, 0.05, max_queue=10**6) as batcher:
        tasks = await start(batcher, 1)
        await until(lambda: tasks[0].done() or tasks.append(asyncio.create_task(batcher.submit(1))))
        assert set(map(int, await asyncio.gather(*tasks))) == {2}


async def test_the_next_batch_fills_up_and_is_collated_while_one_runs(gate):
    fn, collated = Held(gate), []
    async with Batcher(fn, 3, 0, collate=lambda samples: collated.append(samples) or torch.tensor(samples)) as batcher:
        tasks = await start(batcher, 0)
        await until(lambda: fn.batches)
        for number in (1, 2, 3):
            tasks += await start(batcher, number)
            await asyncio.sleep(0.01)  # room for a partial batch to be formed, wrongly
        await until(lambda: len(collated) == 2)
        gate.set()
        assert await asyncio.gather(*tasks) == [0, 2, 4, 6]
    assert collated == fn.batches == [[0], [1, 2, 3]]


async def test_a_row_owns_its_memory_and_is_not_kept():
    reused = torch.zeros(2, 3)

    def fn(batch):
        reused[:] = batch[:, None]
        return {"tensor": reused, "views": list(reused), "array": reused.numpy(), "inner": [{"x": x} for x in reused]}

    async with Batcher(fn, 2, None) as batcher:
        rows = await asyncio.gather(*map(batcher.submit, range(4)))
        for number, row in enumerate(rows):
            assert row["array"].flags.owndata and row["array"].tolist() == [number] * 3
            for tensor in (row["tensor"], row["views"], row["inner"]["x"]):
                assert tensor.untyped_storage().nbytes() == 12 and tensor.add_(1).tolist() == [number + 1] * 3
        last = weakref.ref(row["tensor"])
        del rows, row, tensor
        await until(lambda: last() is None)


def test_results_are_split_by_type_even_when_the_lengths_would_fit_both_ways():
    a, b = torch.tensor([1, 2]), torch.tensor([3, 4])
    assert split((a, b), 2) == [(1, 3), (2, 4)]
    assert [row.tolist() for row in split([a, b], 2)] == [[1, 2], [3, 4]]
    result = collections.OrderedDict(pair=Pair(a, ["x", "y"]), scores=Scores(np.array([5, 6])), ids=("p", "q"), v=7)
    row = split(result, 2)[1]
    assert row == {"pair": (2, "y"), "scores": Scores(6), "ids": "q", "v": 7}
    assert type(row) is collections.OrderedDict and type(row["pair"]) is Pair
    assert split(torch.eye(2).max(1), 2)[1].indices == 1
    assert split(collections.defaultdict(list, a=a), 2) == [{"a": 1}, {"a": 2}]
    assert split(torch.eye(2).to_sparse(), 2)[1].to_dense().tolist() == [0, 1]
    assert not split(torch.ones(2, requires_grad=True), 2)[0].requires_grad


def test_a_model_output_keeps_its_type():
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Output(ModelOutput):
        loss: object = None
        logits: object = None
        layers: object = None

    row = split(Output(logits=torch.eye(2), layers=(torch.eye(2), torch.ones(2, 1))), 2)[1]
    assert row.loss is None and row.logits.tolist() == row["logits"].tolist() == row.layers[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: batch[:1], "result has length 1 for a batch of 4"),
        (lambda batch: [batch, batch], "A list holds rows"),
        (lambda batch: {"loss": batch.sum()}, "result['loss'] is a single number"),
        (lambda batch: (batch, set()), "result[1] is a set"),
        (lambda batch: None, "the result is None"),
    ],
)
async def test_a_result_without_a_row_for_each_sample_fails_its_batch(fn, message):
    async with Batcher(fn, 4, None) as batcher:
        errors = await outcomes(map(batcher.submit, range(4)))
    assert all(type(error) is LoaderError and message in str(error) for error in errors)


@pytest.mark.parametrize(("size", "at"), [(1, 0), (2, 0), (2, 1), (32, 0), (32, 21)])
@pytest.mark.parametrize(
    ("bad", "kind"),
    [(None, CollateError), (torch.tensor([1, 2, 3]), RuntimeError), (torch.tensor([99, 0]), IndexError)],
    ids=["not collated", "wrong shape", "wrong value"],
)
async def test_a_malformed_sample_fails_its_own_caller_in_few_calls(size, at, bad, kind):
    calls = []

    def fn(batch):
        calls.append(len(batch))
        return torch.arange(64)[batch] @ torch.tensor([1, 1])

    async with Batcher(fn, size, None) as batcher:
        samples = [bad if number == at else torch.tensor([number, 1]) for number in range(size)]
        found = await outcomes(map(batcher.submit, samples))
    error = found.pop(at)
    assert type(error) is kind and "this sample alone" in notes(error)
    assert found == [number + 1 for number in range(size) if number != at]
    assert len(calls) <= 11


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, asyncio.CancelledError, BaseException])
@pytest.mark.parametrize("where", ["fn", "async fn", "collate"])
async def test_an_exception_that_would_end_the_loop_arrives_as_an_error(kind, where):
    def check(batch):
        if 1 in batch:
            raise kind
        return batch

    async def awaited(batch):
        return check(batch)

    fn, collate = {"fn": (check, list), "async fn": (awaited, list), "collate": (list, check)}[where]
    async with Batcher(fn, 3, None, collate=collate) as batcher:
        first, error, last = await outcomes(map(batcher.submit, range(3)))
    assert (first, type(error), last) == (0, RuntimeError, 2) and kind.__name__ in str(error)


async def test_a_full_queue_refuses_and_cancelling_at_any_stage_disturbs_nobody(gate):
    fn, collated = Held(gate), []
    collate = lambda samples: collated.append(samples) or torch.tensor(samples)  # noqa: E731
    async with Batcher(fn, 2, None, collate=collate, max_queue=2) as batcher:
        tasks = await start(batcher, 0, 1)
        await until(lambda: fn.batches)
        tasks += await start(batcher, 2, 3)
        await until(lambda: len(collated) == 2)
        tasks += await start(batcher, 4, 5)
        with pytest.raises(Overloaded, match="max_queue"):
            await batcher.submit(-1)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.wait(tasks[::2])
        (last,) = await start(batcher, 6)
        gate.set()
        assert await asyncio.gather(*tasks[1::2], last) == [2, 6, 10, 12]
    assert fn.batches == [[0, 1], [2, 3], [5, 6]]


async def test_aclose_finishes_what_is_running_and_queued_and_refuses_the_rest(gate):
    fn = Held(gate)
    batcher = Batcher(fn, 2, None)
    tasks = await start(batcher, *range(7))
    await until(lambda: fn.batches)
    closing = asyncio.create_task(batcher.aclose())
    await asyncio.sleep(0)
    with pytest.raises(LoaderError, match="closed"):
        await batcher.submit(7)
    gate.set()
    await closing
    assert [task.result() for task in tasks] == [0, 2, 4, 6, 8, 10, 12] and not our_threads()
    await batcher.aclose()


async def test_a_batcher_that_was_never_used_closes():
    async with Batcher(double, 2, 0) as batcher:
        pass
    with pytest.raises(LoaderError, match="closed"):
        await batcher.submit(1)


@pytest.mark.parametrize("how", ["close", "aclose", "cancelled aclose"])
async def test_closing_cancels_a_stuck_async_function_and_answers_everyone(how, monkeypatch):
    monkeypatch.setattr(batcher_module, "DRAIN_GRACE", 0.05 if how == "aclose" else 1000)
    began, ended = asyncio.Event(), asyncio.Event()

    async def fn(batch):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    batcher = Batcher(fn, 2, None)
    tasks = await start(batcher, *range(5))
    await began.wait()
    with anyio.move_on_after(0 if how == "cancelled aclose" else None):
        batcher.close() if how == "close" else await batcher.aclose()
    assert not our_threads()
    assert all(type(error) is LoaderError and "closed" in str(error) for error in await outcomes(tasks))
    await until(ended.is_set)


@pytest.mark.parametrize("where", ["fn", "collate"])
async def test_a_stuck_call_is_logged_with_its_stack_and_closing_gives_up_on_it(where, gate, monkeypatch, caplog):
    for name in ("STALL", "DRAIN_GRACE", "CALL_GRACE"):
        monkeypatch.setattr(batcher_module, name, 0.05)

    def wedged(batch):
        gate.wait()
        return batch

    fn, collate = (wedged, list) if where == "fn" else (list, wedged)
    async with Batcher(fn, 1, 0, collate=collate) as batcher:
        tasks = await start(batcher, *range(3))
        await until(lambda: "has waited" in caplog.text and "in wedged" in caplog.text)
    assert all("in vain" in str(error) for error in await outcomes(tasks))
    assert "left behind" in caplog.text


def test_a_loop_that_is_closed_under_an_async_function_does_not_wedge_the_batcher():
    async def fn(batch):
        if batch == [0]:
            loop.stop()
            await asyncio.Event().wait()
        return batch

    loop = asyncio.new_event_loop()
    with Batcher(fn, 1, 0, collate=list) as batcher:
        left = loop.create_task(batcher.submit(0))
        loop.run_forever()
        loop.close()
        assert asyncio.run(batcher.submit(1)) == 1 and not left.done()
    del left
    gc.collect()


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.parametrize("used_again", [False, True])
async def test_ctrl_c_as_its_thread_starts_leaves_it_able_to_work_and_close(launched, used_again, interrupt_start):
    async with Batcher(list, 1, 0, collate=list) as batcher:
        interrupt_start(launched)
        with pytest.raises(KeyboardInterrupt):
            await batcher.submit(1)
        if used_again:
            assert await batcher.submit(2) == 2
    await until(lambda: not our_threads())


def test_a_stuck_function_does_not_block_exit_and_a_forked_child_is_refused(tmp_path):
    code = """
        import asyncio, os, threading, aioloader

        began = threading.Event()
        batcher = aioloader.Batcher(lambda batch: began.set() or threading.Event().wait(), 1, 0)

        async def main():
            task = asyncio.create_task(batcher.submit(1))
            await asyncio.to_thread(began.wait)

        asyncio.run(main())
        if not os.fork():
            try:
                asyncio.run(asyncio.wait_for(batcher.submit(2), 20))
            except aioloader.LoaderError as error:
                asyncio.run(asyncio.wait_for(batcher.aclose(), 20))
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    done = run_script(tmp_path, code)
    assert done.returncode == 0 and "left behind" in done.stderr, done.stderr
    assert "before the process forked" in done.stdout


@pytest.mark.parametrize(
    "option",
    [
        {"fn": 3},
        {"max_size": 0},
        {"max_size": 2.5},
        {"max_wait": -1},
        {"max_wait": float("nan")},
        {"max_wait": "1"},
        {"collate": "pad"},
        {"device": "abacus"},
        {"max_queue": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_the_call(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Batcher(**{"fn": double, "max_size": 2, "max_wait": 0} | option)


async def test_the_batch_is_moved_to_the_device():
    async with Batcher(lambda batch: [batch["x"].device.type], 1, 0, device="meta") as batcher:
        assert await batcher.submit({"x": 1}) == "meta"


@pytest.mark.gpu
def test_batches_run_on_the_gpu_and_rows_come_back_on_the_cpu():
    async def main():
        async with Batcher(lambda batch: (batch * 2, batch.device.type), 16, 0.01, device="cuda") as batcher:
            return await asyncio.gather(*(batcher.submit(torch.full((50_000,), number)) for number in range(200)))

    for number, (row, device) in enumerate(asyncio.run(main())):
        assert device == "cuda" and row.is_cpu and bool((row == 2 * number).all())


@pytest.mark.slow
def test_the_serving_app_answers_concurrent_requests_as_it_would_each_alone(tmp_path):
    need_model("sentence-transformers/all-MiniLM-L6-v2")
    # In a process of its own, because the tokenizer and the download leave threads and descriptors.
    code = """
        import asyncio, runpy, sys, torch

        example = runpy.run_path(sys.argv[1])
        texts = [f"Request {number} " + "is long " * (number % 9) for number in range(64)]

        async def main():
            async with example["serving"]() as url:
                return await example["ask"](url, texts)

        served, embedder = asyncio.run(main()), example["app"].state.embedder
        assert embedder.batches < 32, embedder.batches
        with torch.inference_mode():
            alone = torch.cat([embedder.embed(embedder.tokenize([text]).to(embedder.device)) for text in texts])
        torch.testing.assert_close(served, alone.cpu(), atol=1e-4, rtol=0)
    """
    done = run_script(tmp_path, code, Path(__file__).parent.parent.parent / "examples" / "serving_app.py")
    assert done.returncode == 0, done.stderr


async def test_a_sample_with_other_keys_or_types_changes_nobody_elses_result():
    samples = [{"a": torch.tensor(0.5)}, {"a": torch.tensor(2**24 + 1)}, {"a": torch.tensor(1), "b": 2}, {"a": 1}]
    async with Batcher(lambda batch: batch["a"] + batch.get("b", 1), 4, None) as batcher:
        rows = await asyncio.gather(*map(batcher.submit, samples))
    assert [row.item() for row in rows] == [1.5, 2**24 + 2, 3, 2]


async def test_a_list_of_numbers_is_not_taken_apart_into_other_callers_rows():
    async with Batcher(list, 2, 0) as batcher:
        for sample in ([1, 2], {"ids": [1, 2]}):
            with pytest.raises(CollateError, match=r"a list of numbers.*Submit an array"):
                await batcher.submit(sample)
    async with Batcher(list, 2, None, collate=torch.tensor) as batcher:
        rows = await asyncio.gather(batcher.submit([1, 2]), batcher.submit([3, 4]))
    assert [row.tolist() for row in rows] == [[1, 2], [3, 4]]


# Shapes.


def sums(calls):
    return lambda batch: calls.append(tuple(batch.shape)) or batch.sum(1)


@pytest.mark.parametrize(("size", "wait"), [(16, 1000), (16, None), (32, None), (64, None), (32, 0)])
async def test_requests_of_four_lengths_make_four_calls(size, wait, gate):
    calls = []

    def collated(batch):
        assert gate.wait(PATIENCE)
        return sums(calls)(batch)

    async with Batcher(collated, size, wait) as batcher:
        tasks = await start(batcher, *(torch.full((1 + n % 4,), n) for n in range(64)))
        gate.set()
        assert await asyncio.gather(*tasks) == [n * (1 + n % 4) for n in range(64)]
    assert len(calls) <= (4 if size == 16 else 6)  # Two may start before the last request has come.


async def test_shapes_are_compared_in_every_field_but_not_in_text_or_in_what_collates_itself():
    @dataclasses.dataclass
    class Ragged:
        values: object

        @classmethod
        def __collate__(cls, samples):
            return [len(each.values) for each in samples]

    def sample(n):
        inner = Pair(Scores(np.zeros(1 + n % 2)), [torch.zeros(1, dtype=torch.half if n % 4 < 2 else torch.int)])
        fields = [("text", "x" * n), ("inner", inner), ("ragged", Ragged(np.zeros(n)))]
        return dict(fields if n < 8 else reversed(fields))

    async with Batcher(lambda batch: batch["ragged"], 4, 1000) as batcher:
        assert await asyncio.gather(*map(batcher.submit, map(sample, range(16)))) == list(range(16))
    assert batcher.stats().sizes == {4: 4}


@pytest.mark.parametrize(("pads", "wanted"), [(True, [(64, 4)]), (False, [(16, 1), (16, 2), (16, 3), (16, 4)])])
async def test_the_users_collate_gets_mixed_lengths_and_equal_ones_if_it_cannot_pad(pads, wanted):
    calls = []
    collate = (lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)) if pads else torch.stack
    async with Batcher(sums(calls), 64, None, collate=collate) as batcher:
        rows = await asyncio.gather(*(batcher.submit(torch.full((1 + n % 4,), n)) for n in range(64)))
    assert rows == [n * (1 + n % 4) for n in range(64)] and calls == wanted


@pytest.mark.parametrize("wait", [0, None])
async def test_a_rare_shape_goes_before_the_full_batches_that_came_after_it(wait, gate):
    calls = []
    async with Batcher(lambda batch: gate.wait(PATIENCE) and sums(calls)(batch), 2, wait) as batcher:
        tasks = await start(batcher, torch.ones(1), torch.ones(1))
        await until(lambda: batcher.stats().batches)
        tasks += await start(batcher, torch.ones(9), *[torch.ones(1)] * 41)
        gate.set()
        await asyncio.gather(*tasks)
    assert calls.index((1, 9)) <= 2


async def test_a_full_batch_does_not_wait_for_a_rare_shape_and_a_full_queue_waits_for_nothing():
    async with Batcher(sums([]), 2, 1000, max_queue=4) as batcher:
        rare, *common = await start(batcher, torch.ones(9), torch.ones(1), torch.ones(1))
        assert await asyncio.gather(*common) == [1, 1] and not rare.done()
        others = await start(batcher, *map(torch.ones, (2, 3, 4)))
        assert await rare == 9
    assert await asyncio.gather(*others) == [2, 3, 4]


async def test_stats_count_sizes_waits_and_what_became_of_each_request(gate):
    def fn(batch):
        assert gate.wait(PATIENCE) and -1 not in batch
        return batch

    async with Batcher(fn, 2, None, max_queue=2) as batcher:
        unused = batcher.stats().scalars()
        tasks = []
        for samples in ((0, 1), (2, -1)):
            tasks += await start(batcher, *samples)
            await until(lambda: not batcher.stats().queued)
        tasks += await start(batcher, 4, 5, 6)
        assert batcher.stats().queued == 2
        await asyncio.sleep(0.05)
        tasks[4].cancel()
        await asyncio.wait([tasks[4]])
        gate.set()
    await outcomes(tasks)
    stats = batcher.stats()
    assert (stats.answered, stats.failures, stats.overloaded, stats.cancelled, stats.queued) == (4, 1, 1, 1, 0)
    assert (stats.sizes, stats.batches, stats.mean_size) == ({1: 3, 2: 2}, 5, 1.4) and stats.wait_p50 > 0.04
    assert stats.scalars() == {name: value for name, value in vars(stats).items() if name != "sizes"}
    assert unused == dict.fromkeys(stats.scalars(), 0)
