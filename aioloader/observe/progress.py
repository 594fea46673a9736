"""The bar of `Loader(progress=True)`."""

import time

_REDRAW = 0.1


class ProgressBar:
    """One epoch's bar on standard error. The consumer draws it, so it needs no thread."""

    def __init__(self, epoch: int, delivered: int) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._counter = progress.MofNCompleteColumn()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            self._counter,
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,
            redirect_stdout=console.is_terminal and Console().is_terminal,
        )
        self._task = self._bar.add_task(f"epoch {epoch}", total=None, completed=delivered)
        self._drawn = 0.0

    def start(self) -> None:
        self._bar.start()

    def set_total(self, total: int, *, exact: bool) -> None:
        """From any thread."""
        self._counter.separator = "/" if exact else "/~"
        self._bar.update(self._task, total=total)

    def show(self, delivered: int) -> None:
        if (now := time.monotonic()) - self._drawn >= _REDRAW:
            self._drawn = now
            self._bar.update(self._task, completed=delivered, refresh=True)

    def close(self, delivered: int) -> None:
        self._bar.update(self._task, completed=delivered)
        self._bar.stop()
