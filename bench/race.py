"""Racing contenders on one workload. One process runs at a time."""

import contextlib
import multiprocessing
import os
import statistics
import time
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from bench.contenders import HAND_TUNED, contenders, settings
from bench.workloads import WORKLOADS, Setting, Site

_TRIAL_SECONDS = 1.5
_EPOCHS_A_ROUND = 2
# Over HTTP, where a slow peer's epoch takes half a minute, a peer goes on to the rounds only if its trial
# reaches this share of the best peer's.
_CONTENTION = 0.7
_DEADLINE = 300


@dataclass
class Result:
    contender: str
    setting: Setting
    trial: float
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates or [self.trial])


class Race(NamedTuple):
    ours: Result
    tuned: Result | None  # ours at the best setting that was found by hand
    peers: list[Result]  # each at its best setting, the quickest first

    @property
    def ratio(self) -> float:
        return self.ours.rate / self.peers[0].rate


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a call in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.contenders"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(theirs, multiprocessing.get_start_method(), function, arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(_DEADLINE):
            raise TimeoutError(f"{function.__name__}{arguments} took more than {_DEADLINE} s")
        return ours.recv()
    finally:
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
        process.join(2)  # A peer that was left in mid-epoch may never exit.
        process.kill()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def _child(pipe: Any, start_method: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # what a user's script would have
    warnings.simplefilter("ignore")
    pipe.send(function(*arguments))


def _rate(batches: Iterable[Any], limit: float = float("inf")) -> float:
    count, started = 0, time.perf_counter()
    for batch in batches:
        count += len(batch[1])
        if time.perf_counter() - started > limit:
            break
    return count / (time.perf_counter() - started)


def _trial(workload: str, server: Site, contender: str, setting: Setting) -> float:
    """Part of one epoch, without its start; or of files of records, a second epoch."""
    # Peers complain at length when they are left in mid-epoch. A trial that fails still stops the run.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    work = WORKLOADS[workload]
    epochs = contenders(work)[contender](work, server, **setting)
    if work.format:  # Some read a whole file before their first batch.
        _rate(epochs(), _TRIAL_SECONDS)
        return _rate(epochs())
    batches = iter(epochs())
    next(batches)
    return _rate(batches, _TRIAL_SECONDS if work.steady else 3 * _TRIAL_SECONDS)


def _round(workload: str, server: Site, contender: str, setting: Setting) -> tuple[int, list[float]]:
    """A warm-up epoch that also sums up every sample, then timed ones."""
    epochs = contenders(WORKLOADS[workload])[contender](WORKLOADS[workload], server, **setting)
    checksum = sum(
        zlib.crc32(row, index)
        for data, indices in epochs()
        for row, index in zip(data.contiguous().numpy(), indices.tolist(), strict=True)
    )
    return checksum, [_rate(epochs()) for _ in range(_EPOCHS_A_ROUND)]


def race(workload: str, server: Site, rounds: int) -> Race:
    ours, *peers = [
        max(
            (Result(name, setting, isolated(_trial, workload, server, name, setting)) for setting in tried),
            key=lambda result: result.trial,
        )
        for name in contenders(WORKLOADS[workload])
        if (tried := settings(name, WORKLOADS[workload]))
    ]
    tuned = peers.pop(0) if peers[0].contender == HAND_TUNED else None
    best = 0.0 if WORKLOADS[workload].dataset else max(peer.trial for peer in peers)
    checksums = {}
    for _ in range(rounds):
        for result in [ours, *filter(None, [tuned]), *(peer for peer in peers if peer.trial >= _CONTENTION * best)]:
            checksums[result.contender], rates = isolated(_round, workload, server, result.contender, result.setting)
            result.rates += rates
            if len(set(checksums.values())) > 1:
                raise SystemExit(f"{workload}: the contenders delivered different samples: {checksums}")
    return Race(ours, tuned, sorted(peers, key=lambda peer: (bool(peer.rates), peer.rate), reverse=True))
