"""Run a pipeline for a few seconds, and say what limits it."""

import argparse
import asyncio
import contextlib
import inspect
import math
import time
from typing import Any, TypeAlias

import torch

import aioloader
from aioloader.loader import Loader
from aioloader.observe import page
from aioloader.observe.stats import Stats, table
from aioloader.pipeline import Pipeline
from aioloader.targets import resolve
from aioloader.workers.stage import WorkerCount, worker_count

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
                html.write(page.render(arguments.target, stats, trace))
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
