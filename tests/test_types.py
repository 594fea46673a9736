"""A type checker follows a sample's type through the stages."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type
from aioloader import Loader, Pipeline, mix, source

def text(number: int) -> str: return str(number)
async def encoded(text: str) -> bytes: return text.encode()

pipeline = source(range(3)).shuffle().shard().map(text).filter(bool).map(encoded)
assert_type(mix([pipeline]).take(1), Pipeline[bytes])
assert_type(next(iter(Loader(pipeline))), bytes)
"""


@pytest.mark.slow
def test_types_flow_through_map():
    command = [sys.executable, "-m", "mypy", "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
