import contextlib

import pytest
from datasets.data_files import get_data_patterns, resolve_pattern
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import FetchError
from aioloader.sources.files.hub_splits import choose_split
from aioloader.storage.listing import Found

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
JOINED = "which are read as one: choose with split="
REPO = ["README.md", "en/a-1.csv", "en/a-2.csv", "en/b.csv", "en/deep/x/c.csv", "old/train.csv", "old/dev.csv"]


def found(paths):
    return [Found(f"hf://datasets/org/name/{path}", None, path) for path in paths]


def chosen(paths, split=None, config=None, readme=CARD):
    return [file.below for file in choose_split(found(paths), lambda _: readme, split, config)]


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


def test_a_config_alone_joins_its_splits_and_its_parser_options_are_named(caplog):
    assert chosen(REPO, config="2020") == ["old/train.csv", "old/dev.csv"]
    chosen(REPO, config="flat")
    joined, ignored = caplog.messages
    assert "'train', 'validation'" in joined and "split=" in joined and "'sep'" in ignored


PIECES = [
    "train",
    "training",
    "val",
    "valid",
    "dev",
    "test",
    "eval",
    "contest",
    "Train",
    "data",
    "x",
    "0",
    "-",
    "_",
    " ",
]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join).filter(lambda name: name == name.strip())
PATHS = st.one_of(
    st.lists(NAMES, min_size=1, max_size=3).map(lambda parts: "/".join(parts) + ".csv"),
    st.lists(NAMES, min_size=1, max_size=2).map(lambda parts: "/".join(parts) + "/a.csv"),
    st.sampled_from(["data/train-00000-of-00002.csv", "data/test_sft-00000-of-00001-9f.csv", "dataset_infos.json"]),
)


@settings(max_examples=40)
@given(st.lists(PATHS, max_size=4, unique_by=str.lower))
def test_names_tell_the_same_splits_as_they_do_to_datasets(tmp_path_factory, paths):
    root = tmp_path_factory.mktemp("splits")
    for path in [*paths, "plain.csv"]:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    inside = [path.relative_to(root).as_posix() for path in root.rglob("*.*")]
    splits = get_data_patterns(root.as_posix())
    for split, globs in splits.items():
        theirs = set()
        for glob in globs:
            with contextlib.suppress(FileNotFoundError):
                theirs |= {path[len(root.as_posix()) + 1 :] for path in resolve_pattern(glob, root.as_posix())}
        assert set(chosen(inside, str(split))) == theirs
    for split in {"train", "validation", "test"} - set(map(str, splits)):
        with pytest.raises(ValueError, match="has no split"):
            chosen(inside, split)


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
    assert chosen(REPO, readme=readme) == REPO
    with contextlib.suppress(ValueError):
        assert set(chosen(REPO, "train", readme=readme)) <= set(REPO)


@pytest.mark.parametrize(
    ("paths", "warning"),
    [
        (REPO, "the configs 'en', '2020', 'flat', which are read as one: choose with config= and split="),
        (["train/a.tar", "val/a.tar"], "the splits 'train', 'validation', " + JOINED),
        (["train-0.tar", "train-1.tar", "test.py", "eval.log"], None),
        (["2020/01/0000.parquet", "2021/01/0000.parquet"], None),
        ([*map("train/{}.tar".format, range(30_000)), "val/1.tar"], "the splits 'train', 'validation', " + JOINED),
        ([], None),
    ],
)
def test_with_no_choice_every_file_is_kept_and_joining_gets_one_warning(caplog, paths, warning):
    inside = found(paths)
    assert choose_split(inside, lambda _: CARD, None, None) is inside
    assert caplog.messages == ([f"hf://datasets/org/name/ has {warning}"] if warning else [])


def test_a_readme_that_cannot_be_read_matters_only_to_a_choice():
    def refuse(file):
        raise FetchError("HTTP 500")

    assert choose_split(found(REPO), refuse, None, None) == found(REPO)
    with pytest.raises(FetchError):
        choose_split(found(REPO), refuse, "train", None)


def test_a_repo_with_only_a_loading_script_is_refused_by_name():
    with pytest.raises(ValueError, match=r"only the loading script name\.py.*@~parquet"):
        chosen(["README.md", "name.py", "dataset_infos.json", "dummy/1.0.0/dummy_data.zip"], readme="")
    assert chosen(["name.py", "rows.txt"], "train") == ["rows.txt"]
