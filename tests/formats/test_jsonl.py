import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.formats.base import Limits, Options
from aioloader.formats.jsonl import JsonlParser
from tests.formats.parsing import check_protocol, is_error, only_error, parse, shown, unmarked

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(
    st.lists(values, max_size=12),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n", "\r\r\n"]),
    st.booleans(),
    st.integers(1, 60),
)
def test_records_are_the_same_however_saved_and_read(drawn, encoding, end, ended, size):
    records = [{"value": value, "text": "\u2028\u2029\x85\u0a0d😀"} for value in drawn]
    text = end.join(json.dumps(record, ensure_ascii=False) for record in records) + end * (ended and bool(records))
    assert shown(check_protocol(JsonlParser, text.encode(encoding), size, encoding=unmarked(encoding))) == shown(
        records
    )


@given(st.lists(st.sampled_from([*(bytes([byte]) for byte in b'[]{}",\r\n\xff\0'), b'{"a":1}', b" " * 99])), st.data())
def test_bad_input_does_not_depend_on_the_cuts(parts, data):
    limits = Limits(max_record_bytes=data.draw(st.sampled_from([120, 1000])))
    items = check_protocol(JsonlParser, b"".join(parts), data.draw(st.integers(1, 50)), limits=limits)
    assert all(is_error(item) or not isinstance(item, Exception) for item in items)


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize(
    "value",
    [
        *map(str, [2**64, 2**64 - 1, -(2**63) - 1, 10**40, [[2**70]]]),
        *["NaN", "-Infinity", "1e400", "-0", "-0.0", "0.00012345678901234567", '"\\ud800"', '{"a":1,"a":2}'],
    ],
)
def test_values_are_what_json_loads_gives(value, padding):
    lines = [f'{{"v":{value},"pad":"{"x" * padding}"}}', value + " " * padding]
    assert shown(parse(JsonlParser, "\n".join(lines).encode())) == shown(map(json.loads, lines))


@pytest.mark.slow
def test_text_is_read_without_orjson_and_pyarrow(tmp_path):
    (tmp_path / "a.csv").write_text("n,text\n" + "1,a\n" * 5000)
    (tmp_path / "a.jsonl").write_text('{"a":1}\n\n{"a":\n[2]\n')
    script = """if True:
        import sys
        sys.modules["orjson"] = sys.modules["pyarrow"] = None
        import aioloader
        with aioloader.Loader(aioloader.read(sys.argv[1], errors="skip")) as loader:
            assert list(loader) == [{"a": 1}, [2]] and len(loader.skipped) == 1
        assert list(aioloader.Loader(aioloader.read(sys.argv[2], types={"n": int}))) == [{"n": 1, "text": "a"}] * 5000
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.jsonl", tmp_path / "a.csv"], check=True)


def test_a_bad_line_is_named_and_reading_goes_on():
    items = check_protocol(JsonlParser, b'{"a":\n\n{"a":1}\n"\x81"\n' + b"9" * 5000 + b"\n[2]\nnull\n", 7)
    assert [f"line {item.line}" if is_error(item) else item for item in items] == [
        *["line 1", {"a": 1}, "line 4", "line 5", [2], None]
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_cut_inside_a_record_gives_those_before_it_and_an_error(encoding):
    records = [{"n": number, "text": "é"} for number in range(3)]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    between = {len(text[:at].encode(encoding)) for at in range(1, len(text) + 1) if text[at - 1] in "}\n"}
    for cut in range(3, len(text.encode(encoding))):
        items = parse(JsonlParser, text.encode(encoding)[:cut])
        assert cut in between or is_error(items.pop())
        assert items == records[: len(items)]


@pytest.mark.parametrize(
    ("text", "called"),
    [
        (json.dumps({"about": {"tags": ["x"]}, "data": [{"a": 1}] * 99}, indent=2), """jq -c '."data"[]'"""),
        ('{"rows": [\n{"a": 1}\n]}', 'its list "rows"'),
        ('{"rows": [\n{"a": 1},\n{"a": 2}]}', 'its list "rows"'),
        (json.dumps({"a": 1, "b": 2}, indent=2), "pretty-printed"),
        ("<html>\n<body>\n", "HTML"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    ],
)
def test_another_kind_of_file_gets_one_error(text, called):
    assert called in only_error(JsonlParser, text.encode())


def test_columns_select_and_types_convert():
    data = b'{"a":"1","b":"false","c":0}\n{"a":null,"b":1}\n{"b":true}\n{"a":1.5,"b":0}\n7'
    items = parse(JsonlParser, data, columns=("a", "b"), types={"a": int, "b": bool})
    assert items[:2] == [{"a": 1, "b": False}, {"a": None, "b": True}]
    assert "no column 'a'" in str(items[2]) and "has 1.5" in str(items[3]) and "not an object" in str(items[4])


def test_a_given_encoding_is_used():
    assert parse(JsonlParser, '{"a":"Ã©"}'.encode("cp1252"), encoding="cp1252") == [{"a": "Ã©"}]
    assert "encoding=" in only_error(JsonlParser, b"{}", encoding="nonsense")


@pytest.mark.parametrize("text", ['"x"\n"Köln"\n', '[\n"x",\n"Köln"\n]'])
def test_text_that_is_not_utf_8_asks_for_its_encoding(text):
    good, error = check_protocol(JsonlParser, text.encode("cp1252"), 3)
    assert good == "x" and is_error(error) and 'encoding="cp1252"' in str(error)
    assert parse(JsonlParser, text.encode("cp1252"), encoding="cp1252") == ["x", "Köln"]
    assert 'encoding="utf-16-le"' in only_error(JsonlParser, text.encode("utf-16-le"))


def test_depth_is_limited_but_brackets_in_strings_do_not_count():
    lines = ["[" * 200 + "]" * 200, json.dumps('"' + "[" * 999), "[" * 201 + "]" * 201, "[" * 10**6]
    items = parse(JsonlParser, "\n".join(lines).encode())
    assert ["max_depth=" in str(item) for item in items] == [False, False, True, True]


def test_an_endless_line_is_refused_before_it_ends():
    parser = JsonlParser("file", Options(limits=Limits(max_record_bytes=1000)))
    good, error = parser.feed(b"{}\n" + b"x" * 1001)
    assert good == {} and error.line == 2 and "max_record_bytes=" in str(error) and parser.broken


@given(st.integers(0, 7), st.integers(0, 300), st.sampled_from([str(2**64), str(-(2**63) - 1), "[" * 9 + "]" * 9, "x"]))
def test_an_odd_line_is_noticed_among_many_wherever_it_lies(indent, at, value):
    lines = [b'{"n": 1, "text": "an ordinary line of the file"}\n'] * 300
    lines.insert(at, b'%s{"n":%s}\n' % (b" " * indent, value.encode()))
    data, limits = b"".join(lines), Limits(max_depth=8)
    items = parse(JsonlParser, data, limits=limits)
    assert shown(items) == shown(parse(JsonlParser, data, 100, limits=limits))
    assert items[at] == {"n": int(value)} if value[-1].isdigit() else is_error(items[at])
