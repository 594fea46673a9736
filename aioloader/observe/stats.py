"""What `Loader.stats()` returns."""

import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aioloader.observe.advice import Cause, diagnose
from aioloader.observe.meters import Meter, Meters
from aioloader.observe.units import duration

if TYPE_CHECKING:
    from rich.table import Table

COLUMNS = ("count", "per s", "p50", "p90", "p99", "busy", "waiting", "at once", "retries/hedges/skips")


@dataclass(frozen=True)
class StageStats:
    """One stage's totals. Times are in seconds.

    It made `count` items, `rate` in each second. `p50`, `p90` and `p99` are percentiles of one item's time. `busy`
    sums over its `concurrency` workers, and `load` is the share of the run in which they were busy. `waiting` is the
    time spent waiting for input. `retries`, `hedges`, `skips` and `throttled` (answers of 429 or 503) are counts.
    """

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
    load: float = 0.0
    throttled: int = 0

    def cells(self) -> tuple[str, ...]:
        """Its figures as text, in the order of `COLUMNS`."""
        times = map(duration, (self.p50, self.p90, self.p99, self.busy, self.waiting))
        faults = f"{self.retries}/{self.hedges}/{self.skips}"
        return (f"{self.count:,}", f"{self.rate:,.0f}", *times, str(self.concurrency), faults)


@dataclass(frozen=True)
class SourceStats:
    """One source of a mix, by its `name` or position.

    It gave `count` items, which are `share` of the mix's items, or of what `by=` measures. `passes` is how many times
    `repeat` has begun it in one epoch.
    """

    name: str | int
    count: int
    share: float
    passes: int


@dataclass(frozen=True)
class Stats:
    """Totals over a loader's epochs. `print` shows them as a table, and `stats[name]` is one of the `stages`.

    `bottleneck` is the stage that would take longest on its own. `advice` says what limits the loader and which change
    would help, and `cause` is the same in a word. The consumer got `batches` in `elapsed` seconds, and waited for
    `consumer_wait` of them. `peak_bytes` is the most that was read ahead. `padded` and `dropped` count the samples that
    this rank repeated or left out to even the ranks, and `padded_batches` and `dropped_batches` count whole batches.
    The consumer spent `step_time` seconds between batches, of which the loader's threads took up to `step_lost`. Only
    Linux can measure that. A mix has its `sources`.
    """

    stages: tuple[StageStats, ...]
    bottleneck: str | None
    batches: int
    elapsed: float
    consumer_wait: float
    peak_bytes: int
    padded: int = 0
    dropped: int = 0
    padded_batches: int = 0
    dropped_batches: int = 0
    advice: str = ""
    cause: Cause | None = None
    step_time: float = field(default=0.0, kw_only=True)
    step_lost: float = field(default=0.0, kw_only=True)
    sources: tuple[SourceStats, ...] = field(default=(), kw_only=True)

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
        from rich.console import Console

        if self.bottleneck is None:
            return "Nothing has been loaded yet."
        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(table(self))
        counts = {name: getattr(self, name) for name in ("padded", "dropped", "padded_batches", "dropped_batches")}
        evened = "".join(f"{name.replace('_', ' ')} to even the ranks: {n:,}\n" for name, n in counts.items() if n)
        mixed = "".join(
            f"source {each.name!r}: {each.share:.1%} of the mix, {each.count:,} items, pass {each.passes}\n"
            for each in self.sources
        )
        return f"{text.getvalue()}{totals(self)}\n{mixed}{evened}bottleneck: {self.bottleneck}\n{self.advice}"


def table(stats: Stats) -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    made = Table("stage", box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for title in COLUMNS:
        made.add_column(title, justify="right")
    for stage in stats.stages:
        made.add_row(Text(stage.name), *stage.cells())
    return made


def totals(stats: Stats) -> str:
    share = stats.consumer_wait / stats.elapsed if stats.elapsed else 0.0
    lost = f"; the loader took {stats.step_lost / stats.step_time:.0%} of the step" if stats.step_lost else ""
    return (
        f"{stats.batches:,} batches in {duration(stats.elapsed)}; the consumer waited "
        f"{duration(stats.consumer_wait)} ({share:.0%}); peak buffered {stats.peak_bytes / 2**20:.1f} MiB{lost}"
    )


def snapshot(meters: Meters, running_for: float) -> Stats:
    elapsed = meters.elapsed + running_for
    stages = [meter for _, meter in sorted(meters.stages.copy().items())]
    slowest = max((meter for meter in stages if meter.count), key=lambda meter: meter.load, default=None)
    cause, advice = diagnose(meters, elapsed) if slowest else (None, "")
    return Stats(
        stages=tuple(_stage(meter, elapsed) for meter in stages),
        bottleneck=slowest.name if slowest else None,
        batches=meters.batches,
        elapsed=elapsed,
        consumer_wait=meters.consumer_wait,
        peak_bytes=meters.peak_bytes,
        advice=advice,
        cause=cause,
        step_time=meters.step.seconds,
        step_lost=meters.step.lost,
        sources=_sources(meters.stages.get(0)),
        **meters.evening.copy(),
    )


def _sources(source: Meter | None) -> tuple[SourceStats, ...]:
    mixed = {} if source is None else source.mixed()
    total = sum(amount for _, amount, _ in mixed.values()) or 1
    return tuple(SourceStats(name, count, amount / total, passes) for name, (count, amount, passes) in mixed.items())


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
        load=min(1.0, meter.load / elapsed) if elapsed else 0.0,
        throttled=meter.throttled,
    )
