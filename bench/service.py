"""The workload large, served to one client, beside a bare copy of the same bytes through a socket."""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import aioloader
from bench.contenders import pipeline_for
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import WORKLOADS, Site

_WORK = WORKLOADS["large"]
_BATCHES = _WORK.length // _WORK.batch
_BATCH_BYTES = _WORK.batch * 3 * 224 * 224 * 4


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


def service(site: Site) -> Iterator[Quality]:
    ours, bare = isolated(_seconds, site)
    rates = [_BATCHES * _BATCH_BYTES / seconds / 1e9 for seconds in (ours, bare)]
    measure = "time for large at {:.2f} GB/s, over a bare socket copy's at {:.2f}".format(*rates)
    yield Quality("service", measure, ours / bare, round(1 / 0.6, 2), round(1 / 0.85, 2))
