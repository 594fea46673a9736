import contextlib
import dataclasses
import gc
import mmap
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

from aioloader import DataLoader, Loader, LoaderError, SampleTimeout, WorkerDied, rng, source
from aioloader.process.fork_server import ForkServer
from aioloader.process.memory import SharedPool, SharedViews, anonymous_file
from aioloader.process.status import format_dump
from tests.faulty import CAUSES, Faulty, Images, Stubborn, global_draws, go_wrong
from tests.resume import check_resume
from tests.support import (
    PATIENCE,
    Numbers,
    children,
    eventually,
    load,
    notes,
    run_python,
    run_script,
    start_python,
    until_error,
)
from tests.systems import (
    WINDOWS,
    needs_fork,
    needs_linux,
    needs_rlimit,
    needs_signals,
    shows_line,
    slow_elsewhere,
    slow_on_windows,
)

pytestmark = pytest.mark.usefixtures("warm_workers")


def fork_server():
    return next(child for child in children() if os.getsid(child.pid) == child.pid)


def running_workers():
    return fork_server().children() if sys.platform == "linux" else multiprocessing.active_children()


def shared_memory():
    """The address ranges of this process's segments."""
    if WINDOWS:
        views = [np.frombuffer(each, np.uint8) for each in mapped]
        return [range(view.ctypes.data, view.ctypes.data + view.nbytes) for view in views]
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:aioloader" in line]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


mapped = weakref.WeakSet()


class ListedMap(mmap.mmap):
    """Windows has no list of a process's unnamed mappings to read."""

    def __init__(self, *_):
        mapped.add(self)


def test_workers_last_across_epochs_and_are_not_forks_of_this_process(monkeypatch):
    monkeypatch.setattr(sys, "mark_of_the_parent", True, raising=False)

    class Data(Numbers):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return os.getpid(), self.epoch, torch.get_num_threads(), hasattr(sys, "mark_of_the_parent")

    with Loader(source(Data(200), on="process", concurrency=2)) as loader:
        epochs = [set(loader) for _ in range(3)]
    workers = {pid for epoch in epochs for pid, *_ in epoch}
    assert os.getpid() not in workers and len(workers) <= 2
    assert [{tuple(rest) for _, *rest in epoch} for epoch in epochs] == [{(n, 1, False)} for n in range(3)]


def test_closures_and_local_classes_go_there_and_come_back_as_themselves():
    @dataclasses.dataclass
    class Sample:
        n: int

        def twice(self):
            return 2 * self.n

    offset, method = 10, Sample.twice
    pipeline = source([Sample(n) for n in range(5)]).map(lambda sample: Sample(sample.twice() + offset), on="process")
    assert load(pipeline.filter(lambda sample: sample.n > 10, on="process")) == [Sample(n) for n in (12, 14, 16, 18)]
    assert Sample.twice is method


@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_tensors_and_arrays_of_every_kind_come_back_whole_and_writable():
    def make(n):
        big = torch.arange(60_000.0).view(200, 300)
        tensors = [
            big,
            big.T,
            big[3:5],
            big.bfloat16(),
            big.bool(),
            big.cfloat().conj(),
            torch.tensor(n),
            big[:0],
        ]
        return [
            *tensors,
            big.to_sparse(),
            big.to_sparse_csr(),
            big.to_sparse_csc(),
            big.numpy(),
            np.asfortranarray(big.numpy()),
            big.numpy()[::-1],
        ]

    for ours, expected in zip(load(source([1]).map(make, on="process"))[0], make(1), strict=True):
        assert type(ours) is type(expected) and ours.dtype == expected.dtype
        if "sparse" in str(getattr(ours, "layout", "")):
            ours, expected = ours.to_dense(), expected.to_dense()
        assert ours.tolist() == expected.tolist()
        ours[...] = 0


@slow_on_windows
def test_global_generators_are_seeded_for_each_sample_whatever_the_workers():
    def epochs(concurrency, seed=0):
        pipeline = source(range(40)).map(lambda n: global_draws(), on="process", concurrency=concurrency)
        with Loader(
            pipeline.map(lambda draws: (*draws, *global_draws(), rng().random()), on="process"), seed=seed
        ) as loader:
            return list(loader) + list(loader)

    found = epochs(1)
    assert found == epochs(3) == epochs("auto")
    assert len({draw for sample in found + epochs(1, seed=1) for draw in sample}) == 2 * 80 * 7


@slow_on_windows
def test_processes_resume_what_threads_began():
    def build(concurrency):
        on = "process" if concurrency == 3 else "thread"
        return (
            source(range(12))
            .shuffle()
            .flat_map(lambda n: [(n, rng().random())] * (n % 3), on=on)
            .batch(3, collate=list)
        )

    assert check_resume(build, cuts=[1, 2])


def test_large_batches_are_stacked_in_shared_memory_that_is_reused_and_outlives_the_workers(monkeypatch):
    monkeypatch.setattr(mmap, "mmap", ListedMap)
    of_earlier_tests = set(shared_memory())
    with Loader(source(Images(1200), on="process", concurrency=2).batch(8), memory="64MiB") as loader:
        list(islice(loader, 10))
        addresses, kept = [], []
        for images, labels in loader:
            assert torch.equal(images[:, 2, -1, -1].long(), labels)
            addresses.append(images.data_ptr() if any(images.data_ptr() in span for span in shared_memory()) else None)
            kept += [(images, labels)] if len(addresses) % 30 == 0 else []
    assert addresses.count(None) < len(addresses) / 4 and len(set(addresses)) < len(addresses) / 3
    assert all(torch.equal(images[:, 0, 0, 0].long(), labels) for images, labels in kept)
    del kept, images
    gc.collect()
    assert set(shared_memory()) <= of_earlier_tests


def test_a_large_pickle_comes_in_a_segment_that_is_reused_while_its_values_are_kept():
    def result(n):
        return [bytes([n]) * 100_000, np.full(100, n), np.full(100_000, n)]

    pool, views, kept, segments = SharedPool(pytest.fail), SharedViews(), [], 0
    for n in range(4):
        pool.release(views.freed())
        reply, descriptors = pool.wrap(result(n))
        for (number, size), descriptor in zip(reply.new, descriptors, strict=True):
            views.attach(number, size, descriptor)
        assert reply.data is None
        kept.append(views.unwrap(reply))
        segments += len(descriptors)
    assert segments == 1 + 4  # The large arrays that are kept have one each.
    np.testing.assert_equal(kept, [result(n) for n in range(4)])
    pool.close()


def test_what_cannot_be_sent_is_named_down_to_the_attribute():
    data, lock = Faulty(3), threading.Lock()
    data.clients = {"s3": [Faulty(0, how=lock)]}
    for pipeline, named in [
        (source(data, on="process"), r"Faulty.clients\['s3'\]\[0\].how \(a lock\)"),
        (source([1]).map(lambda n: lock.locked(), on="process"), "the variable lock"),
        (source([1, {"guard": lock}]).map(repr, on="process"), r"the sample\['guard'\]"),
        (
            source([1]).map(lambda n: {"rows": (n for n in ())}, on="process"),
            r"the result\['rows'\] \(a generator\)",
        ),
    ]:
        with pytest.raises(LoaderError, match=named):
            load(pipeline)


@pytest.mark.parametrize("how", CAUSES)
def test_a_fault_names_its_cause_sample_and_line_after_the_batches_before_it(how):
    with Loader(source(Faulty(500, how, 301), on="process").batch(100)) as loader:
        batches, error = until_error(loader)
    assert torch.cat(batches).tolist() == list(range(300))
    assert type(error) is (Stubborn if how == "raise" else WorkerDied) and CAUSES[how] in str(error)
    assert "sample 301" in notes(error) and ("the faulty line" in str(error) + notes(error)) == shows_line(how)


@pytest.mark.parametrize("how", [pytest.param("loop", marks=pytest.mark.slow), "c loop", "segfault"])
def test_a_stuck_or_dead_worker_is_replaced_and_its_other_samples_are_redone(how):
    with Loader(source(Faulty(2000, how, 1500), on="process", timeout=0.5, errors="skip", concurrency=1)) as loader:
        assert list(loader) == [n for n in range(2000) if n != 1500]
        (skip,) = loader.skipped
        assert type(skip.error) is (WorkerDied if how == "segfault" else SampleTimeout)
        assert skip.error.sample == 1500 and ("the faulty line" in skip.error.stack) == shows_line(how)
        assert len(running_workers()) == 1


def test_unordered_a_stuck_sample_holds_back_nothing_and_its_stall_is_logged(caplog):
    with Loader(
        source(Faulty(3000, "loop" if WINDOWS else "c loop", 2500), on="process"), ordered=False, stall_warning=1
    ) as loader:
        batches = iter(loader)
        assert sorted(islice(batches, 2999)) == [n for n in range(3000) if n != 2500]
        assert eventually(lambda: "sample 2500" in caplog.text and "the faulty line" in caplog.text, 3 * PATIENCE)


def test_a_retry_has_fresh_draws_after_a_timeout_and_the_same_after_a_death(tmp_path):
    def crop(how):
        draw, first = random.random(), tmp_path / how
        if not first.exists():
            first.write_text(repr(draw))
            go_wrong(how)
        return repr(draw) == first.read_text()

    assert load(source(["loop", "segfault"]).map(crop, on="process", timeout=0.5, retries=1)) == [False, True]


@pytest.mark.parametrize("how", ["segfault", "exit", pytest.param("killed", marks=pytest.mark.slow), "raise"])
def test_workers_that_die_at_their_start_give_one_error(how):
    @contextlib.contextmanager
    def setup():
        yield go_wrong(how)

    with pytest.raises((WorkerDied, Stubborn), match=CAUSES[how]):
        load(source(range(99)).map(max, on="process", setup=setup, errors="skip", retries=99))


def test_setup_is_left_in_the_worker(tmp_path):
    @contextlib.contextmanager
    def setup():
        yield os.getpid()
        (tmp_path / str(os.getpid())).touch()

    workers = set(load(source(range(9)).map(lambda n, pid: pid, on="process", setup=setup, concurrency=1)))
    assert workers == {int(path.name) for path in tmp_path.iterdir()}


@needs_linux
@pytest.mark.parametrize("count", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_random_kills_change_nothing(count):
    def augment(n):
        time.sleep(0.002)
        return np.full((100, 100), n, np.float32), global_draws()

    pipeline = source(range(20 * count + 200)).shuffle().map(augment, on="process", concurrency=3, retries=20).batch(8)
    chance, kills, disturbed = random.Random(0), 0, []
    with Loader(pipeline, memory="4MiB") as loader:
        for batch in loader:
            disturbed.append(batch)
            if kills < count and (workers := fork_server().children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim = chance.choice(workers)
                    kills += victim.status() != psutil.STATUS_ZOMBIE
                    victim.kill()
        assert kills == count and loader.stats()["augment"].retries > 0
    torch.testing.assert_close(disturbed, load(pipeline), rtol=0, atol=0)


@needs_signals
@pytest.mark.parametrize("kind", ["process", "workers", "DataLoader"])
def test_a_worker_that_is_killed_while_it_replies_costs_no_sample(kind, tmp_path):
    def collate(samples):
        from aioloader.process import child

        if not (tmp_path / "killed").exists():
            child.send_descriptor = lambda *_: ((tmp_path / "killed").touch(), go_wrong("killed"))
        return np.full(1 << 16, samples)

    if kind == "DataLoader":
        loader = DataLoader(range(3), None, num_workers=1, collate_fn=collate)
    else:
        loader = Loader(source(range(3)).map(collate, on="process", concurrency=1), workers=int(kind == "workers"))
    with loader:
        assert [array[-1] for array in loader] == [0, 1, 2] and (tmp_path / "killed").exists()


@pytest.mark.slow
@needs_linux
def test_the_process_that_workers_are_forked_from_can_be_killed_too():
    with Loader(source(Numbers(5000), on="process", retries=2), prefetch=1) as loader:
        batches = iter(loader)
        seen = [next(batches)]
        fork_server().kill()
        assert seen + list(batches) + list(loader) == list(range(5000)) * 2


@needs_linux
def test_closing_ends_a_start_that_was_just_about_to_begin():
    (unwanted := threading.Event()).set()
    with ForkServer() as server, pytest.raises(LoaderError, match="closed while"):
        server.launch(unwanted)


@pytest.mark.parametrize("warm", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_file", [False, pytest.param(True, marks=needs_linux)])
def test_a_script_without_a_guard_works_and_so_does_one_without_a_file(has_file, warm, tmp_path):
    code = (
        "import aioloader\n"
        "class Data(list):\n    pass\n"
        "pipeline = aioloader.source(Data([1, 2]), on='process').map(lambda n: Data([n]), on='process')\n"
        "print(list(aioloader.Loader(pipeline)))"
    )
    done = run_script(tmp_path, code, nested=warm) if has_file else run_python("-c", code, nested=warm)
    assert (done.stdout, done.stderr) == ("[[1], [2]]\n", "")


@slow_elsewhere
def test_new_interpreters_take_a_scripts_dataset_and_seed_its_generator(tmp_path):
    code = """
        import os, random, aioloader
        aioloader.process.worker.USES_FORK_SERVER = False

        class Data:
            def __init__(self):
                self.random = random.Random(0)
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return os._exit(3) if index == 2 else self.random.random()

        if __name__ == "__main__":
            loader = aioloader.Loader(aioloader.source(Data(), on="process", concurrency=1, errors="skip"), on_skip=id)
            print(len(set(loader)), [skip.sample for skip in loader.skipped])
    """
    done = run_script(tmp_path, code, timeout=6 * PATIENCE)
    assert done.stdout == "3 [2]\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "crowding",
    [
        "sys.argv += [f'images/{n:030}.jpg' for n in range(30_000)]",
        pytest.param(
            "from resource import *; setrlimit(RLIMIT_NOFILE, (2048, 2048)); kept = [os.dup(1) for _ in range(1100)]",
            marks=needs_rlimit,
        ),
    ],
    ids=["arguments", "descriptors"],
)
def test_workers_start_from_a_process_with_very_many(crowding, tmp_path):
    code = f"""
        import os, sys, aioloader
        {crowding}
        if __name__ == "__main__":
            print(list(aioloader.Loader(aioloader.source([-1]).map(abs, on="process", concurrency=1))))
    """
    done = run_script(tmp_path, code, timeout=3 * PATIENCE)
    assert (done.stdout, done.stderr) == ("[1]\n", "")


def test_workers_finish_after_the_parent_has_used_the_network(server):
    assert load(source(server.urls(50)).fetch().map(len, on="process")) == [2] * 10 + [3] * 40


LOADERS = {
    "pipeline": "aioloader.Loader(aioloader.source(Data(), on='process', concurrency=2).batch(2))",
    "fork": "aioloader.DataLoader(Data(), 2, num_workers=2, multiprocessing_context='fork')",
    "spawn": "aioloader.DataLoader(Data(), 2, num_workers=2, multiprocessing_context='spawn')",
}


@needs_rlimit
@pytest.mark.parametrize(
    ("kind", "count"), [("fork", 400), *(pytest.param(kind, 10_000, marks=pytest.mark.slow) for kind in LOADERS)]
)
def test_many_kept_batches_fit_a_small_descriptor_limit(count, kind, tmp_path):
    code = f"""
        import resource, numpy, aioloader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        class Data:
            def __len__(self):
                return 2 * {count}
            def __getitem__(self, index):
                return numpy.full(10_000, index, numpy.int32)

        if __name__ == "__main__":
            kept = list({LOADERS[kind]})
            print([int(batch[1, -1]) for batch in kept] == list(range(1, 2 * {count}, 2)))
    """
    done = run_script(tmp_path, code, nested=kind == "pipeline")
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize("on", ["thread", "process"])
def test_no_python_code_runs_as_a_batch_is_freed_where_it_would_swallow_ctrl_c(on):
    calls = []
    with Loader(source(range(8)).map(lambda n: np.full(100_000, n), on=on).batch(2)) as loader:
        batches = list(loader)
        gc.collect()
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
        batches.clear()
        sys.setprofile(None)
    assert calls == []


@needs_signals
@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("pipeline", "SIGINT"),
        ("fork", "SIGKILL"),
        pytest.param("pipeline", "SIGKILL", marks=pytest.mark.slow),
        pytest.param("fork", "SIGINT", marks=pytest.mark.slow),
        pytest.param("spawn", "SIGKILL", marks=pytest.mark.slow),
        pytest.param("spawn", "SIGINT", marks=pytest.mark.slow),
    ],
)
def test_nothing_is_left_after_kill_or_ctrl_c_even_with_a_worker_stuck_in_c(kind, ending):
    code = f"""if True:
        import os, re, signal, numpy, aioloader
        signal.signal(signal.SIGINT, signal.default_int_handler)

        class Data:
            def __len__(self):
                return 1000
            def __getitem__(self, index):
                if index == 6:
                    os.write(1, b"stuck\\n")
                    re.match("(a+)+b", "a" * 99)
                return numpy.zeros(100_000)

        for batch in {LOADERS[kind]}:
            pass
    """
    before = set(os.listdir("/dev/shm"))
    with start_python("-c", code, start_new_session=True, nested=kind == "pipeline") as parent:
        assert parent.stdout.readline() == "stuck\n", parent.stderr.read()
        family = psutil.Process(parent.pid).children(recursive=True)
        try:
            os.killpg(parent.pid, signal.SIGINT) if ending == "SIGINT" else parent.kill()
            errors = parent.communicate(timeout=PATIENCE)[1]  # It ends only when no child holds the pipes.
        finally:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
    # LLVM's OpenMP, which conda's torch uses, leaves a file for each killed process.
    assert len(family) >= 2 and {name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_")} <= before
    assert errors.count("Traceback") == errors.splitlines().count("KeyboardInterrupt") == (ending == "SIGINT")


@slow_elsewhere
@pytest.mark.parametrize("method", ["spawn" if WINDOWS else "forkserver"])
def test_a_stuck_worker_that_no_kernel_ends_leaves_with_a_parent_that_nobody_has_reaped(method):
    code = f"""if True:
        import os, time, aioloader

        def stuck(batch):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(120)

        list(aioloader.DataLoader([0], num_workers=1, collate_fn=stuck, multiprocessing_context={method!r}))
    """
    with start_python("-c", code) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        try:
            parent.kill()
            assert eventually(lambda: not worker.is_running())
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


def test_a_crashs_python_stack_is_found_before_its_c_stack():
    dump = (
        'Stack (most recent call first):\n  File "data.py", line 7 in load\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x4a [0x56059b40fb9e]\n'
    )
    assert format_dump(dump) == '  File "data.py", line 7, in load\n'


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_segments_are_memory_even_in_a_python_built_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(anonymous_file(8), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:aioloader")
        assert file.read() == bytes(8) and not os.get_inheritable(file.fileno())


@needs_fork
def test_without_shared_memory_it_falls_back_with_one_warning(tmp_path):
    code = """
        import resource, torch, aioloader
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        data = torch.arange(800_000.0).view(8, -1)
        loader = aioloader.DataLoader(data, 2, num_workers=2, multiprocessing_context="fork")
        print(torch.equal(torch.cat(list(loader)), data))
    """
    done = run_script(tmp_path, code)
    assert done.stdout == "True\n" and len(done.stderr.splitlines()) == 1 and "no shared memory" in done.stderr
