"""Serve a pipeline's batches to aioloader.connect()."""

import argparse
import os
import signal
import ssl
import threading
from pathlib import Path

from aioloader.cli.targets import resolve
from aioloader.service.server import PORT, Server
from aioloader.workers.stage import worker_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="module:name", help="a Pipeline, or a function without arguments that returns one")
    add("--host", default="127.0.0.1", help="any but loopback needs a token or --insecure (default: 127.0.0.1)")
    add("--port", type=int, default=PORT, help=f"0 picks one (default: {PORT})")
    add("--unix", metavar="PATH", help="listen on this Unix socket instead")
    add("--token-file", metavar="PATH", help="holds the token (default: AIOLOADER_TOKEN, or else ~/.aioloader/token)")
    add("--insecure", action="store_true", help="let anyone who can reach the port read the data")
    add("--tls-cert", metavar="PATH", help="a certificate chain, to serve tls://")
    add("--tls-key", metavar="PATH", help="its key, if that is not in the same file")
    add("--metrics-port", type=int, metavar="PORT", help="serve /metrics and /health there")
    add("--max-clients", type=int, default=64, metavar="N", help="(default: 64)")
    add("--memory", default="512MiB", help="read-ahead for each loader, and what a share keeps (default: 512MiB)")
    add("--prefetch", type=worker_count, default="auto", metavar="N", help="the most batches made ahead, or auto")
    add("--workers", type=worker_count, default=0, metavar="N", help="processes for each client or job, or auto")
    add("--unordered", action="store_true", help="send what is ready first")
    add("--drain", type=float, default=5.0, metavar="SECONDS", help="for running epochs after SIGTERM (default: 5)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.tls_key and not arguments.tls_cert:
        raise ValueError("--tls-key needs --tls-cert")
    try:
        token = None if arguments.token_file is None else Path(arguments.token_file).read_text()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if arguments.tls_cert else None
        if context is not None:
            context.load_cert_chain(arguments.tls_cert, arguments.tls_key)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or 'the certificate or its key'}: {error.strerror}") from error
    same = ("host", "port", "unix", "insecure", "metrics_port", "max_clients", "memory", "prefetch", "drain")
    chosen = {name: getattr(arguments, name) for name in (*same, "workers")}
    try:
        server = Server(resolve(arguments.target), token=token, ssl=context, ordered=not arguments.unordered, **chosen)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"cannot serve {arguments.target}: {error}") from error
    stop, owner = threading.Event(), os.getpid()
    for number in (signal.SIGTERM, signal.SIGINT):
        # A forked worker inherits the handler, and must still end when it is told to.
        signal.signal(number, lambda number, _: stop.set() if os.getpid() == owner else os._exit(128 + number))
    with server:
        print(server.address, flush=True)
        if server.metrics_address:
            print(f"metrics: {server.metrics_address}/metrics", flush=True)
        while not stop.wait(0.2):  # In slices, because a signal may go to another thread.
            pass
    return 0
