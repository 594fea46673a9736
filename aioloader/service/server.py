"""`Server`: listening, on a thread and a loop of its own. Also its `/metrics` and `/health`."""

import asyncio
import errno
import ipaddress
import os
import socket
import stat
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ssl import SSLContext
from typing import Any, Literal, Self

import anyio

from aioloader import checks
from aioloader.checks import parse_bytes, require
from aioloader.engine.thread import Closing
from aioloader.errors import LoaderError
from aioloader.executors.portals import Portal, new_loop, portal_to, running_loop, until_done, wind_up
from aioloader.executors.thread_group import SingleThread
from aioloader.pipeline import Pipeline, stages_of
from aioloader.service.auth import given_token, own_token
from aioloader.service.jobs import ServerLimits
from aioloader.service.served import ServedLoaders
from aioloader.service.session import ServerState, Session
from aioloader.workers.stage import WorkerCount, sendable

_COUNTERS = {
    "batch": ("batches_sent", "Batches sent, those sent again included"),
    "bytes": ("sent_bytes", "Bytes of those batches"),
    "end": ("epochs", "Epochs that a client read to the end"),
    "error": ("errors", "Errors of the pipeline that were sent to a client"),
    "skips": ("skipped_samples", "Samples that the pipeline skipped"),
}
_STAGE_COUNTERS = {
    "count": ("items", "Items that a stage has made"),
    "busy": ("busy_seconds", "Time that a stage has worked, summed over its workers"),
    "waiting": ("wait_seconds", "Time that a stage has waited for input"),
    "retries": ("retries", "Calls that a stage has tried again"),
    "skips": ("skips", "Samples that a stage has skipped"),
}
_REFUSALS = ("protocol", "token", "silent", "full", "draining")
PORT = 7700


@dataclass(eq=False)
class _Collector:
    server: ServerState
    core: Any

    def collect(self) -> Iterator[Any]:
        counter, gauge = self.core.CounterMetricFamily, self.core.GaugeMetricFamily
        for kind, (name, meaning) in _COUNTERS.items():
            yield counter(f"aioloader_{name}", meaning, self.server.counts[kind])
        refusals = counter("aioloader_refusals", "Connections that were refused", labels=["reason"])
        for reason in _REFUSALS:
            refusals.add_metric([reason], self.server.counts[f"refused {reason}"])
        yield refusals
        yield gauge("aioloader_clients", "Clients that are connected", len(self.server.clients))
        yield gauge("aioloader_jobs", "Jobs that are remembered", len(self.server.jobs))
        stages = {
            field: counter(f"aioloader_stage_{name}", meaning, labels=["number", "stage"])
            for field, (name, meaning) in _STAGE_COUNTERS.items()
        }
        for (field, number, name), total in sorted(self.server.loaders.totals().items()):
            stages[field].add_metric([f"{number:g}", name], total)
        yield from stages.values()
        meaning = "Time that a client's loop has waited for batches"
        waits = counter("aioloader_client_wait_seconds", meaning, labels=["client", "job", "share"])
        for who, seconds in self.server.waits.items():
            waits.add_metric(who, seconds)
        yield waits


def serve_metrics(server: ServerState, host: str, port: int) -> AbstractAsyncContextManager[int]:
    from aiohttp import web

    prometheus = require("prometheus_client", "metrics", "serving metrics")
    core = require("prometheus_client.core", "metrics", "serving metrics")
    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(server, core))
    prometheus.ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        kind = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(registry), headers=kind)

    async def health(_: web.Request) -> web.Response:
        return web.Response(status=503, text="draining\n") if server.draining else web.Response(text="ok\n")

    return serve_http({"/metrics": metrics, "/health": health}, host, port)


@asynccontextmanager
async def serve_http(handlers: Mapping[str, Callable[[Any], Any]], host: str, port: int) -> AsyncIterator[int]:
    """Answers a GET of each path with its handler. Gives the port."""
    from aiohttp import web

    app = web.Application()
    app.add_routes(web.get(path, handler) for path, handler in handlers.items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=512).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class Server(Closing):
    """Serves a pipeline to `connect`, inside `async with` or `with`. `address` is then where it listens.

    `pipeline` may be a function that returns one. It listens on `host` and `port` (0 picks one), or on the socket
    at the path `unix`, and with TLS if it has `ssl`. Clients need `token`, which defaults to AIOLOADER_TOKEN.
    Without one, a server on loopback uses a token in ~/.aioloader/token, where `connect` finds it. `insecure` serves
    anyone instead. `metrics_port` serves /metrics and /health. `max_clients` limits the clients, and the jobs.
    `workers`, `memory`, `prefetch` and `ordered` are for each client's or job's loader, and a share also keeps
    `memory` of finished batches. Closing gives running epochs `drain` seconds to end. In a forked child, it leaves the
    parent's server alone.
    """

    def __init__(
        self,
        pipeline: Pipeline[Any] | Callable[[], Pipeline[Any]],
        *,
        host: str = "127.0.0.1",
        port: int = PORT,
        unix: str | os.PathLike[str] | None = None,
        token: str | None = None,
        insecure: bool = False,
        ssl: SSLContext | None = None,
        metrics_port: int | None = None,
        max_clients: int = 64,
        memory: int | str = "512MiB",
        prefetch: int | Literal["auto"] = "auto",
        ordered: bool = True,
        drain: float = 5.0,
        workers: WorkerCount = 0,
    ) -> None:
        made = pipeline() if callable(pipeline) else pipeline
        if not isinstance(made, Pipeline):
            raise TypeError(f"a server takes a Pipeline, or a function that returns one, not a {type(made).__name__}")
        if checks.whole("port", port, least=0) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}")
        self._token = given_token(token)
        self._makes_token = self._token is None and unix is None and not insecure  # A Unix socket is its owner's alone.
        if self._makes_token and not _is_loopback(host):
            raise ValueError(
                f"{host or 'every interface'} can be reached from other machines, so it needs a token (--token-file, "
                "AIOLOADER_TOKEN or token=), or else --insecure"
            )
        self.address = ""
        self.metrics_address: str | None = None
        self.limits = ServerLimits(checks.whole("max_clients", max_clients), parse_bytes("memory", memory))
        self._pipeline = made
        self._options = {"memory": memory, "prefetch": checks.auto_or_whole("prefetch", prefetch), "ordered": ordered}
        if checks.auto_or_whole("workers", workers):
            self._options["workers"] = workers
            sendable(stages_of(made))
        self._listen_on = (host, port, None if unix is None else os.path.abspath(unix))
        self._ssl = ssl
        self._metrics_port = metrics_port
        self._drain = checks.seconds("drain", drain, zero=True) or 0.0
        self._entered = False
        self._thread = SingleThread()
        self._listening: Future[None] = Future()
        self._stop: Future[None] = Future()

    def __repr__(self) -> str:
        return f"<Server of {self._pipeline!r} at {self.address or 'no address yet'}>"

    def __enter__(self) -> Self:
        self._check_new()
        try:
            self._thread.start("server", partial(self._run, None))
            self._listening.result()
            return self
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> Self:
        self._check_new()
        try:
            self._thread.start("server", partial(self._run, portal_to(running_loop())))
            await until_done(self._listening)
            self._listening.result()
            return self
        except BaseException:
            await self.aclose()
            raise

    def close(self) -> None:
        """Stops listening, and ends every connection and loader."""
        if self._ask_to_stop():
            self._thread.join()

    async def aclose(self) -> None:
        """As `close`, without blocking the loop."""
        if self._ask_to_stop():
            with anyio.CancelScope(shield=True):
                await until_done(self._thread.ended)
            self._thread.join()

    def _ask_to_stop(self) -> bool:
        if running := self._entered and self._thread.close():
            with suppress(InvalidStateError):
                self._stop.set_result(None)
        return running

    def _check_new(self) -> None:
        if self._entered:
            raise LoaderError("this server has been started already: make a new one")
        self._entered = True

    def _run(self, caller: Portal | None) -> None:
        try:
            loop = new_loop()
            try:
                loop.run_until_complete(self._serve(caller))
            finally:
                wind_up(loop, grace=0.2)
        except Exception as error:
            if self._listening.done():
                raise
            self._listening.set_exception(error)

    async def _serve(self, caller: Portal | None) -> None:
        token = own_token() if self._makes_token else self._token
        state = ServerState(ServedLoaders(self._pipeline, caller, self._options), self.limits, token)
        host, port, path = self._listen_on
        async with AsyncExitStack() as stack:
            try:
                if self._metrics_port is not None:
                    metrics_port = await stack.enter_async_context(serve_metrics(state, host, self._metrics_port))
                    self.metrics_address = _url("http", host, metrics_port)
                stack.push_async_callback(state.close, self._drain)
                await self._listen(state, stack)
            except OSError as error:
                raise LoaderError(f"cannot listen on {path or _url('tcp', host, port)}: {error}") from error
            self._listening.set_result(None)
            await asyncio.wrap_future(self._stop)

    async def _listen(self, state: ServerState, stack: AsyncExitStack) -> None:
        (host, port, path), loop = self._listen_on, asyncio.get_running_loop()
        tls: dict[str, Any] = {"ssl": self._ssl, "ssl_handshake_timeout": self.limits.hello} if self._ssl else {}
        if path is None:
            family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
            bound = socket.create_server(address, family=family, backlog=256)
            self.address = _url("tls" if self._ssl else "tcp", *bound.getsockname()[:2])
            listener = await loop.create_server(partial(Session, state), sock=bound, backlog=256, **tls)
        else:
            bound, self.address = _bind_unix(path), f"unix://{path}"
            stack.callback(_unlink, path)
            listener = await loop.create_unix_server(partial(Session, state), sock=bound, backlog=256, **tls)
        stack.callback(listener.close)
        stack.callback(_stop_listening, bound)


def _stop_listening(bound: socket.socket) -> None:
    """Closing is not enough: a forked child has a copy, which would keep the port and let clients wait on it."""
    with suppress(OSError):
        bound.shutdown(socket.SHUT_RDWR)


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _bind_unix(path: str) -> socket.socket:
    """For its owner alone. A socket that a killed server left is replaced, and nothing else is."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(path)
        os.chmod(path, 0o600)
    except OSError:
        bound.close()
        raise
    return bound
