"""Workers that crash, hang or are killed, and loaders that are."""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress
from itertools import islice

import psutil
import pytest

from aioloader import Loader, SampleTimeout, WorkerDied, read, rng, source
from tests.faulty import CAUSES, Faulty, Stubborn, go_wrong
from tests.shards import number, write_shards
from tests.support import children, eventually, load, notes, start_script, until_error
from tests.systems import needs_linux, needs_signals, shows_line

pytestmark = pytest.mark.usefixtures("warm_workers")


@pytest.mark.parametrize("how", ["raise", "segfault", "sys.exit", "killed"])
def test_a_fault_comes_in_its_place_with_its_sample_and_its_line(how):
    with Loader(source(Faulty(20, how, at=9)).batch(4), workers=2) as loader:
        found, error = until_error(loader)
    assert [batch.tolist() for batch in found] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    text = f"{error}\n{notes(error)}"
    assert type(error) is (Stubborn if how == "raise" else WorkerDied)
    assert CAUSES[how] in text and "sample 9" in text and text.count("the faulty line") == shows_line(how)


@pytest.mark.parametrize(
    ("lanes", "workers"),
    [(4, 2), pytest.param(None, 1, marks=pytest.mark.slow), pytest.param(None, 2, marks=pytest.mark.slow)],
)
def test_crashed_and_stuck_samples_are_skipped_and_the_rest_keep_their_order(lanes, workers):
    def pipeline(faults):
        def call(n):
            go_wrong(faults.get(n))
            return (n, rng().random())

        return source(range(30)).shard(lanes=lanes).map(call, errors="skip", timeout=0.5).shuffle(window=4)

    with Loader(pipeline({3: "abort", 11: "c loop", 12: "wait"}), workers=workers) as loader:
        assert list(loader) == load(pipeline(dict.fromkeys([3, 11, 12], "raise")))
        skips = {skip.index: skip.error for skip in loader.skipped}
    assert {index: type(error) for index, error in skips.items()} == {
        3: WorkerDied,
        11: SampleTimeout,
        12: SampleTimeout,
    }
    assert skips[12].sample == 12 and "the faulty line" in skips[12].stack


def test_a_crash_is_retried_with_the_same_draws(tmp_path):
    def once(n):
        if n == 5 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            go_wrong("exit")
        return rng().random()

    pipeline = source(range(9)).map(once, retries=1)
    assert load(pipeline, workers=2) == load(pipeline)


def test_a_crash_in_a_list_costs_only_its_sample():
    def call(numbers):
        go_wrong("exit" if 4 in numbers else None)
        return numbers

    assert load(source(range(9)).map(call, batch_size=4, errors="skip"), workers=1) == [0, 1, 2, 3, 5, 6, 7, 8]


def test_a_crash_outside_a_sync_function_ends_the_epoch():
    async def call(n):
        go_wrong("exit")

    with pytest.raises(WorkerDied, match="code 3 outside any sync function"):
        load(source(range(3)).map(call, errors="skip"), workers=1)


@pytest.mark.parametrize("how", ["c loop", "async"])
def test_a_stuck_sample_is_named_with_its_stack(how, caplog):
    async def waits(n):
        if n == 2:
            await asyncio.sleep(600)  # the faulty line
        return n

    data = source(range(9)).map(waits) if how == "async" else source(Faulty(9, how, at=2))
    with Loader(data.batch(2), workers=2, stall_warning=0.4) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        assert eventually(lambda: caplog.records)
    assert "stuck in stage" in caplog.text and "sample 2" in caplog.text
    assert ("the faulty line" in caplog.text) == shows_line(how)


def test_a_slow_start_is_not_a_stall(caplog):
    class Slow:
        def __reduce__(self):
            return lambda: time.sleep(1) or abs, ()

        def __call__(self, n):
            return n

    assert load(source([-1]).map(Slow()), workers=1, stall_warning=0.3) == [1]
    assert not caplog.records


def descendants():
    return [each for child in children() for each in child.children(recursive=True)]


@needs_linux
@pytest.mark.parametrize(
    ("split", "kills"),
    [
        ("lanes", 5),
        ("batches", 5),
        pytest.param("batches", 15, marks=pytest.mark.slow),
        pytest.param("coordinator", 25, marks=pytest.mark.slow),
        pytest.param("lanes", 100, marks=pytest.mark.slow),
    ],
)
def test_kills_lose_and_repeat_nothing(split, kills, tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "tar", [15 * kills] * 4))
    numbers = {
        "lanes": records.shuffle(window=20).shard(lanes=4).map(number),
        "batches": source(range(60 * kills)).shuffle(),
        "coordinator": records.shuffle(window=20).map(number),
    }[split]
    pipeline = numbers.map(lambda n: (n, rng().random())).batch(3, collate=list)
    luck, found, killed = random.Random(0), [], set()
    with Loader(pipeline, workers=2, prefetch=1) as loader:
        for batch in loader:
            found.append(batch)
            if len(found) % 15 == 0 and len(killed) < kills and (alive := list({*descendants()} - killed)):
                killed.add(victim := luck.choice(sorted(alive, key=lambda each: each.pid)))
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
    assert len(killed) == kills and found == load(pipeline)


@needs_signals
@pytest.mark.parametrize(
    "number", [getattr(signal, "SIGKILL", None), pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_loader_that_is_killed_leaves_nothing_behind(number, tmp_path):
    code = """
        import re, aioloader, numpy
        def call(n):
            return re.match("(a+)+b", "a" * 99) if n >= 40 else numpy.zeros(1 << 16)
        if __name__ == "__main__":
            lanes = aioloader.Loader(aioloader.source(range(99)).shard(lanes=2).map(call).batch(4), workers=2)
            helped = aioloader.Loader(aioloader.source(range(99)).map(call).filter(len).batch(4), workers=2)
            running = [iter(lanes), iter(helped)]
            print(*(len(next(each)) for each in running), flush=True)
            list(running[0])
    """
    with start_script(tmp_path, code, nested=True) as script:
        assert script.stdout.readline() == "4 4\n"
        family = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(number)
        assert script.wait(20) == -number and len(family) >= 4
    assert eventually(lambda: not any(map(runs, family)))


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_leaving_ends_workers_that_are_starting_or_stuck():
    with Loader(source(range(9)), workers=2) as starting:
        iter(starting)
    with Loader(source(Faulty(9, "c loop", at=1)), workers=2) as stuck:
        assert list(islice(stuck, 1)) == [0]
    assert not descendants()


def test_a_new_epoch_begins_while_the_last_one_is_in_a_call():
    def slow(n):
        time.sleep(0.05)
        return n, os.getpid()

    with Loader(source(range(6)).map(slow), workers=2) as loader:
        first = list(islice(loader, 2))
        assert list(loader) == [(n, first[n % 2][1]) for n in range(6)]
