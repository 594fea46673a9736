import io
import tarfile
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from webdataset.tariterators import group_by_keys, tar_file_expander

from aioloader.formats import tar
from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.tar import TarParser
from tests.formats.parsing import check_protocol, is_error, only_error, parse
from tests.shards import tar_of

PUBLIC = Path(__file__).parents[3] / "shared" / "public" / "webdataset"
DIALECTS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
END = bytes(1024)


def member(name, data=b"x", dialect=tarfile.PAX_FORMAT, **attributes):
    info = tarfile.TarInfo(name)
    for attribute, value in {"size": len(data), **attributes}.items():
        setattr(info, attribute, value)
    return info.tobuf(dialect) + data + bytes(-len(data) % 512)


def archive(*names, **attributes):
    return b"".join(member(name, name.encode(), **attributes) for name in names) + END


def patched(data, at, value):
    header = bytearray(data[:512])
    header[at : at + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[512:]


def by_webdataset(data):
    return list(group_by_keys(tar_file_expander([{"url": "file", "stream": io.BytesIO(data)}])))


def keys(items):
    return ["error" if is_error(item) else item["__key__"] for item in items]


@st.composite
def archives(draw):
    dialect, mtime = draw(st.sampled_from(DIALECTS)), draw(st.sampled_from([1, 1.5]))
    stems = st.sampled_from(["a", "b_1", "./c", "d.0/e", "é", "f/" * 70 + "g", "__meta__/h", "i/j", "__k"])
    fields = st.lists(st.sampled_from([".jpg", ".CLS", ".1.png", "", ".", ".x/y"]), unique=True, max_size=3)
    parts = []
    for stem in draw(st.lists(stems, unique=True, max_size=4)):
        for field in draw(fields):
            parts.append(member(stem + field, b"z" * draw(st.sampled_from([0, 3, 512, 700])), dialect, mtime=mtime))
        if draw(st.booleans()):
            parts.append(member("folder.d", b"", dialect, type=tarfile.DIRTYPE))
    return b"".join(parts) + END


@given(archives(), st.integers(1, 2000))
def test_samples_are_webdatasets_however_they_are_read(data, size):
    assert check_protocol(TarParser, data, size) == by_webdataset(data)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public files are absent")
@pytest.mark.parametrize("name", ["compressed.tar", "mpdata.tar"])
def test_public_archives_match_webdataset(name):
    data = (PUBLIC / name).read_bytes()
    assert check_protocol(TarParser, data, 5000) == by_webdataset(data) != []


def test_names_split_at_the_first_dot_of_the_base_name():
    assert parse(TarParser, archive("./set/22.0/1.1.png", "a.JPG")) == [
        {"__key__": "./set/22.0/1", "__url__": "file", "1.png": b"./set/22.0/1.1.png"},
        {"__key__": "a", "__url__": "file", "jpg": b"a.JPG"},
    ]


def test_hidden_files_are_ignored_even_between_one_keys_members():
    cluttered = archive("d/._a.jpg", "d/a.jpg", "d/._a.cls", "d/.DS_Store", "d/.jpg", ".jpg", "d/a.cls")
    assert parse(TarParser, cluttered) == parse(TarParser, archive("d/a.jpg", "d/a.cls"))


def test_a_cut_at_any_byte_gives_whole_samples_and_then_an_error():
    data = archive("a.jpg", "a.cls", "b" * 120 + ".jpg", "b" * 120 + ".cls")
    samples = parse(TarParser, data)
    for cut in range(len(data) - 512):
        *good, error = parse(TarParser, data[:cut])
        assert good == samples[: len(good)] and len(good) < 2
        assert is_error(error) and error.offset == cut


def test_a_wrong_checksum_names_the_offset():
    data = bytearray(archive("a.x", "b.x", "c.x"))
    data[2048] ^= 1
    items = parse(TarParser, bytes(data))
    assert keys(items) == ["a", "error"]
    assert str(items[1]).startswith("file, offset 2048:") and "checksum" in str(items[1])


def test_a_zeroed_header_is_not_the_end():
    assert "corrupt" in only_error(TarParser, member("a.x") + bytes(512) + archive("b.x"))


@pytest.mark.parametrize("size", [b"\x80" + (3).to_bytes(11), b"          3 ", b"000000000003"])
def test_every_spelling_of_a_size(size):
    assert parse(TarParser, patched(archive("a.x"), 124, size))[0]["x"] == b"a.x"


@pytest.mark.parametrize("size", [b"-0000001000\0", b"\xff" * 12, b"00000000009\0", b"0_000000001\0"])
def test_a_size_that_is_no_size_is_corruption(size):
    assert "corrupt" in only_error(TarParser, patched(archive("a.x"), 124, size))


@pytest.mark.parametrize("record", [b"0 path=a\n", b"99 path=a\n", b"x path=a\n", b"11 size=-1\n"])
def test_a_bad_pax_record_is_corruption(record):
    assert "corrupt" in only_error(TarParser, member("p", record, type=tarfile.XHDTYPE) + archive("a.x"))


def test_a_pax_size_overrides_the_headers():
    data = member("p", b"10 size=2\n", type=tarfile.XHDTYPE) + member("a.x", b"hi", size=0) + END
    assert parse(TarParser, data)[0]["x"] == b"hi"


def test_a_duplicate_field_is_an_error_of_only_its_sample():
    items = check_protocol(TarParser, archive("a.jpg", "a.JPG", "b.jpg"), 100)
    assert keys(items) == ["error", "b"] and "duplicate" in str(items[0])


def test_a_hard_link_is_an_error_and_not_half_a_sample():
    data = member("a.jpg") + member("a.cls", b"", type=tarfile.LNKTYPE, linkname="z.cls") + archive("b.jpg")
    items = check_protocol(TarParser, data, 100)
    assert keys(items) == ["error", "b"] and "--hard-dereference" in str(items[0])


@pytest.mark.parametrize("how", [{"type": tarfile.GNUTYPE_SPARSE}, {"pax_headers": {"GNU.sparse.major": "1"}}])
def test_a_sparse_member_is_refused(how):
    items = parse(TarParser, member("a.x") + member("b.x") + member("b.y", **how) + END)
    assert keys(items) == ["a", "error"] and "sparse" in str(items[1])


def test_members_that_are_not_adjacent_name_the_key():
    error = parse(TarParser, archive("a.jpg", "b.jpg", "a.cls", "b.cls"))[-1]
    assert is_error(error) and "'a'" in str(error) and "sort the archive" in str(error)


def test_a_resumed_parser_notices_keys_that_come_back_after_its_mark():
    data = archive("a.x", "b.x", "a.y", "b.y")
    items = parse(TarParser, data[1024:], mark=Mark(1024))
    assert keys(items) == ["b", "a", "error"] and items[-1].offset == 3072


def test_memory_is_level_and_the_first_keys_are_still_known(monkeypatch):
    monkeypatch.setattr(tar, "_KEYS_KEPT", 50)
    pieces = [member(f"{number}.jpg") for number in range(5000)]
    parser = TarParser("file", Options())
    tracemalloc.start()
    try:
        for piece in pieces:
            parser.feed(piece)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 100_000
    assert "not adjacent" in str(parser.feed(member("0.cls"))[-1])


def test_concatenated_archives_are_all_read_and_share_no_sample():
    data = archive("a.x", "b.x") + bytes(4096) + archive("b.y", "a.x")
    assert keys(check_protocol(TarParser, data, 300)) == ["a", "b", "b", "a"]


@pytest.mark.parametrize("size", [1, 2000])
def test_data_after_the_end_mark_is_an_error(size):
    items = check_protocol(TarParser, archive("a.x") + b"j" * size, 300)
    assert keys(items) == ["a", "error"] and "after the archive's end" in str(items[1])


def test_an_empty_archive_has_no_samples_but_an_empty_file_is_an_error():
    assert parse(TarParser, END) == []
    assert "empty" in only_error(TarParser, b"")


@pytest.mark.parametrize("padding", [0, 2000])
@pytest.mark.parametrize(
    ("head", "called"),
    [
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b'<?xml version="1.0"?><Error>', "XML"),
        (b'{"error": "denied"}', "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04", "zip"),
    ],
)
def test_another_kind_of_file_is_called_what_it_is(head, called, padding):
    assert called in only_error(TarParser, head + b" " * padding)


def test_a_huge_claim_is_refused_at_its_header():
    [error] = TarParser("file", Options()).feed(member("a.x", b"", size=1 << 40))
    assert "max_record_bytes=" in str(error)


def test_the_limit_counts_a_whole_sample_but_only_its_chosen_columns():
    data, limits = member("a.x", bytes(600)) + member("a.y", b"y" * 600) + END, Limits(max_record_bytes=1000)
    assert "max_record_bytes=" in only_error(TarParser, data, limits=limits)
    items = check_protocol(TarParser, data, 70, limits=limits, columns=("y",))
    assert items == [{"__key__": "a", "__url__": "file", "y": b"y" * 600}]


def test_a_large_member_in_small_pieces_takes_linear_time():
    data, began = member("a.x", bytes(32 << 20)) + END, time.process_time()
    assert len(parse(TarParser, data, 1024)[0]["x"]) == 32 << 20
    assert time.process_time() - began < 5


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "B.c", "a", "x", "", "l" * 120]), st.integers(0, 3000), st.integers(0, 40)),
        min_size=40,
        max_size=80,
    ),
    st.integers(0, 10**6),
    st.booleans(),
)
def test_large_pieces_give_the_same_items_and_marks(members, place, damaged):
    inner = tar_of([("inner.txt", b"a header inside a body")])
    names = [
        f"{at // 2 if odd else 0}.{field}" if odd != 1 else f"._{at}" for at, (field, _, odd) in enumerate(members)
    ]
    data = bytearray(tar_of((name, inner[:size]) for name, (_, size, _) in zip(names, members, strict=True)))
    data[place % len(data)] ^= damaged

    def parsed(step):
        parser, found = TarParser("a.tar", Options()), []
        for at in range(0, len(data), 40_000):
            for start in range(at, min(at + 40_000, len(data)), step):
                found += map(str, parser.feed(bytes(data[start : start + step])))
            found.append(parser.broken or parser.mark())
        return found + list(map(str, parser.finish()))

    assert parsed(40_000) == parsed(4000)


def pair(key, **attributes):
    return member(f"{key}.a", b"1" * 600, **attributes) + member(f"{key}.B.c", b"2", **attributes)


# Each takes the place of one of many samples that are alike.
ODDITIES = [
    *map(pair, ["k", "3", "20", "", "d/", "x.y", "x.y/z", "__m__/k", "é", "k\0", "l" * 96, "l" * 120]),
    pair("f/" * 70 + "g", dialect=tarfile.USTAR_FORMAT),
    pair("l" * 120, dialect=tarfile.GNU_FORMAT),
    pair("k", pax_headers={"comment": "c" * 600, "path": "other.a"}),
    pair("k", pax_headers={"path": "other.a"}),
    pair("k") + member("k.more"),
    pair("k") + member("k.a"),
    member("k.a"),
    member("k.B.c") + member("k.a"),
    member("k.a") + member("j.B.c"),
    member("k.a", pair("inner")) + member("k.B.c", b""),
    member("k.a", bytes(70_000)) + member("k.B.c"),
    *(member("k.a") + member("k.B.c", b"", type=kind) for kind in (b"1", b"2", b"5", b"7", b"S")),
    *(patched(pair("k"), 124, size) for size in (b"00000001128", b"       1130", b"000000001130")),
    patched(pair("k"), 257, bytes(8)),
    *(pair("k")[:at] + b"\x31" + pair("k")[at + 1 :] for at in (1, 130, 148, 154, 155, 511)),
    bytes(512),
    END,
]
BULK_OPTIONS = [
    {},
    {"columns": ("b.c",)},
    {"columns": ("b.c", "absent")},
    {"types": {"b.c": int}},
    {"limits": Limits(max_record_bytes=65_000)},
]


def check_bulk(data, **options):
    """Pieces of 4,000 bytes hold too few samples to be parsed at once."""

    def parsed(size, starts):
        parser = TarParser("file", Options(**options))
        parser.starts = starts
        items = [item for at in range(0, len(data), size) for item in parser.feed(data[at : at + size])]
        return parser.mark(), [str(item) if is_error(item) else list(item.items()) for item in items + parser.finish()]

    starts, expected_starts = [], []
    assert parsed(len(data), None) == parsed(len(data), starts) == parsed(4000, expected_starts)
    assert starts == expected_starts


@pytest.mark.parametrize("mtime", [1, 1.5])
def test_an_odd_sample_among_many_alike_is_read_as_it_is_alone(mtime):
    samples = [pair(n, mtime=mtime) for n in range(68)]
    for oddity in ODDITIES:
        for place in (1, 41, 68):
            check_bulk(b"".join([*samples[:place], oddity, *samples[place:], END]))


@given(st.sampled_from(ODDITIES), st.integers(0, 70), st.sampled_from(BULK_OPTIONS), st.integers(0, 5000))
def test_options_and_truncation_apply_to_many_alike_samples(oddity, place, options, lost):
    data = b"".join([*map(pair, range(place)), oddity, *map(pair, range(place, 70)), END])
    check_bulk(data[: len(data) - lost], **options)


@pytest.mark.parametrize("fields", [("a", "A"), ("a", "__url__"), ("a", "b/c"), ("", "a")])
def test_fields_that_are_odd_in_every_sample(fields):
    check_bulk(archive(*(f"{n}.{field}" for n in range(70) for field in fields)))


def test_which_keys_are_remembered_does_not_depend_on_the_pieces(monkeypatch):
    monkeypatch.setattr(tar, "_KEYS_KEPT", 50)
    for again in range(0, 200, 17):
        check_bulk(b"".join([*map(pair, range(225)), pair(again), END]))
