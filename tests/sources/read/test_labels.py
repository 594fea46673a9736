"""`files(labels="folder")`: a class has one label in every split, or an error says why not."""

import zipfile

import fsspec
import pytest

from aioloader import files
from tests.support import load


def write(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return folder


def labels(pattern, **options):
    return [label for _, label in load(files(pattern, labels="folder", **options))]


@pytest.fixture(params=["folder", "glob", "list", "zip", "zips", "store"])
def place(request, tmp_path):
    """Stores the paths, and returns the pattern of each split."""
    memory = fsspec.filesystem("memory")

    def store(*paths):
        write(root := tmp_path / "pets", *paths)
        for path in paths:
            memory.pipe(f"/pets/{path}", b"")
            split, _, rest = path.partition("/")
            for name, member in (("pets", path), (split, rest)):
                with zipfile.ZipFile(tmp_path / f"{name}.zip", "a") as archive:
                    archive.writestr(member, "")
        return {
            "folder": lambda split: root / split,
            "glob": lambda split: root / split / "*/*.jpg",
            "list": lambda split: list((root / split).rglob("*.jpg")),
            "zip": lambda split: f"zip://{split}::{tmp_path}/pets.zip",
            "zips": lambda split: f"zip://::{tmp_path}/{split}.zip",
            "store": lambda split: f"memory://pets/{split}",
        }[request.param]

    yield store
    memory.store.clear()


@pytest.mark.parametrize(
    ("first", "second"),
    [("train", "val"), ("Training", "Testing"), ("train2017", "val2017"), ("seg_train", "seg_test"), ("val", "test")],
)
def test_a_class_that_a_split_lacks_shifts_no_label(place, first, second):
    pattern = place(*(f"{first}/{name}/1.jpg" for name in "abc"), f"{second}/a/1.jpg", f"{second}/c/1.jpg")
    with pytest.raises(ValueError, match=r"has the class 'b', so their labels would differ\. Pass classes="):
        labels(pattern(second))
    assert labels(pattern(second), classes=["a", "b", "c"]) == [0, 2]


def test_a_class_that_training_lacks_shifts_no_label(place):
    pattern = place("train/a/1.jpg", "train/c/1.jpg", "dev/a/1.jpg", "dev/b/1.jpg")
    assert labels(pattern("train")) == [0, 1]
    with pytest.raises(ValueError, match=r"classes=\['a', 'b', 'c'\] to both"):
        labels(pattern("dev"))


def test_splits_that_cannot_disagree_need_no_classes(place):
    pattern = place("train/a/1.jpg", "train/b/1.jpg", "val/a/1.jpg", "test/unknown/1.jpg")
    assert labels(pattern("val")) == labels(pattern("test")) == [0]


def test_a_local_split_is_compared_with_a_training_split_of_any_name(tmp_path):
    write(tmp_path, "train2014/a/1.jpg", "train2014/b/1.jpg", "val2017/b/1.jpg")
    with pytest.raises(ValueError, match="train2014 beside it has the class 'a'"):
        labels(tmp_path / "val2017")


@pytest.mark.parametrize("suffix", ["", "/*/*.jpg"])
def test_an_empty_class_folder_shifts_no_label(tmp_path, suffix):
    write(tmp_path, "ant/1.jpg", "bee/.gitkeep", "cow/1.jpg")
    with pytest.raises(ValueError, match=r"bee is empty.*classes="):
        labels(f"{tmp_path}{suffix}")
    with pytest.raises(ValueError, match="in none of the folders"):
        labels(f"{tmp_path}{suffix}", classes=["ant"])


@pytest.mark.parametrize("layout", ["{split}/{name}/1.jpg", "{name}/{split}/1.jpg", "split={split}/{name}/day/1.jpg"])
def test_a_chosen_split_has_the_classes_of_training(tmp_path, layout):
    members = [("train", "ant"), ("train", "bee"), ("train", "cow"), ("val", "cow")]
    write(tmp_path, "LICENSE", *(layout.format(split=split, name=name) for split, name in members))
    with pytest.raises(ValueError, match="has the splits"):
        labels(tmp_path)
    for split, expected in (("train", [0, 1, 2]), ("val", [2]), ("all", [0, 1, 2, 2])):
        assert files(tmp_path, labels="folder", split=split).classes == ["ant", "bee", "cow"]
        assert labels(tmp_path, split=split) == expected


def test_a_class_may_have_a_splits_word(tmp_path):
    names = ["bus", "car", "ship", "test_tube", "train"]
    write(tmp_path, *(f"{split}/{name}/1.jpg" for split in ("train", "val") for name in names))
    assert labels(tmp_path / "val") == labels(tmp_path, split="train") == [0, 1, 2, 3, 4]
    assert labels(tmp_path, split="train", classes=names[::-1]) == [4, 3, 2, 1, 0]


def test_splits_are_classes_only_on_request(tmp_path):
    write(tmp_path, "flat/test/1.jpg", "flat/train/1.jpg", "deep/test/a/1.jpg", "deep/train/a/1.jpg")
    assert files(tmp_path / "flat", labels="folder", split="all").classes == ["test", "train"]
    assert labels(tmp_path / "deep", split="all", classes=["test", "train"]) == [0, 1]
    with pytest.raises(ValueError, match="test/ are in no class folder"):
        labels(write(tmp_path / "deep", "test/2.jpg"), split="all")


@pytest.mark.parametrize("outer", [["images"], ["train"], ["extra", "train"]])
def test_a_folder_above_the_classes_is_not_a_class(tmp_path, outer):
    write(tmp_path, *(f"{each}/{name}/1.jpg" for each in outer for name in ("ant", "bee")))
    with pytest.raises(ValueError, match=rf"the class '{outer[-1]}' has folders of its own, such as 'ant'.*classes="):
        labels(tmp_path)


@pytest.mark.parametrize("inner", [["images"], ["day", "night"], ["dawn", "day", "night"]])
def test_folders_inside_the_classes_are_not_classes(tmp_path, inner):
    write(tmp_path, *(f"{name}/{each}/1.jpg" for name in ("ant", "bee") for each in inner))
    expected = [0] * len(inner) + [1] * len(inner)
    for pattern in (f"{tmp_path}/**/*.jpg", list(tmp_path.rglob("*.jpg"))):
        with pytest.raises(ValueError, match=r"ant, which may be the real classes.*classes="):
            labels(pattern)
        assert labels(pattern, classes=["ant", "bee"]) == expected
    assert labels(tmp_path) == expected


def test_a_glob_may_cross_splits_and_several_may_each_have_their_folder(tmp_path):
    write(tmp_path, *(f"{outer}/{name}/1.jpg" for outer in ("x/train", "x/val", "y") for name in ("ant", "bee")))
    assert labels(tmp_path / "x/*/*/*.jpg") == labels([tmp_path / "x/train/*/*", tmp_path / "y/*/*"]) == [0, 1, 0, 1]
