"""Reading a CSV by column must give what reading it row by row does."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.csv import CsvParser
from aioloader.tensors.table import Table
from tests.formats.parsing import parse, shown


class RowParser(CsvParser):
    _by_column = False


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode()


def after_header(width, delimiter=","):
    return Mark(0, 1, {"encoding": None, "delimiter": delimiter, "spaced": False, "names": list("abc"[:width])})


cells = st.text('1-.e,;\t" é', max_size=4) | st.integers().map(str) | st.floats().map(repr)
tables = st.integers(1, 3).flatmap(lambda n: st.lists(st.lists(cells, min_size=n, max_size=n), min_size=1, max_size=6))
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
STRAYS = [b"", b'"', b'""', b",", b"\t", b"\r", b"\n", b" ", b"\0", b"\x1a", b"\xc3", b"\xed\xa0\x80", b"\xef\xbb\xbf"]
edits = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 1), st.sampled_from(STRAYS)), max_size=3)


TYPES = st.sampled_from([{}, {"a": int}, {"a": float}, {"a": bool}, {"a": len}])
ODD_NUMBERS = [
    *(
        "-0",
        "-0.0",
        "007",
        "+1",
        "1e3",
        "1.",
        ".5",
        "1e",
        "1e400",
        "1e-400",
        "1_0",
        " 1 ",
        "",
        "-",
        "true",
        "null",
        "٣",
    ),
    *("NaN", "-nan", "nan(1)", "inf", "Infinity", "0x1f", "0X1p3", "1d3", str(2**63), str(-(2**63) - 1)),
]


def padded(data, width, delimiter=","):
    """Enough good rows follow for pyarrow to be worth a call."""
    return data + (delimiter.join(["1", "b" * 500, "c"][:width]) + "\n").encode() * (3000 if width == 1 else 12)


def check(data, mark, **options):
    assert shown(parse(CsvParser, data, None, mark, **options)) == shown(parse(RowParser, data, None, mark, **options))


@given(tables, dialects)
def test_whatever_a_writer_puts_on_one_line_is_read_by_column(rows, dialect):
    rows, how = [["x" + row[0], *row[1:]] for row in rows], (len(rows[0]), dialect["delimiter"])
    found = CsvParser("file", Options(), after_header(*how)).feed(padded(written(rows, **dialect), *how))
    assert type(found) is Table and [list(row.values()) for row in found[: len(rows)]] == rows


@given(tables, dialects, edits, st.booleans(), TYPES, st.sampled_from([None, ("a",)]))
def test_columns_hold_what_the_rows_do(rows, dialect, edits, at_end, types, columns):
    data, how = written(rows, **dialect), (len(rows[0]), dialect["delimiter"])
    for at, length, new in edits:
        at %= len(data) or 1
        data = data[:at] + new + data[at + length :]
    check(padded(b"", *how) + data if at_end else padded(data, *how), after_header(*how), types=types, columns=columns)


@pytest.mark.parametrize(
    "row", [b'"a"b,c', b'a,"c', b'a"b,"c"""', b" ,\t", b"", b"\xef\xbb\xbfa,b", b"a,b\rc,d", b"a,\xff"]
)
def test_what_pyarrow_would_forgive_is_left_to_the_row_parser(row):
    for data in (padded(row + b"\n", 2), padded(b"", 2) + row + b"\n"):
        check(data, after_header(2))
        check(data, after_header(2), columns=("a",))


@pytest.mark.parametrize("kind", [int, float])
def test_odd_numbers_convert_as_in_a_row(kind):
    for number in ODD_NUMBERS:
        check(padded(f"{number},b\n".encode(), 2), after_header(2), types={"a": kind})


@given(st.lists(st.floats().map(repr) | st.from_regex(r"-?[0-9]{1,25}(\.[0-9]{1,25})?", fullmatch=True), max_size=3))
def test_floats_are_rounded_as_python_rounds_them(numbers):
    check(padded(written([number, "b"] for number in numbers), 2), after_header(2), types={"a": float})


@pytest.mark.parametrize("size", [5, 1000])
def test_a_row_of_several_lines_is_held_to_the_limit_and_counted(size):
    data = b'1,"a\nb"\n' * 3 + b'2,"' + b"c\n" * 20 + b'"\n'
    *rows, error = parse(CsvParser, data, size, after_header(2), limits=Limits(max_record_bytes=30))
    assert rows == [{"a": "1", "b": "a\nb"}] * 3 and error.line == 8 and "max_record_bytes" in str(error)
    assert parse(CsvParser, data, size, after_header(2)) == [*rows, {"a": "2", "b": "c\n" * 20}]


@pytest.mark.parametrize("size", [50, 5000, 7001])
def test_marks_lines_and_limits_are_those_of_rows(size):
    data = b'1,"a"\r\n' * 3000 + b"2,b\r" * 20 + b"3\n" + b"4,c\n" * 4000 + b"5," + b"d" * 9000 + b"\n"
    options = Options(limits=Limits(max_record_bytes=8000))
    ours, plain = (kind("file", options, after_header(2)) for kind in (CsvParser, RowParser))
    for at in range(0, len(data), size):
        assert shown(ours.feed(data[at : at + size])) == shown(plain.feed(data[at : at + size]))
        assert ours.mark() == plain.mark()
    assert ours.broken
