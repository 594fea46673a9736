import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FormatError, read
from aioloader.cli.main import main
from aioloader.formats import jsonl
from aioloader.formats.base import Limits, Options
from aioloader.formats.jsonl import JsonlParser
from tests.formats.parsing import check_protocol, is_error, only_error, parse, shown, unmarked
from tests.formats.test_growth import allocating_under
from tests.formats.test_jsonl import ENCODINGS
from tests.resume import check_resume
from tests.support import load

texts = st.text('[]{},:"\\\n é😀', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
spaces = st.sampled_from(["", "", " ", "\n", "\r\n\t", "\r"])
# Longer than what is held to tell the encoding and the format, so that what follows is streamed.
FILLER = [{"n": "x" * 40}] * 8


def outcomes(items):
    return ["error" if is_error(item) else item for item in items]


@given(
    st.lists(values, max_size=8),
    st.sampled_from([0, 2, "\t"]),
    st.booleans(),
    st.sampled_from(ENCODINGS),
    st.integers(1, 60),
)
def test_elements_are_the_same_however_saved_and_read(drawn, indent, filled, encoding, size):
    elements = FILLER * filled + drawn
    data = json.dumps(elements, indent=indent, ensure_ascii=False).encode(encoding)
    assert shown(check_protocol(JsonlParser, data, size, encoding=unmarked(encoding))) == shown(elements)


@given(st.lists(st.dictionaries(texts, values, max_size=2), max_size=6), st.integers(1, 60), st.data())
def test_space_may_stand_anywhere(records, size, data):
    tokens = json.JSONEncoder(indent=0).iterencode(records)
    text = "".join(data.draw(spaces) + token.replace("\n", "") for token in tokens) + data.draw(spaces)
    assert shown(check_protocol(JsonlParser, text.encode(), size)) == shown(records)


@given(
    st.lists(st.sampled_from([*'[]{},,"\\\n 1é', '{"a":1}', '"b"', "[2]", " " * 70]), max_size=12),
    st.booleans(),
    st.sampled_from([60, 1000]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    st.integers(1, 30),
)
def test_there_is_an_error_just_when_json_loads_has_one(parts, filled, limit, encoding, size):
    text = "[\n" + "".join(f"{json.dumps(each)},\n" for each in FILLER * filled) + "".join(parts) + "]"
    items = check_protocol(JsonlParser, text.encode(encoding), size, limits=Limits(max_record_bytes=limit))
    try:
        expected = json.loads(text)
    except ValueError:
        assert any(map(is_error, items))
    else:
        assert items == expected or (limit == 60 and "max_record_bytes=" in str(items[-1]))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_any_truncation_gives_the_elements_before_it_and_an_error(indent, encoding):
    elements = [{"a": [1, "]"]}, {"b": 'é"'}, {"c": 123}]
    data = json.dumps(elements, indent=indent, ensure_ascii=False).encode(encoding)
    for cut in range(4, len(data)):
        *items, error = parse(JsonlParser, data[:cut])
        assert is_error(error) and items == elements[: len(items)]
    assert "truncated" in str(error)
    assert outcomes(parse(JsonlParser, b"[\n12,{}")) == [12, {}, "error"]
    assert outcomes(parse(JsonlParser, b"[\n12,34")) == [12, "error"]


def test_values_are_what_json_loads_gives():
    text = f'[\n{2**64}, {{"a":{-(2**63) - 1},"a":NaN}}, 1e400, -0.0, "\\ud800", [{10**40}]]'
    assert shown(parse(JsonlParser, text.encode())) == shown(json.loads(text))


def test_a_bad_element_is_named_and_reading_goes_on():
    data = b'[\n1,\n  {"a": oops},\n"two\nlines", ,{"b": "a "quoted" word"}, 2,\n]'
    items = check_protocol(JsonlParser, data, 3)
    assert outcomes(items) == [1, "error", "error", "error", "error", 2, "error"]
    assert (items[1].line, items[1].offset) == (3, data.index(b'{"a"')) and "oops" in str(items[1])
    assert "comma" in str(items[-1])


@pytest.mark.parametrize("bad", ['{"a": 1, 2], "x", [3}', '{"a": 5"}, {"a": 6"}', '{"a": 1}}', '{"a": [1}'])
def test_nothing_is_delivered_once_the_elements_cannot_be_told_apart(bad):
    assert outcomes(parse(JsonlParser, f"[\n1, {bad}, 4]".encode())) == [1, "error"]


@pytest.mark.parametrize("rest", ["x", "]", "\n[\n2]", ",2"])
def test_data_after_the_array_is_an_error(rest):
    first, error = check_protocol(JsonlParser, f"[\n1]{rest}".encode(), 2)
    assert first == 1 and "after the end" in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[{"a": 1}]\n[{"a": 2}]\n', [[{"a": 1}], [{"a": 2}]]),
        ("[]\n\n[]", [[], []]),
        ("[1, 2]\n", [[1, 2]]),
        ("[1, 2,\n[3]\n[4]\n", ["error", [3], [4]]),
        ('[{"a": "cut\n[3]\n', ["error", [3]]),
        ('[INFO] began\n[INFO] ended\n{"a": 1}\n', ["error", "error", {"a": 1}]),
        ('[{"a": 1}]\n', [{"a": 1}]),
        ("[[1],\n[2]\n]", [[1], [2]]),
        (" [ ] \n", []),
    ],
)
def test_the_content_tells_lines_from_one_array(text, expected):
    assert outcomes(check_protocol(JsonlParser, text.encode(), 2)) == expected


@pytest.mark.parametrize("values", [["x", "y"], [1], [[1, 2], [3]], [{"a": 1}, None]])
def test_a_json_array_gives_its_elements_with_or_without_indent(tmp_path, values):
    for indent in (None, 0):
        (tmp_path / "a.json").write_text(json.dumps(values, indent=indent))
        assert load(read(tmp_path / "a.json")) == values
    (tmp_path / "a.jsonl").write_text(json.dumps(values))
    assert load(read(tmp_path / "a.jsonl")) == [values]


def test_skip_rows_says_that_each_line_is_a_record():
    assert parse(JsonlParser, b'[{"a": 1}]', skip_rows=0) == [[{"a": 1}]]
    assert "leave out skip_rows=" in only_error(JsonlParser, b'Title\n[\n{"a": 1}\n]', skip_rows=1)


def test_half_a_letter_is_not_a_bracket_or_an_escape():
    elements = [*FILLER, {"a": "表"}, {"a": "ソ"}, {"a": "ゾマ"}]
    data = json.dumps(elements, indent=0, ensure_ascii=False).encode("shift_jis")
    assert check_protocol(JsonlParser, data, 3, encoding="shift_jis") == elements


def test_columns_types_and_limits_apply_to_each_element():
    data = b'[{"a": "1", "b": 0}, {"b": 0}, 7, {"a": [[1]]}, {"a": "2"}, {"a": "%s"}, {"a": 3}]' % (b"x" * 99)
    limits = Limits(max_record_bytes=50, max_depth=2)
    items = parse(JsonlParser, b"[\n" + data[1:], columns=("a",), types={"a": int}, limits=limits)
    assert [items[0], items[4]] == [{"a": 1}, {"a": 2}]
    words = ["no column 'a'", "element is not an object", "max_depth=", "max_record_bytes="]
    assert all(word in str(error) for word, error in zip(words, filter(is_error, items), strict=True))


def test_an_array_on_one_line_streams_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(jsonl, "_LONGEST_LINE_IN_JSON", 1 << 16)
    parser, piece = JsonlParser("a.json", Options()), b'{"text": "%s"}, ' % (b"x" * 2000) * 32
    with allocating_under(2 << 20):
        count = sum(len(parser.feed(each)) for each in [b"[", *[piece] * 300, b"{}]"])
    assert count + len(parser.finish()) == 32 * 300 + 1 and not parser.broken


def number(record):
    return record["n"]


@pytest.mark.parametrize("how", ["plain", "gzip", "indexed"])
def test_an_array_is_sharded_and_resumed(tmp_path, how):
    data = json.dumps([{"n": n, "text": "x" * 9000} for n in range(60)], indent=2).encode()
    (path := tmp_path / "a.json").write_bytes(gzip.compress(data) if how == "gzip" else data)
    assert how != "indexed" or main(["index", str(path)]) == 0
    records = read(path, indexed=how == "indexed")
    assert check_resume(lambda _: records.map(number), cuts=[1, 45, 59], epochs=1) == list(range(60))
    for lanes in (None, 2):
        ranks = [load(records.shard(rank=n, world_size=2, even=None, lanes=lanes).map(number)) for n in range(2)]
        assert all(ranks) and sorted(ranks[0] + ranks[1]) == list(range(60))


def test_a_truncated_array_raises_and_gets_no_index(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"n": 0}, {"n": 1}')
    with pytest.raises(FormatError, match="never ends"):
        load(read(path))
    assert main(["index", str(path)]) != 0
