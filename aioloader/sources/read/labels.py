"""`files(labels="folder")`: the class of each file. A class must have the same number in every split."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from aioloader.errors import FetchError
from aioloader.sources.read.folders import is_missing, is_sample, open_folder
from aioloader.sources.read.splits import ALL, WORD, WORDS, is_split_name, split_folder, splits_in
from aioloader.storage import listing
from aioloader.storage.addresses import redact, scheme_of
from aioloader.storage.file import Access
from aioloader.storage.listing import Found, find, path_shown

_REMEDY = "Pass classes=, the names of all the classes in order"


class ClassFolders:
    """`pick` is for `find`, and `labelled` for what that returns."""

    def __init__(self, access: Access, split: str | None, config: str | None, classes: Iterable[str] | None) -> None:
        self._access, self._split, self._config = access, split, config
        self._given = None if classes is None else [] if isinstance(classes, str) else list(classes)
        if (given := self._given) is not None and not (
            given and all(isinstance(name, str) for name in given) and len(set(given)) == len(given)
        ):
            raise ValueError(f"classes must be a list of different folder names, not {classes!r:.100}")
        self._of_train: set[str] = set()  # the classes of the training split, if another is chosen

    def pick(self, inside: list[Found]) -> list[Found]:
        """A file beside the class folders, such as a licence, belongs to no class."""
        if not inside:
            return inside
        folder = open_folder(self._access, inside, self._split, self._config, is_sample)
        files = self._in_classes(folder.chosen())
        if not files:
            raise ValueError("labels='folder' needs a folder for each class, but this folder holds only files")
        folder.check(files)
        if self._split not in (None, ALL, "train") and self._given is None:
            with suppress(ValueError):  # It has none.
                self._of_train |= set(map(_class_of, self._in_classes(folder.files_of("train"))))
        return files

    def _in_classes(self, files: list[Found]) -> list[Found]:
        """With the split's own folder left out of each one's `below`."""
        files = [file for file in files if "/" in (file.below or "")]
        if self._split is None:
            return files
        folders = {(file.below or "").rpartition("/")[0] for file in files}
        rests = {folder: _without_split(folder) for folder in folders}
        if None in rests.values() or (self._split == ALL and not self._has_classes(rests.values())):
            return files
        if self._split == ALL and (bare := min((each for each in folders if not rests[each]), default="")):
            raise ValueError(f"the files of {bare}/ are in no class folder: choose another split with split=")
        paths = ((file, *(file.below or "").rpartition("/")) for file in files)
        return [file._replace(below=f"{rest}/{name}") for file, folder, _, name in paths if (rest := rests[folder])]

    def _has_classes(self, folders: Iterable[str | None]) -> bool:
        """If not, the splits are themselves the classes."""
        names = {name for folder in folders if folder for name in folder.split("/")}
        return bool(names if self._given is None else names & {*self._given})

    def labelled(self, found: Sequence[Found], names: list[str]) -> tuple[list[int], list[str]]:
        """Each file's label, and the classes."""
        if self._given is not None:
            numbers = {name: number for number, name in enumerate(self._given)}
            return [_label_among(numbers, file) for file in found], self._given
        folders = list(map(_class_of, found))
        classes = sorted(set(folders))
        if self._of_train >= {*classes}:
            classes = sorted(self._of_train)
        _check_same_labels(classes, f"the split {self._split!r}", self._of_train, "the split 'train'")
        written = {*names} & {file.location for file in found}
        wide = [each for name in names if name not in written for each in listing.expand(name)]
        parents = {"/".join(_folders_of(file)[:-1]) for file in found if file.below is None}
        _check_depth(found, classes, parents, wide)
        if self._split is None:
            for name in wide:
                _check_empty_folders(name, classes)
            # Files that are named one by one stand for the folder of their classes.
            lists = {re.sub(r"[^/\\]*[/\\][^/\\]*$", "*/*", name) for name in written if not scheme_of(name)}
            _check_other_splits(self._access, [*wide, *lists], classes)
        numbers = {name: number for number, name in enumerate(classes)}
        return [numbers[folder] for folder in folders], classes


def _without_split(folder: str) -> str | None:
    at = split_folder(names := folder.split("/"))
    return None if at is None else "/".join([*names[:at], *names[at + 1 :]])


def _folders_of(file: Found) -> list[str]:
    return path_shown(file.location).split("/")[:-1]


def _class_of(file: Found) -> str:
    return (file.below or "").partition("/")[0] or ["", *_folders_of(file)][-1]


def _label_among(numbers: dict[str, int], file: Found) -> int:
    folders = reversed(_folders_of(file)) if file.below is None else file.below.split("/")[:-1]
    for folder in folders:
        if folder in numbers:
            return numbers[folder]
    raise ValueError(f"{path_shown(file.location)} is in none of the folders that classes= names")


def _check_depth(found: Sequence[Found], classes: list[str], parents: set[str], names: list[str]) -> None:
    """With two levels of folders, either may be the classes. `parents` are those above a glob's or a list's."""
    over_classes = sum(listing.is_glob(["", *path_shown(name).split("/")][-2]) for name in names)
    if len({each if (rest := _without_split(each)) is None else rest for each in parents}) > max(1, over_classes):
        raise ValueError(
            f"the files' own folders give the classes {classes!s:.100}, but these lie in {len(parents)} other "
            f"folders, such as {min(parents)}, which may be the real classes. {_REMEDY}"
        )
    doubtful = tuple(f"{name}/" for name in classes if len(classes) == 1 or is_split_name(name))
    for path in (file.below or "" for file in found) if doubtful else ():
        if path.startswith(doubtful) and path.count("/") > 1:
            outer, inner, *_ = path.split("/")
            raise ValueError(
                f"the class {outer!r} has folders of its own, such as {inner!r}, which may be the real classes. "
                f"{_REMEDY}, or name the folder that holds them"
            )


def _check_same_labels(ours: list[str], name: str, others: set[str], other: str) -> None:
    """Splits that share no class, as in few-shot learning, have nothing to agree on."""
    theirs = sorted(others)
    if not others.isdisjoint(ours) and any(a != b for a, b in zip(ours, theirs, strict=False)):
        both = sorted({*ours, *theirs})
        raise ValueError(
            f"only one of {name} and {other} has the class {min(others ^ {*ours})!r}, so their labels would differ. "
            f"Pass classes={'train.classes' if both == theirs else f'{both!s:.200} to both'}"
        )


def _check_other_splits(access: Access, names: list[str], classes: list[str]) -> None:
    """A held-out split must agree with the training split beside it, or else with the other held-out ones."""
    refused = None
    for of_train in (True, False):
        others: dict[str, set[str]] = {}
        for name in names:
            for split, beside in _beside(name, of_train):
                try:
                    others.setdefault(split, set()).update(_classes_in(access, beside))
                except FetchError as error:
                    if not is_missing(error):
                        raise
                    refused = beside if error.status == 403 else refused
        for split, theirs in others.items():
            _check_same_labels(classes, redact(names[0]), theirs, f"{split} beside it")
        if any(others.values()):
            return
    if refused:
        raise ValueError(
            f"{redact(refused)} may not be listed, so it may have other classes than this split. {_REMEDY}"
        )


def _beside(name: str, of_train: bool) -> Iterator[tuple[str, str]]:
    """What another split may be called, and its pattern. To list a store's whole parent folder could take hours."""
    steps = path_shown(name := name if scheme_of(name) else os.path.abspath(os.path.expanduser(name))).split("/")
    at = max((at for at, step in enumerate(steps) if WORD.search(step)), default=None)
    if at is None or "train" in (own := splits_in(stem := steps[at].removesuffix(".zip"))):
        return
    words = [word for word, split in WORDS.items() if (split == "train") == of_train and split not in own]
    others = {
        WORD.sub(rf"{case(word)}\2", stem)
        for word in words
        for case in ((str.lower, str.title, str.upper) if of_train else (str.lower,))
    }
    if not scheme_of(name):
        with suppress(OSError):
            wanted = {WORDS[word] for word in words}
            others |= {each for each in os.listdir("/".join([*steps[:at], ""])) if {*splits_in(each)} & wanted}
    whole_step = re.compile(rf"(?<![^/\\:]){re.escape(stem)}(?=[/\\]|::|\.zip|$)")
    for other in sorted(each for each in others if not {*splits_in(each)} & {*own}):
        yield other, other.join(whole_step.split(name))


def _class_folders(name: str) -> tuple[list[str], str]:
    """On a local disk: the folders where a pattern finds its classes, and the glob for their files."""
    above, files = (os.path.join(glob.escape(name), "*"), "**") if os.path.isdir(name) else os.path.split(name)
    return [os.path.normpath(each) for each in glob.glob(os.path.join(above, ""), recursive=True)], files


def _has_files(folder: str, files: str) -> bool:
    return any(map(os.path.isfile, glob.iglob(os.path.join(glob.escape(folder), files), recursive=True)))


def _classes_in(access: Access, name: str) -> set[str]:
    if scheme_of(name):
        found = find(access, [name], lambda inside: [file for file in inside if "/" in (file.below or "")])
        return {_class_of(file) for file in found if file.location != name}
    if not (os.path.isdir(name) or listing.is_glob(name)):
        return set()
    folders, files = _class_folders(name)
    return {os.path.basename(each) for each in folders if _has_files(each, files)} - {"__MACOSX"}


def _check_empty_folders(name: str, classes: list[str]) -> None:
    """A class that has no files here would move every later class down by one."""
    known = {*classes, "__MACOSX"}
    for folder in () if scheme_of(name) else _class_folders(os.path.expanduser(name))[0]:
        if (own := os.path.basename(folder)) not in known and own < classes[-1] and not _has_files(folder, "**"):
            raise ValueError(f"the class folder {folder} is empty, so later classes would get other labels. {_REMEDY}")
