import gzip
import json
import shutil
import zipfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from aioloader import CollateError, FormatError, Loader, decode, read
from aioloader.media import load_audio, load_image
from tests.hub import serving
from tests.shards import Files, tar_of
from tests.support import load, run_script

MDS = Path(__file__).parents[2] / "golden/mds"


def write(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return folder


def numbers(pipeline):
    return [record["n"] for record in load(pipeline)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By the libraries' own writers, which leave threads behind."""
    folder = tmp_path_factory.mktemp("saved")
    code = """
        import io, json, datasets, numpy, soundfile
        from PIL import Image

        def sound(n):
            soundfile.write(file := io.BytesIO(), numpy.full(80, n / 16), 8000, format="FLAC")
            return {"bytes": file.getvalue(), "path": None}

        features = datasets.Features(
            n=datasets.Value("int64"), image=datasets.Image(), label=datasets.ClassLabel(names=["ant", "bee"]),
            audio={"bytes": datasets.Value("binary"), "path": datasets.Value("string")},
            grid=datasets.Array2D((2, 3), "float32"),
        )
        rows = [
            dict(n=n, image=Image.new("RGB", (5, 4), (n, 0, 0)), label=n % 2, audio=sound(n), grid=[[n] * 3] * 2)
            for n in range(12)
        ]
        data = datasets.Dataset.from_list(rows, features)
        data.to_parquet("parquet/train.parquet")
        data.save_to_disk("arrow", num_shards=3)
        datasets.load_from_disk("arrow").map(lambda row: {"n": -1})  # It leaves a cache file there.
        datasets.DatasetDict(train=data.select(range(9)), test=data.select(range(9, 12))).save_to_disk("dict")

        Json, values = datasets.Json, [7, "seven", {"digits": [7]}, None]
        features = datasets.Features(top=Json(), inner={"a": datasets.List(Json())}, raw=Json(decode=False))
        data = datasets.Dataset.from_list([dict(top=v, inner={"a": [v, 1]}, raw=[1]) for v in values], features)
        data.to_parquet("json.parquet")
        data.save_to_disk("json")
        with open("expected.json", "w") as file:
            json.dump(list(data), file)
    """
    done = run_script(folder, code)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", ["parquet", "arrow"])
def test_a_hugging_face_dataset_gives_its_images_sounds_arrays_and_classes(saved, name, indexed, caplog):
    assert name == "parquet" or list((saved / name).glob("cache-*.arrow"))
    pipeline = read(saved / name, indexed=indexed, arrays=True).map(decode).batch(12)
    (batch,) = load(pipeline)
    assert batch["n"].tolist() == batch["image"][:, 0, 3, 4].tolist() == list(range(12))
    assert batch["grid"].shape == (12, 2, 3) and batch["grid"].dtype == torch.float32
    assert (16 * batch["audio"]["array"][:, 0, 79]).tolist() == list(range(12))
    assert batch["audio"]["sampling_rate"].tolist() == [8000] * 12
    assert pipeline.classes == ["ant", "bee"] and not hasattr(read(saved / name, columns=["n"]), "classes")
    assert caplog.text == ""


def test_a_dataset_dict_needs_a_split(saved):
    assert numbers(read(saved / "dict", split="test")) == numbers(read(saved / "dict/test")) == [9, 10, 11]
    with pytest.raises(ValueError, match=r"has the splits .*'test'.*: choose one with split="):
        read(saved / "dict")
    assert sorted(numbers(read(saved / "dict", split="all"))) == list(range(12))
    with pytest.raises(ValueError, match="files of a folder"):
        read(saved / "parquet/train.parquet", split="test")


def test_a_split_on_the_hub(saved, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        train = (saved / "parquet/train.parquet").read_bytes()
        names = {"data/train-00000-of-00001.parquet": train, "data/test-00000-of-00001.parquet": b"not read"}
        hub.add("datasets/org/name", {"README.md": "A set", **names})
        pipeline = read("hf://datasets/org/name", split="train")
        assert numbers(pipeline) == list(range(12)) and pipeline.classes == ["ant", "bee"]


def test_a_shard_that_a_manifest_names_must_be_there(saved, tmp_path):
    shutil.copytree(saved / "arrow", tmp_path / "copy")
    (tmp_path / "copy/data-00001-of-00003.arrow").unlink()
    with pytest.raises(FormatError, match=r"state\.json names data-00001-of-00003\.arrow, but there is no such file"):
        read(tmp_path)


def test_mds_shards_are_read_once_by_their_index(tmp_path, server):
    plain, packed = MDS / "plain/index.json", MDS / "zstd/index.json"
    count = sum(shard["samples"] for shard in json.loads(packed.read_text())["shards"])
    for each in (plain, packed):  # Its own reader unpacks shards beside the compressed ones.
        shutil.copytree(each.parent, tmp_path, dirs_exist_ok=True)
    server.answer = Files(packed.parent)
    assert len(load(read(tmp_path))) == len(load(read(f"{server.url}/index.json"))) == count > 0


@pytest.mark.parametrize("name", ["state.json", "index.json"])
def test_a_damaged_manifest_is_not_taken_for_no_manifest(saved, tmp_path, name):
    shutil.copytree(saved / "arrow" if name == "state.json" else MDS / "plain", tmp_path, dirs_exist_ok=True)
    text, key = (tmp_path / name).read_text(), "_data_files" if name == "state.json" else "shards"
    shards = json.loads(text)[key]
    nameless = {"format": "mds", "raw_data": None, "zip_data": None, "filename": None}
    others = [{}, [], None, *({key: each} for each in (5, [], [5], [nameless], shards + shards[:1]))]
    for damaged in ["", text[:9], text[:-9], "\0" * 50, "[" * 100_000, *map(json.dumps, others)]:
        (tmp_path / name).write_text(damaged)
        with pytest.raises(FormatError, match=f"{name} is damaged.*restore it"):
            read(tmp_path)
    with pytest.raises(FormatError, match="twice"):
        read(tmp_path / name)


def test_a_file_that_only_has_a_manifests_name_is_data(tmp_path):
    assert numbers(read(write(tmp_path, {"index.json": b'{"n": 0}\n{"n": 1, "shards": 5}'}))) == [0, 1]


def test_a_saved_dataset_that_has_lost_its_manifest_or_a_split(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    (tmp_path / "arrow/state.json").unlink()
    with pytest.raises(ValueError, match=r"unclear whether cache-.*glob"):
        read(tmp_path / "arrow")
    shutil.rmtree(tmp_path / "dict/test")
    assert numbers(read(tmp_path / "dict", split="train")) == list(range(9))
    with pytest.raises(FormatError, match=r"dataset_dict\.json names test/state\.json"):
        read(tmp_path / "dict", split="all")


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ("a-00000-of-00002 a-00001-of-00002 b-00000-of-00001", None),
        ("a_01_of_02 a_02_of_02", None),
        ("a-00-of-01 a-01-of-01", None),
        ("x/a-0-of-2 y/a-1-of-2", None),
        ("x/a-0-of-1 y/a-0-of-2 y/a-1-of-2", None),
        ("a-0-of-1-en a-0-of-1-fr", None),
        ("best-10-of-2020 best-10-of-2021", None),
        ("a-00000-of-00003 a-00002-of-00003", "number 1 is missing"),
        ("a-00001-of-00002-0123456789abcdef a-00002-of-00002-fedcba9876543210", None),
        ("a-00000-of-00002-0123456789abcdef", "number 1 is missing"),
        ("a-00001-of-00003 a-00002-of-00003", "number 0 is missing"),
        ("a-00001-of-00003 a-00003-of-00003", "number 2 is missing"),
        ("x/a-0-of-2 x/a-1-of-2 y/a-0-of-2", "y/a-0-of-2.jsonl is one of 2 shards"),
        ("a-000000000-of-999999999", "number 1 is missing"),
        ("a-00000-of-00001 a-00000-of-00002 a-00001-of-00002", "the same records"),
        ("a-0-of-1-0123456789abcdef a-0-of-1-fedcba9876543210", "the same records"),
        ("a-1-of-3 a-3-of-3", "number 2 is missing"),
        ("a-1-of-2 a-2-of-2", None),
        ("a-0-of-1 a-0-of-1(1)", "the same records"),
    ],
)
def test_numbered_shards_must_each_be_there_once(tmp_path, names, problem):
    write(tmp_path, {f"{name}.jsonl": {"n": n} for n, name in enumerate(names.split())})
    if problem:
        with pytest.raises(FormatError, match=f"{problem}.*glob"):
            read(tmp_path)
    assert sorted(numbers(read(f"{tmp_path}/**/*" if problem else tmp_path))) == list(range(len(names.split())))


def test_only_the_chosen_split_must_be_whole(tmp_path):
    write(tmp_path, {"data/train-00000-of-00001.jsonl": {"n": 0}, "data/test-00000-of-00002.jsonl": {"n": 1}})
    assert numbers(read(tmp_path, split="train")) == [0]
    with pytest.raises(FormatError, match="number 1 is missing"):
        read(tmp_path, split="test")


def card(files):
    return f"---\nconfigs:\n- config_name: default\n  data_files: {json.dumps(files)}\n---\n".encode()


@pytest.mark.parametrize("split", [None, "all", "train"])
def test_a_cards_files_are_read_even_if_hidden_and_must_be_there(tmp_path, split):
    write(tmp_path, {"a.jsonl": {"n": 0}, ".data/b.jsonl": {"n": 1}, ".c.jsonl": {"n": 2}, ".d.jsonl": {"n": 3}})
    write(tmp_path, {"README.md": card(["a.jsonl", ".data/*", ".c.jsonl"])})
    assert sorted(numbers(read(tmp_path, split=split))) == [0, 1, 2]
    for missing in ("e.jsonl", ".e.jsonl", f"../{tmp_path.name}/.d.jsonl"):
        with pytest.raises(ValueError, match=f"the README names {missing}"):
            read(write(tmp_path, {"README.md": card(["a.jsonl", missing])}), split=split)


def test_a_card_may_choose_some_shards_of_a_whole_set(tmp_path):
    write(tmp_path, {f"a-0{n}-of-03.jsonl": {"n": n} for n in range(3)})
    splits = [{"split": "train", "path": "a-0[01]-*"}, {"split": "test", "path": "a-02-*"}]
    write(tmp_path, {"README.md": card(splits)})
    assert [numbers(read(tmp_path, split=split)) for split in ("train", "test")] == [[0, 1], [2]]
    (tmp_path / "a-01-of-03.jsonl").unlink()
    with pytest.raises(FormatError, match="number 1 is missing"):
        read(tmp_path, split="train")


def test_a_split_that_an_earlier_save_has_left_is_not_read(saved, tmp_path):
    folder = shutil.copytree(next(saved.rglob("dataset_dict.json")).parent, tmp_path / "copy")
    train = len(load(read(folder, split="train")))
    assert len(load(read(folder, split="all"))) > train
    write(folder, {"dataset_dict.json": {"splits": ["train"]}})
    assert len(load(read(folder))) == len(load(read(folder, split="all"))) == train


def test_a_file_beside_its_compressed_copy_is_not_read_twice(tmp_path):
    with pytest.raises(FormatError, match=r"a\.jsonl and a\.jsonl\.gz seem to hold the same records"):
        read(write(tmp_path, {"a.jsonl": {"n": 0}, "a.jsonl.gz": gzip.compress(b'{"n": 0}')}))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, b"") for name in ("a.jsonl.gz", "a.json.xz", "a.CSV.ZST", "a.msgpack.gz", "a.tfrecord.gz-0-of-1")),
        ("a.csv.gz", b"\x1f"),
        ("a.tsv.bz2", b"BZh9"),
    ],
)
def test_a_compressed_file_without_a_whole_header_is_an_error(tmp_path, name, data):
    with pytest.raises(FormatError, match=f"{name} is {'truncated' if data else 'empty'}"):
        load(read(write(tmp_path, {name: data})))


def test_no_records_may_be_compressed_and_a_plain_file_may_be_misnamed(tmp_path):
    assert numbers(
        read(write(tmp_path, {"a.jsonl.gz": gzip.compress(b""), "b.jsonl": b"", "c.jsonl.gz": b'{"n":1}'}))
    ) == [1]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", ["json.parquet", "json"])
def test_json_columns_give_what_datasets_gives(saved, name, indexed):
    assert load(read(saved / name, indexed=indexed)) == json.loads((saved / "expected.json").read_text())
    assert load(read(saved / name, indexed=indexed, columns=["top"], types={"top": str}))[1] == {"top": '"seven"'}


def test_a_json_column_of_any_writer_is_parsed_and_bad_json_is_a_bad_record(tmp_path):
    pq.write_table(pa.table({"v": pa.array(["[1, 2]", "{"], pa.json_())}), tmp_path / "a.parquet", store_schema=False)
    with Loader(read(tmp_path, arrays=True, errors="skip")) as loader:
        assert [row["v"].tolist() for row in loader] == [[1, 2]]
        assert "column 'v' has '{', which does not convert to JSON" in str(loader.skipped[0].error)


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        ({"index.json": {"chunks": [], "config": {}}, "chunk-0-0.bin": b"x"}, "LitData"),
        ({"metadata/v1.metadata.json": {}, "data/a.parquet": b"x"}, "Iceberg"),
        ({"manifest.json": {"files": 1}, "a.h5": b"x"}, r"manifest\.json seems only to describe.*a\.h5"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_refused_by_its_name(tmp_path, contents, name):
    with pytest.raises(ValueError, match=name):
        read(write(tmp_path, contents))


@pytest.mark.parametrize(
    "other", ["part-0.json.gz", "part-0.avro", "part-0", "more.zip", "cache.arrow", "_a.jsonl", "_more/a.jsonl"]
)
def test_no_file_that_may_hold_records_is_passed_over(tmp_path, other):
    notes = ["README.md", "LICENSE", "stats.json", "images/1.jpg", "_metadata", "_temporary/0/a.jsonl"]
    assert numbers(read(write(tmp_path, {"part-1.jsonl": {"n": 2}, **dict.fromkeys(notes, b"")}))) == [2]
    with pytest.raises(ValueError, match=f"{other}.*glob"):
        read(write(tmp_path, {other: gzip.compress(b'{"n": 0}')}))


def test_a_format_leaves_out_the_others_but_none_of_its_own(tmp_path):
    write(tmp_path, {"a.csv": b"n\n1\n", "b.npy": b"", "c.json": {}, "d.zip": b""})
    assert numbers(read(tmp_path, format="csv")) == ["1"]
    with pytest.raises(ValueError, match=r"whether b\.csv\.lz4 .*glob"):
        read(write(tmp_path, {"b.csv.lz4": b""}), format="csv")


def test_a_json_file_that_may_describe_the_others_is_neither_read_nor_passed_over(tmp_path):
    write(tmp_path, {"games.json": {"n": 0}, "team_stats.json": {"n": 1}})
    with pytest.raises(ValueError, match=r"whether team_stats\.json .*format="):
        read(tmp_path)
    assert numbers(read(tmp_path, format="json")) == [0, 1]


def test_a_remote_table_cannot_make_a_decoder_open_a_local_file(tmp_path, server):
    Image.new("RGB", (2, 2)).save(photo := tmp_path / "private.png")
    struct = {"bytes": None, "path": str(photo)}
    pq.write_table(pa.Table.from_pylist([{"image": struct, "more": [struct]}]), tmp_path / "a.parquet")
    assert load(read(tmp_path / "a.parquet").map(decode))[0]["more"][0].shape == (3, 2, 2)
    server.answer = Files(tmp_path)
    (row,) = load(read(f"{server.url}/a.parquet"))
    for use in (
        lambda: decode({"more": row["more"]}),
        *(partial(each, row["image"]) for each in (load_image, load_audio)),
    ):
        with pytest.raises(FormatError, match="a remote table may not name a local file"):
            use()
    assert load_image(row["image"]["path"]).shape == (3, 2, 2)


def test_types_convert_the_fields_of_a_tar_sample(tmp_path):
    fields = {"cls": b"3\n", "txt": "é".encode(), "json": b"[1]", "jpg": b"x"}
    members = [(f"{key}.{field}", data) for key in range(100) for field, data in fields.items()]
    write(tmp_path, {"a.tar": tar_of([*members, ("bad.cls", b"x")])})
    with Loader(read(tmp_path, types={"cls": int, "txt": str, "json": json.loads}, errors="skip")) as loader:
        assert [[each[field] for field in fields] for each in loader] == [[3, "é", [1], b"x"]] * 100
        assert "in sample 'bad', column 'cls' has 'x'" in str(loader.skipped[0].error)
    with pytest.raises(ValueError, match="skip_rows= counts lines"):
        read(tmp_path, skip_rows=1)


def test_the_tables_in_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "n\n1\n")
        archive.writestr("README.txt", "A set")
    assert load(read(tmp_path / "a.csv.zip")) == load(read(tmp_path)) == [{"n": "1"}]


@pytest.mark.parametrize("indexed", [False, True])
def test_hive_partitions_are_columns(tmp_path, indexed):
    table = pa.table({"n": [0, 1, 2], "year": [2020, 2021, None], "zip": ["01234", "9", "a/b"]})
    pq.write_to_dataset(table, root := tmp_path / "lr=0.1", partition_cols=["year", "zip"])
    for pattern in (root, f"{root}/*/*/*.parquet", sorted(root.rglob("*.parquet"))):
        assert load(read(pattern, indexed=indexed)) == table.to_pylist()
    assert load(read(root, indexed=indexed, columns=["zip"])) == table.select(["zip"]).to_pylist()
    (batch,) = load(read(root / "year=2020", indexed=indexed, columns=["n", "year"], types={"year": float}).batch(2))
    assert {key: each.tolist() for key, each in batch.items()} == {"n": [0], "year": [2020.0]}


def test_each_of_many_partitions_has_its_own_value(tmp_path):
    table = pa.table({name: [at] for at, name in enumerate("nhgfedcba")})
    pq.write_to_dataset(table, tmp_path, partition_cols=table.column_names[1:])
    assert [list(row.items()) for row in load(read(tmp_path))] == [list(table.to_pylist()[0].items())]


def test_a_files_own_column_wins_over_its_folders(tmp_path):
    (tmp_path / "day=1").mkdir()
    pq.write_table(pa.table({"day": ["Monday"], "n": [0]}), tmp_path / "day=1/a.parquet")
    assert load(read(tmp_path, columns=["day"])) == [{"day": "Monday"}]
    write(tmp_path / "text", {"day=1/a.jsonl": b'{"day": "Monday"}\n{"n": 0}'})
    assert load(read(tmp_path / "text")) == [{"day": "Monday"}, {"n": 0, "day": 1}]


def test_a_tar_field_that_a_sample_lacks_is_named(tmp_path):
    write(tmp_path, {"a.tar": tar_of([("0.jpeg", b"x"), ("0.cls", b"1"), ("1.jpg", b"y"), ("1.txt", b"z")])})
    with Loader(read(tmp_path, columns=["jpg"], errors="skip")) as loader:
        assert [record["jpg"] for record in loader] == [b"y"]
        assert "sample '0' has no field 'jpg', only ['jpeg', 'cls']" in str(loader.skipped[0].error)
    write(tmp_path, {"a.tar": tar_of([("0.txt", b"x"), ("1.txt", b"y"), ("1.cls", b"1")])})
    with pytest.raises(CollateError, match=r"\['cls'\] is in"):
        load(read(tmp_path).batch(2))
