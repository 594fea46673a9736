import datetime
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from aioloader import StateError, Writer, collate, decode, read
from aioloader.writer import parquet
from tests.support import load
from tests.writer.test_writer import FORMATS, ids, records_in, shards, write

DTYPES = [getattr(torch, name) for name in ("float16", "float32", "float64", "bool", "uint8", "int16", "uint64")]


def written(folder, kind, *batches, **options):
    with Writer(folder / f"{{:03d}}.{kind}", **options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return [record for path in shards(folder) for record in records_in(path)]


def numbered(start, stop):
    return {"id": torch.arange(start, stop)}


@pytest.mark.parametrize("kind", ["parquet", "msgpack", "tar"])
def test_tensors_are_read_back_as_they_were_written(kind, tmp_path):
    values = torch.arange(24).reshape(4, 3, 2)
    batch = {f"{dtype}.npy": values.to(dtype).transpose(1, 2) for dtype in DTYPES}
    batch["large.npy"] = torch.from_numpy(np.full((4, 1), 2**64 - 1, np.uint64))
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        writer.write_batch({name: column[:3] for name, column in batch.items()})
        writer.write({name: column[3] for name, column in batch.items()})
    rows = read(tmp_path, arrays=kind == "parquet")
    (found,) = load((rows.map(decode) if kind == "tar" else rows).batch(4))
    for name, column in batch.items():
        assert found[name].dtype == column.dtype and found[name].tolist() == column.tolist()


def test_a_table_that_is_read_and_written_gives_the_same_batch(tmp_path):
    jagged = torch.nested.nested_tensor_from_jagged(torch.arange(6).view(3, 2).half(), torch.tensor([0, 1, 3]))
    batch = {"half": torch.ones(2).half(), "hash": torch.from_numpy(np.array([1, 2**64 - 1], np.uint64))}
    found = batch | {"in": {"jagged": jagged}, "text": ["a", "b"]}
    for name in "ab":
        written(tmp_path / name, "parquet", found)
        (found,) = load(read(tmp_path / name, arrays=True).batch(2))
    assert all((found[name].dtype, found[name].tolist()) == (each.dtype, each.tolist()) for name, each in batch.items())
    torch.testing.assert_close(found["in"]["jagged"].unbind(), jagged.unbind(), rtol=0, atol=0)
    assert found["text"] == ["a", "b"]


def test_parquet_stores_each_column_in_its_own_type_and_bfloat16_as_float32(tmp_path):
    batch = {str(dtype): torch.ones(2).to(dtype) for dtype in DTYPES}
    written(tmp_path, "parquet", batch | {"b": torch.tensor([1e38, 3], dtype=torch.bfloat16)})
    table = pq.read_table(tmp_path)
    assert table.schema.types == [*(pa.from_numpy_dtype(each.numpy().dtype) for each in batch.values()), pa.float32()]
    assert table["b"].to_pylist() == torch.tensor([1e38, 3], dtype=torch.bfloat16).tolist()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_every_kind_of_column_becomes_rows_and_may_be_changed_afterwards(kind, tmp_path):
    ragged = [torch.ones(2, 1), torch.ones(0, 1), torch.ones(1, 1)]
    samples = [{"size": (n, 7), "pair": (0.5, n), "words": ["a", str(n)], "in": {"text": str(n)}} for n in range(3)]
    batch = collate(samples) | {
        "grad": torch.ones(3, 1, requires_grad=True) * 2,
        "swapped": np.arange(6, dtype=">i4")[::-2],
        "text": np.array(["a", "b", "c"]),
        "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        "jagged": torch.nested.nested_tensor(ragged, layout=torch.jagged, requires_grad=True),
        "listed": ragged,
        "plain": [[1], None, [2, 3]],
        "arrow": pa.array(["x", None, "x"]).dictionary_encode(),
        "own": torch.arange(3),
    }
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        writer.write_batch(batch)
        batch["own"] += 1
        batch["plain"][0].append(5)
    assert records_in(tmp_path / f"0.{kind}") == [
        {"size": [n, 7], "pair": [0.5, n], "words": ["a", str(n)], "in": {"text": str(n)}, "grad": [2]}
        | {"swapped": 5 - 2 * n, "text": "abc"[n], "masked": [1, None, 3][n], "own": n, "arrow": ["x", None, "x"][n]}
        | {"jagged": ragged[n].tolist(), "listed": ragged[n].tolist(), "plain": [[1], None, [2, 3]][n]}
        for n in range(3)
    ]


@pytest.mark.parametrize("kind", FORMATS)
def test_arrow_tables_and_lists_of_records_are_batches_too(kind, tmp_path):
    memory = np.arange(6)
    table = pa.table({"id": memory, "json": pa.array([[n] for n in range(6)], pa.list_(pa.int8(), 1))})
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        writer.write_batch(pa.concat_tables([table[:1], table[1:3]]))
        writer.write_batch(table[:0])
        writer.write_batch(table[3:].to_batches()[0])
        writer.write_batch([{"id": 6, "json": [6]}, {"id": 7, "json": [7]}])
        memory[:] = 0
    assert [(row["id"], *row["json"]) for row in records_in(tmp_path / f"0.{kind}")] == [(n, n) for n in range(8)]


def test_arrow_types_are_kept_and_widen_with_those_of_records(tmp_path):
    day = datetime.date(2020, 1, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), np.float16))
    table = pa.table({"a": [1], "s": pa.array(["x"], pa.string_view()), "day": [day], "in": [{"x": 1}], "t": tensors})
    with Writer(tmp_path / "{}.parquet") as writer:
        writer.write({"in": {"y": "b"}, "s": None})
        writer.write_batch(table)
        writer.write({"a": 0.5, "day": day})
    assert pq.read_schema(tmp_path / "0.parquet").field("t").type == tensors.type
    assert records_in(tmp_path / "0.parquet") == [
        {"in": {"y": "b", "x": None}, "s": None, "a": None, "day": None, "t": None},
        {"in": {"y": None, "x": 1}, "s": "x", "a": 1, "day": day, "t": [1] * 4},
        {"in": None, "s": None, "a": 0.5, "day": day, "t": None},
    ]


def test_a_batch_of_tuples_is_for_msgpack(tmp_path):
    batch = collate([(torch.full((2,), n, dtype=torch.bfloat16), str(n)) for n in range(2)])
    with Writer(tmp_path / "{}.msgpack") as writer:
        writer.write_batch(batch)
    rows = load(read(tmp_path))
    assert [(type(row), row[0].dtype, row[0].tolist(), row[1]) for row in rows] == [
        (tuple, torch.bfloat16, [n, n], str(n)) for n in range(2)
    ]
    with pytest.raises(TypeError, match="is a dict, not tuple"):
        written(tmp_path / "other", "parquet", batch)


def test_a_list_that_fits_rows_and_positions_is_what_it_was_before(tmp_path):
    square = numbered(0, 2) | {"x": [torch.tensor([1, 2]), torch.tensor([3, 4])]}
    with pytest.raises(ValueError, match=r"batch\['x'\] may have an item for each row"):
        written(tmp_path, "jsonl", square)
    for name, rows, last in [("rows", 2, [3, 4]), ("positions", 3, [2, 4])]:
        first = numbered(0, rows) | {"x": [torch.arange(3)] * 2}
        assert written(tmp_path / name, "jsonl", first, square)[-1]["x"] == last


BAD = [
    ({"id": torch.arange(2), "in": {"txt": ["a"]}}, r"batch\['id'\] has 2 rows, but batch\['in'\]\['txt'\] has 1"),
    ({"id": torch.arange(2), "txt": "ab"}, r"batch\['txt'\] is a str without rows"),
    ({"id": torch.tensor(2)}, "without rows"),
    ({}, "without rows"),
    ({"id": torch.ones(2).to_sparse()}, "sparse"),
    ({"id": [8, 9], "json": [1, object()]}, "object"),
    (pa.table([[1], [2]], names=["id", "id"]), "one name"),
]
BAD_IN = {
    "parquet": [
        ({"id": ["a", "b"]}, "column 'id' holds string here but int64 before"),
        ([{"id": 8, "b": 1}, {"id": 9, "b": "x"}], "column 'b' holds string"),
        ({"b": torch.ones(2, dtype=torch.complex64)}, "column 'b'.*complex64"),
        ({1: [1]}, "only text"),
        ({"b": pa.array([[1]], pa.list_view(pa.int8()))}, "list view"),
        (pa.table({"b": pa.array([(1, 1, 1)], pa.month_day_nano_interval())}), "Parquet cannot hold"),
    ],
    "tar": [({"__key__": torch.tensor([5, 5]), "id": [8, 9]}, "in this shard already")],
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_bad_batch_is_explained_and_changes_nothing(kind, tmp_path):
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        writer.write_batch(numbered(0, 2))
        for batch, message in BAD + BAD_IN.get(kind, []):
            with pytest.raises((TypeError, ValueError), match=message):
                writer.write_batch(batch)
        writer.write_batch(numbered(2, 3) | ({"__key__": [5]} if kind == "tar" else {}))
    assert ids(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("limit", [{"max_records": 7}, {"max_bytes": 20_000}])
@pytest.mark.parametrize("kind", FORMATS)
def test_shards_and_row_groups_end_where_they_do_for_single_records(kind, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 4)
    monkeypatch.setattr(parquet, "GROUP_BYTES", 6000)
    texts = np.random.default_rng(0)
    records = [{"id": n, "txt": texts.bytes(15_000 if n == 9 else 37 * n).hex()} for n in range(40)]
    with Writer(tmp_path / f"rows/{{:02d}}.{kind}", **limit) as writer:
        for record in records:
            writer.write(record)
    with Writer(tmp_path / f"batches/{{:02d}}.{kind}", **limit) as writer:
        for some in (records[:3], records[3:4], records[5:]):
            writer.write_batch({"id": [each["id"] for each in some], "txt": [each["txt"] for each in some]})
            if len(some) == 1:
                writer.write(records[4])
    by_rows, by_batches = ([path.read_bytes() for path in shards(tmp_path / name)] for name in ("rows", "batches"))
    assert len(by_rows) > 3 and by_batches == by_rows


def test_parquet_makes_no_object_for_a_row(tmp_path):
    rows = 50_000
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(rows), torch.arange(rows + 1))
    batch = numbered(0, rows) | {
        "in": {"jagged": jagged, "pair": [torch.ones(rows)] * 2},
        "axes": np.ones((rows, 1, 1)),
    }
    with Writer(tmp_path / "{}.parquet") as writer:
        writer.commit(0)
        writer.write_batch(numbered(0, 1))
        tracemalloc.start()
        try:
            writer.write_batch(batch)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 64 * rows  # A few arrays of sizes; a tensor or a list alone takes more.


@pytest.mark.parametrize("kind", FORMATS)
def test_batches_closed_after_the_last_commit_are_not_written_again(kind, tmp_path):
    def job(stop, shift=0):
        with Writer(tmp_path / f"{{:02d}}.{kind}", max_records=4) as writer:
            for start in range(writer.state or 0, stop, 4):
                writer.write_batch(numbered(start + shift, start + shift + 3))
                write(writer, [start + 3])
                if start % 12 == 0:
                    writer.commit(start + 4)

    for stop in (8, 8, 12, 20, 20):
        job(stop)
        assert ids(tmp_path) == list(range(stop))
    with pytest.raises(StateError, match="makes other ones"):
        job(20, shift=100)
    assert ids(tmp_path) == list(range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_batch_on_a_gpu_is_written(kind, tmp_path):
    values = torch.ones(3, dtype=torch.float16, device="cuda", requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 3], device="cuda"))
    assert written(tmp_path, kind, {"a": values[:2], "b": jagged}) == [{"a": 1, "b": [1]}, {"a": 1, "b": [1, 1]}]
