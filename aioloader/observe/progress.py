"""The bar of `Loader(progress=True)`."""

import time

_REDRAW = 0.1


class ProgressBar:
    """One epoch's bar on standard error. The consumer draws it, so it needs no thread."""

    def __init__(self, epoch: int) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,
            redirect_stdout=console.is_terminal and Console().is_terminal,
        )
        self._task = self._bar.add_task(f"epoch {epoch}", total=None)
        self._count = 0
        self._drawn = 0.0
        self._bar.start()

    def set_total(self, total: int) -> None:
        """From any thread."""
        self._bar.update(self._task, total=total)

    def advance(self) -> None:
        self._count += 1
        if (now := time.monotonic()) - self._drawn >= _REDRAW:
            self._drawn = now
            self._bar.update(self._task, completed=self._count, refresh=True)

    def close(self) -> None:
        self._bar.update(self._task, completed=self._count)
        self._bar.stop()
