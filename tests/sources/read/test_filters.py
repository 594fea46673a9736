"""`read(filters=)` keeps the rows that pyarrow's own filter does, and reads nothing that cannot match."""

import datetime

import deltalake
import numpy as np
import polars
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.compute import field

from aioloader import Loader, StateError, read
from tests.resume import check_resume
from tests.support import examples

IDS = range(60)
TABLE = pyarrow.table(
    {
        "id": IDS,
        "x": [None if at % 13 == 5 else np.nan if at % 17 == 3 else float(at // 10) for at in IDS],
        "n": [None if at == 33 else at // 20 for at in IDS],
        "name": [f"{at // 15} of four" for at in IDS],
        "day": [datetime.date(2020, 1, 1 + at // 2) for at in IDS],
    }
)


def ids_of(pipeline, **options):
    with Loader(pipeline, **options) as loader:
        return [row["id"] for row in loader]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    pyarrow.parquet.write_table(TABLE, folder / "a.parquet", row_group_size=7)
    polars.from_arrow(TABLE).write_ipc(folder / "a.arrow")
    deltalake.write_deltalake(folder / "delta", TABLE, partition_by=["name"])
    pyarrow.parquet.write_to_dataset(TABLE, folder / "hive", ["n"], row_group_size=7)
    deltalake.DeltaTable(folder / "delta").delete("id = 99")  # Its descriptors stay for the life of the process.
    ids_of(read(folder / "delta"))
    return folder


tests = st.one_of(
    st.builds(
        lambda name, how, value: getattr(field(name), how)(value),
        st.sampled_from(["id", "x", "n"]),
        st.sampled_from(["__lt__", "__ge__", "__eq__", "__ne__"]),
        st.sampled_from([0, 1, 2, 5, 30]),
    ),
    st.sampled_from(
        [
            *(field("x").is_nan(), field("x").is_null(), field("n").is_null(), field("n").isin([0, 2])),
            *(field("name") == "1 of four", field("day") > datetime.date(2020, 1, 20), field("x") > field("n")),
        ]
    ),
)
expressions = st.recursive(
    tests,
    lambda inner: (
        st.builds(lambda a: ~a, inner)
        | st.builds(lambda a, b: a & b, inner, inner)
        | st.builds(lambda a, b: a | b, inner, inner)
    ),
    max_leaves=3,
)


@settings(max_examples=examples(40))
@given(expressions)
def test_it_keeps_the_rows_that_pyarrow_does(stored, expression):
    expected = TABLE.filter(expression)["id"].to_pylist()
    for name in ("a.parquet", "a.arrow", "delta", "hive"):
        assert sorted(ids_of(read(stored / name, columns=["id"], filters=expression))) == expected, name


def test_a_record_keeps_its_number_and_its_part_of_a_split(stored):
    filters = [[("id", ">=", 25), ("x", "!=", 4)], [("name", "in", ["0 of four"])]]
    with Loader(read(stored / "a.parquet", columns=["id"], filters=filters).shuffle(window=9).batch(5)) as loader:
        assert all(batch["id"].tolist() == [each.index for each in loader.origins()] for batch in loader)
    for name in ("a.parquet", "hive"):
        part, whole = (read(stored / name, filters=each).split([0.5, 0.5])[0] for each in ([("n", "=", 1)], None))
        assert ids_of(part) == [at for at in ids_of(whole) if 20 <= at < 40 and at != 33]


@pytest.mark.parametrize("shard", [{"lanes": 3}, {"rank": 1, "world_size": 2, "even": None}])
def test_it_resumes(stored, shard):
    rows = read(stored / "a.parquet", filters=(field("id") < 12) | (field("id") > 37)).shuffle(window=5).shard(**shard)
    found = check_resume(lambda _: rows.batch(3).map(lambda batch: batch["id"].tolist()))
    assert len({at for batch in found for at in batch}) == (34 if "lanes" in shard else 17)


def test_a_state_is_refused_under_other_filters(stored):
    first, second = (Loader(read(stored / "a.parquet", filters=[("id", ">", at)])) for at in (1, 2))
    with pytest.raises(StateError, match="filters"):
        second.load_state_dict(first.state_dict())


def test_what_cannot_match_is_not_read(tmp_path):
    pyarrow.parquet.write_to_dataset(TABLE.drop_null(), tmp_path, ["n"], row_group_size=5, basename_template="{i}.pq")
    (tmp_path / "n=0" / "0.pq").write_bytes(b"damaged")
    path = tmp_path / "n=1" / "0.pq"
    data, chunk = bytearray(path.read_bytes()), pyarrow.parquet.read_metadata(path).row_group(0).column(0)
    data[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 20] = b"\xff" * 20
    path.write_bytes(data)
    expected = [at for at in TABLE.drop_null()["id"].to_pylist() if at > 30]
    for filters in ([("n", ">", 0), ("id", ">", 30)], (field("n") > 0) & (field("id") > 30)):
        assert ids_of(read(tmp_path, filters=filters)) == expected
    assert ids_of(read(tmp_path, filters=[("n", "=", 7)]).shuffle().shard(lanes=2)) == []
    assert len(Loader(read(tmp_path, filters=[("n", "=", 2)], indexed=True))) == 18


def test_text_files_are_chosen_by_their_partitions(tmp_path):
    for year in (2020, 2021):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}" / "a.jsonl").write_text(f'{{"id": {year}}}\n')
    assert ids_of(read(tmp_path, filters=[("year", ">", 2020)])) == [2021]
    with pytest.raises(ValueError, match=r"jsonl files .* use filter\(\)"):
        read(tmp_path, filters=[("year", ">", 2020), ("id", "=", 1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": [("nope", "=", 1)]}, r"'id', 'x'.*no column.*nope"),
        ({"filters": [("name", ">", 1)]}, "cannot be applied.*string"),
        ({"filters": field("id") + 1}, "not true or false"),
        ({"filters": lambda row: True}, r"use filter\(\)"),
        ({"filters": [("id", "~", 1)]}, "not a valid operator"),
        ({"filters": [("id", "=", 1)], "indexed": True}, "indexed"),
    ],
)
def test_a_filter_that_cannot_work_is_refused_at_once(stored, options, message):
    with pytest.raises(ValueError, match=message):
        read(stored / "a.parquet", **options)


def test_a_state_knows_every_value_of_a_set_and_not_their_order(stored):
    sets = [range(100), range(99, -1, -1), [*range(50), -1, *range(51, 100)]]
    first, same, other = (Loader(read(stored / "a.parquet", filters=[("id", "in", each)])) for each in sets)
    same.load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="filters"):
        other.load_state_dict(first.state_dict())


@pytest.mark.parametrize("kind", [pyarrow.time64("ns"), pyarrow.timestamp("ns"), pyarrow.duration("ns")], ids=str)
def test_nanoseconds_count(tmp_path, kind):
    table = pyarrow.table({"id": range(3), "at": pyarrow.array([0, 300, 900], kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert ids_of(read(tmp_path / "a.parquet", columns=["id"], filters=field("at") >= table["at"][2])) == [2]
