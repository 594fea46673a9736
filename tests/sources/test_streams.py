"""Live streams, queues on other threads, and iterables that are resumed by reading them again."""

import asyncio
import contextlib
import gc
import json
import threading
import weakref
from itertools import islice
from pathlib import Path

import pytest
import torch

from aioloader import Loader, LoaderError, StateError, source
from tests.support import PATIENCE, Stream, eventually, load


class Connection:
    """Like a websocket, it is no iterator, and every `async for` reads on from the same place."""

    def __init__(self, messages):
        self.messages = list(messages)

    async def __aiter__(self):
        while self.messages:
            yield self.messages.pop(0)


async def test_leaving_a_live_stream_keeps_what_was_read_ahead(caplog):
    async with Loader(source(Connection(range(30)), live=True).batch(4, collate=list)) as loader:
        got = await anext(aiter(loader)) + await anext(aiter(loader))
        loader.load_state_dict(loader.state_dict())
        got += [n async for batch in loader for n in batch]
    assert got == list(range(30)) and not caplog.text


@pytest.mark.parametrize("make", [Connection, iter])
def test_a_resume_onto_a_new_live_stream_discards_nothing(make):
    first, second = (Loader(source(make(range(n, n + 8)), live=True).batch(4, collate=list)) for n in (0, 50))
    with first, second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert list(second) == [[50, 51, 52, 53], [54, 55, 56, 57]]


def test_an_undeclared_new_stream_is_refused_with_the_remedy():
    with Loader(source(iter(range(8)))) as first, Loader(source(iter(range(50, 58)))) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        with pytest.raises(StateError, match="live=True"):
            list(second)


def test_live_is_checked():
    for data, live in [(range(3), True), (lambda epoch: [1], True), (asyncio.Queue(), False)]:
        with pytest.raises(ValueError, match="live="):
            source(data, live=live)
    with pytest.raises(TypeError, match="live"):
        source(iter([]), live="yes")
    with Loader(source((n for n in range(2)), live=False)) as loader, pytest.raises(LoaderError, match="used up"):
        assert list(loader) == [0, 1]
        list(loader)


class Noisy(Stream):
    def __iter__(self):
        return ({"id": n, "image": torch.rand(3)} for n in range(self.length))


@pytest.mark.parametrize("shard", [False, True])
def test_a_replay_in_another_order_is_refused_and_other_augmentations_are_not(shard, caplog):
    def resumed(data):
        pipeline = source(data).shard(rank=1, world_size=2, even=None) if shard else source(data)
        with Loader(pipeline) as first, Loader(pipeline) as second:
            list(islice(first, 20))
            second.load_state_dict(first.state_dict())
            return list(second)

    assert [row["id"] for row in resumed(Noisy(60))] == list(range(41, 60, 2) if shard else range(20, 60))
    assert not caplog.text
    with pytest.raises(StateError, match="did not repeat"):
        resumed(torch.utils.data.RandomSampler(range(1000)))


def test_a_state_of_format_3_opens_and_its_fingerprint_is_checked():
    state = json.loads((Path(__file__).parent.parent / "golden/state_v3.json").read_text())

    def rest(data):
        with Loader(source(data).batch(10, collate=list)) as loader:
            loader.load_state_dict(state)
            return list(loader)

    assert rest(Stream(40)) == [list(range(30, 40))]
    with pytest.raises(StateError):
        rest(iter(range(1, 41)))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly_and_its_next_epoch_is_whole(shuffled):
    datasets = pytest.importorskip("datasets")

    def make():
        rows = datasets.Dataset.from_dict({"n": range(100)}).to_iterable_dataset(num_shards=4)
        return Loader(source(rows.shuffle(seed=3, buffer_size=16) if shuffled else rows).map(lambda row: row["n"]))

    with make() as unbroken, make() as first, make() as second:
        seen = list(islice(first, 37))
        second.load_state_dict(first.state_dict())
        assert seen + list(second) == list(unbroken)
        second.set_epoch(0)
        assert sorted(second) == list(range(100))
        assert sorted(second) == list(range(100))


def test_the_skips_of_an_iterable_keep_no_frames():
    held = []

    def parse(text):
        held.append(weakref.ref(large := torch.zeros(1)))
        return int(text) + len(large)

    with Loader(source(lambda epoch: map(parse, "1x2y"), errors="skip"), on_skip=id) as loader:
        assert list(loader) == [2, 3] and len(loader.skipped) == 2
        assert eventually(lambda: gc.collect() >= 0 and not any(each() is not None for each in held))


@contextlib.contextmanager
def on_a_loop_elsewhere(work):
    """Runs it under asyncio's debug mode, which refuses calls from other threads. Gives its outcome as a list."""
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(asyncio.run(asyncio.wait_for(work, PATIENCE), debug=True)))
    thread.start()
    yield outcome
    thread.join()


@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_queue_under_plain_for_wakes_its_producer_and_its_join(size):
    queue = asyncio.Queue(size)

    async def produce():
        for number in range(50):
            await queue.put(number)
        await queue.join()
        return "joined"

    with Loader(source(queue).take(50)) as loader, on_a_loop_elsewhere(produce()) as outcome:
        assert list(loader) == list(range(50))
    assert outcome == ["joined"]


def test_a_producer_that_saw_the_queue_full_just_before_it_was_emptied_is_woken():
    class Raced(asyncio.Queue):
        def full(self):
            if (full := super().full()) and self._loop is None:
                assert eventually(self.empty)
            return full

    queue = Raced(2)
    queue.put_nowait(0)
    queue.put_nowait(1)
    with on_a_loop_elsewhere(queue.put(2)):
        assert load(source(queue).take(3)) == [0, 1, 2]


async def test_plain_for_on_the_queues_own_loop_gets_what_it_holds():
    queue = asyncio.Queue(2)

    async def produce():
        for number in range(3):
            await queue.put(number)

    producer = asyncio.create_task(produce())
    await asyncio.sleep(0)
    assert load(source(queue).take(2)) == [0, 1]
    await asyncio.wait_for(producer, PATIENCE)
