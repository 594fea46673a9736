"""`/metrics` for Prometheus, and `/health`."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aioloader.extras import require
from aioloader.service.session import ServerState

_COUNTERS = {
    "batch": ("batches_sent", "Batches sent, those sent again included"),
    "bytes": ("sent_bytes", "Bytes of those batches"),
    "end": ("epochs", "Epochs that a client read to the end"),
    "error": ("errors", "Errors of the pipeline that were sent to a client"),
    "skips": ("skipped_samples", "Samples that the pipeline skipped"),
}
_REFUSALS = ("protocol", "token", "silent", "full", "draining")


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
