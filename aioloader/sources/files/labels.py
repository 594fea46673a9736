"""`files(labels="folder")`: the class of each file. A class must have the same number in every split."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

from aioloader.log import log
from aioloader.storage import patterns
from aioloader.storage.addresses import redact, scheme_of
from aioloader.storage.listing import Found, path_shown

_HELD_OUT = ("val", "valid", "validation", "dev", "test", "eval")
_SPLIT = re.compile(rf"(?<=/)(?:train|{'|'.join(_HELD_OUT)})(?=/|::|\.zip|$)", re.IGNORECASE)
_REMEDY = "Pass classes=, the names of all the classes in order"
# The splits that this process has listed in stores, by their names without the split's.
_listed: dict[str, dict[str, list[str]]] = {}


def in_class_folders(inside: list[Found]) -> list[Found]:
    """A file beside the class folders, such as a licence, belongs to no class."""
    if inside and not (inside := [file for file in inside if "/" in (file.below or "")]):
        raise ValueError("labels='folder' needs a folder for each class, but this folder holds only files")
    return inside


def labelled(found: Sequence[Found], names: list[str], given: Iterable[str] | None) -> tuple[list[int], list[str]]:
    """Each file's label, and the classes."""
    if given is not None:
        classes = [] if isinstance(given, str) else list(given)
        if not classes or len(set(classes)) < len(classes) or not all(isinstance(name, str) for name in classes):
            raise ValueError(f"classes must be a list of different folder names, not {given!r:.100}")
        numbers = {name: number for number, name in enumerate(classes)}
        return [_label_among(numbers, file) for file in found], classes
    folders = [(file.below or "").partition("/")[0] or ["", *_folders_of(file)][-1] for file in found]
    classes = sorted(set(folders))
    _check_depth(found, classes)
    for name in names:
        if scheme_of(name):
            _check_against_other_splits(redact(name).rstrip("/"), classes)
        else:
            _check_gaps(os.path.expanduser(name), classes)
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[folder] for folder in folders], classes


def _folders_of(file: Found) -> list[str]:
    return path_shown(file.location).split("/")[:-1]


def _label_among(numbers: dict[str, int], file: Found) -> int:
    folders = reversed(_folders_of(file)) if file.below is None else file.below.split("/")[:-1]
    for folder in folders:
        if folder in numbers:
            return numbers[folder]
    raise ValueError(f"{path_shown(file.location)} is in none of the folders that classes= names")


def _check_depth(found: Sequence[Found], classes: list[str]) -> None:
    """For a glob or a list, the class is a file's own folder, and that may be `ant/images`."""
    above = {"/".join(_folders_of(file)[:-1]) for file in found if file.below is None}
    problem = f"the files' own folders give only the classes {classes!s:.100}, under {len(above)} other folders"
    if len(classes) == 1 < len(above):
        raise ValueError(f"{problem}, which may be the real classes. {_REMEDY}")
    if len(above) > max(3, len(classes)):  # Up to three may be splits.
        log.warning("%s, which may be the real classes. %s", problem, _REMEDY)


def _check_against_other_splits(name: str, classes: list[str]) -> None:
    """A store has no empty folders to show a gap, and to list another split only to look for one would be slow."""
    splits = _listed.setdefault(_SPLIT.sub("*", name), {})
    for other, its in splits.items():
        numbers = {each: number for number, each in enumerate(its)}
        moved = [each for number, each in enumerate(classes) if numbers.get(each, number) != number]
        if moved and other != name:
            missing = min({*classes} ^ {*its})
            raise ValueError(
                f"only one of {name} and {other} has the class {missing!r}, so {moved[0]!r} would get two labels. "
                "Pass classes=train.classes"
            )
    splits[name] = classes


def _check_gaps(name: str, classes: list[str]) -> None:
    """A class that has no files here would move every later class down by one."""
    is_folder = os.path.isdir(name)
    pattern = os.path.join(glob.escape(name), "*") if is_folder else os.path.dirname(name)
    if not patterns.is_glob(pattern) or (not is_folder and not patterns.is_glob(os.path.basename(pattern))):
        return
    known = {*classes, "__MACOSX"}

    def gaps(among: str) -> list[str]:
        folders = map(os.path.normpath, glob.glob(os.path.join(among, ""), recursive=True))
        return [each for each in folders if (own := os.path.basename(each)) not in known and own < classes[-1]]

    for folder in gaps(pattern):
        if not any(file[0] != "." for _, _, files in os.walk(folder, followlinks=True) for file in files):
            raise ValueError(f"the class folder {folder} is empty, so later classes would get other labels. {_REMEDY}")
    above, split = os.path.split(os.path.abspath(name if is_folder else os.path.dirname(pattern)))
    train = os.path.join(above, "train")
    if split.lower() in _HELD_OUT and all(os.path.isdir(os.path.join(train, each)) for each in classes):
        for folder in gaps(os.path.join(glob.escape(train), "*" if is_folder else os.path.basename(pattern))):
            raise ValueError(
                f"{name} lacks the class of {folder}, so its labels would differ from those of train. "
                "Pass classes=train.classes"
            )
