import asyncio
import sqlite3
import threading
from itertools import islice

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import IterableDataset, Subset

from aioloader import Loader, LoaderError, SampleTimeout, rng, source
from tests.support import (
    PATIENCE,
    AsyncNumbers,
    AsyncStream,
    ListedNumbers,
    Numbers,
    Stream,
    load,
    notes,
    until_error,
)


class Iterated(IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(range(5))


async def five(epoch):
    for n in range(5):
        yield n


async def list_of_five(epoch):
    return list(range(5))


@pytest.mark.parametrize(
    "data",
    [range(5), np.arange(5), torch.arange(5), Numbers(5), AsyncNumbers(5), ListedNumbers(5), Iterated(), Stream(5),
     AsyncStream(5), dict(enumerate(range(5))), lambda epoch: iter(range(5)), five, list_of_five],
)  # fmt: skip
@pytest.mark.parametrize("concurrency", ["auto", 4])
async def test_each_kind_of_source_gives_its_samples_in_every_epoch(data, concurrency):
    async with Loader(source(data, concurrency=concurrency).batch(5)) as loader:
        assert [batch.tolist() async for batch in loader] == [batch.tolist() for batch in loader] == [[0, 1, 2, 3, 4]]


def test_a_data_frame_gives_rows_by_position_with_their_types():
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, 1.5], "my text": ["a", "b"]}, index=[9, 4])
    rows = load(source(frame))
    assert rows == [{"n": 1, "x": 0.5, "my text": "a"}, {"n": 2, "x": 1.5, "my text": "b"}]
    assert type(rows[0]["n"]) is int


def test_getitems_gets_a_batch_at_a_time_and_set_epoch_is_forwarded():
    class Data(Numbers):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitems__(self, indices):
            return [(self.epoch, len(indices))] * len(indices)

    with Loader(source(Data(5)).batch(4, collate=set)) as loader:
        assert list(loader) + list(loader) == [{(0, 4)}, {(0, 1)}, {(1, 4)}, {(1, 1)}]


def test_rng_is_for_one_sample_inside_getitems_and_subsets():
    class Plain(Numbers):
        def __getitem__(self, index):
            return rng().random()

    class Listed(Plain):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert load(source(Plain(90))) == load(source(Listed(90))) == load(source(Subset(Plain(90), range(90))))


def test_an_iterable_is_read_on_one_thread():
    class Rows:
        def __iter__(self):
            connection = sqlite3.connect(":memory:")
            yield from connection.execute(
                "with recursive n(i) as (select 1 union select i+1 from n limit 3000) select i from n"
            )
            connection.close()

    assert load(source(Rows())) == [(n,) for n in range(1, 3001)]


@pytest.mark.parametrize("make", [lambda: iter(range(3)), lambda: aiter(AsyncStream(3))])
@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: lambda epoch: it], ids=["itself", "function"])
def test_a_used_up_iterator_raises_instead_of_giving_an_empty_epoch(make, wrap):
    with Loader(source(wrap(make())).batch(2, drop_last=True)) as loader:
        assert len(list(loader)) == 1
        with pytest.raises(LoaderError, match=r"used.up"):
            list(loader)


@pytest.mark.parametrize("kind", ["queue", "iterator", "async iterator"])
@pytest.mark.parametrize("ordered", [True, False])
async def test_a_new_iteration_continues_a_live_source_and_loses_nothing(kind, ordered):
    queue = asyncio.Queue()
    for n in range(120):
        queue.put_nowait(n)
    data = {"queue": queue, "iterator": iter(range(120)), "async iterator": aiter(AsyncStream(120))}[kind]
    pipeline = source(data).flat_map(lambda n: [n, n + 1000]).shuffle(window=6).map(int).batch(5, collate=list)
    seen = []
    async with Loader(pipeline, ordered=ordered) as loader:
        while len(seen) < 240:
            async for batch in loader:
                seen += batch
                if len(seen) % 15 == 0:
                    break
    assert sorted(seen) == [*range(120), *range(1000, 1120)]


async def test_take_cuts_a_queue_into_epochs():
    queue = asyncio.Queue(maxsize=3)

    async def produce():
        for n in range(12):
            await queue.put(n)

    producer = asyncio.create_task(produce())
    async with Loader(source(queue).map(abs).take(4).batch(2, collate=list)) as loader:
        epochs = [[batch async for batch in loader] for _ in range(3)]
    await producer
    await queue.join()
    assert epochs == [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9], [10, 11]]]


async def test_a_queue_resumes_with_whatever_it_holds_then():
    def loader(items):
        queue = asyncio.Queue()
        for item in items:
            queue.put_nowait(item)
        return Loader(source(queue).take(2))

    async with loader("ab") as first, loader("cd") as second:
        assert await anext(aiter(first)) == "a"
        second.load_state_dict(first.state_dict())
        assert list(second) == ["c", "d"]


async def test_max_wait_flushes_a_partial_batch_of_an_idle_stream():
    queue = asyncio.Queue()
    async with Loader(source(queue).map(abs).batch(4, max_wait=0.05, collate=list)) as loader:
        batches = aiter(loader)
        for items, expected in (([1], [[1]]), ([2, 3, 4, 5, 6], [[2, 3, 4, 5], [6]])):
            for item in items:
                queue.put_nowait(item)
            assert [await anext(batches) for _ in expected] == expected


def test_a_slow_iterator_hands_over_each_sample_as_it_comes():
    taken = threading.Semaphore(0)

    def conversation():
        for n in range(20):
            yield n
            assert taken.acquire(timeout=PATIENCE)

    with Loader(source(conversation()).map(abs)) as loader:
        assert [taken.release() or n for n in loader] == list(range(20))


def test_a_generator_that_raises_is_never_skipped_into_a_short_epoch():
    def broken():
        yield from range(5)
        raise OSError("disk")

    with Loader(source(broken(), errors="skip").batch(2, collate=list)) as loader:
        batches, error = until_error(loader)
    assert batches == [[0, 1], [2, 3]] and type(error) is OSError and "sample 5" in notes(error)


def test_an_iterator_that_can_go_on_may_skip():
    with Loader(source(map(int, ["1", "x", "3"]), errors="skip")) as loader:
        assert list(loader) == [1, 3] and [skip.sample for skip in loader.skipped] == [1]


def test_a_stuck_iterator_times_out(gate):
    with Loader(source((n for n in range(5) if n != 2 or gate.wait()), timeout=0.1)) as loader:
        found, error = until_error(loader)
        gate.set()
    assert found == [0, 1] and type(error) is SampleTimeout and error.sample == 2


def test_an_error_in_the_sources_function_comes_out():
    with pytest.raises(ZeroDivisionError):
        load(source(lambda epoch: 1 / epoch))
    with pytest.raises(ValueError, match="window"):
        load(source(lambda epoch: Stream(3)).shuffle())


def test_each_pass_of_repeat_has_its_own_order_and_draws():
    found = load(source(range(20)).shuffle().map(lambda n: (n, rng().random())).repeat(2))
    first, second = [n for n, _ in found[:20]], [n for n, _ in found[20:]]
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert len({draw for _, draw in found}) == 40


@pytest.mark.parametrize("nothing", [source([]), source([0]).filter(bool)])
def test_repeating_nothing_for_ever_is_an_error(nothing):
    with pytest.raises(LoaderError, match="never end"):
        load(nothing.repeat())


def test_a_window_permutes_each_consecutive_block():
    with Loader(source(Stream(10**9)).shuffle(window=10)) as loader:
        found = list(islice(loader, 30))
    assert found != list(range(30))
    assert [sorted(found[at : at + 10]) for at in (0, 10, 20)] == [list(range(at, at + 10)) for at in (0, 10, 20)]


def test_a_bounded_queue_that_is_fed_from_another_threads_loop():
    queue = asyncio.Queue(2)

    async def produce():
        for n in range(32):
            await queue.put(n)
        await queue.join()

    producer = threading.Thread(target=asyncio.run, args=(produce(),))
    producer.start()
    assert load(source(queue).take(32)) == list(range(32))
    producer.join()


@pytest.mark.parametrize("where", ["source", "map"])
def test_a_live_source_goes_on_past_a_sample_that_raised(where):
    texts = iter(["0", "1", "x", "3", "4", "5"])
    pipeline = source(map(int, texts)) if where == "source" else source(texts).map(int)
    with Loader(pipeline.batch(3, collate=list)) as loader:
        assert type(until_error(loader)[1]) is ValueError
        assert list(loader) == [[0, 1, 3], [4, 5]]
