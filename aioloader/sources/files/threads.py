"""Asking storage about many files at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")

_AT_ONCE = 32


def for_each(call: Callable[[A], T], arguments: Iterable[A]) -> list[T]:
    """For calls that mostly wait on storage. Interrupt their `Access` to end those that outlive an error."""
    pool = ThreadPoolExecutor(_AT_ONCE, "aioloader-files")
    try:
        found = list(pool.map(call, arguments))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return found
