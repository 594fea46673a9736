"""The rows that a Delta table has deleted from a file. No I/O.

`deltalake` can decode these too, but a damaged one makes it abort the process.

vector = a magic number (4 bytes), a count (8), and so many pairs of a row number's upper half (4) and a Roaring bitmap
"""

import base64
import io
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC = 1681511377
_WITHOUT_RUNS, _WITH_RUNS = 12346, 12347
_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)


def from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))


def deleted_rows(vector: bytes, count: int, rows: int) -> NDArray[np.int64]:
    """In order. Raises ValueError unless they are `count` of the file's `rows`."""
    stream, parts, last = io.BytesIO(vector), [np.empty(0, np.int64)], -1
    if _number(stream, 4) != _MAGIC:
        raise ValueError("its magic number is wrong")
    for _ in range(_number(stream, 8)):
        upper = _number(stream, 4) << 32
        for first, marked in _containers(stream):
            if not last < upper + first < rows:
                raise ValueError("it names rows that the file does not have")
            last = upper + first
            parts.append(last + np.flatnonzero(marked))
    found = np.concatenate(parts)
    if len(found) != count or (count and found[-1] >= rows):
        raise ValueError(f"it does not name {count:,} of the file's {rows:,} rows")
    return found


def _containers(stream: io.BytesIO) -> Iterator[tuple[int, NDArray[Any]]]:
    """For each 65,536 numbers of a Roaring bitmap, the first of them and a flag for each."""
    cookie, count = _number(stream, 2), _number(stream, 2) + 1
    if cookie not in (_WITHOUT_RUNS, _WITH_RUNS):
        raise ValueError("it holds no Roaring bitmap")
    count = count if cookie == _WITH_RUNS else _number(stream, 4)
    has_runs = _number(stream, (count + 7) // 8) if cookie == _WITH_RUNS else 0
    described = _shorts(stream, 2 * count).reshape(-1, 2).tolist()
    if cookie == _WITHOUT_RUNS or count >= 4:
        _shorts(stream, 2 * count)  # offsets
    for at, (key, less_one) in enumerate(described):
        marked = np.zeros(1 << 16, np.uint8)
        if has_runs >> at & 1:
            for start, more in _shorts(stream, 2 * _number(stream, 2)).reshape(-1, 2).tolist():
                marked[start : start + more + 1] = 1
        elif less_one < 4096:
            marked[_shorts(stream, less_one + 1)] = 1
        else:
            marked = np.unpackbits(_shorts(stream, 4096).view(np.uint8), bitorder="little")
        yield key << 16, marked


def _exactly(stream: io.BytesIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("it is cut short")
    return data


def _number(stream: io.BytesIO, size: int) -> int:
    return int.from_bytes(_exactly(stream, size), "little")


def _shorts(stream: io.BytesIO, count: int) -> NDArray[np.uint16]:
    return np.frombuffer(_exactly(stream, 2 * count), "<u2")
