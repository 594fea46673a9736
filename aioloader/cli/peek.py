"""Print the first records of some files as JSON lines."""

import argparse
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from aioloader.cli import records
from aioloader.loader import Loader
from aioloader.sources.read.read import read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    records.add_arguments(parser)
    parser.add_argument("-n", type=int, default=10, help="how many (default: 10)")


def run(arguments: argparse.Namespace) -> int:
    keys = ("format", "split", "config", "skip_rows", "delimiter", "encoding", "header")
    options = {key: getattr(arguments, key) for key in keys}
    pipeline = read(arguments.pattern, storage=dict(arguments.storage), **options).take(arguments.n)
    try:
        with Loader(pipeline, prefetch=0) as loader:
            for record in loader:
                _print(summary(record))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough, and the flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _print(value: Any) -> None:
    try:
        print(json.dumps(value, ensure_ascii=False))
    except UnicodeEncodeError:
        print(json.dumps(value))


def summary(value: Any) -> Any:
    """The value as JSON data, with what is bulky described."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(summary, value))
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes>"
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        return f"<{kind} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}>"
    return summary(value.item()) if isinstance(value, np.integer | np.bool_ | np.float32 | np.float16) else str(value)
