"""A loader's stats, and the advice that follows from them."""

import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from aioloader.observe.meters import Kind, Meter, Meters

# Quantities as people read them.


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


# From the counters to what limits a loader, and the one change that would help. Plain code: no clock, no I/O.

Cause = Literal[
    "keeps_up", "throttled", "blocked_loop", "blocking_call", "straggler", "gil", "concurrency", "server", "slow_stage",
    "idle", "step", "workers", "lanes",
]  # fmt: skip
Diagnosis = tuple[Cause, str]

_KEEPS_UP = 0.05  # of the run, spent waiting for batches
_MATTERS = 0.2  # of the run, lost to one fault
_TAKEN = 0.05  # of the step, lost to the loader's threads
_BUSY = 0.7  # of a core
_FEWEST_PROBES = 8
_FEWEST_REFUSALS = 3

_REMEDIES: dict[Kind, str] = {
    "worker": "Make it cheaper. If it mostly waits, write it as an async function, or pass it on='thread'.",
    "process": 'It already runs in processes: make it cheaper, or give it more cores (on="ray" uses other machines).',
    "ray": "Make it cheaper, or give the Ray cluster more cores.",
    "executor": "Give its executor more workers.",
    "fetch": "Keep what it downloads with cache=, or pack small files into shards and use read().",
    "read": "One thread parses each file. If the files are remote, keep them with cache=. Otherwise split the data "
    "into more files, and use shard(lanes=) with workers=, or a format that is quicker to parse.",
    "indexed": "Each record is a read of its own: use cache= for remote files, or stream them without indexed=True.",
    "stream": "An iterator is read one item at a time: let it yield only keys, and move the work to a map stage.",
    "collate": "Collating is the cost: move work from collate= to a map stage, or keep samples small (uint8) until "
    "they are on the device.",
    "device": "The copy is the cost: send smaller types (uint8), and convert them on the device.",
    "cache": "Each sample is a file there: use a quicker disk, keep smaller results, or leave a cheap stage uncached.",
    "other": "Make it cheaper.",
}


def diagnose(meters: Meters, elapsed: float) -> Diagnosis:
    """Specific faults come first, because each of them also makes its stage look plainly slow."""
    start_up = meters.first_wait if meters.batches > 1 else 0.0
    running = max(elapsed - start_up, 1e-9)
    waited = meters.consumer_wait - start_up
    taken = _taken_from_step(meters, running)
    if waited < _KEEPS_UP * running:
        if taken:
            return "step", f"The loader keeps up. {taken}"
        share = f"{waited / running:.0%}"
        return "keeps_up", f"The loader is not the bottleneck: once started, your loop waited {share} of the time."
    stages = sorted(meters.stages.copy().values(), key=lambda meter: -meter.load)
    if meters.num_workers is not None:
        return _of_dataloader(stages[0], meters.num_workers, running, running - waited)
    heavy = [meter for meter in stages if meter.load >= stages[0].load / 2]
    cause, advice = (
        _throttled(stages, heavy)
        or _blocked(heavy, running, running - waited)
        or _straggler(stages, running, "Pass ordered=False to the Loader")
        or _of_workers(meters, stages[0], running)
        or _gil(heavy)
        or _elsewhere(stages, running)
        or _slow(stages[0])
    )
    return cause, f"{advice} {taken}".rstrip()


def _taken_from_step(meters: Meters, running: float) -> str:
    step = meters.step
    if meters.workers or step.seconds < _MATTERS * running or step.lost < _TAKEN * step.seconds:
        return ""
    return (
        f"Its threads take up to {step.lost / step.seconds:.0%} of your step's time, because they share its GIL. "
        'Pass workers="auto" to the Loader, which moves them to other processes.'
    )


def _of_workers(meters: Meters, slowest: Meter, running: float) -> Diagnosis | None:
    layout, busy = meters.workers, meters.worker_cpu / running
    if layout is None or (busy < _BUSY and not (slowest.kind == "worker" and slowest.load >= _BUSY * running)):
        return None
    found = f"mostly in {slowest.name!r}"
    if layout.how == "coordinator":
        return "lanes", (
            f"One process reads and batches everything, and is busy, {found}. Add shard(lanes=) after the source, so "
            "that each of several workers runs the whole pipeline on its own share."
        )
    if layout.running < layout.asked:
        return (
            "lanes",
            f"The {layout.asked} busy workers have only {layout.running} lanes: use more.",
        )
    if slowest.kind == "worker" and slowest.cpu < 0.5 * slowest.busy:
        return "workers", f"The workers are busy, {found}, which mostly waits. Raise workers=, or pass it on='thread'."
    return "workers", f"The workers are busy, {found}. Raise workers= if cores are free; otherwise make it cheaper."


def _throttled(stages: Sequence[Meter], heavy: Sequence[Meter]) -> Diagnosis | None:
    for meter in stages:
        if meter.throttled >= _FEWEST_REFUSALS and (meter in heavy or meter.kind == "read"):
            remedy = (
                "Ask for less at once with a lower per_host=, and add cache= to spare it later epochs."
                if meter.kind == "fetch"
                else "Pass cache=, so that each file is asked for only once."
            )
            refused = f"it refused {meter.throttled:,} requests of {meter.name!r} with 429 or 503"
            return "throttled", f"The store is throttling: {refused}. {remedy}"
    return None


def _starved(meter: Meter, running: float, away: float) -> bool:
    """The consumer can have blocked the loop only while it was `away` from waiting for a batch."""
    return meter.kind == "caller" and min(meter.loop_blocked, away) >= _MATTERS * running


def _blocked(stages: Sequence[Meter], running: float, away: float) -> Diagnosis | None:
    for meter in stages:
        share = f"{min(1.0, meter.loop_blocked / running):.0%} of the time"
        if _starved(meter, running, away):
            return "blocked_loop", (
                f"Your event loop is blocked {share}, which starves the async stage {meter.name!r}. "
                'Pass it on="background".'
            )
        if meter.kind in ("caller", "background") and meter.loop_blocked >= 0.6 * running:
            return "blocking_call", (
                f"The event loop of the async stage {meter.name!r} is blocked {share}, and not by your training "
                "step. If its function blocks or computes, write it as a plain def, which runs in threads."
            )
    return None


def _straggler(stages: Sequence[Meter], running: float, remedy: str) -> Diagnosis | None:
    meter = max(stages, key=lambda meter: meter.held_up)
    if meter.held_up < _MATTERS * running:
        return None
    seconds, which = meter.straggler
    return "straggler", (
        f"One slow sample holds up the order: in {meter.name!r}, {which} took {duration(seconds)}, where a sample "
        f"usually takes {duration(meter.latencies.percentile(0.5))}. {remedy}, so that the others go ahead."
    )


def _gil(stages: Sequence[Meter]) -> Diagnosis | None:
    # Every stage's probes wait for the GIL, whichever stage holds it.
    meter = max(stages, key=lambda meter: meter.cpu)
    if meter.kind != "thread" or meter.gil_probes < _FEWEST_PROBES or meter.gil_taken < 0.4 * meter.gil_probes:
        return None
    remedy = 'Pass it on="process", or pass workers="auto" to the Loader.'
    return "gil", f"The function of {meter.name!r} holds the GIL, so its threads take turns. {remedy}"


def _elsewhere(stages: Sequence[Meter], running: float) -> Diagnosis | None:
    share = stages[0].load / running
    if share < 0.5 and (remote := next((meter for meter in stages if meter.kind == "connect"), None)):
        return "server", (
            f"{remote.name!r} waits for its server or the network. Profile the server's own pipeline; if that is "
            "quick, send smaller batches (uint8)."
        )
    if sum(meter.load for meter in stages) < _MATTERS * running:
        return "idle", (
            "Your loop waits, but no stage is busy: the time goes to starting epochs and handing batches over, or "
            "read-ahead is too short. Use larger batches, or raise memory= and any prefetch=."
        )
    return None


def _slow(meter: Meter) -> Diagnosis:
    usual = duration(meter.latencies.percentile(0.5))
    found = f"The stage {meter.name!r} is the slowest, at {usual} an item and {meter.concurrency} at once."
    if meter.fixed and meter.kind in ("thread", "process", "caller", "background", "fetch"):
        return "concurrency", f'{found} Raise its concurrency=, or leave that at "auto".'
    if meter.kind in _REMEDIES:
        remedy = _REMEDIES[meter.kind]
    elif meter.cpu < min(0.1 * meter.busy, 0.5 * meter.load):
        remedy = "It mostly waits: ask for several samples in one call with batch_size=, or set a higher concurrency=."
    elif meter.gil_probes >= _FEWEST_PROBES and meter.gil_taken < 0.2 * meter.gil_probes:
        remedy = "It computes, mostly outside the GIL, so processes would gain little: make it cheaper, or add cores."
    else:
        remedy = 'It computes: make it cheaper, or try on="process" if it is mostly Python code.'
    return "slow_stage", f"{found} {remedy}"


def _of_dataloader(meter: Meter, workers: int, running: float, away: float) -> Diagnosis:
    if _starved(meter, running, away):
        return "blocked_loop", (
            "Your event loop is blocked, which starves the async dataset. Pass num_workers=1 or more, so that it "
            "runs elsewhere."
        )
    if not workers:
        return "concurrency", f"{meter.name!r} is the slowest, and runs in your process. Pass num_workers=2 or more."
    if found := _straggler([meter], running, "Pass in_order=False"):
        return found
    if meter.load < _MATTERS * running:
        return "idle", (
            "Your loop waits, but the workers are mostly idle: the time goes to starting them and handing batches "
            "over. Pass persistent_workers=True, or use larger batches."
        )
    return "concurrency", (
        f"{meter.name!r} is the slowest, with num_workers={workers}. Raise that if it waits for I/O or cores are "
        "free; otherwise make it cheaper."
    )


# What `Loader.stats()` returns.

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
    """Totals over a loader's epochs. They show as a table, and `stats[name]` is one of the `stages`.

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

    def scalars(self) -> dict[str, float]:
        """Its numbers for TensorBoard or W&B, with names such as "batches", "stages/decode/p99", "sources/web/share".

        A second stage of one name is "decode_2".
        """
        found = numbers_in(self) | {"skips": self.skips}
        for group, parts in (("stages", self.stages), ("sources", self.sources)):
            used: set[str] = set()
            for part in parts:
                name = plain = re.sub(r"[^\w.-]+", "_", str(part.name)).strip("_") or "unnamed"
                copies = 1
                while name in used:
                    name = f"{plain}_{(copies := copies + 1)}"
                used.add(name)
                found |= numbers_in(part, f"{group}/{name}/")
        return found

    def __repr__(self) -> str:
        from rich.console import Console

        if self.bottleneck is None:
            return "Nothing has been loaded yet."
        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(table(self))
        return text.getvalue() + self._summary()

    def _repr_html_(self) -> str:
        if self.bottleneck is None:
            return f"<p>{self}</p>"
        rows = [("th", ("stage", *COLUMNS)), *(("td", (stage.name, *stage.cells())) for stage in self.stages)]
        cells = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in rows)
        summary = "<br>".join(map(html.escape, self._summary().splitlines()))
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table><p>{summary}</p>"

    def _summary(self) -> str:
        counts = {name: getattr(self, name) for name in ("padded", "dropped", "padded_batches", "dropped_batches")}
        evened = "".join(f"{name.replace('_', ' ')} to even the ranks: {n:,}\n" for name, n in counts.items() if n)
        mixed = "".join(
            f"source {each.name!r}: {each.share:.1%} of the mix, {each.count:,} items, pass {each.passes}\n"
            for each in self.sources
        )
        return f"{totals(self)}\n{mixed}{evened}bottleneck: {self.bottleneck}\n{self.advice}"


def numbers_in(record: Any, prefix: str = "") -> dict[str, float]:
    """The fields of a dataclass that are declared as numbers, each of exactly that type."""
    kinds: dict[str, Any] = {each.name: each.type for each in fields(record) if each.type in (int, float)}
    return {prefix + name: kind(getattr(record, name)) for name, kind in kinds.items()}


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
