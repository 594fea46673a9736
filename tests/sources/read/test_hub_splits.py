"""Splits and configs, as `read`, `files` and `tokens` find them."""

import contextlib
import json
import zipfile

import numpy as np
import pytest
from datasets.data_files import get_data_patterns, resolve_pattern
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import files, read, tokens
from aioloader.sources.read.splits import DatasetFolder, is_data
from aioloader.storage.listing import Found
from tests.support import examples, load

CARD = """\ufeff---\r
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: ./en/a-*
  - split: held_out
    path: [en/b.csv, "en/deep/**.csv", en/b.csv]
- config_name: 2020
  data_dir: old/
- config_name: flat
  data_dir: old
  data_files: ["*.csv"]
  sep: ";"
---
# Title
"""
REPO = ["README.md", "en/a-1.csv", "en/a-2.csv", "en/b.csv", "en/deep/x/c.csv", "old/train.csv", "old/dev.csv"]


def found(paths):
    return [Found(f"hf://datasets/org/name/{path}", None, path) for path in paths]


def chosen(paths, split=None, config=None, readme=CARD):
    folder = DatasetFolder(found(paths), lambda _: readme, split, config, is_data)
    folder.check(taken := folder.chosen())
    return [file.below for file in taken]


def write(folder, contents):
    """A file without content gets one record: its own path."""
    for path in contents:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        own = contents[path] if isinstance(contents, dict) else None
        (folder / path).write_bytes((own or json.dumps({"path": path})).encode("latin-1"))
    return folder


def paths_read(folder, **options):
    return [record["path"] for record in load(read(folder, **options))]


def paths_listed(folder, **options):
    return [path[len(str(folder)) + 1 :].replace("\\", "/") for path in load(files(folder, **options))]


@pytest.mark.parametrize(
    ("split", "config", "expected"),
    [
        ("train", None, ["en/a-1.csv", "en/a-2.csv"]),
        ("held_out", "en", ["en/b.csv", "en/deep/x/c.csv"]),
        ("validation", "2020", ["old/dev.csv"]),
        ("train", "flat", ["old/train.csv", "old/dev.csv"]),
    ],
)
def test_the_readmes_configs_say_which_files(split, config, expected):
    assert chosen(REPO, split, config) == expected


def test_a_config_with_several_splits_needs_one_of_them():
    with pytest.raises(ValueError, match=r"config '2020' .* has the splits 'train', 'validation'.*split="):
        chosen(REPO, config="2020")
    assert chosen(REPO, "all", "2020") == chosen(REPO, config="flat") == ["old/train.csv", "old/dev.csv"]
    with pytest.raises(ValueError, match=r"has the configs 'en', '2020', 'flat': choose with config="):
        chosen(REPO)
    assert chosen(REPO, "all") == REPO


WORDS = st.sampled_from(["train", "training", "val", "valid", "dev", "test", "eval"])
AROUND = st.sampled_from(["{}", "x_{}", "{}_0", "0{}0", "x.{}.x", "con{}"])
LAYOUTS = st.sampled_from(["{}.csv", "x/{}.csv", "{}/a.csv", "x/{}/y/a.csv", "data/{}-00000-of-00002.csv"])
PATHS = st.builds(
    lambda layout, around, words: [layout.format(around.format(word)) for word in words],
    LAYOUTS,
    AROUND,
    st.lists(WORDS, min_size=1, max_size=4, unique=True),
)


@settings(max_examples=examples(40))
@given(PATHS)
def test_names_tell_the_same_splits_as_they_do_to_datasets(tmp_path_factory, paths):
    root = tmp_path_factory.mktemp("splits")
    for path in (inside := [*paths, "plain.csv"]):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    splits = get_data_patterns(root.as_posix())
    for split, globs in splits.items():
        theirs = set()
        for glob in globs:
            with contextlib.suppress(FileNotFoundError):
                theirs |= {path[len(root.as_posix()) + 1 :] for path in resolve_pattern(glob, root.as_posix())}
        try:
            assert set(chosen(inside, str(split))) == theirs
        except ValueError as error:  # One word inside a longer name may be chance.
            assert "unclear whether plain.csv" in str(error) and len(splits) == 1
    for split in {"train", "validation", "test"} - set(map(str, splits)):
        with pytest.raises(ValueError, match=r"has no split|unclear whether plain\.csv"):
            chosen(inside, split)


@pytest.mark.parametrize(
    "paths",
    [
        ["cooking.jsonl", "steam train history.jsonl"],
        ["cooking.jsonl", "steam train history.jsonl", "test drives.jsonl", "weather.jsonl"],
        ["cooking/a.jsonl", "model_train_sets/a.jsonl"],
        ["train/a.jsonl", "train_more.jsonl"],
    ],
)
def test_a_word_in_a_name_does_not_hide_other_files(tmp_path, paths):
    with pytest.raises(ValueError, match=r"unclear whether .*glob"):
        read(write(tmp_path, paths), split="train")
    assert paths_read(tmp_path, split="all") == paths


def test_words_that_are_no_chance_leave_other_files_out(tmp_path):
    assert paths_read(write(tmp_path, ["x_train.jsonl", "notes.txt"]), split="train") == ["x_train.jsonl"]
    assert paths_read(write(tmp_path, ["x_test.jsonl", "sample.jsonl"]), split="train") == ["x_train.jsonl"]


@pytest.mark.parametrize("split", [None, "train", "all"])
@pytest.mark.parametrize(
    ("globs", "paths"),
    [
        ("data/*", ["data/__b.jsonl", "data/_a.jsonl", "data/c.jsonl"]),
        ("'**/*.json'", ["_more/a.json", "a.json", "features.json", "meta.json", "team_stats.json"]),
        ("[_checkpoints/a.jsonl, config.json]", ["_checkpoints/a.jsonl", "config.json"]),
        ("stats.json", ["stats.json"]),
    ],
)
def test_the_files_of_a_card_are_read_whatever_their_names(tmp_path, split, globs, paths):
    write(tmp_path, {"README.md": f"---\nconfigs:\n- config_name: default\n  data_files: {globs}\n---\n"})
    write(tmp_path, [*paths, "_temporary/0/a.json"])
    assert paths_read(tmp_path, split=split) == paths


def test_the_hubs_parquet_copy_has_a_folder_for_each_config_and_split():
    paths = ["a/train-part0/0000.parquet", "a/train-part1/0000.parquet", "a/test_r1/0000.parquet"]
    paths.append("b/partial-train/0000.parquet")
    assert chosen(paths, "train", "a") == paths[:2]
    with pytest.raises(ValueError, match="its splits are 'partial-train'"):
        chosen(paths, "train", "b")


def test_a_saved_dataset_dict_has_a_folder_for_each_split():
    paths = ["dataset_dict.json", "odd/state.json", "odd/dataset_info.json", "odd/data.arrow", "train/data.arrow"]
    assert chosen(paths, "odd") == paths[1:4]


def card(*entries):
    return f"---\nconfigs: [{', '.join(entries)}]\n---\n"


@pytest.mark.parametrize(
    ("readme", "split", "config", "message"),
    [
        (CARD, "test", None, "config 'en' of hf://datasets/org/name/ has no split 'test': .* 'train', 'held_out'"),
        (CARD, None, "fr", "no config 'fr': its configs are 'en', '2020', 'flat'"),
        ("no card", None, "fr", "its configs are 'default'"),
        (card("{config_name: a}", "{config_name: b}"), "train", None, "pass config=, one of 'a', 'b'"),
        (card("{config_name: a, data_files: [en/b.csv, gone.csv]}"), "train", None, "names gone.csv .* no such file"),
        (card("{config_name: a, data_files: gone/*}"), "train", None, "nothing matches 'gone/\\*'"),
        (card("{config_name: a, data_dir: gone}"), "train", None, "nothing matches 'gone/"),
        (card("{data_files: a}"), "train", None, "README.md: each needs a config_name"),
        (card("{"), "train", None, "README.md: its YAML is not valid"),
        (card("!!python/name:os.getcwd ''"), "train", None, "its YAML is not valid"),
        pytest.param(card("{a: " * 1500), "train", None, "its YAML is not valid", id="deep"),
    ],
)
def test_a_wrong_choice_or_card_says_what_there_is(readme, split, config, message):
    with pytest.raises(ValueError, match=message):
        chosen(REPO, split, config, readme)


@given(st.integers(0, len(CARD)), st.integers(0, 30), st.text("-:[]{}*&!'\n ab0", max_size=5))
def test_a_damaged_card_raises_nothing_but_value_error(at, length, text):
    readme = CARD[:at] + text + CARD[at + length :]
    assert chosen(REPO, "all", readme=readme) == REPO
    with contextlib.suppress(ValueError):
        assert set(chosen(REPO, "train", readme=readme)) <= set(REPO)


@pytest.mark.parametrize("paths_of", [paths_read, paths_listed])
@pytest.mark.parametrize(
    ("train", "held_out", "name"),
    [
        (["train.jsonl"], ["test.jsonl"], "test"),
        (["Training/a.jsonl"], ["Testing/a.jsonl"], "test"),
        (["train2017/a.jsonl"], ["val2017/a.jsonl"], "validation"),
        (["trainset.jsonl"], ["DevSet.jsonl"], "dev"),
        (["web_train_1.jsonl", "web_train_2.jsonl"], ["web_val_0.jsonl"], "val"),
        (["train/a.jsonl"], ["holdout.jsonl"], "test"),
        (["train_data/train.jsonl"], ["train_data/test.jsonl"], "test"),
        (["train/test_tube/a.jsonl"], ["val/train/a.jsonl"], "validation"),
        (["set=train/a.jsonl"], ["set=test/a.jsonl"], "test"),
        (["year=1/split=train/a.jsonl"], ["year=1/split=later/a.jsonl"], "later"),
        (["data/train-00000-of-00001.jsonl"], ["data/odd-00000-of-00001.jsonl"], "odd"),
    ],
)
def test_splits_are_joined_only_on_request(tmp_path, paths_of, train, held_out, name):
    write(tmp_path, train + held_out)
    with pytest.raises(ValueError, match=r"has the splits .*'train'.*: choose one with split="):
        paths_of(tmp_path)
    assert (paths_of(tmp_path, split="train"), paths_of(tmp_path, split=name)) == (train, held_out)
    assert paths_of(tmp_path, split="all") == sorted(train + held_out)


@pytest.mark.parametrize("paths_of", [paths_read, paths_listed])
@pytest.mark.parametrize(
    "paths",
    [
        ["train-0.jsonl", "train-1.jsonl"],
        ["a.jsonl", "train.jsonl"],
        ["test/a.jsonl", "test/b.jsonl"],
        ["split=test/a.jsonl"],
        ["air.jsonl", "blood test.jsonl", "cooking.jsonl", "steam train.jsonl", "weather.jsonl"],
    ],
)
def test_a_folder_of_one_split_needs_no_choice(tmp_path, paths_of, paths):
    assert paths_of(write(tmp_path, paths)) == paths


def test_a_large_folder_shows_its_splits_too():
    with pytest.raises(ValueError, match="the splits 'train', 'validation'"):
        chosen([*map("train/{}.tar".format, range(30_000)), "val/1.tar"])


def test_only_the_files_that_would_be_read_show_splits(tmp_path):
    write(tmp_path, ["rows.jsonl", "train/1.jpg", "test/2.jpg", "train.txt", "test.py", "eval.log"])
    assert paths_read(tmp_path) == ["rows.jsonl"]
    write(kaggle := tmp_path / "b", ["train.jsonl", "test.jsonl", "train/1.jpg", "test/2.jpg"])
    assert paths_read(kaggle, split="test") == ["test.jsonl"]
    assert paths_listed(kaggle, split="test") == ["test/2.jpg"]


def test_a_held_out_split_does_not_join_files_without_a_word(tmp_path):
    write(tmp_path, ["a.jsonl", "b.jsonl", "test.jsonl"])
    with pytest.raises(ValueError, match=r"the split 'test', and also files such as a\.jsonl"):
        read(tmp_path)
    assert paths_read(tmp_path, split="test") == ["test.jsonl"]
    assert paths_listed(write(tmp_path / "photos", ["a.jpg", "test.jpg"])) == ["a.jpg", "test.jpg"]


def test_a_word_in_a_few_names_makes_no_split(tmp_path):
    write(tmp_path, ["air.jsonl", "cooking.jsonl", "Steam Train.jsonl"])
    with pytest.raises(ValueError, match=r"only those such as Steam Train\.jsonl"):
        read(tmp_path, split="train")


def test_a_word_chooses_among_those_of_its_split(tmp_path):
    write(tmp_path, ["dev.jsonl", "val.jsonl"])
    assert paths_read(tmp_path, split="dev") == ["dev.jsonl"]
    assert paths_read(tmp_path, split="validation") == ["dev.jsonl", "val.jsonl"]


def test_a_split_that_is_called_all_is_that_split():
    paths = ["data/all-00000-of-00001.csv", "data/test-00000-of-00001.csv"]
    assert chosen(paths, "all") == paths[:1]


def test_a_glob_is_its_own_choice(tmp_path):
    write(tmp_path, ["train.jsonl", "test.jsonl"])
    assert paths_read(tmp_path / "*") == paths_read(tmp_path / "*", split="all") == ["test.jsonl", "train.jsonl"]
    for source in (read, files, lambda *pattern, split: tokens(*pattern, 4, split=split)):
        with pytest.raises(ValueError, match="name the dataset's folder"):
            source(tmp_path / "*", split="train")


def test_the_splits_of_an_archive_in_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name in ("train.jsonl", "test.jsonl"):
            archive.writestr(name, json.dumps({"path": name}))
    for pattern in (tmp_path, tmp_path / "set.zip"):
        with pytest.raises(ValueError, match="has the splits"):
            read(pattern)
        assert paths_read(pattern, split="train") == ["train.jsonl"]


def test_token_files_have_splits(tmp_path):
    for value, name in enumerate(["train.bin", "val.bin"]):
        np.full(4, value, np.uint16).tofile(tmp_path / name)
    write(tmp_path, ["meta.pkl", "test.txt"])
    with pytest.raises(ValueError, match="has the splits 'train', 'validation':"):
        tokens(tmp_path, 4, "uint16")
    for split, values in (("train", [0]), ("val", [1]), ("all", [0, 1])):
        assert [row["input_ids"][0] for row in load(tokens(tmp_path, 4, "uint16", split=split))] == values


def test_files_that_a_card_does_not_name_do_not_join_its_split(tmp_path):
    write(tmp_path, {"README.md": card("{config_name: default, data_files: a.jsonl}"), "a.jsonl": None})
    assert paths_read(tmp_path) == ["a.jsonl"]
    with pytest.raises(ValueError, match=r"the split 'train', and also files such as raw\.jsonl"):
        read(write(tmp_path, ["raw.jsonl"]))
    assert paths_read(tmp_path, split="train") == ["a.jsonl"]


@pytest.mark.parametrize("split", [None, "train", "all"])
@pytest.mark.parametrize(
    ("options", "text", "rows"),
    [
        ("column_names: [q, a]", "why,so\n", [{"q": "why", "a": "so"}]),
        ("header: null", "why,so\n", [{"column_1": "why", "column_2": "so"}]),
        ("sep: ':', keep_default_na: false", "q:a,b\nwhy:so,x\n", [{"q": "why", "a,b": "so,x"}]),
        ("skiprows: 1, encoding: cp1252", "x,y\nq,a\né,b\n", [{"q": "é", "a": "b"}]),
    ],
)
def test_a_cards_options_are_applied(tmp_path, split, options, text, rows):
    write(tmp_path, {"README.md": card(f"{{config_name: default, {options}}}"), "a.csv": text})
    assert load(read(tmp_path, split=split)) == rows


def test_a_cards_options_give_way_to_the_callers_or_are_refused(tmp_path):
    write(tmp_path, {"one/README.md": card("{config_name: a, names: [q]}"), "one/a.csv": "x\ny\n", "b.csv": "x\nz\n"})
    assert load(read(tmp_path / "one", header=True)) == load(read(tmp_path / "one/*.csv")) == [{"x": "y"}]
    with pytest.raises(ValueError, match="for only some of these files"):
        read([tmp_path / "one", tmp_path / "b.csv"])
    write(tmp_path, {"one/README.md": card("{config_name: a, comment: '#'}")})
    with pytest.raises(ValueError, match=r"sets comment: '#', which read\(\) cannot apply.*glob"):
        read(tmp_path / "one")


def test_a_repo_with_only_a_loading_script_is_refused_by_name(tmp_path):
    write(tmp_path, ["README.md", "name.py", "dataset_infos.json", "dummy/1.0.0/dummy_data.zip"])
    with pytest.raises(ValueError, match=r"only the loading script name\.py.*@~parquet"):
        read(tmp_path)
    assert "name.py" in paths_listed(tmp_path)
