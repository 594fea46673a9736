"""`/metrics` for Prometheus, and `/health`."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aioloader.extras import require
from aioloader.service.server_state import ServerState

_COUNTERS = {
    "batch": ("batches_sent", "Batches sent, those sent again included"),
    "bytes": ("sent_bytes", "Bytes of those batches"),
    "end": ("epochs", "Epochs that a client read to the end"),
    "error": ("errors", "Errors of the pipeline that were sent to a client"),
    "skips": ("skipped_samples", "Samples that the pipeline skipped"),
}
_REFUSALS = ("protocol", "token", "silent", "full", "draining")


class _Collector:
    def __init__(self, hub: ServerState, core: Any) -> None:
        self._hub = hub
        self._core = core

    def collect(self) -> Iterator[Any]:
        hub, counter, gauge = self._hub, self._core.CounterMetricFamily, self._core.GaugeMetricFamily
        for key, (name, meaning) in _COUNTERS.items():
            yield counter(f"aioloader_{name}", meaning, hub.counts[key])
        refusals = counter("aioloader_refusals", "Connections that were refused", labels=["reason"])
        for reason in _REFUSALS:
            refusals.add_metric([reason], hub.counts[f"refused {reason}"])
        yield refusals
        yield gauge("aioloader_clients", "Clients that are connected", len(hub.clients))
        yield gauge("aioloader_jobs", "Jobs that are remembered", len(hub.jobs))


async def serve_metrics(hub: ServerState, host: str, port: int) -> tuple[int, Callable[[], Awaitable[None]]]:
    """Returns the port, and what stops it."""
    from aiohttp import web

    prometheus = require("prometheus_client", "metrics", "serving metrics")
    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(hub, require("prometheus_client.core", "metrics", "serving metrics")))
    prometheus.ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        kind = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(registry), headers=kind)

    async def health(_: web.Request) -> web.Response:
        return web.Response(status=503, text="draining\n") if hub.draining else web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/health", health), web.get("/healthz", health)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except BaseException:
        await runner.cleanup()
        raise
    return runner.addresses[0][1], runner.cleanup
