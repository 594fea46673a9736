"""Run a pipeline for a few seconds, and say what limits it."""

import argparse
import asyncio
import contextlib
import inspect
import math
import time
from collections.abc import Iterator
from html import escape
from typing import Any, TypeAlias

import torch

import aioloader
from aioloader.cli.targets import resolve
from aioloader.loader import Loader
from aioloader.observe.stats import COLUMNS, Stats, duration, table, totals
from aioloader.observe.trace import CONSUMER, Span, Trace
from aioloader.pipeline import Pipeline
from aioloader.workers.stage import WorkerCount, worker_count

# A profile as one HTML page. It has no script and loads nothing, and all of the user's text is escaped.

_WIDTH = 4000  # steps of the timeline: spans closer than one are drawn together, which bounds the page's size
_MOST_ROWS = 16
_STYLE = """
:root { color-scheme: light dark; --work: #3b7dd8; --hot: #d9730d; --wait: #c94a5a; --faint: #8882 }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 20px 0 6px }
h1, th:first-child, .advice, .timeline div { overflow-wrap: anywhere }
.advice { border-left: 4px solid var(--hot); background: var(--faint); padding: 10px 14px; font-size: 16px }
.stages { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: 3px 8px; text-align: right; border-bottom: 1px solid var(--faint) }
td { white-space: nowrap; font-variant-numeric: tabular-nums } th:first-child { text-align: left; min-width: 90px }
.bar { display: inline-block; width: 100px; height: 10px; margin-left: 6px; background: var(--faint) }
.bar i { display: block; height: 100%; background: var(--work) }
.timeline { display: grid; grid-template-columns: 150px minmax(0, 1fr); gap: 6px 10px; align-items: center }
svg { width: 100%; background: var(--faint); fill: var(--work) }
.hot { --work: var(--hot) } .wait { --work: var(--wait) } .axis { display: flex; justify-content: space-between }
"""


def render(title: str, stats: Stats, trace: Trace) -> str:
    headings = "".join(f"<th>{name}</th>" for name in ("stage", "load", *COLUMNS))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {escape(title)}</title><style>{_STYLE}</style></head>
<body><h1>Profile of {escape(title)}</h1><p>{totals(stats)}</p>
<p class="advice">{escape(stats.advice or "Nothing was loaded.")}</p>
<h2>Stages</h2><div class="stages"><table><tr>{headings}</tr>{"".join(_stages(stats))}</table></div>
<h2>Timeline</h2><div class="timeline">{"".join(_timeline(trace, stats.bottleneck))}</div>
</body></html>
"""


def _stages(stats: Stats) -> Iterator[str]:
    for stage in stats.stages:
        bar = f'{stage.load:.0%}<span class="bar"><i style="width: {stage.load:.0%}"></i></span>'
        cells = "".join(f"<td>{cell}</td>" for cell in (bar, *stage.cells()))
        yield f'<tr class="{"hot" * (stage.name == stats.bottleneck)}"><th>{escape(stage.name)}</th>{cells}</tr>\n'


def _timeline(trace: Trace, bottleneck: str | None) -> Iterator[str]:
    tracks = trace.rows()
    every = [row for rows in tracks.values() for row in rows]
    start = min((row[0].start for row in every), default=0.0) if trace.full else 0.0
    length = max(1e-6, max((row[-1].start + row[-1].seconds for row in every), default=0.0) - start)
    for track, rows in tracks.items():
        shown = rows[:_MOST_ROWS]
        label = "your loop waits" if track == CONSUMER else track[1]
        style = "wait" if track == CONSUMER else "hot" * (label == bottleneck)
        more = f" ({len(shown)} of {len(rows)} workers)" if len(rows) > len(shown) else ""
        outline = "".join(
            f"M{left} {10 * number + 1}h{right - left}v8H{left}z"
            for number, row in enumerate(shown)
            for left, right in _bars(row, start, length)
        )
        yield (
            f'<div>{escape(label)}{more}</div><svg class="{style}" role="img" aria-label="{escape(label)}" '
            f'height="{max(18, 7 * len(shown))}" viewBox="0 0 {_WIDTH} {10 * len(shown)}" preserveAspectRatio="none">'
            f'<path d="{outline}"/></svg>\n'
        )
    marks = [start + length * quarter / 4 for quarter in range(5)]
    yield f'<div></div><div class="axis">{"".join(f"<span>{duration(at) if at else 0}</span>" for at in marks)}</div>'


def _bars(row: list[Span], start: float, length: float) -> list[list[int]]:
    bars: list[list[int]] = []
    for span in row:
        left = int((span.start - start) / length * _WIDTH)
        right = max(left + 1, int((span.start + span.seconds - start) / length * _WIDTH))
        if bars and left <= bars[-1][1]:
            bars[-1][1] = max(bars[-1][1], right)
        else:
            bars.append([left, right])
    return bars


# The command.

Profiled: TypeAlias = "Loader[Any] | aioloader.DataLoader[Any]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="module:name",
        help="a Pipeline, Loader or DataLoader, or a function that returns one. "
        "The module is imported, so keep its training under `if __name__ == '__main__'`",
    )
    add("--seconds", type=float, default=5.0, help="how long to run after the first batch (default: 5)")
    add(
        "--step",
        type=float,
        default=0.0,
        metavar="SECONDS",
        help="keep busy this long for each batch, as training does",
    )
    add("--workers", type=worker_count, metavar="N", help="for a Pipeline: the Loader's workers=, a number or auto")
    add("--sync", action="store_true", help="iterate with `for` instead of `async for`")
    add("--html", metavar="FILE", help="write a page with the stages, the advice and the timeline")
    add("--trace", metavar="FILE", help="write the timeline as JSON that Perfetto opens")


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.seconds > 0 and 0 <= arguments.step < math.inf):
        raise ValueError("--seconds must be more than 0, and --step 0 or more")
    with contextlib.ExitStack() as stack:
        loader = _loader(arguments.target, arguments.workers)
        stack.callback(loader.close)
        try:
            html, json = (
                path and stack.enter_context(open(path, "w", encoding="utf-8", errors="replace"))
                for path in (arguments.html, arguments.trace)
            )
        except OSError as error:
            raise ValueError(f"cannot write {error.filename}: {error.strerror}") from error
        if html or json:
            trace = stack.enter_context(loader._meters.tap.recording())
        timed = _TimedRun(loader, arguments.seconds, arguments.step)
        try:
            timed.watch(sync=arguments.sync)
        finally:  # What was seen before an error or Ctrl-C is still worth having.
            stats = timed.stats or loader.stats()
            print(stats)
            if html:
                html.write(render(arguments.target, stats, trace))
            if json:
                trace.write(json)
    if not arguments.step and stats.cause not in (None, "keeps_up"):
        print("Batches were taken as fast as they came. To see whether training would wait, pass --step SECONDS.")
    return 0


def _loader(target: str, workers: WorkerCount | None) -> Profiled:
    try:
        found = resolve(target)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"cannot profile {target}: {error}") from error
    if isinstance(found, Pipeline):
        return Loader(found, workers=workers or 0)
    if workers is not None:
        raise ValueError(f"--workers is for a Pipeline, and {target} is a {type(found).__name__}, which has its own")
    if isinstance(found, Loader):
        return found
    if isinstance(found, torch.utils.data.DataLoader):
        return found if isinstance(found, aioloader.DataLoader) else _like(found)
    raise ValueError(f"{target} is a {type(found).__name__}, not a Pipeline, Loader or DataLoader")


def _like(theirs: torch.utils.data.DataLoader[Any]) -> Profiled:
    """torch's own loader has no counters, so ours runs with its arguments."""
    names = set(inspect.signature(torch.utils.data.DataLoader).parameters) - {"shuffle"}
    if isinstance(theirs.dataset, torch.utils.data.IterableDataset):
        names -= {"sampler", "batch_sampler"}
    elif theirs.batch_sampler is not None:
        names -= {"sampler", "batch_size", "drop_last"}
    return aioloader.DataLoader(**{name: getattr(theirs, name) for name in names})


def _keep_busy(seconds: float) -> None:
    """Makes tiny torch calls, as a step does that launches kernels."""
    end, tensor = time.monotonic() + seconds, torch.zeros(1) if seconds else None
    while tensor is not None and time.monotonic() < end:
        tensor.add_(1)


class _TimedRun:
    """Takes batches, epoch after epoch, until the time is up."""

    def __init__(self, loader: Profiled, seconds: float, step: float) -> None:
        self.stats: Stats | None = None  # as the time ran out: closing is no part of the run
        self._loader = loader
        self._seconds = seconds
        self._step = step
        self._deadline: float | None = None

    def watch(self, *, sync: bool) -> None:
        from rich.live import Live

        with Live(get_renderable=lambda: table(self._loader.stats()), refresh_per_second=2, transient=True):
            if sync:
                self._take()
            else:
                asyncio.run(self._take_async())

    def _take(self) -> None:
        more = True
        while more:
            more = False
            for _ in self._loader:
                if not (more := self._train()):
                    break
            more = more and self._repeats()

    async def _take_async(self) -> None:
        more = True
        try:
            async with asyncio.timeout(None) as limit:
                while more:
                    more = False
                    async for _ in self._loader:
                        if limit.when() is None:  # for a source that falls silent
                            limit.reschedule(asyncio.get_running_loop().time() + self._seconds + self._step + 1)
                        if not (more := self._train()):
                            break
                    more = more and self._repeats()
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self.stats = self.stats or self._loader.stats()
            await self._loader.aclose()

    def _repeats(self) -> bool:
        """A one-shot iterator has no second epoch."""
        return not (isinstance(self._loader, Loader) and self._loader._live)

    def _train(self) -> bool:
        """False once the time is up."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        _keep_busy(self._step)
        if time.monotonic() >= self._deadline:
            self.stats = self._loader.stats()
        return self.stats is None
