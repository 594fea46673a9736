"""The `**run` options: where a function runs, how many calls at once, and what follows a fault."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Required, TypedDict

from aioloader.checks import seconds, whole
from aioloader.engine.faults import Errors, FaultPolicy
from aioloader.executors.registry import EXECUTORS

Concurrency = int | Literal["auto"]

_ASYNC_EXECUTORS = ("caller", "background")


class _CallOptions(TypedDict, total=False):
    on: str | Executor | None
    concurrency: Concurrency
    timeout: float | None
    retries: int
    errors: Errors


class RunOptions(_CallOptions, total=False):
    setup: Callable[[], Any] | None


class NoSetup(_CallOptions, total=False):
    """A stage's overloads tell this from `WithSetup`, whose function takes a second argument."""

    name: str | None
    setup: None


class WithSetup(_CallOptions, total=False):
    name: str | None
    setup: Required[Callable[[], Any]]


@dataclass(frozen=True)
class CheckedOptions:
    """Checked `RunOptions`."""

    on: str | Executor | None = None
    concurrency: Concurrency = "auto"
    setup: Callable[[], Any] | None = None
    policy: FaultPolicy = field(default_factory=FaultPolicy)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "CheckedOptions":
        for unknown in options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"unknown option {unknown!r}: the options are {', '.join(RunOptions.__annotations__)}")
        on, setup = options.get("on"), options.get("setup")
        if not (on is None or isinstance(on, Executor) or on in (*EXECUTORS, *_ASYNC_EXECUTORS)):
            raise ValueError(
                f"on={on!r} is unknown: use {_choices(EXECUTORS)} or a concurrent.futures.Executor for a "
                f"sync function, {_choices(_ASYNC_EXECUTORS)} for an async one"
            )
        if isinstance(on, str) and on in EXECUTORS:
            EXECUTORS[on].check_installed()
        if setup is not None and (not callable(setup) or _is_open_manager(setup)):
            raise TypeError("setup must be a function that returns a context manager: pass it without calling it")
        policy = FaultPolicy(
            seconds("timeout", options.get("timeout")),
            whole("retries", options.get("retries", 0), least=0),
            check_errors(options.get("errors", "raise")),
        )
        return cls(on, check_concurrency(options.get("concurrency", "auto")), setup, policy)

    def show(self) -> list[str]:
        """Those that differ from the defaults."""
        found, usual = ({"on": each.on, "concurrency": each.concurrency} | vars(each.policy) for each in (self, _USUAL))
        shown = {key: repr(value) if isinstance(value, str | int | float) else "..." for key, value in found.items()}
        return [f"{key}={shown[key]}" for key in found if found[key] != usual[key]]

    def without_skips(self) -> "CheckedOptions":
        return replace(self, policy=replace(self.policy, errors="raise"))

    def executor(self, *, is_async: bool) -> str | Executor:
        """Where a function of that kind runs. Raises if `on` is for the other kind."""
        if self.on is None:
            return "caller" if is_async else "thread"
        if is_async and self.on not in _ASYNC_EXECUTORS:
            raise ValueError(
                f"on={self.on!r} is for sync functions: this is async, so use {_choices(_ASYNC_EXECUTORS)}"
            )
        if not is_async and self.on in _ASYNC_EXECUTORS:
            raise ValueError(f"on={self.on!r} is for async functions: this is sync, so use {_choices(EXECUTORS)}")
        return self.on

    def check_movable(self, stage: str) -> None:
        """Raises unless a process of `Loader(workers=)` can run it."""
        if self.on == "caller":
            raise ValueError(
                f"stage {stage!r} has on='caller', and your event loop cannot move to a worker process: leave on= out, "
                "so that it runs on the worker's own loop, or pass workers=0"
            )
        if self.on not in (None, "thread", "process", "background"):
            raise ValueError(
                f"stage {stage!r} has an executor of its own (on={self.on!r}), which cannot move to a worker process: "
                "leave on= out, or pass workers=0"
            )


_USUAL = CheckedOptions()


def _choices(names: Iterable[str]) -> str:
    return " or ".join(map(repr, names))


def _is_open_manager(value: object) -> bool:
    return hasattr(type(value), "__enter__") or hasattr(type(value), "__aenter__")


def check_concurrency(value: object) -> Concurrency:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"concurrency must be a number or 'auto', not {value!r}")
        return "auto"
    return whole("concurrency", value)


def check_errors(value: Any) -> Errors:
    if not (value in ("raise", "skip") or (callable(value) and not isinstance(value, type))):
        raise ValueError(f"errors must be 'raise', 'skip' or a function that returns one of them, not {value!r}")
    found: Errors = value
    return found
