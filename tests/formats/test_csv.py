import csv
import io
import json
import time
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from aioloader import FormatError, read
from aioloader.cli.main import main
from aioloader.formats.base import Limits, Options
from aioloader.formats.csv import CsvParser, TsvParser
from aioloader.formats.fields import convert
from tests.formats.parsing import check_protocol, is_error, only_error, parse
from tests.support import load

PUBLIC = Path(__file__).parents[3] / "shared" / "public" / "csv-spectrum"
PEOPLE = [{"id": "1", "name": "Zoë"}, {"id": "2", "name": "Al"}]
# More rows than the layout is decided from, so that what follows is streamed.
FILLER = 110


@pytest.fixture(autouse=True)
def field_size_limit():
    before = csv.field_size_limit()
    yield before
    csv.field_size_limit(before)


@given(
    st.lists(st.lists(st.text('a,;\t|"\r\n é€', max_size=5), min_size=2, max_size=2), max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([0, FILLER]),
    st.integers(1, 200),
)
def test_rows_are_the_same_however_saved_and_read(drawn, delimiter, encoding, filler, size):
    # Quoted lines with just a row's count of tabs cannot be told from rows with stray quotes.
    assume(delimiter != "\t" or not any("\t" in "".join(row) and {*"\r\n"} & {*"".join(row)} for row in drawn))
    rows = [["a", "b", "n"], *[["x", "y", "0"]] * filler, *([*row, "1"] for row in drawn)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    items = check_protocol(CsvParser, text.getvalue().encode(encoding), size)
    assert items == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@given(st.text('a1,\t"\r\n é', max_size=40), st.sampled_from(",\t"), st.sampled_from([0, FILLER]), st.integers(1, 30))
def test_bad_input_does_not_depend_on_the_cuts(text, delimiter, filler, size):
    data = (f"a{delimiter}b\n" * filler + text).encode("cp1252")
    items = check_protocol(CsvParser, data, size, limits=Limits(max_record_bytes=20))
    assert all(is_error(item) or type(item) is dict for item in items)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public files are absent")
def test_csv_spectrum():
    paths = sorted(PUBLIC.glob("*.csv"))
    assert paths
    for path in paths:
        data = path.read_bytes()
        if path.stem.endswith("_crlf") and b"\r" not in data:  # a checkout may have normalised the line ends
            data = data.replace(b"\n", b"\r\n")
        assert check_protocol(CsvParser, data, 3) == json.loads(path.with_suffix(".json").read_bytes())


@pytest.mark.parametrize("kind", [CsvParser, TsvParser])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "id,name\r1,Zoë\r2,Al",
        "id\tname\r\n1\tZoë\r\n2\tAl\r\n\x1a",
        "sep=;\nid;name\n1;Zoë\n2;Al\n",
        "\n,\nid,name\n\n1,Zoë\n,\n  \n2,Al\n,,,\n",
        "id,name,,\n1,Zoë,,\n2,Al\n",
        "id,name\n1,Zoë,\n2,Al,\n",
        ",id,name\n,1,Zoë\n,2,Al\n",
        'id, name\n1, "Zoë"\n2, Al\n',
        "Staff list\nid,name\n1,Zoë\n2,Al\n",
        "Staff, all of it;\n;\nid;name\n1;Zoë\n2;Al\n",
    ],
)
def test_tables_as_people_save_them(kind, encoding, text):
    given = encoding if encoding == "cp1252" else None
    assert check_protocol(kind, text.encode(encoding), 5, encoding=given) == PEOPLE


def test_text_stays_as_typed():
    assert parse(CsvParser, b"a,b,c,d,e\n,NA,null,007, x ") == [
        {"a": "", "b": "NA", "c": "null", "d": "007", "e": " x "}
    ]


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\n\n", b",,\n", b"a,b\n"])
def test_no_rows_no_records(data):
    assert parse(CsvParser, data) == []


def test_the_delimiter_is_the_one_that_fits_then_the_extensions():
    assert parse(CsvParser, b"a;b\n1,5;2,5\n") == [{"a": "1,5", "b": "2,5"}]
    assert parse(CsvParser, b"a,b\tc\n1,2\t3\n") == [{"a": "1", "b\tc": "2\t3"}]
    assert parse(TsvParser, b"a,b\tc\n1,2\t3\n") == [{"a,b": "1,2", "c": "3"}]
    assert parse(CsvParser, b"a:b,c\n1:2,3\n", delimiter=":") == [{"a": "1", "b,c": "2,3"}]
    assert parse(CsvParser, b"text\na;b\nc\nd\n") == [{"text": "a;b"}, {"text": "c"}, {"text": "d"}]


def test_an_unclear_header_names_skip_rows():
    data = b"words\nred,blue\nup,down\n"
    assert "skip_rows=0 or skip_rows=1" in only_error(CsvParser, data)
    assert check_protocol(CsvParser, data, 2, skip_rows=1) == [{"red": "up", "blue": "down"}]
    assert parse(TsvParser, data, skip_rows=0) == [{"words": "red,blue"}, {"words": "up,down"}]


def test_every_column_gets_a_name_of_its_own():
    [record] = parse(CsvParser, b",a,a,a_2,a\n0,1,2,3,4\n")
    assert record == {"column_1": "0", "a": "1", "a_3": "2", "a_2": "3", "a_4": "4"}


def test_a_bad_row_is_named_and_reading_goes_on():
    items = check_protocol(CsvParser, b'a,b\n"1\n",2\n3\n4,5,6\n"7"x,8\n9,0\n', 3)
    assert [item.line if is_error(item) else item["a"] for item in items] == ["1\n", 4, 5, 6, "9"]


def test_a_cut_inside_quotes_is_an_error_with_its_line():
    data = b'a,b\n1,2\n3,"four\nand more"\n'
    for cut in range(data.index(b'"') + 1, data.rindex(b'"') + 1):
        good, error = parse(CsvParser, data[:cut])
        assert good == {"a": "1", "b": "2"} and error.line == 3 and "never closed" in str(error)
    assert "never closed" in only_error(CsvParser, b'a,"b\n1,2\n')


@pytest.mark.parametrize("filler", [0, FILLER])
def test_stray_quotes_in_a_tsv_are_text(filler):
    texts = ["x"] * filler + ['"Hi" he said', '"never closed', '5"', '"open', "plain", '"last']
    data = "n\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert [item["text"] for item in check_protocol(TsvParser, data.encode(), 4)] == texts


def test_a_tsv_may_still_quote_its_newlines():
    assert parse(TsvParser, b'n\ttext\n1\t"a\n\nb ""c"""\n') == [{"n": "1", "text": 'a\n\nb "c"'}]


def test_a_tsv_may_quote_indented_code():
    code = "if x:\n\treturn\nend"
    assert check_protocol(TsvParser, f'n\ttext\n1\t"{code}"\n'.encode(), 3) == [{"n": "1", "text": code}]


@pytest.mark.parametrize("filler", [0, FILLER])
@pytest.mark.parametrize(
    ("word", "encoding"), [("“5 €”", "cp1252"), ("привет", "cp1251"), ("日本語", "shift_jis"), ("café", "mac_roman")]
)
def test_a_line_that_is_not_utf_8_is_a_bad_record_that_asks_for_the_encoding(word, encoding, filler):
    data = ("a,b\n" + "x,y\n" * filler + f"1,{word}\n2,z\n").encode(encoding)
    *_, error, last = check_protocol(CsvParser, data, 50)
    assert error.line == filler + 2 and 'encoding="cp1252"' in str(error) and last == {"a": "2", "b": "z"}
    assert parse(CsvParser, data, encoding=encoding)[-2] == {"a": "1", "b": word}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark_needs_its_encoding_and_its_byte_order(encoding):
    data = "a,b\n1,é\n".encode(encoding)
    assert "encoding=" in only_error(CsvParser, data)
    assert encoding in only_error(CsvParser, data, encoding=encoding[:6])
    assert check_protocol(CsvParser, data, 3, encoding=encoding) == [{"a": "1", "b": "é"}]


def test_types_convert_and_a_bad_value_is_named():
    data = b"n,x,ok,s\n007,1.5,false,a\n,,0,b\n1,2,TRUE,c\nten,2,1,d\n1,2,maybe,e\n"
    items = parse(CsvParser, data, types={"n": int, "x": float, "ok": bool, "s": str.upper})
    assert [list(item.values()) for item in items[:3]] == [
        *([7, 1.5, False, "A"], [None, None, False, "B"], [1, 2.0, True, "C"])
    ]
    assert "line 5: column 'n' has 'ten'" in str(items[3]) and "line 6: column 'ok' has 'maybe'" in str(items[4])


def test_columns_select_and_an_unknown_one_lists_the_rest():
    assert parse(CsvParser, b"a,b\n1,2\n", columns=("b",), types={"a": int}) == [{"b": "2"}]
    assert "['a', 'b']" in only_error(CsvParser, b"a,b\n1,2\n", columns=("c",))
    assert "['a', 'b']" in only_error(CsvParser, b"a,b\n1,2\n", types={"c": int})


@pytest.mark.parametrize(("data", "called"), [(b"<!doctype html>\n<p>", "HTML"), (b"PK\x03\x04\x14", ".xlsx")])
def test_another_kind_of_file_is_called_what_it_is(data, called):
    assert called in only_error(CsvParser, data)


@pytest.mark.parametrize("filler", [0, FILLER])
def test_a_long_field_is_read_in_linear_time(filler, field_size_limit):
    text, began = "some words\n" * 300_000, time.process_time()
    data = "a,b\n" + "x,y\n" * filler + f'1,"{text}"\n'
    assert parse(CsvParser, data.encode(), 500)[-1] == {"a": "1", "b": text}
    assert time.process_time() - began < 10 and csv.field_size_limit() >= field_size_limit


def test_an_endless_quote_is_refused_before_the_file_ends():
    parser = CsvParser("file", Options(limits=Limits(max_record_bytes=1000)))
    [error] = parser.feed(b'a,b\n1,"' + b"more\n" * 300)
    assert error.line == 2 and "max_record_bytes=" in str(error) and parser.broken


@pytest.mark.parametrize(
    "text",
    [
        "1,Zoë\n2,Al\n",
        "1;Zoë\r\n\r\n2;Al",
        "sep=|\n1|Zoë\n2|Al\n",
        '1, "Zoë"\n2, Al\n',
        '\ufeff"1"\t"Zoë"\n2\tAl\n',
    ],
)
def test_without_a_header_the_first_row_is_a_record(text):
    rows = check_protocol(CsvParser, text.encode(), 3, header=False, types={"column_1": int})
    assert rows == [{"column_1": 1, "column_2": "Zoë"}, {"column_1": 2, "column_2": "Al"}]


def test_without_a_header_no_row_or_column_is_passed_over():
    assert parse(CsvParser, b"a,,\nb,,2\n", header=False)[0] == {"column_1": "a", "column_2": "", "column_3": ""}
    assert parse(CsvParser, b"a;b\nc\nd\n", header=False) == [{"column_1": text} for text in ("a;b", "c", "d")]
    title, *rows = parse(CsvParser, b"Staff\n1,a\n2,b\n", header=False, columns=("column_2",))
    assert "skip_rows=" in str(title) and rows == [{"column_2": "a"}, {"column_2": "b"}]
    assert parse(CsvParser, b"Staff\n1,a\n", header=False, skip_rows=1) == [{"column_1": "1", "column_2": "a"}]
    assert "['column_1', 'column_2']" in only_error(CsvParser, b"1,2\n", header=False, columns=("id",))


@pytest.mark.parametrize(
    ("text", "like_data"),
    [
        ("5,0,255\n7,12,3\n", True),
        ("1,2,3\n4,5,6\n", True),
        ("0,0,0,0,0,0\n7,0,0,0,1,0\n", True),
        ("5.1,-3e-2,setosa\n4.9,NA,virginica\n", True),
        ("0,good film\n1,bad film\n", True),
        ("2024-01-01,rain\n2024-01-02,sun\n", True),
        ("Alien,1979\nHeat,1995\n", True),
        ("ham,see you\nspam,win now\nham,ok\n", True),
        ("0,1,2\n5,0,255\n", True),
        ("1,2,3,4,5\n6,7,8,9,10\n", True),
        ("bob,2000\nal,3500\n", True),
        ("a.jpg,cat\nb.jpg,dog\n", True),
        ("a dog,http://a.example/1\nthe sea,https://b.example/x\n", True),
        ("n0144,tench\nn0153,finch\n", True),
        ("Go home.,Geh heim.\nI see you!,Ich sehe dich!\n", True),
        ("id,name\n1,a\n", False),
        ("file,sha256,top10\na.jpg,9f86,yes\n", False),
        ("How old are you?,Say why.\nyoung,no idea\n", False),
        ("country,2019,2020\nPeru,5,7.5\n", False),
        ("country,1/22/20,1/23/20\nPeru,0,1\n", False),
        ("0,1,2\n5,0.5,255\n", False),
        (",0,1\n0,0.5,0.25\n", False),
        ("id,1,7\n1,5,6\n", False),
        ("leaf,400,410,420,430,440\noak,1,5,2,8,3\n", False),
        ("a,b\nx,y\na,b\nz,w\n", False),
        ("a,b\n", False),
    ],
)
def test_a_first_row_that_looks_like_data_needs_a_word(tmp_path, text, like_data):
    (path := tmp_path / "a.csv").write_text(text)
    rows = load(read(path, header=True))
    assert len(rows) == len(load(read(path, header=False))) - 1
    if like_data:
        with pytest.raises(FormatError, match=r"a\.csv, line 1: .*header=False .* header=True"):
            load(read(path))
    else:
        assert load(read(path)) == rows


def test_an_index_serves_only_the_header_that_it_was_made_with(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("a,b\nc,d\n")
    assert main(["peek", str(path), "--no-header", "-n", "1"]) == main(["index", str(path), "--no-header"]) == 0
    assert capsys.readouterr().out.startswith('{"column_1": "a", "column_2": "b"}')
    assert load(read(path, header=False, indexed=True)) == load(read(path, header=False))
    with pytest.raises(FormatError, match="without --no-header"):
        read(path, indexed=True)
    assert main(["index", str(path)]) == 0
    sidecar = tmp_path / "a.csv.aioidx"
    made = sidecar.read_bytes()
    assert b'"header": true, ' in made
    for saved in (made, made.replace(b'"header": true, ', b"")):
        sidecar.write_bytes(saved)
        assert load(read(path, indexed=True)) == [{"a": "c", "b": "d"}]
        with pytest.raises(FormatError, match="with --no-header"):
            read(path, header=False, indexed=True)


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("1.0", 1), (" -7.00 ", -7), ("3.", 3), ("1e3", 1000), ("5.000000000000000000e+00", 5)],
        *[("9007199254740993.0", 2**53 + 1), (f"{10**30 + 1}.0", 10**30 + 1)],
        *[(cell, None) for cell in ("1.5", "1.0000000000000000000000000000001", "1.23457E+17", "1e9999", "nan", "inf")],
    ],
)
def test_a_whole_number_is_an_int_however_written(cell, value, quote):
    first, item = parse(CsvParser, f"n,s\n2,a\n{quote}{cell}{quote},b\n".encode(), types={"n": int})
    assert first["n"] == 2
    assert is_error(item) if value is None else repr(item["n"]) == repr(value)


def test_no_kind_of_number_loses_its_fraction_to_int():
    assert "not a whole number" in convert({"n": Decimal("1.5")}, {"n": int})


def test_the_commands_take_a_split(tmp_path, capsys):
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"name\n{split}\n")
    assert main(["peek", str(tmp_path), "--split", "test"]) == 0
    assert capsys.readouterr().out == '{"name": "test"}\n'
    assert main(["index", str(tmp_path), "--split", "test"]) == 0
    assert [path.name for path in tmp_path.glob("*.aioidx")] == ["test.csv.aioidx"]
