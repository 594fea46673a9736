"""A server's rate beside a bare copy of the same bytes through a socket, and its CPU time for runs that share."""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

import aioloader
from bench.contenders import pipeline_for
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import WORKLOADS, Site

_WORK = WORKLOADS["large"]
_BATCHES = _WORK.length // _WORK.batch
_BATCH_BYTES = _WORK.batch * 3 * 224 * 224 * 4
_EPOCHS = 3
_APART = 1.0  # seconds between the starts of a sweep's runs


def _serve(pipe: Any, site: Site) -> None:
    batch = np.ones(_BATCH_BYTES, np.uint8)
    with aioloader.Server(pipeline_for(_WORK, site), port=0) as server, socket.create_server(("127.0.0.1", 0)) as bare:
        pipe.send((server.address, bare.getsockname()))
        with bare.accept()[0] as peer:
            while peer.recv(1):
                for _ in range(_BATCHES):
                    peer.sendall(batch)


def _seconds(site: Site) -> tuple[float, float]:
    """For an epoch, ours and the bare copy's."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (server := context.Process(target=_serve, args=(theirs, site))).start()
    address, plain = ours.recv()
    buffer, pairs = np.ones(_BATCH_BYTES, np.uint8), []
    with aioloader.Loader(aioloader.connect(address)) as loader, socket.create_connection(plain) as peer:
        for _ in range(8):
            started = time.perf_counter()
            assert sum(len(indices) for _, indices in loader) == _WORK.length
            between = time.perf_counter()
            peer.sendall(b"!")
            for _ in range(_BATCHES):
                assert peer.recv_into(buffer, _BATCH_BYTES, socket.MSG_WAITALL) == _BATCH_BYTES
            pairs.append((between - started, time.perf_counter() - between))
    server.join()
    return statistics.median(pair[0] for pair in pairs[1:]), statistics.median(pair[1] for pair in pairs[1:])


def _run(address: str, share: str, ready: Any, delay: float) -> None:
    ready.wait()
    time.sleep(delay)
    with aioloader.Loader(aioloader.connect(address, share=share)) as loader:
        for _ in range(_EPOCHS):
            assert sorted(n for _, indices in loader for n in indices.tolist()) == list(range(WORKLOADS["jpeg"].length))


def _server_cpu(site: Site, runs: int, options: dict[str, Any]) -> float:
    """This process serves, and each run is a process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.service"])
    ready, own = context.Barrier(runs + 1), psutil.Process()

    def cpu() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in {own, *own.children(recursive=True)} - others)

    with aioloader.Server(pipeline_for(WORKLOADS["jpeg"], site), port=0, **options) as server:
        arguments = [(server.address, "sweep", ready, number * _APART) for number in range(runs)]
        clients = [context.Process(target=_run, args=each) for each in arguments]
        for client in clients:
            client.start()
        others = set(own.children(recursive=True))
        ready.wait()
        before = cpu()
        for client in clients:
            client.join()
            assert client.exitcode == 0
        return cpu() - before


def sharing(site: Site, **options: Any) -> Quality:
    one, four = (isolated(_server_cpu, site, runs, options) for runs in (1, 4))
    measure = f"server's CPU time for four runs of jpeg that share, over one run's {one:.1f} s"
    return Quality("service", measure, four / one, 1.2, None)


def service(site: Site) -> Iterator[Quality]:
    ours, bare = isolated(_seconds, site)
    rates = [_BATCHES * _BATCH_BYTES / seconds / 1e9 for seconds in (ours, bare)]
    measure = "time for large at {:.2f} GB/s, over a bare socket copy's at {:.2f}".format(*rates)
    yield Quality("service", measure, ours / bare, round(1 / 0.6, 2), round(1 / 0.85, 2))
    yield sharing(site)
