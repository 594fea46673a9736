import json
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import read
from aioloader.formats import jsonl
from aioloader.formats.base import Limits, Mark
from aioloader.formats.jsonl import JsonlParser, regular_table
from tests.formats.parsing import check_protocol, parse, shown
from tests.support import load

LINES = 24
texts = st.text('ab"\\{}[],: \né\ud800', max_size=5)
kinds = st.sampled_from(
    [st.integers(), st.integers(-9, 9), st.floats(), st.floats(-9, 9), texts, st.booleans(), st.none() | st.integers()]
)
ODD = [
    *(b"1", b"1.0", b"-0", b"1e400", b"NaN", b"null", b"true", b"%d" % 2**63, b"%d" % 2**64, b"%d" % (-(2**63) - 1)),
    *(b'"2020-01-01"', b'"\xff"', b'"\t"', b"[1]", b"{}", b"[1", b"2]", b"1,2", b"", b"01", b'1, "a": 2', b'"\\"'),
]


def check(data, **options):
    """As the start of a file, and further on in one, where regular text is not cut into lines."""
    data += data
    with patch.object(jsonl, "_LEAST_LINES", 2):
        for size in (None, len(data) // 3 + 1):
            for mark in (None, Mark(0, 0, {"encoding": None})):
                by_column = parse(JsonlParser, data, size, mark, tables=True, **options)
                assert shown(by_column) == shown(parse(JsonlParser, data, size, mark, **options))


@given(st.dictionaries(texts, kinds, min_size=1, max_size=3), st.booleans(), st.sampled_from(["\n", "\r\n"]), st.data())
def test_columns_hold_what_the_lines_do(columns, compact, end, data):
    rows = data.draw(st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=3)) * LINES
    how = {"separators": (",", ":"), "ensure_ascii": False} if compact else {}
    text = "".join(json.dumps({key: row[key] for key in columns}, **how) + end for row in rows)
    check(text.encode(errors="backslashreplace"), columns=data.draw(st.sampled_from([None, tuple(columns)[::-1]])))


@pytest.mark.parametrize("usual", [b"1", b"0.5", b'"x"'])
def test_odd_values_among_regular_ones(usual):
    for one, other in [*((odd, usual) for odd in ODD), (b"[1", b"2,3]"), (b"1,2", b""), (b"[1", b"2],3")]:
        for at in (0, 1, LINES - 1):
            lines = [b'{"a": %s, "b": %s}\n' % (usual, usual)] * LINES
            lines[at] = b'{"a": %s, "b": %s}\n' % (one, other)
            check(b"".join(lines))


@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), st.text('ab"\\{}[],: \n\r1', max_size=2)), max_size=3)
)
def test_damage_is_reported_as_without_columns(edits):
    text = '{"a": 1, "b": "x"}\n' * LINES
    for at, length, new in edits:
        at %= len(text)
        text = text[:at] + new + text[at + length :]
    check(text.encode())


@pytest.mark.parametrize(
    "odd", [b'{"b": 2, "a": 1}\n', b'{"a": 1, "a": 2}\n', b'{"a": 1}\n', b'{"a": 1, "c": 2}\n', b"\n"]
)
def test_other_keys_are_noticed(odd):
    for at in (0, 1, LINES):
        check(b'{"a": 1, "b": 2}\n' * at + odd + b'{"a": 1, "b": 2}\n' * (LINES - at))
    check(odd * LINES)


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("odd", [b'{"a": 1\n, "b": 2}', b'{"a": 1, "b": \r2}', b'{"a": 1, "b": 2}\r{"a": 1, "b": 2}'])
def test_a_line_end_is_one_wherever_it_stands(odd, end):
    usual = (b'{"a": 1, "b": 2}' + end) * LINES
    check(usual + odd + end + usual)
    check((odd + end) * LINES)


def test_marks_and_limits_hold_between_regular_blocks():
    usual = b'{"a": 1, "b": "x"}\n' * 900
    data = usual + b"oops\n" + usual + b'{"a": 1, "b": "%s"}\n' % (b"x" * 9000) + usual
    limits = Limits(max_record_bytes=8000)
    items = check_protocol(JsonlParser, data, 5000, tables=True, limits=limits)
    assert shown(parse(JsonlParser, data, 5000, tables=True, limits=limits)) == shown(items)
    assert (items[900].line, items[-1].line, len(items)) == (901, 1802, 1802)


def test_regular_lines_are_read_by_column_and_batch_as_dicts_do(tmp_path):
    rows = [{"id": n, "x": n / 8, "ok": n % 2 == 0, "text": f'"{n}"\\\n'} for n in range(600)]
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    assert shown(regular_table(b"".join(lines))) == shown(rows)
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    for ours, plain in zip(load(read(path).batch(256)), load(read(path).map(dict).batch(256)), strict=True):
        assert list(ours) == list(plain) and ours.pop("text") == plain.pop("text")
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
