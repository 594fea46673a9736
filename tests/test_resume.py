import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import anyio
import pandas
import pytest
import torch

from aioloader import Loader, StateError, rng, source
from tests.resume import check_resume
from tests.support import AsyncNumbers, AsyncStream, ListedNumbers, Numbers, Stream, load

N = 17
GOLDEN = Path(__file__).parent / "golden"


def draw(sample):
    return (sample, int(rng().integers(10**9)))


async def draw_async(sample):
    await anyio.sleep(sample % 3 / 1000)
    return draw(sample)


def flaky(sample):
    if sample % 5 == 2:
        raise ValueError(sample)
    return sample


def children(sample):
    return [100 * sample + number for number in range(sample % 4)]


def with_neighbours(samples):
    return [(sample, sum(samples), int(rng().integers(99))) for sample in samples]


SOURCES = {
    "list": lambda c: source(list(range(N))),
    "dataset": lambda c: source(Numbers(N), concurrency=c),
    "shuffled dataset": lambda c: source(Numbers(N), concurrency=c).shuffle(),
    "async dataset": lambda c: source(AsyncNumbers(N), concurrency=c).shuffle(),
    "getitems": lambda c: source(ListedNumbers(N), concurrency=c),
    "frame": lambda c: source(pandas.DataFrame({"n": range(N)})).shuffle().map(lambda row: row["n"]),
    "iterable": lambda c: source(Stream(N)),
    "async iterable": lambda c: source(AsyncStream(N)),
    "function of a list": lambda c: source(lambda epoch: list(range(epoch, N))).shuffle(),
    "function of a generator": lambda c: source(lambda epoch: iter(range(epoch, N))),
}

STAGES = {
    "map": lambda p, c: p.map(draw, concurrency=c),
    "async map": lambda p, c: p.map(draw_async, concurrency=c),
    "list map": lambda p, c: p.map(lambda samples: [-each for each in samples], batch_size=4, concurrency=c),
    "filter": lambda p, c: p.filter(lambda _: rng().random() < 0.6, concurrency=c),
    "flat_map": lambda p, c: p.flat_map(children, concurrency=c).map(draw),
    "nested flat_map": lambda p, c: p.flat_map(children).flat_map(children, concurrency=c),
    "skips": lambda p, c: p.map(flaky, errors="skip", concurrency=c),
    "window": lambda p, c: p.map(flaky, errors="skip", concurrency=c).shuffle(window=5).map(draw),
    "two windows": lambda p, c: p.shuffle(window=4).flat_map(children).shuffle(window=7),
    "take": lambda p, c: p.filter(lambda n: n % 3).take(8).map(flaky, errors="skip", concurrency=c),
    "repeat": lambda p, c: p.take(6).map(flaky, errors="skip").repeat(3).map(draw, concurrency=c),
    "endless repeat": lambda p, c: p.take(3).repeat().shuffle(window=8).take(20),
    "rebatch": lambda p, c: p.batch(5, collate=list).flat_map(reversed, concurrency=c),
}


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_resumes_at_every_cut(name, ordered):
    whole = check_resume(
        lambda c: SOURCES[name](c).map(draw_async, concurrency=c).batch(3, collate=list), ordered=ordered
    )
    assert sorted(number for batch in whole for number, _ in batch) == list(range(N))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("batched", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STAGES)
def test_every_stage_resumes_at_every_cut(name, batched, ordered):
    def build(concurrency):
        pipeline = STAGES[name](source(Numbers(N)).shuffle(), concurrency)
        return pipeline.batch(3, collate=list) if batched else pipeline

    assert check_resume(build, ordered=ordered)


def test_a_list_function_sees_the_same_lists_after_a_resume():
    assert check_resume(lambda c: source(range(N)).map(with_neighbours, batch_size=4, concurrency=c))


def test_drop_last_and_a_map_after_batch_resume():
    assert len(check_resume(lambda c: source(range(N)).batch(3, collate=list, drop_last=True).map(draw))) == 5


def test_a_new_iterator_is_replayed_up_to_the_state():
    assert check_resume(lambda c: source(iter(range(N))).shuffle(window=4).map(draw), epochs=1)


@pytest.mark.parametrize("ordered", [True, False])
def test_fetch_resumes(server, ordered):
    assert check_resume(lambda c: source(server.urls(7)).shuffle().fetch(concurrency=c), ordered=ordered)


def test_an_executor_resumes_what_threads_began():
    with ThreadPoolExecutor(2) as pool:
        assert check_resume(lambda c: source(range(N)).map(draw, on=pool if c == 3 else "thread"))


def test_unordered_state_leaves_exactly_the_straggler(gate):
    def build(wait):
        return source(range(50)).map(lambda n: (n == 3 and wait(), n)[1])

    with Loader(build(gate.wait), ordered=False) as loader:
        assert 3 not in list(islice(loader, 49))
        state = loader.state_dict()
        gate.set()
    with Loader(build(bool), ordered=False) as resumed:
        resumed.load_state_dict(state)
        assert list(resumed) == [3]


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_fault_on_one_side_of_a_resume_disturbs_no_other_sample_of_the_window(fails_first):
    def loader(fails):
        return Loader(source(range(30)).map(lambda n: n // (n != 4 or not fails), errors="skip").shuffle(window=10))

    with loader(fails_first) as before, loader(not fails_first) as after:
        seen = list(islice(before, 3))
        after.load_state_dict(before.state_dict())
        seen += list(after)
    assert sorted(n for n in seen if n != 4) == [n for n in range(30) if n != 4]


def test_resume_does_not_redo_the_past_and_its_state_stays_small():
    calls = []
    pipeline = source(range(10**9)).shuffle().map(lambda n: calls.append(n) or n).filter(lambda n: n % 3).batch(100)
    with Loader(pipeline) as loader:
        delivered = set(torch.cat(list(islice(loader, 200))).tolist())
        state = loader.state_dict()
    assert len(json.dumps(state)) < 300
    calls.clear()
    with Loader(pipeline) as resumed:
        resumed.load_state_dict(state)
        next(iter(resumed))
    assert calls and not delivered & set(calls)


def test_set_epoch_keeps_a_loaded_position_only_for_the_same_epoch():
    pipeline = source(range(10)).shuffle()
    with Loader(pipeline) as loader:
        epochs = [list(loader) for _ in range(3)]
        loader.set_epoch(1)
        list(islice(loader, 4))
        state = loader.state_dict()
        for epoch, expected in ((1, epochs[1][4:]), (2, epochs[2])):
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert list(loader) == expected


def test_state_survives_torch_save_and_another_batch_size():
    with Loader(source(range(10)).batch(4)) as loader, Loader(source(range(10)).batch(3)) as other:
        next(iter(loader))
        torch.save(loader.state_dict(), file := io.BytesIO())
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert [batch.tolist() for batch in other] == [[4, 5, 6], [7, 8, 9]]


def test_state_can_be_taken_from_another_thread():
    pipeline = source(range(3000)).flat_map(lambda n: [n, -n - 1]).shuffle(window=50).repeat(2)
    whole, states, done = load(pipeline), [], threading.Event()
    with Loader(pipeline) as loader:
        watcher = threading.Thread(target=lambda: [states.append(loader.state_dict()) for _ in iter(done.is_set, True)])
        batches = iter(loader)
        watcher.start()
        list(islice(batches, len(whole)))
        done.set()
        watcher.join()
        for state in states[:: len(states) // 5 + 1]:
            loader.load_state_dict(state)
            rest = list(loader)
            assert rest == whole[len(whole) - len(rest) :]


def damaged(state, change):
    return {key: change(text) for key, text in state.items()}


@pytest.mark.parametrize(
    ("loader", "change", "message"),
    [
        (lambda: Loader(source(range(10)), seed=1), dict, "seed=0, but this loader has seed=1: pass seed=0"),
        (lambda: Loader(source(range(11))), dict, "10 samples where this one has a source of 11"),
        (lambda: Loader(source(range(10)).shuffle()), dict, "shuffled"),
        (lambda: Loader(source(range(10)).take(3)), dict, r"take\(3\)"),
        (lambda: Loader(source(range(10))), lambda state: {"model": 1}, "not a loader's state"),
        (lambda: Loader(source(range(10))), lambda state: None, "not a loader's state"),
        (lambda: Loader(source(range(10))), lambda state: {"aioloader_rank_3": ""}, "rank 3"),
        (lambda: Loader(source(range(10))), lambda state: damaged(state, lambda s: "9" + s[1:]), "upgrade"),
        (lambda: Loader(source(range(10))), lambda state: damaged(state, lambda s: s[:-8]), "damaged"),
        (lambda: Loader(source(range(10))), lambda state: damaged(state, str.swapcase), "damaged"),
    ],
)
def test_a_state_that_does_not_fit_says_what_differs(loader, change, message):
    with pytest.raises(StateError, match=message):
        loader().load_state_dict(change(Loader(source(range(10))).state_dict()))


def golden_pipeline():
    blocks = source(range(20)).shuffle().filter(lambda n: n % 7).flat_map(children).shuffle(window=6)
    return blocks.repeat(2).map(list, batch_size=4).take(40).batch(3, collate=list)


def test_a_state_of_format_1_still_opens():
    golden = json.loads((GOLDEN / "state_v1.json").read_text())
    with Loader(golden_pipeline(), seed=3) as loader:
        loader.load_state_dict(golden["state"])
        assert list(loader) == golden["rest"]


class Counting:
    """An iterable that knows its own place. Its state holds a tensor."""

    def __init__(self, length):
        self.length, self.place, self.made = length, 0, []

    def __iter__(self):
        while self.place < self.length:
            self.place += 1
            self.made.append(self.place - 1)
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": torch.tensor(self.place)}

    def load_state_dict(self, state):
        self.place = int(state["place"])


class AsyncCounting(Counting):
    async def __aiter__(self):
        for number in Counting.__iter__(self):
            yield number


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("kind", [Counting, AsyncCounting])
def test_an_iterable_is_resumed_through_its_own_state(kind, shard):
    def build(data):
        return (source(data).shard(rank=0, world_size=2, even=None) if shard else source(data)).shuffle(window=4)

    check_resume(lambda c: build(kind(N)).map(draw, concurrency=c), epochs=1)
    with Loader(build(kind(500))) as first, Loader(build(data := kind(500))) as second:
        seen = list(islice(first, 102))
        second.load_state_dict(first.state_dict())
        assert sorted(seen + list(second)) == list(range(0, 500, 1 + shard))
    assert data.made[0] == (199 if shard else 100)


def test_a_state_that_cannot_be_saved_falls_back_to_a_replay(caplog):
    odd = type("Odd", (Counting,), {"state_dict": lambda self: object()})
    assert check_resume(lambda c: source(odd(5)), epochs=1) == list(range(5))
    assert "will replay it" in caplog.text
