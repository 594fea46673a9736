"""What `on="ray"` costs, on a local Ray: `python -m bench.ray_limits`."""

import statistics
import time

import numpy as np
import psutil

import aioloader
from bench.local_ray import local_ray

SECONDS = 2.0
LARGE = 1 << 20


class Samples:
    """Numbers in even epochs and arrays in odd ones, so that the same actors serve for both."""

    large = False

    def __len__(self):
        return 10**9

    def set_epoch(self, epoch):
        self.large = bool(epoch % 2)

    def __getitem__(self, index):
        return np.ones(LARGE, np.uint8) if self.large else index


def rate(loader, size):
    """Samples a second, and the seconds of this process's CPU for each."""
    batches, warm = iter(loader), time.perf_counter() + SECONDS / 2
    while time.perf_counter() < warm:
        next(batches)
    count, started, cpu = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() < started + SECONDS:
        next(batches)
        count += size
    return count / (time.perf_counter() - started), (time.process_time() - cpu) / count


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main():
    source = aioloader.source(Samples(), on="ray", concurrency=1)
    with aioloader.Loader(source, prefetch=0) as loader:
        samples = iter(loader)
        print(f"first sample: {seconds(lambda: next(samples)):.1f} s")
        trip = statistics.median(seconds(lambda: next(samples)) for _ in range(500))
        print(f"round trip: {trip * 1e3:.2f} ms")
        for child in psutil.Process().children(recursive=True):
            if (title := "".join(child.cmdline()[:1])).startswith(("ray::StageActor", "ray::Witness")):
                print(f"{title}: {child.memory_full_info().uss / 2**20:.0f} MiB of its own")
    with aioloader.Loader(source.batch(16, collate=len)) as loader:
        next(iter(loader))
        each_second, cpu = rate(loader, 16)
        print(f"1 MiB samples: {each_second:,.0f} MiB/s, {cpu * 1e3:.2f} ms of the loader's CPU for each")
        each_second, cpu = rate(loader, 16)
        print(f"small samples: {each_second:,.0f} a second, {cpu * 1e6:.1f} µs of the loader's CPU for each")


if __name__ == "__main__":
    with local_ray(2) as options:
        import ray

        ray.init(**options)
        try:
            main()
        finally:
            ray.shutdown()
