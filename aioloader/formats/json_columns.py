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


def regular_table(text: bytes) -> Table | None:
    """What `json.loads` gives for each line, or None if the lines are not that regular."""
    first, *others = some = [_line_at(text, len(text) * look // _LOOKS) for look in range(_LOOKS)]
    if (mean := sum(map(len, some)) / _LOOKS) > _LONGEST_LINE or not (fields := _fields(first)):
        return None
    count = without_escapes(first).count(b'"')
    if len(text) < mean * _LEAST_LINES * max(1, len(fields) / 10):
        return None
    end = first[fields[-1].end() :]
    if not text.endswith(end) or any(without_escapes(line).count(b'"') != count for line in others):
        return None
    # With the last line's end moved to the front, the same text comes before the first value of every line.
    flat = bytearray().join([end, text])
    quotes = np.flatnonzero(np.frombuffer(without_escapes(text), np.uint8) == ord('"'))
    lines, surplus = divmod(len(quotes), count)
    if surplus:
        return None
    column = 0
    for number, field in enumerate(fields):
        key = (b"" if number else end) + first[field.start() : field.start(2)]
        places = quotes[column::count] + (len(end) - key.index(b'"'))
        windows: Any = np.ndarray(len(flat) - len(key) + 1, f"V{len(key)}", flat, strides=(1,))
        if places[-1] >= len(windows) or windows[places].tobytes() != key * lines:
            return None
        windows[places] = np.void(b",".ljust(len(key)))
        column += 4 if field[2].startswith(b'"') else 2
    flat[0], flat[-len(end) :] = ord("["), b"]".ljust(len(end))
    if b"\n" in flat or b"\r" in flat:  # To JSON they are only spaces.
        return None
    try:
        values, names = quick_load(flat), [quick_load(field[1]) for field in fields]
    except (ValueError, RecursionError):
        return None
    if len(values) != len(names) * lines or len(set(names)) != len(names):
        return None
    columns = {}
    for number, name in enumerate(names):
        if (each := _column(values[number :: len(names)])) is None:
            return None
        columns[name] = each
    return Table(columns)


def _line_at(text: bytes, at: int) -> bytes:
    return text[text.rfind(b"\n", 0, at) + 1 : text.find(b"\n", at) + 1]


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
