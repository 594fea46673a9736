"""Delta tables, from `deltalake`'s writer, and with logs written here for what it cannot write."""

import base64
import datetime
import decimal
import json
import pickle
import shutil
import struct
import uuid
import zlib
from pathlib import Path
from urllib.parse import quote

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench.s3
from aioloader import FormatError, Loader, StateError, read
from aioloader.formats.delta import deleted_rows
from tests.resume import check_resume
from tests.support import load, run_script

GOLDEN = Path(__file__).parents[2] / "golden/delta"
ROWS = [{"n": n, "kind": ["a b", "007", None][n % 3]} for n in range(9)]
TO_Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


@pytest.fixture(scope="module", autouse=True)
def written(tmp_path_factory):
    """It also starts `deltalake`, whose descriptors stay for the life of the process."""
    folder = tmp_path_factory.mktemp("delta") / "t #1%41"
    deltalake.write_deltalake(plain := folder.with_name("t"), pa.Table.from_pylist(ROWS), partition_by=["kind"])
    deltalake.DeltaTable(plain).delete("n = 2")
    deltalake.DeltaTable(plain).create_checkpoint()
    deltalake.DeltaTable(plain).delete("n = 3")
    return plain.rename(folder)


def rows_of(*arguments, **options):
    return sorted(load(read(*arguments, **options)), key=lambda row: row["n"])


def column(name, kind, **metadata):
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def described(*columns, partitions=(), features=(), settings=None):
    protocol = {"minReaderVersion": 1, "minWriterVersion": 2}
    if features:
        protocol = {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        }
    table = {"id": "1", "format": {"provider": "parquet", "options": {}}, "configuration": settings or {}}
    schema = json.dumps({"type": "struct", "fields": columns or [column("n", "long")]})
    return [{"protocol": protocol}, {"metaData": table | {"schemaString": schema, "partitionColumns": partitions}}]


def added(folder, path, columns, partition=None, vector=None, **how):
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table := pa.table(columns), folder / path, **how)
    action = {"path": quote(path), "partitionValues": partition or {}, "size": (folder / path).stat().st_size}
    action |= {"modificationTime": 0, "dataChange": True, "stats": json.dumps({"numRecords": len(table)})}
    return {"add": action | ({"deletionVector": vector} if vector else {})}


def commit(folder, *actions, name=None):
    (log := folder / "_delta_log").mkdir(parents=True, exist_ok=True)
    (log / (name or f"{len(list(log.glob('*.json'))):020}.json")).write_text("\n".join(map(json.dumps, actions)))
    return folder


def test_only_the_latest_rows_are_read(written, tmp_path, caplog):
    assert rows_of(written) == rows_of(written, indexed=True) == ROWS[:2] + ROWS[4:]
    assert rows_of(shutil.make_archive(tmp_path / "t", "zip", written)) == ROWS[:2] + ROWS[4:]
    shutil.copytree(written, table := tmp_path / "lake/year=2020/t")
    (table / f"_delta_log/{0:020}.json").unlink()
    assert rows_of(tmp_path / "lake") == [row | {"year": 2020} for row in ROWS[:2] + ROWS[4:]] and caplog.text == ""
    next(table.glob("_delta_log/*.checkpoint.parquet")).unlink()
    with pytest.raises(FormatError, match="Delta table whose log cannot be read"):
        read(table)


def test_a_part_of_a_table_is_refused_unless_its_files_are_listed(written, tmp_path):
    shutil.copytree(written, tmp_path / "t")
    commit(tmp_path / "u", *described(), added(tmp_path / "u", "Qx/a.parquet", {"n": [1]}))
    added(tmp_path, "a/plain/a.parquet", {"n": [1]})
    for part in ("t/*/*.parquet", "t/kind=007", "u/Qx", "[au]/*/*.parquet"):
        with pytest.raises(ValueError, match=r"a file of a Delta table.*Name the table's folder"):
            read(f"{tmp_path}/{part}")
    assert 3 in [row["n"] for row in load(read(list(tmp_path.glob("t/*=*/*.parquet"))))]


@pytest.mark.slow
def test_a_table_in_a_bucket(written, s3):
    bucket, prefix = bench.s3.bucket(s3), f"{uuid.uuid4().hex}/table"
    for path in (path for path in written.rglob("*") if path.is_file()):
        bucket.put(f"{prefix}/{path.relative_to(written).as_posix()}", path.read_bytes())
    assert rows_of(f"s3://data/{prefix}", storage=s3) == ROWS[:2] + ROWS[4:]
    for part in ("*/*.parquet", "**/part-*", "kind=007"):
        with pytest.raises(ValueError, match=f"Name the table's folder, s3://data/{prefix}/,"):
            read(f"s3://data/{prefix}/{part}", storage=s3)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("string", "12", "12"),
        ("long", "", None),
        ("boolean", "true", True),
        ("date", "2024-05-01", datetime.date(2024, 5, 1)),
        ("timestamp", "2024-05-01 10:00:00", datetime.datetime(2024, 5, 1, 10, tzinfo=datetime.UTC)),
        ("decimal(4,2)", "1.50", decimal.Decimal("1.50")),
    ],
)
def test_a_partition_has_the_value_in_the_log_and_the_type_in_the_schema(tmp_path, kind, text, value, indexed):
    file = added(tmp_path, "top%10=other/_a", {"n": [0, 1]}, {"top%10": text})
    commit(tmp_path, *described(column("top%10", kind), column("n", "long"), partitions=["top%10"]), file)
    assert rows_of(tmp_path, indexed=indexed) == [{"top%10": value, "n": n} for n in range(2)]
    assert load(read(tmp_path, indexed=indexed, columns=["top%10"])) == [{"top%10": value}] * 2


@pytest.mark.parametrize("folders", [("split=train", "split=test"), ("Qx", "k7")])
def test_a_partition_named_split_chooses_among_the_live_files(tmp_path, folders):
    files = [
        added(tmp_path, f"{folders[n % 2]}/{n}.parquet", {"n": [n]}, {"split": ["train", "test"][n % 2]})
        for n in range(3)
    ]
    commit(tmp_path, *described(column("n", "long"), column("split", "string"), partitions=["split"]), *files)
    commit(tmp_path, {"remove": {"path": files[0]["add"]["path"], "dataChange": True}})
    assert rows_of(tmp_path, split="train") == [{"n": 2, "split": "train"}]
    with pytest.raises(ValueError, match=f"{tmp_path.name}/ has the splits"):
        read(tmp_path)


def test_the_schema_decides_the_columns_of_every_file(tmp_path):
    inner = {"type": "struct", "fields": [column("a", "long"), column("b", "string")]}
    items = {"type": "array", "elementType": inner, "containsNull": True}
    columns = column("n", "double"), column("at", "timestamp"), column("items", items), column("new", "long")
    late = datetime.datetime(9999, 12, 31)
    old = {"_change_type": ["insert"], "N": pa.array([1], pa.int32()), "at": [late], "items": [[{"a": 1}, None]]}
    file = added(tmp_path, "a.parquet", old, use_deprecated_int96_timestamps=True, store_schema=False)
    commit(tmp_path, *described(*columns, features=["typeWidening"]), file)
    (row,) = load(read(tmp_path))
    assert row == {"n": 1, "at": late.replace(tzinfo=datetime.UTC), "items": [{"a": 1, "b": None}, None], "new": None}
    assert type(row["n"]) is float and list(row) == ["n", "at", "items", "new"]
    assert load(read(tmp_path, columns=["new", "n"], types={"n": str})) == [{"new": None, "n": "1.0"}]
    with pytest.raises(FormatError, match="no column '_change_type'"):
        load(read(tmp_path, columns=["_change_type"]))


def test_renamed_and_dropped_columns(tmp_path):
    def mapped(name, kind, number):
        return column(
            name, kind, **{"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
        )

    inner = {"type": "struct", "fields": [mapped("x", "long", 4)]}
    columns = mapped("n", "long", 1), mapped("point", inner, 2), mapped("day", "long", 3)
    file = added(tmp_path, "a.parquet", {"n": [9] * 2, "c1": [0, 1], "c2": [{"c4": 5, "c9": 0}, None]}, {"c3": "7"})
    how = {"partitions": ["day"], "features": ["columnMapping"]}
    commit(tmp_path, *described(*columns, **how, settings={"delta.columnMapping.mode": "name"}), file)
    expected = [{"n": 0, "point": {"x": 5}, "day": 7}, {"n": 1, "point": None, "day": 7}]
    assert rows_of(tmp_path) == rows_of(tmp_path, indexed=True) == expected
    commit(tmp_path, *described(*columns, **how, settings={"delta.columnMapping.mode": "id"}))
    with pytest.raises(FormatError, match="column mapping by id"):
        read(tmp_path)


def roaring(rows, runs=False):
    groups = {}
    for row in sorted(rows):
        groups.setdefault(row >> 16, []).append(row & 0xFFFF)
    count, bodies = len(groups), []
    for lows in groups.values():
        if runs:
            spans = np.split(lows, np.flatnonzero(np.diff(lows) > 1) + 1)
            bodies.append(np.array([len(spans), *(n for x in spans for n in (x[0], len(x) - 1))], "<u2").tobytes())
        else:
            bits = np.packbits(np.isin(np.arange(1 << 16), lows), bitorder="little")
            bodies.append((bits if len(lows) > 4096 else np.array(lows, "<u2")).tobytes())
    head = struct.pack("<HHB", 12347, count - 1, 2**count - 1) if runs else struct.pack("<II", 12346, count)
    head += b"".join(struct.pack("<HH", key, len(lows) - 1) for key, lows in groups.items())
    if count >= 4 or not runs:
        head += np.cumsum([len(head) + 4 * count, *map(len, bodies[:-1])]).astype("<u4").tobytes()
    return struct.pack("<IQI", 1681511377, 1, 0) + head + b"".join(bodies)


def vector(rows, folder=None, runs=False):
    """In a file if there is a folder, and otherwise in the log."""
    data = roaring(rows, runs)
    how = {"storageType": "i", "sizeInBytes": len(data), "cardinality": len(rows)}
    if folder is None:
        return how | {"pathOrInlineDv": base64.b85encode(data, pad=True).translate(TO_Z85).decode()}
    (folder / "ab").mkdir(exist_ok=True)
    framed = b"\1" + len(data).to_bytes(4, "big") + data + zlib.crc32(data).to_bytes(4, "big")
    (folder / f"ab/deletion_vector_{(name := uuid.uuid4())}.bin").write_bytes(framed)
    place = "ab" + base64.b85encode(name.bytes).translate(TO_Z85).decode()
    return how | {"storageType": "u", "pathOrInlineDv": place, "offset": 1}


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("deleted", [[3, 4], [0, *range(70_000, 80_000), 140_000, 199_999]], ids=["few", "many"])
def test_deleted_rows_are_those_that_deltalake_leaves_out(tmp_path, deleted, runs):
    file = added(tmp_path, "a.parquet", {"n": np.arange(200_000)}, vector=vector(deleted, tmp_path, runs))
    commit(tmp_path, *described(features=["deletionVectors"]), file)
    (kept,) = pa.table(deltalake.DeltaTable(tmp_path).deletion_vectors().read_all())["selection_vector"]
    (batch,) = load(read(tmp_path).batch(200_000))
    assert batch["n"].tolist() == np.flatnonzero(kept.values).tolist() and len(batch["n"]) == 200_000 - len(deleted)


@pytest.mark.parametrize("lanes", [None, 3])
def test_filters_keep_the_numbers_of_rows_among_deleted_ones(tmp_path, lanes):
    deleted = [0, 9, 12, 13, 25, 39]
    file = added(tmp_path, "a.parquet", {"n": range(40)}, vector=vector(deleted), row_group_size=10)
    commit(tmp_path, *described(features=["deletionVectors"]), file)
    live = [n for n in range(40) if n not in deleted]
    rows = read(tmp_path, filters=[[("n", "<", 5)], [("n", ">", 22)]]).shard(lanes=lanes).batch(4)
    with Loader(rows) as loader:
        found = [pair for batch in loader for pair in zip(batch["n"].tolist(), loader.origins(), strict=True)]
    assert sorted((n, origin.index) for n, origin in found) == [
        (n, at) for at, n in enumerate(live) if not 5 <= n <= 22
    ]
    check_resume(lambda _: rows.map(lambda batch: batch["n"].tolist()), epochs=1)


@pytest.mark.parametrize("indexed", [False, True])
def test_deleted_rows_stay_out_of_lanes_and_resumes(tmp_path, indexed):
    deleted = [0, *range(9, 21), 25, 39]
    file = added(tmp_path, "a.parquet", {"n": range(40)}, vector=vector(deleted), row_group_size=10)
    commit(tmp_path, *described(features=["deletionVectors"]), file)
    rows, kept = read(tmp_path, indexed=indexed), [{"n": n} for n in range(40) if n not in deleted]
    assert check_resume(lambda _: rows, cuts=[3, 8, 20], epochs=1) == kept
    assert load(pickle.loads(pickle.dumps(rows))) == kept
    found = check_resume(lambda _: rows.shard(lanes=4, even=None), cuts=[9], epochs=1)
    assert sorted(found, key=lambda row: row["n"]) == kept
    with Loader(rows) as loader:
        next(iter(loader))
        state = loader.state_dict()
    other = {"add": file["add"] | {"deletionVector": vector([1, *deleted[1:]])}}
    commit(tmp_path, {"remove": file["add"]}, other)
    with Loader(read(tmp_path, indexed=indexed)) as loader, pytest.raises(StateError, match="deleted rows"):
        loader.load_state_dict(state)
        list(loader)


@given(st.booleans(), st.integers(0, 45), st.binary(min_size=1, max_size=4))
def test_a_damaged_vector_names_rows_of_the_file_or_raises(runs, at, new):
    data = bytearray(roaring([1, 2, 70_000], runs))
    data[at : at + len(new)] = new
    try:
        found = deleted_rows(bytes(data), 3, 80_000).tolist()
    except ValueError:
        return
    assert found == sorted({*found}) and len(found) == 3 and found[-1] < 80_000


@pytest.mark.parametrize(
    ("change", "features", "problem"),
    [
        ({}, [], "its protocol does not say so"),
        ({"offset": 2}, ["deletionVectors"], "checksum"),
        ({"cardinality": 2}, ["deletionVectors"], "does not name 2 of the file's 3 rows"),
        ({"storageType": "p", "pathOrInlineDv": "file:///elsewhere"}, ["deletionVectors"], "outside of its folder"),
    ],
)
def test_a_vector_that_cannot_be_applied_is_an_error(tmp_path, change, features, problem):
    file = added(tmp_path, "a.parquet", {"n": range(3)}, vector=vector([1], tmp_path) | change)
    with pytest.raises(FormatError, match=problem):
        load(read(commit(tmp_path, *described(features=features), file)))


@pytest.mark.parametrize("feature", ["catalogManaged", "variantShredding-preview", "ofNextYear"])
def test_a_reader_feature_that_is_not_supported_is_refused(tmp_path, feature):
    commit(tmp_path, *described(features=[feature]), added(tmp_path, "a.parquet", {"n": [0]}))
    with pytest.raises(FormatError, match=feature):
        read(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\n",
        "\0" * 9,
        "[" * 100_000,
        '{"add": {"path": 5}}',
        '{"add": {"pa',
        '{"protocol": {"minReaderVersion": 4, "minWriterVersion": 2}}',
    ],
    ids=range(7),
)
def test_a_bad_commit_is_an_error(tmp_path, text):
    commit(tmp_path, *described(), added(tmp_path, "a.parquet", {"n": [0]}))
    (tmp_path / f"_delta_log/{1:020}.json").write_text(text)
    with pytest.raises(FormatError, match="is a Delta table"):
        read(tmp_path)


def test_a_missing_commit_or_file_is_an_error(tmp_path):
    commit(tmp_path, *described(), added(tmp_path, "a.parquet", {"n": [0]}))
    (tmp_path / "a.parquet").unlink()
    with pytest.raises(FormatError, match=r"names a\.parquet, but its folder has no such file"):
        read(tmp_path)
    with pytest.raises(FormatError, match="version 1 is missing"):
        read(commit(tmp_path, {"commitInfo": {}}, name=f"{2:020}.json"))


def test_checkpoints_in_several_files(written, tmp_path):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    actions = pq.read_table(whole := next((log := tmp_path / "_delta_log").glob("*.checkpoint.parquet")))
    for path in (whole, log / f"{0:020}.json"):
        path.unlink()
    for version, part, own in ((1, 1, actions[:2]), (1, 2, actions[2:]), (2, 1, actions[:1])):
        pq.write_table(own, log / f"{version:020}.checkpoint.{part:010}.{2:010}.parquet")
    assert rows_of(tmp_path) == ROWS[:2] + ROWS[4:]

    for path in log.glob("*.parquet"):
        path.unlink()
    (log / "_sidecars").mkdir()
    pq.write_table(actions.select(["add", "remove"]), side := log / "_sidecars/a.parquet")
    head = described(column("n", "long"), column("kind", "string"), partitions=["kind"], features=["v2Checkpoint"])

    def with_sidecar(path):
        sidecar = {"path": path, "sizeInBytes": side.stat().st_size, "modificationTime": 0}
        name = f"{1:020}.checkpoint.{uuid.UUID(int=1)}.json"
        return commit(tmp_path, {"checkpointMetadata": {"version": 1}}, *head, {"sidecar": sidecar}, name=name)

    assert rows_of(with_sidecar("a.parquet")) == ROWS[:2] + ROWS[4:]
    with pytest.raises(FormatError, match="outside of its log"):
        read(with_sidecar(side.as_uri()))


@pytest.mark.parametrize(("count", "length", "problem"), [(3_000_000, 1, "more actions"), (5000, 1 << 20, "max_ratio")])
def test_a_small_checkpoint_that_expands_is_refused(tmp_path, count, length, problem):
    paths = pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), ["a" * length])
    actions, checkpoint = (
        pa.table({"add": pa.StructArray.from_arrays([paths], ["path"])}),
        f"{0:020}.checkpoint.parquet",
    )
    pq.write_table(actions, commit(tmp_path, *described()) / "_delta_log" / checkpoint, compression="zstd")
    with pytest.raises(FormatError, match=problem):
        read(tmp_path)


def test_a_forked_process_reads_a_pipeline_that_was_made_before_and_is_told_to_make_no_other(written, tmp_path):
    code = """
        import os, sys, aioloader
        rows = aioloader.read(sys.argv[1])
        if not os.fork():
            print(len(list(aioloader.Loader(rows))), flush=True)
            try:
                aioloader.read(sys.argv[1])
            except aioloader.LoaderError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    count, error = run_script(tmp_path, code, written).stdout.splitlines()
    assert count == "7" and "call read() before the fork" in error


@pytest.mark.parametrize("kind", ["streamed", "shuffled", "indexed"])
def test_a_state_of_the_release_resumes(kind):
    saved, rows = (
        json.loads((GOLDEN / "states.json").read_text())[kind],
        read(GOLDEN / "table", indexed=kind == "indexed"),
    )
    with Loader(rows if kind == "streamed" else rows.shuffle()) as loader:
        loader.load_state_dict(saved["state"])
        assert list(loader) == saved["rest"]
