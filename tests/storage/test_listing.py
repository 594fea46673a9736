"""`files`, and the patterns that it shares with `read`."""

import glob

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FetchError, Loader, files
from aioloader.storage.listing import expand, matches
from tests.resume import check_resume
from tests.support import load

NAMES = ["a/1.jpg", "a/2.png", "a/deep/3.jpg", "b/4.jpg", "top.txt", "odd[1]{2,3}.txt"]
CLUTTER = ["a/._1.jpg", "a/.DS_Store", ".git/x.jpg", "__MACOSX/a/1.jpg", "a/Thumbs.db"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in NAMES + CLUTTER:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", sorted(NAMES)),
        ("*/*.jpg", ["a/1.jpg", "b/4.jpg"]),
        ("**/*.jpg", ["a/1.jpg", "a/deep/3.jpg", "b/4.jpg"]),
        ("{b,a}/*.jpg", ["a/1.jpg", "b/4.jpg"]),
        ("*/*.{png,jpg,gif}", ["a/1.jpg", "a/2.png", "b/4.jpg"]),
        ("odd[1]{2,3}.txt", ["odd[1]{2,3}.txt"]),
    ],
)
def test_a_pattern_names_its_files_in_order(pattern, expected, tree):
    assert load(files(tree / pattern)) == [str(tree / name) for name in expected]
    assert load(files(tree / pattern).fetch()) == [name.encode() for name in expected]


def test_a_list_is_sorted_and_overlapping_patterns_repeat_nothing(tree):
    listed = files([tree / "b", tree / "*/*.jpg", str(tree / "a/1.jpg")])
    assert load(listed) == [str(tree / "a/1.jpg"), str(tree / "b/4.jpg")]
    check_resume(lambda c: listed.shuffle().fetch(concurrency=c))


def test_labels_come_from_folders(tree):
    labelled = files(tree, labels="folder").shuffle().fetch(field=0)
    assert labelled.classes == ["a", "b"] and len(Loader(labelled)) == 4
    assert sorted(load(labelled)) == [(b"a/1.jpg", 0), (b"a/2.png", 0), (b"a/deep/3.jpg", 0), (b"b/4.jpg", 1)]
    assert files(tree / "*/*.jpg", labels="folder").classes == ["a", "b"]
    assert not hasattr(files(tree), "classes")
    with pytest.raises(ValueError, match="a folder for each class"):
        files(tree / "b", labels="folder")


@pytest.mark.parametrize("pattern", ["none", "*.none", "{0..3}.jpg", "a/*.gif"])
def test_a_pattern_that_matches_nothing_is_an_error(pattern, tree):
    with pytest.raises(FileNotFoundError, match="no files match"):
        files(tree / pattern)
    with pytest.raises(FetchError, match="no files match"):
        files([tree / "a", tree / "*.none"])


def test_http_cannot_be_listed(server):
    with pytest.raises(FetchError, match="HTTP has no listings"):
        files(f"{server.url}/*.tar")
    assert load(files(f"{server.url}/{{8..9}}?a=*")) == [f"{server.url}/8?a=*", f"{server.url}/9?a=*"]
    assert not server.requests


def test_braces():
    assert expand("s-{008..010}.{a,b}") == [f"s-{n}.{end}" for n in ("008", "009", "010") for end in "ab"]
    assert expand("{9..11}") == ["9", "10", "11"] and expand("{0..4..2}{x}") == ["0{x}", "2{x}", "4{x}"]
    with pytest.raises(ValueError, match="more than"):
        expand("{0..99999999999}")


@given(st.lists(st.sampled_from(["*", "**", "a", "deep", "*.jpg", "[1-3].*", "?", ".*"]), min_size=1, max_size=3))
def test_remote_globs_match_as_local_ones_do(tree, steps):
    found = {name for name in glob.glob("/".join(steps), root_dir=tree, recursive=True) if (tree / name).is_file()}
    assert {name for name in NAMES + CLUTTER if matches(steps, name.split("/"))} == found
