"""What test_ray.py looks at, played on one local Ray in a process of its own. Each actor costs an import of torch."""

import contextlib
import ctypes
import gc
import logging
import os
import pickle
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch

import aioloader
from aioloader import Loader
from bench.local_ray import local_ray
from tests.resume import through_json
from tests.support import eventually, load, notes, until_error

OURS = ("ray::StageActor", "ray::ActorMonitor")


def draws():
    return [aioloader.rng().random(), random.random(), np.random.rand(), torch.rand(1).item()]


class Drawn:
    epoch = None

    def __len__(self):
        return 24

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return [index, self.epoch, *draws()]


def actors():
    return [each.pid for each in psutil.Process().children(recursive=True) if _title(each).startswith(OURS)]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def described(error):
    return {
        "type": type(error),
        "text": f"{error}\n{notes(error)}",
        "sample": getattr(error, "sample", None),
        "stack": getattr(error, "stack", None),
    }


def unimportable():
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    exec("def fn(n): return n", vars(module))
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("aioloader").addHandler(handler)
    pipeline = aioloader.source(range(4)).map(module.fn, on="ray", concurrency=1, errors="skip")
    with Loader(pipeline, stall_warning=0.2) as loader:
        error = until_error(loader)[1]
    logging.getLogger("aioloader").removeHandler(handler)
    return {"error": described(error), "warnings": warnings}


def ordinary(folder):
    import ray

    @contextlib.contextmanager
    def resource():
        (folder / f"entered {os.getpid()}").touch()
        yield "resource"
        (folder / f"left {os.getpid()}").touch()

    def widen(sample, given):
        return sample, given, np.full(1 << 16, sample[0]), torch.full((1 << 16,), sample[0]), os.getpid()

    def pipeline(on, then):
        return aioloader.source(Drawn(), on=on).shuffle().map(widen, on=then, concurrency=1, setup=resource)

    hog = ray.util.placement_group([{"CPU": 2}])
    assert hog.wait(30)
    with Loader(pipeline("process", "thread"), seed=3) as loader:
        expected = [[sample[0] for sample in loader] for _ in range(2)]
        loader.set_epoch(0)
        list(islice(loader, 7))
        state = through_json(loader)
    with Loader(pipeline("ray", "ray"), seed=3) as loader:
        loader.load_state_dict(state)
        resumed = [sample[0] for sample in loader]
        loader.set_epoch(0)
        epochs = [list(loader) for _ in range(2)]
        count = sum(_title(psutil.Process(pid)).startswith(OURS[0]) for pid in actors())
    ray.util.remove_placement_group(hog)
    for _, _, array, tensor, _ in epochs[0]:
        array += 1
        tensor += 1
    pid = epochs[0][0][4]
    return {
        "expected": expected,
        "found": [[sample[0] for sample in epoch] for epoch in epochs],
        "resumed": resumed,
        "written": [(sample[0][0], set(sample[2].tolist()), set(sample[3].tolist())) for sample in epochs[0]],
        "setup": [epochs[0][0][1], (folder / f"entered {pid}").exists(), (folder / f"left {pid}").exists()],
        "count": count,
        "closed": eventually(lambda: not actors(), timeout=5),
    }


def faults():
    class Mine(Exception):
        pass

    def risky(n):
        if n == 100:
            raise Mine("no good")
        if n == 150:
            return threading.Lock()
        if n == 200:
            ctypes.PyDLL(None).sigwait((ctypes.c_char * 128)(), ctypes.byref(ctypes.c_int()))  # holds the GIL
        if n == 300:
            os.abort()
        return n, aioloader.rng().random(), os.getpid()

    expected = load(aioloader.source(range(400)).map(lambda n: (n, aioloader.rng().random())))
    pipeline = aioloader.source(range(400)).map(risky, on="ray", concurrency=1, timeout=1, errors="skip")
    with Loader(pipeline) as loader:
        found = list(loader)
        skips = {skip.index: skip.error for skip in loader.skipped}
        living = {pid for *_, pid in found} & set(actors())
    return {
        "expected": [each for each in expected if each[0] not in skips],
        "found": [each[:2] for each in found],
        "own type": type(skips[100]) is Mine,
        "skips": {n: described(error) | {"type": type(error).__name__} for n, error in skips.items()},
        "living": len(living),
    }


def killed(folder, others):
    def waits_once(n):
        if n == 30 and not (folder / "waiting").exists():
            (folder / "pid").write_text(str(os.getpid()))
            (folder / "waiting").touch()
            threading.Event().wait()
        return n, aioloader.rng().random()

    def kill(pid):
        psutil.Process(pid).kill()
        assert eventually(lambda: pid not in actors())

    def retries(loader):
        return sum(stage.retries for stage in loader.stats().stages)

    with Loader(aioloader.source(range(60)).map(lambda n: (n, aioloader.rng().random()))) as loader:
        expected = [list(loader), list(loader)]
    loader = Loader(aioloader.source(range(60)).map(waits_once, on="ray", concurrency=1, retries=1), prefetch=0)
    killer = threading.Thread(
        target=lambda: eventually((folder / "waiting").exists, 60) and kill(int((folder / "pid").read_text()))
    )
    killer.start()
    found, counts = [list(loader)], [retries(loader)]
    killer.join()
    wait(others)
    for pid in actors():  # the idle actor, and its monitor too
        kill(pid)
    found.append(list(loader))
    counts.append(retries(loader))
    del loader
    gc.collect()
    return {"expected": expected, "found": found, "retries": counts, "dropped": eventually(lambda: not actors())}


def main(folder):
    with local_ray(2) as options:
        import ray

        inits, init = [], ray.init
        ray.init = lambda **given: (inits.append(given), init(**options, **given))
        try:
            # Side by side, three loaders race to call `ray.init()`, each on a thread that then ends.
            with ThreadPoolExecutor() as pool:
                others = {scene.__name__: pool.submit(scene) for scene in (unimportable, faults)}
                results = {"killed": killed(folder, others.values())}
            results |= {name: other.result() for name, other in others.items()}
            results["ordinary"] = ordinary(folder)
        finally:
            ray.shutdown()
    (folder / "results").write_bytes(pickle.dumps(results | {"inits": len(inits)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
