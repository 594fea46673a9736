"""Signal handlers, Ctrl-C, forks, exit, and code that must not block the engine."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import psutil
import pytest

import aioloader.engine.thread
from aioloader import Loader, LoaderError, SampleTimeout, mix, source
from tests.support import PATIENCE, Numbers, Stream, eventually, load, run_script

PIPELINES = {
    "window": lambda: source(range(24)).shuffle(window=8).batch(4, collate=list),
    "filter and skips": lambda: (
        source(Numbers(24))
        .filter(lambda n: n % 5)
        .map(lambda n: 1 // (n - 7) * 0 + n, errors="skip")
        .batch(4, collate=list)
    ),
    "mix of streams": lambda: (
        mix([source(Stream(8)), source(range(100, 108))], until="last")
        .flat_map(lambda n: [n, -n - 1])
        .batch(5, collate=list)
    ),
}


@contextlib.contextmanager
def at_every_call(action):
    """Python runs signal handlers as a function begins, and as one written in C returns."""

    def profile(frame, event, _):
        ours = f"{os.sep}aioloader{os.sep}" in frame.f_code.co_filename
        if ours and event in ("call", "c_return") and not frame.f_code.co_flags & 0x20:  # not in a generator
            action(frame)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class CtrlC:
    def __init__(self, at):
        self.left = at

    def __call__(self, frame):
        self.left -= frame.f_code.co_name != "__del__" and frame.f_back.f_code.co_name != "__del__"
        if self.left == -1:
            raise KeyboardInterrupt


def rest_after(build, state):
    with Loader(build(), on_skip=id) as loader:
        loader.load_state_dict(state)
        return list(loader)


@pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)
def test_a_state_from_a_signal_handler_is_from_before_or_after_a_batch(build):
    whole, seen, states = load(build(), on_skip=id), [], set()
    with Loader(build(), on_skip=id) as first, Loader(build(), on_skip=id) as loader:
        seen.append(next(iter(first)))
        loader.load_state_dict(first.state_dict())
        with at_every_call(lambda _: states.add((len(seen), *loader.state_dict().items()))):
            batches = iter(loader)
            while len(seen) < len(whole):
                seen.append(next(batches))
    for count, item in states:
        assert rest_after(build, dict([item])) in (whole[count:], whole[count + 1 :])


@pytest.mark.slow
def test_after_ctrl_c_anywhere_the_state_is_whole_and_nothing_is_left_running():
    build, process = PIPELINES["mix of streams"], psutil.Process()
    whole, threads = load(build()), threading.active_count()
    handles = getattr(process, "num_fds", lambda: 0)
    before = handles()
    for at in range(10_000):
        seen, interrupt = [], CtrlC(at)
        with Loader(build(), prefetch=0) as loader:
            with contextlib.suppress(KeyboardInterrupt), at_every_call(interrupt):
                batches = iter(loader)
                seen.append(next(batches))
                seen.append(next(batches))
            state = loader.state_dict()
        batches = None
        assert rest_after(build, state) in (whole[len(seen) :], whole[len(seen) + 1 :]), at
        assert eventually(lambda: (threading.active_count(), handles()) == (threads, before)), at
        if interrupt.left >= 0:
            break
    assert at > 40


def test_an_iterator_goes_on_after_ctrl_c_in_a_wait():
    for at in range(25):
        with Loader(source(Numbers(12)).batch(1, collate=sum), prefetch=1) as loader:
            batches = iter(loader)
            seen = [next(batches)]
            with contextlib.suppress(KeyboardInterrupt), at_every_call(CtrlC(at)):
                seen += [next(batches)]
            seen += batches
            assert seen == sorted(set(seen)) and len(seen) >= 11


def test_event_loops_are_made_on_their_own_threads(monkeypatch):
    makers, new_loop = [], aioloader.engine.thread.new_loop
    for module in (aioloader.engine.thread, aioloader.executors.portals):
        monkeypatch.setattr(module, "new_loop", lambda: makers.append(threading.current_thread().name) or new_loop())

    async def same(n):
        return n

    assert load(source([1]).map(same)) == [1]
    assert makers == ["aioloader-engine", "aioloader-background"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_a_forked_child_an_iterator_raises_and_the_state_can_be_saved():
    with Loader(source(range(100)).batch(4, collate=list)) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            try:
                next(batches)
            except LoaderError as error:
                same = loader.state_dict() == state
                loader.close()
                os._exit(0 if same and "forked" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        assert next(batches) == [4, 5, 6, 7]


@pytest.mark.parametrize("call", ["torch.rand(2)", "square @ square"])
def test_a_thread_that_is_stuck_in_torch_leaves_the_exit_to_the_program(tmp_path, call):
    code = f"""
        import atexit, sys, torch, aioloader
        atexit.register(print, "handler ran")
        square, log = torch.ones(300, 300), open("log", "w")
        def stuck(n):
            while n == 1:
                {call}
            return n
        loader = aioloader.Loader(aioloader.source([1]).map(stuck, timeout=0.05, errors="skip"), on_skip=id)
        print(list(loader), file=log, flush=True)
        sys.exit(5)
    """
    done = run_script(tmp_path, code)
    assert (done.returncode, done.stdout, (tmp_path / "log").read_text()) == (5, "handler ran\n", "[]\n"), done.stderr


class Measured(Numbers):
    def __init__(self, length, gate=None):
        super().__init__(length)
        self.gate, self.callers = gate, []

    def __len__(self):
        self.callers.append(threading.current_thread().name)
        assert self.gate is None or self.gate.wait(PATIENCE)
        return self.length


def test_len_is_called_once_in_each_epoch_and_may_change():
    dataset = Measured(4)
    with Loader(source(dataset).shard(rank=0, world_size=2), progress=True) as loader:
        for count in (2, 3):
            dataset.length = 2 * count
            assert [(len(loader), len(loader.state_dict())) for _ in loader] == [(count, 1)] * count
    assert len(dataset.callers) == 2


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: lambda epoch: data], ids=["dataset", "function"])
async def test_a_slow_len_blocks_no_loop_and_is_named(gate, caplog, wrap):
    async with Loader(source(wrap(Measured(2, gate))), stall_warning=0.05) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        async with asyncio.timeout(PATIENCE):
            while "self.gate.wait" not in caplog.text:
                await asyncio.sleep(0.005)
        gate.set()
        assert await first == 0
    assert "__len__" in caplog.text


def test_a_state_fits_a_dataset_whose_length_depends_on_the_epoch():
    class Growing(Numbers):
        def set_epoch(self, epoch):
            self.length = 4 + epoch

    with Loader(source(Growing(4))) as first, Loader(source(Growing(4))) as second:
        first.set_epoch(2)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert list(second) == [1, 2, 3, 4, 5]


def test_the_engine_neither_pickles_for_an_executor_nor_leaves_its_setup():
    threads = []

    class Pickled:
        def __call__(self, n):
            return n

        def __reduce__(self):
            threads.append(threading.current_thread().name)
            return eval, ("abs",)

    class Elsewhere(Executor):
        def submit(self, fn, *arguments):
            (future := Future()).set_result(fn(*arguments))
            return future

    @contextlib.contextmanager
    def setup():
        yield
        threads.append(threading.current_thread().name)

    assert load(source([1]).map(Pickled(), on=Elsewhere())) == [1]
    with ThreadPoolExecutor(1) as pool:
        assert load(source([1]).map(lambda n, _: n, setup=setup, on=pool)) == [1]
    assert set(threads) == {"aioloader-submit", "aioloader-leave"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it stops a worker with a signal")
def test_the_engine_does_not_wait_for_a_workers_stack(monkeypatch):
    from aioloader.process.worker import WorkerProcess

    askers, stack = [], WorkerProcess.stack
    monkeypatch.setattr(
        WorkerProcess, "stack", lambda self: askers.append(threading.current_thread().name) or stack(self)
    )
    with pytest.raises(SampleTimeout):
        load(source([0]).map(lambda _: os.kill(os.getpid(), signal.SIGSTOP), on="process", timeout=0.1))
    assert askers and "aioloader-engine" not in askers
