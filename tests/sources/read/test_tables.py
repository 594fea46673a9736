"""A table stays in columns from `read` to `batch`, and gives the order of its rows and the types of its file."""

import csv
import datetime
import json
from pathlib import Path

import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data._utils.collate import default_collate_fn_map

from aioloader import CollateError, Loader, collate, mix, read, source
from aioloader.formats.base import Options
from aioloader.formats.parquet import ParquetReader
from aioloader.order.columns import interleaved, joined, picked
from aioloader.state.format import decode
from aioloader.tensors.table import Table
from tests.formats.parsing import in_memory
from tests.resume import check_resume
from tests.support import examples, load


def plain(batch):
    batch = {name: each.double() if name == "score" else each for name, each in batch.items()}
    return [(name, getattr(each, "dtype", list), list(map(repr, each))) for name, each in batch.items()]


def write_parquet(path, ids):
    columns = {
        "id": pyarrow.array(ids, pyarrow.int32()),
        "byte": pyarrow.array([at % 256 for at in ids], pyarrow.uint8()),
        "big": pyarrow.array(ids, pyarrow.uint64()),
        "score": pyarrow.array([at / 3 for at in ids], pyarrow.float32()),
        "odd": [at % 2 == 1 for at in ids],
        "text": [None if at % 7 == 3 else f"row {at}" for at in ids],
        "day": [datetime.date(2020, 1, 1 + at % 28) for at in ids],
        "pair": [[at, -at] for at in ids],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=23)


def write_csv(path, ids):
    with path.open("w", newline="") as file:
        rows = [[at, at / 3, "a, b" if at == 70 else f"row {at}"] for at in ids]
        csv.writer(file).writerows([["id", "score", "text"], *rows])


@pytest.fixture(params=["parquet", "csv"])
def records(request, tmp_path):
    for number, ids in enumerate([range(60), range(60, 101), range(101, 104)]):
        (write_csv if request.param == "csv" else write_parquet)(tmp_path / f"{number}.{request.param}", list(ids))
    return read(tmp_path, types={"id": int, "score": float} if request.param == "csv" else None)


ARRANGEMENTS = {
    "plain": lambda p: p,
    "shuffled": lambda p: p.shuffle(),
    "window": lambda p: p.shuffle(window=30),
    "a rank": lambda p: p.shard(rank=1, world_size=3, even=None),
    "split": lambda p: p.split([0.7, 0.3])[0].shuffle(window=9),
    "filtered": lambda p: p.filter(lambda row: row["id"] % 3).shuffle(window=20).filter(lambda row: row["id"] % 5),
    "repeated": lambda p: p.shuffle(window=7).repeat(3).shuffle(window=50).take(250),
    "mixed": lambda p: mix({"a": p, "b": p.take(20)}).shuffle(window=11),
}


@pytest.mark.parametrize("size", [1, 16, 200])
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_batches_are_those_of_the_dicts(records, arrange, size):
    rows = list(Loader(arrange(records)))
    expected = [collate(rows[at : at + size]) for at in range(0, len(rows), size)]
    assert rows and {type(value) for row in rows for value in (row["id"], row["score"])} == {int, float}
    assert list(map(plain, Loader(arrange(records).batch(size)))) == list(map(plain, expected))


@pytest.mark.parametrize("cuts", [[3], pytest.param(None, marks=pytest.mark.slow)])
def test_resume(records, cuts):
    check_resume(lambda concurrency: records.shuffle().batch(16).map(plain, concurrency=concurrency), cuts=cuts)


def test_a_batch_owns_its_columns(records):
    for batch in Loader(records.batch(8)):
        assert batch["id"].untyped_storage().nbytes() == batch["id"].nbytes
        batch["id"].zero_()
    assert torch.cat([batch["id"] for batch in Loader(records.batch(8))]).tolist() == list(range(104))


def test_a_missing_number_is_named_by_its_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3, None]}), tmp_path / "a.parquet", row_group_size=2)
    with pytest.raises(CollateError, match=r"field \['n'\] is null in record 3 of .*filters="):
        list(Loader(read(tmp_path).batch(4)))


def test_files_with_other_column_orders_and_types_share_a_batch(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"x": [0.5], "y": ["a"]}), tmp_path / "0.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"y": ["b"], "x": [2]}), tmp_path / "1.parquet")
    (tmp_path / "2.jsonl").write_text(json.dumps({"x": 3.5, "y": "c"}))
    [batch] = Loader(read(sorted(tmp_path.iterdir())).batch(3))
    assert (batch["x"].tolist(), batch["y"]) == ([0.5, 2.0, 3.5], ["a", "b", "c"])


def test_an_integer_past_64_bits_in_a_csv_stays_exact(tmp_path):
    (tmp_path / "a.csv").write_text(f"n,text\n1,a\n{2**70},b\n")
    assert [row["n"] for row in Loader(read(tmp_path, types={"n": int}))] == [1, 2**70]


@given(st.integers(1, 30), st.integers(1, 5), st.sets(st.integers(0, 4)), st.data())
def test_a_table_is_cut_and_put_together_as_its_rows_are(count, width, as_lists, data):
    table = Table({"n": np.arange(count), "text": list(map(str, range(count)))})
    rows = [{"n": at, "text": str(at)} for at in range(count)]
    places = data.draw(st.lists(st.integers(0, count - 1)))
    assert list(picked(table, places)) == [table[at] for at in places] == [rows[at] for at in places]
    turns = [(rows if turn in as_lists else table)[turn::width] for turn in range(width)]
    assert list(interleaved(turns)) == rows
    assert list(joined(turns)) == [row for turn in range(width) for row in rows[turn::width]]


def test_a_collate_function_registered_for_dicts_gets_the_rows(records, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, dict, lambda rows, collate_fn_map: [row["id"] for row in rows])
    assert list(Loader(records.batch(52))) == [list(range(52)), list(range(52, 104))]


def test_batches_shrink_for_rows_that_a_dictionary_makes_look_small(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x" * 10_000] * 3000}), tmp_path / "a", row_group_size=1500)
    data = (tmp_path / "a").read_bytes()
    file = ParquetReader(in_memory(data), Options())
    first, second = ([len(batch) for batch in file.batches(group)] for group in (0, 1))
    assert max(first) == 1024 and max(second) < 110 and sum(first + second) == 3000


def test_a_state_saved_deep_in_a_later_row_group_opens(tmp_path):
    golden = json.loads((Path(__file__).parent.parent.parent / "golden" / "state_parquet.json").read_text())
    pyarrow.parquet.write_table(pyarrow.table({"n": range(12_000)}), tmp_path / "a.parquet", row_group_size=6000)
    for taken, state in golden.items():
        # Another pyarrow writes other bytes, which the state would rightly take for another file.
        saved = decode(state, 0)
        saved.cursor[1][0][0][1][4] = None
        with Loader(read(tmp_path / "a.parquet")) as loader:
            loader.load_state_dict(saved.encode(0))
            assert [row["n"] for row in loader] == list(range(int(taken), 12_000))


def test_a_resume_may_cut_a_row_group_into_other_batches_than_the_run_before(tmp_path):
    table = pyarrow.table({"n": range(3000), "text": ["x" * 3000] * 3000})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1500)
    check_resume(lambda _: read(tmp_path).batch(500).map(lambda batch: batch["n"].tolist()), epochs=1)


def followed(pipeline, **options):
    """Each batch's ids and origins, and the state after it."""
    with Loader(pipeline, **options) as loader:
        return [(batch["id"].tolist(), loader.origins(), loader.state_dict()) for batch in loader]


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_origins_and_states_are_those_of_the_rows(records, arrange):
    by_rows = arrange(records).batch(16, collate=lambda rows: collate(rows))
    assert followed(arrange(records).batch(16)) == followed(by_rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filtered", "repeated"])
def test_columns_resume(records, name):
    check_resume(lambda _: ARRANGEMENTS[name](records).batch(16).map(plain))


@pytest.fixture(scope="module", autouse=True)
def polars_started():
    """Its descriptors stay for the life of the process."""
    polars.from_arrow(typed_table())[np.arange(2)]["id"].fill_null(0)


def typed_table(count=40):
    ids = range(count)
    return pyarrow.table(
        {
            "id": pyarrow.array(ids, pyarrow.int16()),
            "single": pyarrow.array([None if at % 9 == 4 else at / 4 for at in ids], pyarrow.float32()),
            "half": np.arange(count, dtype=np.float16),
            "hash": pyarrow.array([2**64 - 1 - at for at in ids], pyarrow.uint64()),
            "small": pyarrow.array(ids, pyarrow.uint64()),
            "flag": [at % 2 == 0 for at in ids],
        }
    )


def check_types(batch):
    kinds = [torch.int64, torch.float32, torch.float16, torch.uint64, torch.int64, torch.bool]
    assert [each.dtype for each in batch.values()] == kinds
    ids = batch["id"].tolist()
    assert batch["hash"].tolist() == [2**64 - 1 - at for at in ids]
    assert batch["single"].nan_to_num(-1).tolist() == [-1 if at % 9 == 4 else at / 4 for at in ids]


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["parquet", "arrow", "indexed", "pandas", "polars"])
def test_a_batch_has_the_types_of_its_table(tmp_path, kind, arrange):
    table = typed_table()
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    with pyarrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, 6)
    rows = {
        "indexed": lambda: read(tmp_path / "a.parquet", indexed=True),
        "pandas": lambda: source(table.to_pandas(types_mapper={pyarrow.float32(): pandas.Float32Dtype()}.get)),
        "polars": lambda: source(polars.from_arrow(table)),
    }.get(kind, lambda: read(tmp_path / f"a.{kind}"))()
    batches = list(Loader(arrange(rows).batch(3)))
    assert [at for batch in batches for at in batch["id"].tolist()] == [row["id"] for row in Loader(arrange(rows))]
    for batch in batches:
        check_types(batch)


def test_a_filter_sees_nulls_and_rows_stay_plain(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, None, 3, 4], "x": [0.5, 1.0, None, np.nan]}), tmp_path / "a.pq")
    [batch] = Loader(read(tmp_path).filter(lambda row: None not in row.values()).batch(4))
    assert (batch["n"].tolist(), batch["x"].isnan().tolist()) == ([1, 4], [False, True])
    assert {type(row) for indexed in (False, True) for row in Loader(read(tmp_path, indexed=indexed))} == {dict}
    [batch] = Loader(read(tmp_path, types={"n": float}).batch(4))
    assert batch["n"].isnan().tolist() == [False, True, False, False]


def test_a_bad_record_leaves_the_others_their_types(tmp_path):
    table = typed_table().append_column("text", pyarrow.array(["1", "x"] * 20))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with Loader(read(tmp_path, types={"text": int}, errors="skip").batch(4), on_skip=lambda skip: None) as loader:
        for batch in loader:
            assert batch.pop("text").tolist() == [1] * 4
            check_types(batch)


@pytest.mark.parametrize("count", [3, 3000])
def test_a_missing_float_of_a_text_file_is_nan(tmp_path, count):
    values = [None if at % 3 else at / 2 for at in range(count)]
    (tmp_path / "a.csv").write_text(
        "id,x\n" + "".join(f"{at},{'' if x is None else x}\n" for at, x in enumerate(values))
    )
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": at, "x": x}) + "\n" for at, x in enumerate(values)))
    for name, size in (("a.csv", 2), ("a.jsonl", 3)):
        batches = Loader(read(tmp_path / name, types={"id": int, "x": float} if size == 2 else None).batch(size))
        found = torch.cat([batch["x"] for batch in batches])
        assert found.nan_to_num(-1).tolist() == [-1 if x is None else x for x in values]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_lists_of_unequal_lengths_are_jagged(tmp_path, workers, warm_workers):
    lists, kind = [list(range(at % 4)) for at in range(24)], pyarrow.list_(pyarrow.float32())
    columns = {"id": range(24), "ragged": pyarrow.array(lists, kind), "pair": pyarrow.array([[0.5, 1]] * 24, kind)}
    columns["inner"] = pyarrow.array([{"x": 0.5}] * 24, pyarrow.struct({"x": pyarrow.float32()}))
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=6)
    pipeline = read(tmp_path, arrays=True).shuffle(window=12).shard(lanes=2).batch(12)
    with Loader(pipeline, workers=workers, device="cpu") as loader:
        batches = [loader.peek(), *loader]
    assert len(batches) == 3
    for batch in batches:
        assert batch["ragged"].layout is torch.jagged and batch["pair"].shape == (12, 2)
        assert {batch["ragged"].dtype, batch["pair"].dtype, batch["inner"]["x"].dtype} == {torch.float32}
        assert [row.tolist() for row in batch["ragged"].unbind()] == [lists[at] for at in batch["id"]]
        assert batch["ragged"].to_padded_tensor(0).shape == (12, 3)


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 29)), max_size=4), st.sampled_from([None, 3]))
@settings(max_examples=examples(15))
def test_many_columns_of_one_type_give_the_values_of_their_rows(tmp_path_factory, nulls, span):
    path = tmp_path_factory.mktemp("wide") / "a.parquet"
    cells = {f"c{at}": [None if (at, row) in nulls else at + row for row in range(30)] for at in range(10)}
    kinds = {name: [pyarrow.float32(), pyarrow.int16()][at % 2] for at, name in enumerate(cells)}
    pyarrow.parquet.write_table(pyarrow.table(cells, pyarrow.schema(kinds)), path, row_group_size=7)
    rows = read(path).filter(lambda row: None not in list(row.values())[1::2])
    rows = (rows.sliding(span) if span else rows).shuffle(window=11)
    [batch] = Loader(rows.batch(30))
    assert list(batch) == list(cells) and {each.dtype for each in batch.values()} == {torch.float32, torch.int64}
    expected = list(Loader(rows))
    for name, column in batch.items():
        np.testing.assert_array_equal(column, [np.asarray(row[name]).astype(float) for row in expected])


def test_a_dictionary_of_floats_keeps_their_width(tmp_path):
    column = pyarrow.array([1, None, 1], pyarrow.float32()).dictionary_encode()
    pyarrow.feather.write_feather(pyarrow.table({"x": column}), tmp_path / "a.arrow")
    [batch] = Loader(read(tmp_path / "a.arrow").batch(3))
    assert batch["x"].dtype == torch.float32 and batch["x"].isnan().tolist() == [False, True, False]


def test_a_frame_with_a_null_flag_or_a_repeated_name_is_explained():
    flags = pandas.DataFrame({"on": pandas.array([True, None], "bool[pyarrow]")})
    with pytest.raises(CollateError, match="is null in sample 1"):
        list(Loader(source(flags).batch(2)))
    with pytest.raises(ValueError, match="several columns named 'a'"):
        source(pandas.DataFrame([[1, 2]], columns=["a", "a"]))


def in_pairs(window):
    return [range(start, min(start + 2, len(window))) for start in range(0, len(window), 2)]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("before", [lambda p: p, lambda p: p.filter(bool), lambda p: p.sliding(2)])
@pytest.mark.parametrize("batched", [lambda p: p.group(in_pairs, window=4), lambda p: p.batch(2, key=len)])
def test_chosen_batches_have_the_types_of_plain_ones(tmp_path, batched, before, workers):
    columns = {
        "x": pyarrow.array([0.5, None, 2.0] * 4, pyarrow.float32()),
        "n": pyarrow.array(range(12), pyarrow.int8()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "table.parquet", row_group_size=5)
    rows = before(read(tmp_path / "table.parquet"))
    torch.testing.assert_close(load(batched(rows), workers=workers), load(rows.batch(2)), equal_nan=True)
