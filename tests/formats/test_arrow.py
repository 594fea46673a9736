import contextlib
import decimal
import io
import json
import struct
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FetchError, FormatError, Loader, read
from aioloader.cli.main import main
from aioloader.formats import arrow as arrow_dictionaries
from aioloader.formats.arrow import ArrowReader
from aioloader.formats.base import Options
from aioloader.formats.reader import BlockCache
from tests.cases import slow_but
from tests.resume import check_resume
from tests.shards import Files
from tests.support import load, run_script, until_error

TABLE = pa.table({"n": range(50), "text": [f"row {n}" for n in range(50)], "ids": [[n] * (n % 3) for n in range(50)]})
CODED = TABLE.append_column("kind", pa.array(["ab"[n % 2] for n in range(50)]).dictionary_encode())
KINDS = {
    "stream": (pa.ipc.new_stream, TABLE, {}),
    "old stream": (pa.ipc.new_stream, TABLE, {"use_legacy_format": True}),
    "coded stream": (pa.ipc.new_stream, CODED, {"compression": "zstd"}),
    "file": (pa.ipc.new_file, TABLE, {}),
    "coded file": (pa.ipc.new_file, CODED, {"compression": "lz4"}),
}


def written(kind, table=None, rows=7):
    new, usual, options = KINDS[kind]
    table, file = usual if table is None else table, io.BytesIO()
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return file.getvalue()


@pytest.fixture(params=KINDS)
def arrow(request, tmp_path):
    (tmp_path / "a.arrow").write_bytes(written(request.param))
    return tmp_path / "a.arrow", KINDS[request.param][1].to_pylist()


@pytest.mark.parametrize("indexed", [False, True])
def test_rows_are_pyarrows_on_a_disk_and_over_http(arrow, indexed, server):
    path, rows = arrow
    server.answer = Files(path.parent)
    assert load(read(path, indexed=indexed)) == load(read(f"{server.url}/a.arrow", indexed=indexed)) == rows
    assert load(read(path, indexed=indexed, columns=["n"], types={"n": str})) == [{"n": str(n)} for n in range(50)]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("arrow", slow_but(KINDS, "coded stream", "file"), indirect=True)
def test_it_is_resumed_and_cut_for_lanes(arrow, indexed, caplog):
    path, rows = arrow
    assert check_resume(lambda _: read(path, indexed=indexed), cuts=[3, 7, 30], epochs=1) == rows
    lanes = read(path, indexed=indexed).shard(lanes=4, even=None)
    assert sorted(check_resume(lambda _: lanes, cuts=[9], epochs=1), key=lambda row: row["n"]) == rows
    assert "cannot be cut" not in caplog.text


def test_the_commands_take_it(arrow, capsys):
    assert main(["peek", str(arrow[0]), "-n", "1"]) == main(["index", str(arrow[0])]) == 0
    first, indexed = capsys.readouterr().out.splitlines()
    assert json.loads(first) == arrow[1][0] and "50 records" in indexed


def test_feather_files_of_pyarrow_and_polars(tmp_path):
    feather.write_feather(CODED, tmp_path / "a.feather")
    code = """
        import polars
        polars.read_ipc("a.feather").write_ipc("b.arrow")
        polars.read_ipc("a.feather").drop("kind").write_ipc("c.arrow")
    """
    assert run_script(tmp_path, code).returncode == 0
    for indexed in (False, True):
        assert load(read(tmp_path, indexed=indexed)) == CODED.to_pylist() * 2 + TABLE.to_pylist()


def test_a_stream_that_is_cut_anywhere_is_noticed(tmp_path):
    data = written("stream", rows=25)
    for end in [*range(0, len(data), 97), len(data) - 8]:
        (tmp_path / "a.arrow").write_bytes(data[:end])
        found, error = until_error(Loader(read(tmp_path)))
        assert isinstance(error, FormatError) and found == TABLE.to_pylist()[: len(found)]
    assert len(found) == 50


def test_two_streams_in_one_file_are_not_taken_for_one(tmp_path):
    (tmp_path / "a.arrow").write_bytes(written("stream") * 2)
    with pytest.raises(FormatError, match="data after the stream's end mark"):
        load(read(tmp_path))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_batch_that_claims_more_than_it_holds_is_refused(tmp_path, indexed):
    table = pa.table({"n": np.zeros(12_345, np.int64)})
    claim = written("coded stream", table, 12_345).replace(struct.pack("<q", 8 * 12_345), struct.pack("<q", 2**40))
    nulls = written("stream", pa.table({"n": pa.nulls(10**9)}), 10**9)
    for data in (claim, nulls):
        (tmp_path / "a.arrow").write_bytes(data)
        with pytest.raises(FormatError, match="max_ratio"):
            load(read(tmp_path, indexed=indexed))


class InMemory:
    location = name = "a.arrow"
    path = None

    def __init__(self, data):
        self.data = data

    def size(self):
        return len(self.data)

    def range(self, start, stop):
        return self.data[start:stop]

    def pieces(self, start=0, stop=None):
        yield from (self.data[at : at + 100] for at in range(start, len(self.data), 100))


FILES = [written(kind, rows=25) for kind in KINDS]


@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0), st.binary(min_size=1, max_size=4)), max_size=3))
def test_damage_gives_rows_or_a_format_error(data, changes):
    damaged = bytearray(data)
    for at, new in changes:
        damaged[at % len(data) : at % len(data) + len(new)] = new
    try:
        reader = ArrowReader(InMemory(bytes(damaged)), Options())
        items = [item for run in reader.scan(None) for item in run.items]
        if index := reader.index():
            items.append(reader.record(0, index, BlockCache(0)))
    except FormatError:
        assert changes
    else:
        assert all(isinstance(item, dict | FormatError) for item in items) and (changes or len(items) == 51)


def counted(data, indexed):
    file = InMemory(bytes(data))
    file.path = file.name
    reader = ArrowReader(file, Options())
    if not indexed:
        return [item for run in reader.scan(None) for item in run.items]
    with mock.patch("aioloader.formats.arrow.READ_COST", 0):  # Even in a small batch, a row is read by itself.
        return [reader.record(number, reader.index(), BlockCache(0)) for number in range(len(reader.index()))]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("kind", ["stream", "file"])
def test_no_byte_that_is_zeroed_loses_rows_without_an_error(kind, indexed):
    data = written(kind, TABLE.select(["n"])[1:5], rows=2)
    for at in filter(data.__getitem__, range(len(data))):
        with contextlib.suppress(FormatError):
            items = counted(data[:at] + b"\0" + data[at + 1 :], indexed)
            assert len(items) == 4 or FormatError in map(type, items)


def test_an_indexed_file_that_is_cut_short_as_it_is_read_is_an_error(tmp_path):
    (path := tmp_path / "a.arrow").write_bytes(written("stream", pa.table({"text": ["x" * 5000] * 2000}), 1000))
    with Loader(read(path, indexed=True).shuffle(), prefetch=0, memory="1MiB") as loader:
        rows = iter(loader)
        next(rows)
        path.write_bytes(b"")
        found, error = until_error(rows)
    assert isinstance(error, FetchError) and "changed" in str(error) and all(len(row["text"]) == 5000 for row in found)


LEAVES = [
    (pa.null(), st.none()),
    (pa.bool_(), st.booleans()),
    (pa.int16(), st.integers(-9, 9)),
    (pa.date32(), st.dates()),
    (pa.decimal128(3), st.integers(0, 99).map(decimal.Decimal)),
    (pa.binary(2), st.binary(min_size=2, max_size=2)),
    (pa.large_binary(), st.binary()),
    (pa.string(), st.text()),
    (pa.string_view(), st.text().map(lambda text: text * 7)),
]


def around(typed):
    kind, values = typed[0], st.none() | typed[1]
    return st.sampled_from(
        [
            *((make(kind), st.lists(values, max_size=3)) for make in (pa.list_, pa.large_list, pa.list_view)),
            (pa.list_(kind, 2), st.lists(values, min_size=2, max_size=2)),
            (pa.struct({"a": kind, "b": pa.int8()}), st.fixed_dictionaries({"a": values, "b": st.just(1)})),
            (pa.map_(pa.string(), kind), st.lists(st.tuples(st.just("key"), values), max_size=1)),
        ]
    )


@given(st.recursive(st.sampled_from(LEAVES), lambda inner: inner.flatmap(around), max_leaves=3), st.data())
def test_a_row_that_is_read_by_itself_is_pyarrows(typed, data):
    column = pa.array(data.draw(st.lists(st.none() | typed[1], min_size=1, max_size=12)), typed[0])
    table = pa.table({"a": column, "n": range(len(column)), "b": column})
    stream = written("stream", table, 20)
    assert counted(stream, indexed=True) == counted(stream, indexed=False) == table.to_pylist()


def test_a_shuffle_of_more_than_the_cache_holds_reads_only_its_rows():
    file, sizes = InMemory(data := written("stream", pa.table({"text": ["x" * 1000] * 8000}), 2000)), []
    file.path, file.range = "a", lambda start, stop: sizes.append(stop - start) or data[start:stop]
    reader = ArrowReader(file, Options())
    index, cache = reader.index(), BlockCache(1 << 20)
    assert [len(reader.record(n * 2001 % 8000, index, cache)["text"]) for n in range(20)] == [1000] * 20
    assert sum(sizes) < 100_000


def with_dictionaries(count, adds):
    """The words of each batch are new. Its second column has a dictionary of its own in any case."""
    words, file = [f"word {n}" * 5 for n in range(3 * count)], io.BytesIO()
    coded = pa.dictionary(pa.int32(), pa.string())
    schema = pa.schema({"word": coded, "other": pa.list_(coded)} if adds != "all" else {"word": coded})
    with pa.ipc.new_stream(file, schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)) as writer:
        for at in range(0, len(words), 3):
            first = 0 if adds else at
            own = pa.DictionaryArray.from_arrays(np.arange(at, at + 3, dtype="i4") - first, words[first : at + 3])
            other = pa.ListArray.from_arrays([0, 1, 1, 1], pa.array([str(at)]).dictionary_encode())
            writer.write_batch(pa.record_batch([own, other][: len(schema)], schema=schema))
    return file.getvalue()


@pytest.mark.parametrize("adds", slow_but([None, "one", "all"], "one"))
def test_dictionaries_that_change_with_each_batch(tmp_path, adds, monkeypatch):
    (tmp_path / "a.arrow").write_bytes(data := with_dictionaries(40, adds))
    rows, sizes, take = pa.ipc.open_stream(data).read_all().to_pylist(), [], arrow_dictionaries._Queue.read
    for indexed in (False, True):
        assert check_resume(lambda _: read(tmp_path, indexed=indexed), cuts=[4, 100], epochs=1) == rows  # noqa: B023
    for arranged in (read(tmp_path, indexed=True).shuffle(), read(tmp_path).shard(lanes=3, even=None)):
        assert sorted(load(arranged), key=str) == sorted(rows, key=str)
    monkeypatch.setattr(arrow_dictionaries._Queue, "read", lambda self, size: sizes.append(size) or take(self, size))
    assert load(read(tmp_path)) == rows and sum(sizes) <= len(data)
    (tmp_path / "a.arrow").write_bytes(data[:-20])
    assert until_error(Loader(read(tmp_path)))[0] == rows[:-3]


WORD, COPIES = "x" * 100_000, 50_000
SHARING = {
    "dictionary": lambda: pa.DictionaryArray.from_arrays(np.zeros(COPIES, np.int8), [WORD]),
    "runs": lambda: pa.RunEndEncodedArray.from_arrays([COPIES], [WORD]),
    "list views": lambda: pa.ListViewArray.from_arrays([0] * COPIES, [1] * COPIES, [WORD]),
    "string views": lambda: pa.Array.from_buffers(
        pa.string_view(),
        COPIES,
        [None, pa.py_buffer(struct.pack("<i4sii", len(WORD), b"xxxx", 0, 0) * COPIES), pa.py_buffer(WORD.encode())],
    ),
    "union": lambda: pa.UnionArray.from_dense(
        pa.array(np.zeros(COPIES, np.int8)), pa.array(np.zeros(COPIES, np.int32)), [pa.array([WORD])]
    ),
}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("kind", slow_but(SHARING, "dictionary", "runs"))
def test_values_that_share_their_bytes_count_in_full(tmp_path, kind, indexed):
    def write(column):
        (tmp_path / "a.arrow").write_bytes(written("stream", pa.table({"a": column}), COPIES))

    values = SHARING[kind]()
    write(pa.ListArray.from_arrays([0, COPIES, *[COPIES] * 9], values))
    with pytest.raises(FormatError, match="rows over max_record_bytes"):
        load(read(tmp_path, indexed=indexed))
    write(values)
    assert load(read(tmp_path, indexed=indexed, max_ratio=10**6).take(2)) == [{"a": values[0].as_py()}] * 2
    with pytest.raises(FormatError, match="max_ratio=1,000"):
        load(read(tmp_path, indexed=indexed, max_ratio=1000))


SHAPED = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
LISTS = pa.table(
    {
        "fixed": pa.array(SHAPED.reshape(4, 6).tolist(), pa.list_(pa.float32(), 6)),
        "nested": pa.array(SHAPED.tolist(), pa.list_(pa.large_list(pa.int16()))),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(SHAPED),
        "inner": pa.array([{"v": row} for row in SHAPED[:, 0].tolist()], pa.struct({"v": pa.list_(pa.uint8())})),
    }
)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("name", "write"), [("a.parquet", pq.write_table), ("a.arrow", feather.write_feather)])
def test_arrays_keep_their_shape_and_dtype(tmp_path, name, write, indexed):
    write(LISTS, tmp_path / name)
    (batch,) = load(read(tmp_path, arrays=True, indexed=indexed).batch(4))
    expected = torch.from_numpy(SHAPED)
    torch.testing.assert_close(
        batch,
        {
            "fixed": expected.reshape(4, 6),
            "nested": expected.short(),
            "tensor": expected,
            "inner": {"v": expected[:, 0].byte()},
        },
    )
    rows = load(read(tmp_path, indexed=indexed))
    np.testing.assert_array_equal([row.pop("tensor") for row in rows], SHAPED, strict=True)
    assert rows == LISTS.drop_columns("tensor").to_pylist()


def test_a_tensor_may_be_of_booleans_or_have_its_axes_stored_in_another_order(tmp_path):
    stored = np.arange(24).reshape(2, 3, 4) % 5 == 0
    kind = pa.fixed_shape_tensor(pa.bool_(), stored.shape, permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.array([stored.ravel().tolist(), None], kind.storage_type))
    feather.write_feather(pa.table({"x": column}), tmp_path / "a.arrow")
    first, second = load(read(tmp_path))
    assert first["x"].tolist() == np.moveaxis(stored, 2, 0).tolist() and second == {"x": None}


def test_a_tensor_keeps_its_shape_inside_a_struct_or_a_list_and_as_ray_stores_it(tmp_path):
    def from_ray(shape):
        marks = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": shape}
        field = pa.field("ray", pa.large_list(pa.float32()), metadata=marks)
        return pa.table([SHAPED.reshape(4, 6).tolist()], schema=pa.schema([field]))

    tensors = LISTS["tensor"].combine_chunks()
    table = from_ray("[2, 3]").append_column("struct", pa.StructArray.from_arrays([tensors], ["x"]))
    pq.write_table(table.append_column("list", pa.ListArray.from_arrays(range(5), tensors)), tmp_path / "a.parquet")
    for row, expected in zip(load(read(tmp_path)), SHAPED, strict=True):
        np.testing.assert_array_equal([row["ray"], row["struct"]["x"], *row["list"]], [expected] * 3, strict=True)
    pq.write_table(from_ray("a pickle"), tmp_path / "a.parquet")
    with pytest.raises(FormatError, match=r"import ray\.data"):
        load(read(tmp_path))


def plain(value):
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        return value.tolist()
    return [plain(each) for each in value] if isinstance(value, list) else value


@given(st.lists(st.none() | st.lists(st.none() | st.lists(st.none() | st.integers(0, 2), max_size=2)), min_size=1))
def test_arrays_hold_the_values_of_ragged_lists_and_of_those_with_gaps(values):
    table = pa.table({"v": pa.array(values, pa.list_(pa.list_(pa.int8())))})
    reader = ArrowReader(InMemory(written("stream", table)), Options(arrays=True))
    assert [plain(item["v"]) for run in reader.scan(None) for item in run.items] == values


def test_arrays_from_json(tmp_path):
    rows = [{"v": [n, 0.5], "m": {"w": [[n], [2]]}, "words": ["a"], "big": [2**60 + 1, 0.5]} for n in range(2)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (batch,) = load(read(tmp_path, arrays=True).batch(2))
    assert batch["v"].tolist() == [[0, 0.5], [1, 0.5]] and batch["m"]["w"].tolist() == [[[0], [2]], [[1], [2]]]
    first = load(read(tmp_path, arrays=True))[0]
    assert (first["words"], first["big"]) == (["a"], [2**60 + 1, 0.5])


def test_a_parquet_file_that_pyarrow_refuses_is_not_called_damaged(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))}), path, store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"\x25\x00\x18\x03key", b"\x25\x02\x18\x03key"))  # an optional key
    with pytest.raises(FormatError, match="pyarrow refuses it: Map keys"):
        load(read(path))
