import asyncio
import itertools
import random
import signal
import threading
import time

import anyio
import pytest
import torch
import trio
from torch.utils.data import IterableDataset, get_worker_info

from aioloader import CollateError, DataLoader, LoaderError, SampleTimeout, WorkerDied, rng
from tests.faulty import CAUSES, Faulty, Images, Stubborn, go_wrong
from tests.support import PATIENCE, AsyncNumbers, Gauge, Numbers, notes, run_python, run_script, until_error
from tests.systems import WINDOWS, needs_fork, needs_trio, raises_in_torch, shows_line, slow_elsewhere


def flat(batches):
    return [n for batch in batches for n in batch.tolist()]


def die_after_three_seconds_of_cpu(_):
    """Unlike a clock, this does not run on while the machine does other work."""
    if not WINDOWS:
        signal.setitimer(signal.ITIMER_VIRTUAL, 3)


@pytest.mark.parametrize("how", [pytest.param("loop", marks=pytest.mark.slow), "c loop"])
def test_a_crop_that_loops_for_ever_is_named_within_three_seconds(how):
    options = {"sample_timeout": 1, "worker_init_fn": die_after_three_seconds_of_cpu}
    batches, error = until_error(DataLoader(Faulty(100, how, 37), 2, num_workers=2, **options))
    assert flat(batches) == list(range(36)) and type(error) is SampleTimeout and error.sample == 37
    assert "sample 37" in str(error) and ("the faulty line" in str(error)) == shows_line(how)


class Listed(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Awaited(Faulty):
    async def __getitem__(self, index):
        await asyncio.sleep(60 if (index, self.how) == (self.at, "wait") else 0.001)
        return super().__getitem__(index)


TIMEOUTS = {"loop": 0.5, "wait": 0.5, "segfault": PATIENCE, "raise": None}  # short only where one has to run out
SKIPS_TIMEOUTS = {"sample_timeout": 0.3, "errors": "skip"}


@pytest.mark.parametrize(
    ("kind", "how", "workers"),
    [
        *((kind, how, 2) for kind in (Faulty, Listed, Awaited) for how in ("segfault", "raise")),
        *(pytest.param(kind, "loop", 2, marks=pytest.mark.slow) for kind in (Faulty, Listed, Awaited)),
        *((kind, "raise", 0) for kind in (Faulty, Listed, Awaited)),
        (Awaited, "wait", 0),
        pytest.param(Awaited, "wait", 2, marks=pytest.mark.slow),
    ],
)
def test_with_skip_the_other_99_arrive_once_each_in_order(kind, how, workers):
    loader = DataLoader(kind(100, how, 37), 2, num_workers=workers, sample_timeout=TIMEOUTS[how], errors="skip")
    assert flat(loader) == [n for n in range(100) if n != 37]
    assert [skip.sample for skip in loader.skipped] == [37]
    stats = loader.stats()
    assert (stats.skips, stats.batches) == (1, 50) and stats.bottleneck in ("dataset", "collate")


@pytest.mark.parametrize("how", ["loop", "raise", "segfault"])
def test_a_retry_gets_a_fresh_random_draw(how, tmp_path):
    class Crop(Numbers):
        def __getitem__(self, index):
            draw, first = random.random(), tmp_path / "first"
            if index == 0 and not first.exists():
                first.write_text(repr(draw))
                go_wrong(how)
            return index, draw

    timeout = TIMEOUTS[how] or PATIENCE
    loader = DataLoader(Crop(100), 2, num_workers=2, sample_timeout=timeout, retries=1, worker_init_fn=random.seed)
    indices, draws = map(flat, zip(*loader, strict=True))
    assert indices == list(range(100)) and len({*draws, float((tmp_path / "first").read_text())}) == 101
    assert loader.stats()["dataset"].retries == 1


@pytest.mark.parametrize("consumer", [pytest.param("for", marks=pytest.mark.slow), "async for"])
async def test_torchs_own_timeout_raises_as_torchs_does_and_names_the_sample(consumer):
    with DataLoader(Faulty(100, "loop", 37), 2, num_workers=2, timeout=0.2) as loader:
        batches, seen, text = iter(loader) if consumer == "for" else aiter(loader), [], ""
        while len(seen) < 18 or "the faulty line" not in text:  # A busy machine also times out on the way there.
            try:
                seen.append(next(batches) if consumer == "for" else await anext(batches))
            except RuntimeError as error:
                text = str(error)
                assert text.startswith("DataLoader timed out after 0.2 seconds")
    assert flat(seen) == list(range(36)) and "sample 37" in text


def test_a_timeout_works_without_workers_too(gate):
    class Stuck(Numbers):
        def __getitem__(self, index):
            return (index == 3 and gate.wait(), index)[1]

    batches = iter(DataLoader(Stuck(6), 2, sample_timeout=TIMEOUTS["wait"], errors="skip"))
    assert flat([next(batches) for _ in range(3)]) == [0, 1, 2, 4, 5]
    gate.set()


def test_after_a_timeout_without_workers_the_batch_goes_on_where_it_was(gate):
    calls = []

    class Stuck(Numbers):
        def __getitem__(self, index):
            calls.append(index)
            return (index == 2 and calls.count(2) == 1 and gate.wait(), 6 // index)[1]

    loader = DataLoader(Stuck(4), 4, retries=1, **SKIPS_TIMEOUTS)
    batch = next(batches := iter(loader))
    gate.set()
    assert batch.tolist() == [6, 3, 2] and list(batches) == [] and calls == [0, 0, 1, 2, 2, 3]
    assert [skip.sample for skip in loader.skipped] == [0] and loader.stats()["dataset"].retries == 2


@pytest.mark.slow
def test_images_and_faults_under_spawn_without_uvloop(tmp_path):
    (tmp_path / "uvloop.py").write_text("raise ImportError('not installed')")
    code = """
        import sys, torch, aioloader
        sys.path.append(sys.argv[1])
        from tests.faulty import Images

        def loader(workers, *fault):
            context = "spawn" if workers else None
            return aioloader.DataLoader(Images(12, *fault), 4, num_workers=workers, multiprocessing_context=context)

        if __name__ == "__main__":
            for workers in (0, 2):
                images, labels = map(torch.stack, zip(*loader(workers)))
                assert (images.shape, labels.dtype) == ((3, 4, 3, 224, 224), torch.int64)
                assert labels.flatten().tolist() == images[..., 0, 0, 0].flatten().tolist() == list(range(12))
            for how in ("raise", "segfault", "exit"):
                try:
                    list(loader(2, how, 5))
                except Exception as error:
                    note = error.__notes__[0].split(";")[:1] if how == "raise" else ()
                    print(type(error).__name__, str(error).splitlines()[0], *note)
            assert "uvloop" not in sys.modules
    """
    done = run_script(tmp_path, code, __file__.rpartition("tests")[0], timeout=170)
    crash = "crashed with an access violation (0xC0000005)" if WINDOWS else "was killed by SIGSEGV"
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        "Stubborn 7: bad sample aioloader: raised in stage 'dataset', on sample 5",
        f"WorkerDied a worker process {crash} on sample 5. It was at:",
        "WorkerDied a worker process exited with code 3 on sample 5. It was at:",
    ]


@pytest.mark.parametrize("how", CAUSES)
def test_each_fault_names_its_cause(how):
    batches, error = until_error(DataLoader(Images(12, how, 5), 4, num_workers=2))
    assert len(batches) == 1 and type(error) is (Stubborn if how == "raise" else WorkerDied)
    text = str(error) + notes(error)
    assert CAUSES[how] in text and "sample 5" in text and ("the faulty line" in text) == shows_line(how)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_dataset_is_an_error(workers):
    class Ends(Numbers):
        def __getitem__(self, index):
            return next(iter(()))

    with pytest.raises(LoaderError, match=r"StopIteration .* sample 0"):
        list(DataLoader(Ends(3), num_workers=workers))


@raises_in_torch
@pytest.mark.parametrize("workers", [0, 1])
def test_unequal_shapes_are_an_error(workers):
    with pytest.raises(
        CollateError, match=r"\(1,\) in sample 2 but \(2,\) in sample 1.* in the dataset, or pass collate_fn="
    ):
        list(DataLoader([None, torch.ones(2), torch.ones(1)], 2, sampler=[2, 1], num_workers=workers))


def test_a_run_in_which_everything_is_skipped_is_an_error():
    with pytest.raises(LoaderError, match="all 12 samples"):
        list(DataLoader({}, sampler=range(12), errors="skip"))


class Unplugged(IterableDataset):
    """Its iterator outlives an error, and gives nothing else after three samples."""

    def __iter__(self):
        return map(self.read, itertools.count())

    def read(self, number):
        if number > 50_000:
            pytest.fail("it is still being read")
        if number >= 3:
            raise OSError("unplugged")
        return number


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"sample_timeout": 30}])
def test_an_iterable_that_only_fails_is_not_skipped_for_ever(options):
    with DataLoader(Unplugged(), 2, errors="skip", **options) as loader:
        batches, error = until_error(loader)
        assert flat(batches) == [0, 1] and "1000 samples in a row" in str(error)
        assert loader.stats().skips == 1000


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"sample_timeout": 30}])
def test_a_batch_without_indices_is_collated_as_torch_does(options):
    batches = [[], [0], [], [], [9, 1], [9], []]
    loader = DataLoader(range(2), batch_sampler=batches, collate_fn=list, errors="skip", **options)
    assert list(loader) == [[], [0], [], [], [1], []]


async def test_an_async_dataset_keeps_empty_batches_in_their_places():
    loader = DataLoader(AsyncNumbers(3), batch_sampler=[[], [0, 1], [], [2], []], collate_fn=list)
    assert [batch async for batch in loader] == [[], [0, 1], [], [2], []]


def test_skips_that_are_scattered_over_a_large_batch_are_no_streak():
    (batch,) = DataLoader({n: n for n in range(0, 3000, 2)}, 3000, sampler=range(3000), errors="skip")
    assert batch.tolist() == list(range(0, 3000, 2))


@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_fault_in_worker_init_fn_is_one_error(how):
    loader = DataLoader(range(9), num_workers=2, worker_init_fn=lambda _: go_wrong(how), retries=9, errors="skip")
    with pytest.raises((Stubborn, WorkerDied), match=CAUSES[how]):
        list(loader)


def test_a_death_in_an_iterable_dataset_is_fatal_and_named():
    class Dying(IterableDataset):
        def __iter__(self):
            yield from range(5)
            go_wrong("segfault")

    batches, error = until_error(DataLoader(Dying(), 2, num_workers=1, errors="skip", retries=3))
    assert flat(batches) == [0, 1, 2, 3] and CAUSES["segfault"] in str(error)
    assert "on sample 5 of worker 0's iterable" in str(error)


def test_what_spawn_cannot_send_is_named():
    data = Faulty(3, how=threading.Lock())
    with pytest.raises(LoaderError, match=r"Faulty\.how \(a lock\)"):
        iter(DataLoader(data, num_workers=1, multiprocessing_context="spawn"))


@slow_elsewhere
def test_spawn_without_a_guard_is_told_so_in_one_line_even_if_no_pipe_holds_the_dataset(tmp_path):
    code = "import aioloader\nlist(aioloader.DataLoader(bytes(10**7), num_workers=2, multiprocessing_context='spawn'))"
    errors = run_script(tmp_path, code).stderr
    assert errors.count("Traceback") == 1 and "if __name__ == '__main__':" in errors.splitlines()[-1]


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=needs_fork)])
@pytest.mark.slow
def test_a_notebooks_classes_lambdas_and_shared_values_reach_new_interpreters(method):
    code = f"""if True:
        import multiprocessing, aioloader
        context = multiprocessing.get_context({method!r})

        class Data:
            reads = None
            def __len__(self):
                return 4
            def __getitem__(self, index):
                with self.reads.get_lock():
                    self.reads.value += 1
                return Data()

        data = Data()
        data.reads = context.Value("i")
        loader = aioloader.DataLoader(data, 2, num_workers=1, collate_fn=lambda b: b, multiprocessing_context=context)
        print([type(each) is Data for batch in loader for each in batch], data.reads.value)
    """
    done = run_python("-c", code)
    assert (done.stdout, done.stderr) == ("[True, True, True, True] 4\n", "")


async def test_an_async_dataset_runs_concurrently_on_the_callers_loop():
    gauge, crowded, loop = Gauge(), asyncio.Event(), asyncio.get_running_loop()

    class Remote(Numbers):
        async def __getitem__(self, index):
            assert asyncio.get_running_loop() is loop
            with gauge:
                if gauge.now > 8:
                    crowded.set()
                if index:
                    await asyncio.wait_for(crowded.wait(), PATIENCE)
            return index

    loader = DataLoader(Remote(64), batch_sampler=[[0], list(range(1, 60)), [63, 60]], device="cpu")
    assert [len(batch) async for batch in loader] == [1, 59, 2] and gauge.peak > 8


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("consumer", ["for", pytest.param("trio", marks=needs_trio)])
def test_an_async_iterable_dataset_under_for_and_trio(consumer, workers):
    class Feed:
        async def __aiter__(self):
            info = get_worker_info()
            for n in range(info.id, 10, 2) if info else range(10):
                yield n

    async def main():
        return [batch async for batch in loader]

    loader = DataLoader(Feed(), 2, num_workers=workers)
    assert sorted(flat(loader if consumer == "for" else trio.run(main))) == list(range(10))


@pytest.mark.parametrize("workers", [0, 1])
@needs_trio
def test_an_async_sample_times_out_under_trio(workers):
    class Remote(Numbers):
        async def __getitem__(self, index):
            await anyio.sleep(PATIENCE if index == 1 else 0)
            return index

    async def main():
        return [batch async for batch in DataLoader(Remote(4), 2, num_workers=workers, **SKIPS_TIMEOUTS)]

    assert flat(trio.run(main)) == [0, 2, 3]


async def test_a_step_that_blocks_the_loop_times_out_no_sample():
    class Remote(Numbers):
        async def __getitem__(self, index):
            if index == 1:
                started.set()
                await stepped.wait()
                await asyncio.sleep(0.01)
            return index

    started, stepped = asyncio.Event(), asyncio.Event()
    batches = aiter(DataLoader(Remote(2), **SKIPS_TIMEOUTS))
    await started.wait()
    time.sleep(1.2 * SKIPS_TIMEOUTS["sample_timeout"])
    stepped.set()
    assert flat([batch async for batch in batches]) == [0, 1]


@pytest.mark.parametrize("options", [{}, {"sample_timeout": 30}, {"num_workers": 1}], ids=str)
def test_an_async_sample_that_cancels_itself_is_an_error(options):
    class Cancelled(Numbers):
        async def __getitem__(self, index):
            if index == 1:
                raise asyncio.CancelledError
            return index

    with pytest.raises(LoaderError, match="the call was cancelled"):
        list(DataLoader(Cancelled(4), 2, errors="skip", **options))


async def test_one_task_reads_and_closes_an_async_iterable():
    tasks, closed = set(), asyncio.Event()

    class Feed:
        async def __aiter__(self):
            try:
                for n in range(100):
                    tasks.add(asyncio.current_task())
                    yield n
            finally:
                tasks.add(asyncio.current_task())
                closed.set()

    batches = aiter(DataLoader(Feed(), 2))
    assert flat([await anext(batches) for _ in range(3)]) == list(range(6))
    await batches.aclose()
    assert closed.is_set() and len(tasks) == 1


async def test_an_async_generator_that_is_used_up_gives_no_empty_epoch():
    async def numbers():
        yield 7

    loader = DataLoader(numbers(), None)
    assert [n async for n in loader] == [7]
    with pytest.raises(LoaderError, match="used up"):
        await anext(aiter(loader))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_in_an_iterable_without_workers_is_fatal_and_named(gate, is_async):
    class Stuck(IterableDataset):
        def __iter__(self):
            yield from range(3)
            gate.wait()  # the faulty line

    class Waiting:
        async def __aiter__(self):
            for n in range(3):
                yield n
            await asyncio.Event().wait()  # the faulty line

    batches, error = until_error(DataLoader(Waiting() if is_async else Stuck(), 2, **SKIPS_TIMEOUTS))
    gate.set()
    assert flat(batches) == [0, 1] and type(error) is SampleTimeout and error.sample == 3
    assert "the faulty line" in error.stack


async def test_without_workers_async_for_makes_one_call_at_a_time_off_the_loop():
    gauge, threads = Gauge(), set()

    class Slow(Numbers):
        def __getitem__(self, index):
            with gauge:
                threads.add(threading.get_ident())
                time.sleep(0.002)
            return index

    assert flat([batch async for batch in DataLoader(Slow(30), 4)]) == list(range(30))
    assert gauge.peak == len(threads - {threading.get_ident()}) == 1


def test_rng_does_not_depend_on_the_workers():
    class Noisy(Numbers):
        def __getitem__(self, index):
            return rng().random()

    found = [flat(DataLoader(Noisy(9), 2, num_workers=n, generator=torch.Generator().manual_seed(0))) for n in (0, 2)]
    assert found[0] == found[1] and len(set(found[0])) == 9


@pytest.mark.parametrize("workers", [0, 1])
def test_device(workers):
    assert {batch[0].device.type for batch in DataLoader(Images(4), 2, num_workers=workers, device="meta")} == {"meta"}


def test_a_getitems_that_returns_whole_batches_still_does_after_a_skip():
    class Columns(Faulty):
        def __getitems__(self, indices):
            return torch.tensor([self[index] for index in indices]), torch.tensor(indices) + 100

    ((x, y),) = DataLoader(Columns(4, "raise", 2), 4, collate_fn=lambda batch: batch, errors="skip")
    assert (x.tolist(), y.tolist()) == ([0, 1, 3], [100, 101, 103])


def test_getitems_has_the_time_of_all_its_samples():
    class Slow(Numbers):
        def __getitems__(self, indices):
            time.sleep(0.3)
            return [len(indices)] * len(indices)

    assert flat(DataLoader(Slow(1000), 1000, num_workers=1, sample_timeout=0.05)) == [1000] * 1000


async def test_leaving_an_async_iterable_early_is_not_warned_of(caplog):
    read_ahead = asyncio.Event()

    class Rows:
        async def __aiter__(self):
            for n in range(100):
                yield n
                if n >= 2:
                    read_ahead.set()

    batches = aiter(DataLoader(Rows(), 2))
    assert (await anext(batches)).tolist() == [0, 1]
    await read_ahead.wait()
    await batches.aclose()
    assert not caplog.records


def test_elapsed_has_the_current_step_and_stops_with_the_iterator():
    loader = DataLoader(range(4))
    batches = iter(loader)
    next(batches)
    began = time.perf_counter()
    time.sleep(0.02)
    assert time.perf_counter() - began < (during := loader.stats().elapsed)
    del batches
    assert during <= loader.stats().elapsed == loader.stats().elapsed
