"""What `Loader.stats()` returns."""

import io
from dataclasses import dataclass

from aioloader.observe.meters import Meter, Meters

_KEEPS_UP = 0.05


@dataclass(frozen=True)
class StageStats:
    """Times are in seconds. `busy` sums over workers; `waiting` is the time spent waiting for input."""

    name: str
    count: int
    rate: float
    p50: float
    p90: float
    p99: float
    busy: float
    waiting: float
    concurrency: int
    retries: int
    hedges: int
    skips: int


@dataclass(frozen=True)
class Stats:
    """Totals over a loader's epochs. `bottleneck` is the stage that would take longest on its own."""

    stages: tuple[StageStats, ...]
    bottleneck: str | None
    batches: int
    elapsed: float
    consumer_wait: float
    peak_bytes: int
    padded: int = 0  # samples that this rank repeated or left out, so that all ranks have as many
    dropped: int = 0
    padded_batches: int = 0  # and whole batches, once the ranks had agreed on the last step
    dropped_batches: int = 0

    @property
    def skips(self) -> int:
        return sum(stage.skips for stage in self.stages)

    def __getitem__(self, name: str) -> StageStats:
        """The first stage of that name."""
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(f"no stage {name!r}; there are {[stage.name for stage in self.stages]}")

    def __str__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        if self.bottleneck is None:
            return "Nothing has been loaded yet."
        table = Table("stage", box=box.MARKDOWN, show_edge=False, pad_edge=False)
        for title in ("count", "per s", "p50", "p90", "p99", "busy", "waiting", "at once"):
            table.add_column(title, justify="right")
        table.add_column("retries/hedges/skips", justify="right")
        for stage in self.stages:
            times = (stage.p50, stage.p90, stage.p99, stage.busy, stage.waiting)
            table.add_row(
                Text(stage.name),
                f"{stage.count:,}",
                f"{stage.rate:,.0f}",
                *map(_duration, times),
                str(stage.concurrency),
                f"{stage.retries}/{stage.hedges}/{stage.skips}",
            )
        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(table)
        share = self.consumer_wait / self.elapsed if self.elapsed else 0.0
        verdict = "but the loader keeps up" if share < _KEEPS_UP else "so make it cheaper or more concurrent"
        counts = {name: getattr(self, name) for name in ("padded", "dropped", "padded_batches", "dropped_batches")}
        evened = "".join(f"{name.replace('_', ' ')} to even the ranks: {n:,}\n" for name, n in counts.items() if n)
        return (
            f"{text.getvalue()}{self.batches:,} batches in {_duration(self.elapsed)}; the consumer waited "
            f"{_duration(self.consumer_wait)} ({share:.0%}); peak buffered {self.peak_bytes / 2**20:.1f} MiB\n{evened}"
            f"bottleneck: {self.bottleneck}, {verdict}"
        )


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def snapshot(meters: Meters, running_for: float) -> Stats:
    elapsed = meters.elapsed + running_for
    stages = [meter for _, meter in sorted(meters.stages.copy().items())]
    slowest = max((meter for meter in stages if meter.count), key=lambda meter: meter.load, default=None)
    return Stats(
        stages=tuple(_stage(meter, elapsed) for meter in stages),
        bottleneck=slowest.name if slowest else None,
        batches=meters.batches,
        elapsed=elapsed,
        consumer_wait=meters.consumer_wait,
        peak_bytes=meters.peak_bytes,
        **meters.evening.copy(),
    )


def _stage(meter: Meter, elapsed: float) -> StageStats:
    return StageStats(
        name=meter.name,
        count=meter.count,
        rate=meter.count / elapsed if elapsed else 0.0,
        p50=meter.latencies.percentile(0.5),
        p90=meter.latencies.percentile(0.9),
        p99=meter.latencies.percentile(0.99),
        busy=meter.busy,
        waiting=meter.waiting,
        concurrency=meter.concurrency,
        retries=meter.retries,
        hedges=meter.hedges,
        skips=meter.skips,
    )
