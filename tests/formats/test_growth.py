"""Work and memory grow with the input, and no faster. The tests count steps and bytes, never time."""

import csv
import fnmatch
import io
import tarfile
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FormatError, files, read
from aioloader.formats import tar
from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.csv import CsvParser, TsvParser
from aioloader.formats.parquet import ParquetReader
from aioloader.formats.reader import BlockCache
from aioloader.storage.listing import expand, matches
from tests.formats.parsing import check_protocol, in_memory, is_error, parse
from tests.resume import check_resume
from tests.support import load

MIB = 1 << 20


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


class Name(str):
    """Counts how often any is compared."""

    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Name.comparisons += 1
        return str.__eq__(self, other)


def counted_names(count):
    Name.comparisons = 0
    return tuple(Name(f"c{number}") for number in range(count))


# Patterns


@pytest.mark.parametrize(
    "braces",
    [
        "{0..3999}/{0..3999}",
        "{a,b}" * 40,
        "{x,{0..8999999}}{a,b}",
        "{{0..8999999},{0..8999999}}",
        "{1.." + "9" * 40 + "}",
    ],
)
def test_too_many_names_are_refused_before_any_is_made(tmp_path, braces):
    with pytest.raises(ValueError, match="more than 10,000,000 names"), allocating_under(MIB):
        expand(braces)
    with pytest.raises(ValueError, match="more than 10,000,000 names"):
        files(f"{tmp_path}/{braces}")


def test_nested_braces_name_each_choice_once(tmp_path):
    for name in ("val", "train-0", "train-1", "train-2"):
        (tmp_path / f"{name}.jsonl").write_text(f'"{name}"\n')
    assert load(read(f"{tmp_path}/{{val,train-{{0..2}}}}.jsonl")) == ["train-0", "train-1", "train-2", "val"]
    assert expand("{a," * 50 + "b" + "}" * 50) == ["a"] * 50 + ["b"]
    with pytest.raises(ValueError, match="nests braces"):
        expand("{a," * 2000 + "b" + "}" * 2000)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{0..99999999999..50000000000}", ["0", "50000000000"]),
        ("{7..7}" * 2000, ["7" * 2000]),
        ("{,x}{a..b}", ["{a..b}", "x{a..b}"]),
        ("{a,{b,c}", ["{a,b", "{a,c"]),
        ("{x{1,2}}}", ["{x1}}", "{x2}}"]),
        ('?q={"a":1,"b":{"c":2}}', ['?q={"a":1,"b":{"c":2}}']),
    ],
    ids=range(6),
)
def test_braces_that_stand_for_few_names(pattern, names):
    assert expand(pattern) == names


def test_each_step_of_a_glob_meets_each_folder_at_most_once(monkeypatch):
    calls, match = [], fnmatch.fnmatchcase
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *pair: calls.append(pair) or match(*pair))
    assert not matches([*["**", "a"] * 6, "b"], ["a"] * 18)
    assert len(calls) <= 7 * 18


# Text and tar


@pytest.mark.parametrize("cell", ["1", '"1"'])
def test_a_wide_csv_never_searches_its_names(cell):
    names = counted_names(500)
    data = (",".join(names) + "\n" + (",".join([cell] * 500) + "\n") * 2).encode()
    rows = parse(CsvParser, data, columns=names[::-1], types=dict.fromkeys(names, int))
    assert Name.comparisons < 20 * 500
    assert rows == [dict.fromkeys(names, 1)] * 2


@pytest.mark.parametrize("count", [1, 4])
def test_very_wide_rows_are_the_same_alone_and_together(count):
    names = [f"c{number}" for number in range(2500)]
    data = "\n".join([",".join(names), *[",".join(map(str, range(2500)))] * count, ""]).encode()
    rows = check_protocol(CsvParser, data, 5000, types=dict.fromkeys(names, int))
    assert rows == [dict(zip(names, range(2500), strict=True))] * count


def test_short_rows_under_a_wide_header_cost_what_they_hold():
    context = {"encoding": None, "delimiter": ",", "spaced": False, "names": [f"c{n}" for n in range(20_000)]}
    with allocating_under(8 * MIB):
        items = parse(CsvParser, b"1,2\n" * 2000, mark=Mark(0, 1, context))
    assert len(items) == 2000 and all(map(is_error, items))


def test_stray_quotes_that_never_close_are_followed_only_a_few_lines(monkeypatch):
    taken, reader = [], csv.reader
    monkeypatch.setattr(csv, "reader", lambda lines, **how: reader((taken.append(0) or x for x in lines), **how))
    assert parse(TsvParser, b"size\tsaid\n" + b'5"\t"hi\n' * 1000) == [{"size": '5"', "said": '"hi'}] * 1000
    assert len(taken) < 30 * 1000


@given(st.integers(0, 45), st.integers(0, 45), st.integers(1, 300))
def test_a_long_quoted_field_after_a_stray_quote_is_one_row(plain, lines, size):
    field = "line\n" * lines + "end"
    data = 'a\tb\n1\t"stray" quote\n' + "2\tplain\n" * plain + f'3\t"{field}"\n4\tlast\n'
    rows = check_protocol(TsvParser, data.encode(), size, delimiter="\t", skip_rows=0)
    assert [row["b"] for row in rows] == ['"stray" quote', *["plain"] * plain, field, "last"]


def archive(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as file:
        for name in members:
            (info := tarfile.TarInfo(name)).size = 10
            file.addfile(info, io.BytesIO(bytes(10)))
    return buffer.getvalue()


def test_a_tar_member_is_not_compared_with_every_column():
    names = counted_names(300)
    [sample] = parse(tar.TarParser, archive(f"key.{name}" for name in names), columns=names)
    assert len(sample) == 302 and Name.comparisons < 5 * 300


# Parquet


def repeated(value, count, before=0):
    """`before` short values, and then `value` again and again."""
    return pa.DictionaryArray.from_arrays(pa.array([0] * before + [1] * count, pa.int32()), pa.array(["a", value]))


def lists(values, lengths):
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), values)


def written(column, **how):
    pq.write_table(pa.table({"a": column}), buffer := io.BytesIO(), **{"store_schema": False, **how})
    return buffer.getvalue()


def opened(data, **options):
    return ParquetReader(in_memory(data), Options(**options))


LONG = "x" * (MIB // 8)
NOISE = np.random.default_rng(0).bytes(MIB // 8).hex()[: len(LONG)]
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
EXPANDING = {
    "dictionary": lambda: written(repeated(LONG, 400), compression="zstd"),
    "dictionary, after short values": lambda: written(repeated(LONG, 400, before=5000), compression="zstd"),
    "dictionary that does not compress": lambda: written(repeated(NOISE, 200)),
    "dictionary in a struct": lambda: written(pa.StructArray.from_arrays([repeated(LONG, 400)], ["b"])),
    "dictionary in lists": lambda: written(lists(repeated(LONG, 400), [0] * 5000 + [2] * 200)),
    "dictionary of one width": lambda: written(pa.array([LONG.encode()] * 200, pa.binary(len(LONG)))),
    "deltas": lambda: written(pa.array(["a"] * 4096 + [LONG] * 200), **DELTA),
    "runs": lambda: written(lists(pa.array(np.zeros(3_000_000, np.int64)), [10_000] * 300)),
    "runs, after empty lists": lambda: written(lists(pa.array(np.zeros(3_000_000)), [0] * 30_000 + [10_000] * 300)),
}


@pytest.mark.parametrize("kind", EXPANDING)
def test_a_small_parquet_file_that_expands_is_decoded_in_small_batches(kind):
    data = EXPANDING[kind]()
    batches = list(opened(data).batches(0))
    assert max(batch.nbytes for batch in batches) < 17 * MIB < sum(batch.nbytes for batch in batches)
    assert len(batches) < 100
    assert pa.concat_tables(map(pa.table, batches)).equals(pq.ParquetFile(io.BytesIO(data)).read(use_threads=False))


@pytest.mark.parametrize("checksums", [False, True])
def test_values_that_are_few_or_all_different_are_decoded_once_in_whole_batches(monkeypatch, checksums):
    table = pa.table({"id": [f"{n:060}" for n in range(9000)], "label": ["cat", "dog", "bird"] * 3000})
    pq.write_table(table, buffer := io.BytesIO(), write_page_checksum=checksums)
    file = opened(buffer.getvalue())
    monkeypatch.delattr(pq, "ParquetReader")
    monkeypatch.delattr(ParquetReader, "_gathered")
    assert [len(batch) for batch in file.batches(0)] == [1024] * 8 + [808]


def test_a_column_that_stays_a_dictionary_becomes_few_values_at_a_time():
    batches = list(opened(written(repeated(LONG, 400), store_schema=True)).batches(0))
    assert sum(map(len, batches)) == 400 and max(map(len, batches)) * len(LONG) <= 16 * MIB


@pytest.mark.parametrize("values", [repeated(LONG, 100, before=1), pa.array(np.zeros(200_000))], ids=["text", "runs"])
def test_a_row_that_expands_past_max_record_bytes_is_refused(values):
    data = written(lists(values, [len(values)]))
    with pytest.raises(FormatError, match="rows over max_record_bytes=1,048,576"):
        next(opened(data, limits=Limits(max_record_bytes=MIB)).batches(0))
    assert len(next(opened(data, limits=Limits(max_record_bytes=16 * MIB)).batches(0))) == 1


def test_one_long_value_among_short_ones_is_not_refused():
    file = opened(written(lists(repeated(LONG, 1, before=100), [101])), limits=Limits(max_record_bytes=MIB))
    assert list(file.records(next(file.batches(0)), 0)) == [{"a": ["a"] * 100 + [LONG]}]


KINDS = {
    "categories": lambda texts: texts.dictionary_encode(),
    "lists of categories": lambda texts: lists(texts.dictionary_encode(), [0, 2] * (len(texts) // 2)),
    "categories in structs": lambda texts: pa.StructArray.from_arrays([texts.dictionary_encode()], ["b"]),
    "large strings": lambda texts: texts.cast(pa.large_string()),
    "maps": lambda texts: pa.MapArray.from_arrays(list(range(len(texts) + 1)), texts.fill_null(""), texts),
    "tensors": lambda texts: pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((len(texts), 2, 3))),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", [NOISE, LONG], ids=["joined batches", "measured dictionaries"])
def test_the_rows_are_pyarrows_however_they_are_decoded(kind, fill):
    texts = pa.array([None if n % 50 == 7 else f"{n % 400}{fill[n % 400 * 300 :][:1000]}" for n in range(1200)])
    table = pa.table({"a": KINDS[kind](texts), "text": texts})
    pq.write_table(table, buffer := io.BytesIO(), dictionary_pagesize_limit=200_000, write_batch_size=100)
    file = opened(buffer.getvalue())
    rows = [row for batch in file.batches(0) for row in file.records(batch, 0)]
    assert [row | {"a": row["a"].ravel().tolist()} if kind == "tensors" else row for row in rows] == table.to_pylist()


def test_a_row_group_is_held_whole_only_within_its_room_or_max_ratio():
    data = written(repeated(LONG, 600), compression="zstd")
    with pytest.raises(FormatError, match="max_ratio=10,000"):
        opened(data).record(599, None, BlockCache(16 * MIB))
    assert opened(data).record(599, None, BlockCache(100 * MIB)) == {"a": LONG}
    assert opened(data, limits=Limits(max_ratio=10**7)).record(599, None, BlockCache(16 * MIB)) == {"a": LONG}


@pytest.mark.parametrize(("indexed", "store_schema"), [(True, False), (False, False), (False, True)])
def test_a_tiny_file_that_expands_to_gigabytes_is_refused(tmp_path, indexed, store_schema):
    data = written(repeated("x" * MIB, 4000), compression="zstd", write_statistics=False, store_schema=store_schema)
    assert len(data) < 1000
    (tmp_path / "a.parquet").write_bytes(data)
    with pytest.raises(FormatError, match="expands by more than max_ratio=10,000"):
        load(read(tmp_path, indexed=indexed).map(len), memory="32MiB")


def test_one_row_that_expands_among_many_is_refused_before_it_is_decoded():
    data = written(
        lists(repeated("x" * MIB, 100_000), [100_000, *[0] * 1000]), compression="zstd", write_statistics=False
    )
    with pytest.raises(FormatError, match="max_ratio=10,000"):
        next(opened(data).batches(0))


def test_rows_that_are_decoded_a_few_at_a_time_resume(tmp_path):
    texts = pa.array([f"{number:04}" + "x" * (number * 7919 % 500) for number in range(1500)])
    (tmp_path / "a.parquet").write_bytes(written(texts, **DELTA))
    assert [row["a"] for row in load(read(tmp_path))] == texts.to_pylist()
    check_resume(lambda _: read(tmp_path).batch(350, collate=lambda rows: [row["a"][:4] for row in rows]), epochs=1)


@pytest.mark.parametrize("local", [False, True])
def test_a_large_row_group_is_never_held_whole(local):
    texts = [np.random.default_rng(n).bytes(500).hex() for n in range(8000)]
    pq.write_table(
        table := pa.table({"n": range(8000), "a": texts}),
        buffer := io.BytesIO(),
        write_batch_size=50,
        data_page_size=1 << 16,
        dictionary_pagesize_limit=1 << 16,
    )
    file, sizes = in_memory(data := buffer.getvalue()), []
    file.path, file.range = "a" * local, lambda start, stop: sizes.append(stop - start) or data[start:stop]
    reader = ParquetReader(file, Options())
    reader.step = 1 << 16
    assert [row for run in reader.scan(None) for row in run.items] == table.to_pylist()
    assert max(sizes) <= MIB and sum(sizes) < 1.2 * len(data) and (local or len(sizes) < 15)


def test_a_count_that_is_zeroed_in_a_parquet_footer_is_an_error():
    data, count = written(pa.array(["a"] * 74), row_group_size=37), bytes([0x16, 2 * 37])
    places = [
        at for at in range(len(data) - int.from_bytes(data[-8:-4], "little"), len(data)) if data.startswith(count, at)
    ]
    assert len(places) >= 4
    for damaged in [*(data[: at + 1] + b"\0" + data[at + 2 :] for at in places), data.replace(count, b"\x16\0")]:
        try:
            assert opened(damaged).index() == range(74)  # It was another number.
        except FormatError as error:
            assert "footer" in str(error)


def test_columns_choose_their_own_leaves():
    table = pa.table({"a": [{"b": 1, "c": [2]}], "ab": [3], "d.e": [[4]]})
    pq.write_table(table, buffer := io.BytesIO())
    for name, leaves in {"a": 2, "ab": 1, "d.e": 1}.items():
        file = opened(buffer.getvalue(), columns=(name,))
        assert len(file._chunks(0)) == leaves
        assert list(file.records(next(file.batches(0)), 0)) == table.select([name]).to_pylist()
