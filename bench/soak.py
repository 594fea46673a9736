"""`python -m bench.soak [seconds]`: counts resources over epochs with a failing network and crashing workers."""

import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

import aioloader
from tests.server import Server
from tests.shards import Files, write_shards

_RECORDS = 2000


def _unreliable(record: dict[str, Any]) -> int:
    luck = random.SystemRandom().random()
    if luck < 0.0002:
        os._exit(1)
    if luck < 0.0004:
        time.sleep(60)
    if luck < 0.01 or record["n"] == b"7":
        raise ValueError("bad luck")
    return int(record["n"])


def _fault(_: object) -> Any:
    return random.choice(["503", "drop", 100, 20_000]) if random.random() < 0.2 else None


def _usage(process: psutil.Process) -> tuple[float, int, int, int]:
    ours = sum(thread.name.startswith("aioloader") for thread in threading.enumerate())
    return process.memory_info().rss / 2**20, ours, process.num_fds(), len(process.children(recursive=True))


def main(seconds: float) -> None:
    for name, lanes, workers in (("on='process'", None, 0), ("workers and lanes", 4, 2)):
        print(name)
        _soak(seconds / 2, lanes, workers)


def _soak(seconds: float, lanes: int | None, workers: int) -> None:
    process, usage, deadline = psutil.Process(), [], time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        pattern = write_shards(Path(folder), "tar", [_RECORDS // 10] * 10, padding=500)
        server.answer = Files(Path(folder), fault=_fault)
        records = aioloader.read(f"{server.url}/{pattern}", retries=20).shuffle(window=200)
        records = records.shard(lanes=lanes) if lanes else records
        numbers = records.map(_unreliable, on="process", concurrency=2, timeout=1, retries=1, errors="skip")
        with aioloader.Loader(numbers.batch(32), workers=workers) as loader:
            while time.monotonic() < deadline:
                found = next(iter(loader)).tolist()
                loader.load_state_dict(loader.state_dict())
                skipped = loader.skipped
                found += [number for batch in loader for number in batch.tolist()]
                reported = {int(skip.sample) for skip in skipped + loader.skipped}
                if len(found) != len(set(found)) or {*found, *reported} != set(range(_RECORDS)):
                    raise SystemExit(f"epoch {len(usage)} lost or repeated samples")
                server.requests.clear()
                server.answer.sent.clear()
                usage.append(_usage(process))
            retries = {stage.name: stage.retries for stage in loader.stats().stages if stage.retries}
    fifth = len(usage) // 5
    print(f"{len(usage)} epochs, each resumed once; retries: {retries}")
    for at, name in enumerate(("resident MiB", "threads", "descriptors", "processes")):
        early, late = (
            statistics.median(each[at] for each in part) for part in (usage[fifth : 2 * fifth], usage[-fifth:])
        )
        print(f"{name}: {early:.0f} in the second fifth, {late:.0f} in the last")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 600)
