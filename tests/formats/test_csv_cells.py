"""Reading a CSV by column must give what reading it row by row does."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.csv import CsvParser, regular_cells
from tests.formats.parsing import parse, shown


class RowParser(CsvParser):
    _by_column = False

    def _enough_rows(self, count):
        return False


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
STRAYS = [b"", b'"', b'""', b",", b"\t", b"\r", b"\n", b" ", b"\0", b"\x1a", b"\xc3"]
edits = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 1), st.sampled_from(STRAYS)), max_size=3)


@given(tables, dialects)
def test_whatever_a_writer_puts_on_one_line_is_regular(rows, dialect):
    rows = [["x" + row[0], *row[1:]] for row in rows]
    found = regular_cells(written(rows, **dialect), dialect["delimiter"], len(rows[0]))
    assert found == [cell for row in rows for cell in row]


@given(tables, dialects, edits, st.integers(1, 200), st.sampled_from([{}, {"a": int}, {"a": float}]))
def test_columns_hold_what_the_rows_do(rows, dialect, edits, size, types):
    data = written(rows, **dialect)
    for at, length, new in edits:
        at %= len(data) or 1
        data = data[:at] + new + data[at + length :]
    mark = after_header(len(rows[0]), dialect["delimiter"])
    assert shown(parse(CsvParser, data, size, mark, types=types)) == shown(
        parse(RowParser, data, size, mark, types=types)
    )


@pytest.mark.parametrize("size", [5, 1000])
def test_a_row_of_several_lines_is_held_to_the_limit_and_counted(size):
    data = b'1,"a\nb"\n' * 3 + b'2,"' + b"c\n" * 20 + b'"\n'
    *rows, error = parse(CsvParser, data, size, after_header(2), limits=Limits(max_record_bytes=30))
    assert rows == [{"a": "1", "b": "a\nb"}] * 3 and error.line == 8 and "max_record_bytes" in str(error)
    assert parse(CsvParser, data, size, after_header(2)) == [*rows, {"a": "2", "b": "c\n" * 20}]


@pytest.mark.parametrize("size", [7, 16, 50])
def test_marks_lines_and_limits_are_those_of_rows(size):
    data = b'1,"a"\r\n' * 20 + b"2,b\r" * 20 + b"3\n" + b"4,c\n" * 20 + b"5," + b"d" * 80 + b"\n"
    options = Options(limits=Limits(max_record_bytes=60))
    ours, plain = (kind("file", options, after_header(2)) for kind in (CsvParser, RowParser))
    for at in range(0, len(data), size):
        assert shown(ours.feed(data[at : at + size])) == shown(plain.feed(data[at : at + size]))
        assert ours.mark() == plain.mark()
    assert ours.broken
