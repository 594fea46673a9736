"""Reading JSON lines by column, where all are flat objects with the same keys, written the same way.

The keys are checked and blanked out, which leaves one flat list of the values. So no dict is made for a line.
"""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from aioloader.formats.quick_json import number_array, quick_load, without_escapes
from aioloader.tensors.table import Column, Table

_LEAST_LINES = 200  # and as many again for every ten keys: with fewer, the calls to NumPy cost more than they save
_LONGEST_LINE = 512  # bytes, on average: in longer ones, the time goes into the text and not into the dicts
_LOOKS = 8
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_FIELD = re.compile(rb'[{,] *(%s) *: *(%s|[^"\[\]{},]++)' % (_STRING, _STRING))
_SCALARS = frozenset({str, int, float, bool, type(None)})


def regular_table(lines: list[bytes]) -> Table | None:
    """What `json.loads` gives for the lines, or None if they are not that regular. Only a line's end is a line end."""
    if len(lines) < _LEAST_LINES:
        return None
    some = lines[:: len(lines) // _LOOKS]
    if sum(map(len, some)) > _LONGEST_LINE * len(some) or not (fields := _fields(first := lines[0])):
        return None
    count = without_escapes(first).count(b'"')
    if len(lines) * 10 < _LEAST_LINES * len(fields) or any(without_escapes(x).count(b'"') != count for x in some):
        return None
    end = first[fields[-1].end() :]
    # With the last line's end moved to the front, the same text comes before the first value of every line.
    data = b"".join([end, *lines])
    quotes = np.flatnonzero(np.frombuffer(without_escapes(data), np.uint8) == ord('"'))
    if len(quotes) != count * len(lines) or not data.endswith(end):
        return None
    flat, column = bytearray(data), 0
    for number, field in enumerate(fields):
        key = (b"" if number else end) + first[field.start() : field.start(2)]
        places = quotes[column::count] - key.index(b'"')
        windows: Any = np.ndarray(len(flat) - len(key) + 1, f"V{len(key)}", flat, strides=(1,))
        if places[-1] >= len(windows) or windows[places].tobytes() != key * len(lines):
            return None
        windows[places] = np.void(b",".ljust(len(key)))
        column += 4 if field[2].startswith(b'"') else 2
    flat[0], flat[-len(end) :] = ord("["), b"]".ljust(len(end))
    try:
        values, names = quick_load(flat), [quick_load(field[1]) for field in fields]
    except (ValueError, RecursionError):
        return None
    if len(values) != len(names) * len(lines) or len(set(names)) != len(names):
        return None
    columns = {}
    for number, name in enumerate(names):
        if (each := _column(values[number :: len(names)])) is None:
            return None
        columns[name] = each
    return Table(columns)


def _fields(line: bytes) -> list[re.Match[bytes]]:
    """The keys and values of a flat object. There are none if the line is anything else."""
    fields = list(_FIELD.finditer(line)) if line.startswith(b"{") and line.count(b"{") < _LOOKS else []
    if not fields or fields[0].start() or line[fields[-1].end() :] not in (b"}\n", b"}\r\n"):
        return []
    return fields if all(a.end() == b.start() and b[0].startswith(b",") for a, b in pairwise(fields)) else []


def _column(values: list[Any]) -> Column | None:
    """None if a value is nested, or may be a long integer that was made a float."""
    kinds = set(map(type, values))
    if kinds == {int}:
        numbers = number_array(values, int)
        return values if numbers is None else numbers
    if float in kinds:
        floats = number_array(values if len(kinds) == 1 else [x for x in values if type(x) is float], float)
        if floats is None or not (abs(floats) < 2.0**63).all():
            return None
        if len(kinds) == 1:
            return floats
    return values if kinds <= _SCALARS else None
