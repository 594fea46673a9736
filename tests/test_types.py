"""A type checker follows a sample's type through the stages."""

import subprocess
import sys
from pathlib import Path

import pytest

# A line with `type: ignore` must be an error, or strict mypy reports the comment as unused.
PROGRAM = """
import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from typing import Any, TypeGuard, assert_type

from torch.utils.data import Dataset, IterableDataset
from typing_extensions import TypeIs

from aioloader import Loader, Pipeline, mix, source

def text(number: int) -> str: return str(number)
async def encoded(text: str) -> bytes: return text.encode()
def letters(text: str) -> Iterator[str]: yield from text
async def later(number: int) -> AsyncIterator[float]: yield number
async def listed(number: int) -> list[str]: return []
def is_text(value: object) -> TypeGuard[str]: return True
def is_number(value: int | str | None) -> TypeIs[int]: return True
def shared(number: int, resource: object) -> str: return ""
async def asks(number: int, resource: object) -> bytes: return b""
def many(numbers: list[int]) -> list[str]: return []
async def many_later(numbers: list[int]) -> list[bytes]: return []
def untyped(sample): return sample  # type: ignore[no-untyped-def]

class Plain:
    def __len__(self) -> int: return 1
    def __getitem__(self, index: int) -> str: return ""
class Awaited:
    def __len__(self) -> int: return 1
    async def __getitem__(self, index: int) -> bytes: return b""
class Frame(Plain):
    columns = ["a"]
class Torch(Dataset[float]): ...
class Streamed(IterableDataset[float]):
    def __iter__(self) -> Iterator[float]: yield 1

numbers = assert_type(source(range(3)), Pipeline[int])
assert_type(source(["a"], name="a", concurrency=2), Pipeline[str])
assert_type(source({"a"}), Pipeline[str])
assert_type(source(letters("a"), live=True), Pipeline[str])
assert_type(source(later(1)), Pipeline[float])
assert_type(source(asyncio.Queue[int]()), Pipeline[int])
assert_type(source(later), Pipeline[float])
assert_type(source(Plain()), Pipeline[str])
assert_type(source(Awaited()), Pipeline[bytes])
assert_type(source(Frame()), Pipeline[Any])
assert_type(source(Torch()), Pipeline[float])
assert_type(source(Streamed()), Pipeline[float])

pipeline = numbers.shuffle().shard().map(text, name="a", retries=1).filter(bool).map(encoded)
assert_type(mix([pipeline]).take(1), Pipeline[bytes])
assert_type(next(iter(Loader(pipeline))), bytes)
assert_type(list(pipeline), list[bytes])
async def look() -> None:
    assert_type([each async for each in pipeline], list[bytes])
    assert_type([each async for each in Loader(pipeline)], list[bytes])

assert_type(numbers.map(lambda n: n / 2), Pipeline[float])
assert_type(numbers.map(lambda n: {"n": n}).map(lambda row: row["n"]), Pipeline[int])
assert_type(numbers.map(str), Pipeline[str])
assert_type(numbers.map(untyped), Pipeline[Any])
assert_type(numbers.batch(2).map(lambda batch: batch[0]), Pipeline[Any])
assert_type(numbers.batch(2).map(text), Pipeline[str])
assert_type(numbers.map(shared, setup=nullcontext), Pipeline[str])
assert_type(numbers.map(asks, setup=nullcontext), Pipeline[bytes])
assert_type(numbers.map(many, batch_size=2), Pipeline[str])
assert_type(numbers.map(many_later, batch_size=2), Pipeline[bytes])

mixed = source(list[int | str | None]())
assert_type(mixed.filter(is_text), Pipeline[str])
assert_type(mixed.filter(is_number), Pipeline[int])
assert_type(numbers.filter(lambda n: n > 1), Pipeline[int])
assert_type(numbers.filter(untyped), Pipeline[int])
assert_type(numbers.filter(listed), Pipeline[int])
assert_type(numbers.filter(shared, setup=nullcontext), Pipeline[int])

assert_type(numbers.map(text).flat_map(letters), Pipeline[str])
assert_type(numbers.flat_map(later), Pipeline[float])
assert_type(numbers.flat_map(listed), Pipeline[str])
assert_type(numbers.flat_map(lambda n: [n, n]), Pipeline[int])

numbers.map(encoded)  # type: ignore
numbers.map(text).map(text)  # type: ignore
numbers.map(lambda n: n.upper())  # type: ignore
numbers.map(shared)  # type: ignore
numbers.map(text, setup=nullcontext)  # type: ignore
numbers.map(text, batch_size=2)  # type: ignore
numbers.map(text, retry=1)  # type: ignore
numbers.filter(encoded)  # type: ignore
numbers.filter(lambda n: n.upper())  # type: ignore
numbers.flat_map(letters)  # type: ignore
numbers.flat_map(lambda n: n)  # type: ignore
mixed.map(text)  # type: ignore
"""


@pytest.mark.slow
def test_types_flow_through_the_stages_and_a_wrong_function_is_caught():
    command = [sys.executable, "-m", "mypy", "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
