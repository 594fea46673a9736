"""The splits that the names of folders and files stand for, such as `train/` or `reviews_dev.csv`. No I/O."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import TypeAlias

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
WORD = re.compile(rf"(?<![^-._ 0-9/=])({'|'.join(WORDS)})(set|data|)(?![^-._ 0-9/])", re.IGNORECASE | re.ASCII)
_MAY_HAVE_WORD = re.compile("train|val|dev|test|ldout").search
_NO_LETTERS = re.compile(r"[-._ 0-9]")

# For each split, its paths, each with its beginning up to the name that has the split's word.
NamedSplits: TypeAlias = dict[str, dict[str, str]]


def words_in(name: str) -> list[str]:
    return [word.lower() for word, _ in WORD.findall(name)]


def splits_in(name: str) -> list[str]:
    return list(dict.fromkeys(WORDS[word] for word in words_in(name)))


def is_split_name(name: str) -> bool:
    """Whether it says nothing else, as `val2017` does and `test_tube` does not."""
    stem = name.partition(".")[0]
    return bool(WORD.fullmatch(stem.strip("-_ 0123456789"))) or name.lower().startswith("split=")


def split_folder(folders: list[str]) -> int | None:
    """Which of a path's folders tells its split. Only one does: `val/train/` holds pictures of trains."""
    telling = (at for test in (is_split_name, WORD.search) for at, name in enumerate(folders) if test(name))
    return next(telling, None)


def by_words(paths: Collection[str]) -> NamedSplits:
    """Folders decide before the names of files, unless they put everything into one split."""

    @cache
    def of_folder(folder: str) -> tuple[list[str], str]:
        at = split_folder(names := folder.split("/"))
        return ([], "") if at is None else (splits_in(names[at]), "/".join([*names[: at + 1], ""]))

    by_folder: NamedSplits = defaultdict(dict)
    by_name: NamedSplits = defaultdict(dict)
    at_top: NamedSplits = defaultdict(dict)
    for path in paths:
        if _MAY_HAVE_WORD(path.lower()):
            folder, _, name = path.rpartition("/")
            splits, place = of_folder(folder)
            for split in splits:
                by_folder[split][path] = place
            for split in splits_in(name):
                by_name[split][path] = path
                if not folder:
                    at_top[split][path] = path
    if not by_folder or (len(by_folder) == 1 < len(by_name) and are_splits(by_name, len(paths))):
        return dict(by_name)
    return {**at_top, **by_folder}


def are_splits(splits: NamedSplits, total: int) -> bool:
    """Whether the words are no accident: half of the files have one, or two names differ only in theirs."""
    return 2 * sum(map(len, splits.values())) >= total or differ_by_words(splits)


def differ_by_words(splits: NamedSplits) -> bool:
    rests = [{_NO_LETTERS.sub("", WORD.sub("", place)) for place in {*each.values()}} for each in splits.values()]
    return len(set().union(*rests)) < sum(map(len, rests))
