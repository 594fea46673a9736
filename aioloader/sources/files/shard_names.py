"""What the names of a folder's files show to be missing, or to be there twice. No I/O."""

import re
from collections import Counter, defaultdict
from itertools import count

from aioloader.errors import FormatError
from aioloader.formats.compression import SUFFIXES

_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,9})[-_]of[-_](\d{1,9})(?!\d)(.*)", re.DOTALL).fullmatch
_COMPRESSION = re.compile(rf"\.(?:{'|'.join(SUFFIXES)})$", re.IGNORECASE)
# The hash of an upload to the Hub, and what a browser or a file manager adds to the name of a copy.
_VERSION = re.compile(r"-[0-9a-f]{16}(?=\.)| ?\(\d+\)|(?: -)? [cC]opy(?: \d+)?")


def check_shards(paths: list[str], where: str) -> None:
    """A set such as `train-00000-of-00004` may count from 0 or from 1, and may be spread over several folders."""
    seen: dict[object, str] = {}
    sets: dict[tuple[str, str], list[tuple[str, str, str]]] = defaultdict(list)
    for path in sorted(set(paths)):
        plain = _COMPRESSION.sub("", path)
        if (other := seen.setdefault(plain, path)) != path and not plain.endswith(".mds"):  # One of those is chosen.
            raise _doubled(where, other, path)
        if "of" in path and (found := _NUMBERED(plain.rpartition("/")[2])):
            sets[found[1], _VERSION.sub("", found[4])].append((path, found[2], found[3]))
    for shards in sets.values():
        # Without leading zeros, it may be a name such as `best-10-of-2020`.
        if any(total[0] == "0" or (number[0] == "0" and len(number) == len(total)) for _, number, total in shards):
            _check_set([(path, int(number), int(total)) for path, number, total in shards], where)


def _check_set(shards: list[tuple[str, int, int]], where: str) -> None:
    in_folder: dict[str, tuple[str, int]] = {}
    seen: dict[tuple[str, int], str] = {}
    numbers: dict[int, Counter[int]] = defaultdict(Counter)
    for path, number, total in shards:
        folder = path.rpartition("/")[0]
        first, first_total = in_folder.setdefault(folder, (path, total))
        if (other := first if first_total != total else seen.setdefault((folder, number), path)) != path:
            raise _doubled(where, other, path)
        numbers[total][number] += 1
    for total, found in numbers.items():
        first_number, copies = int(0 not in found and total in found), max(found.values())
        missing = next(number for number in count(first_number) if found[number] < copies)
        if missing < first_number + total:
            folders = Counter(path.rpartition("/")[0] for path, _, own in shards if own == total)
            path = min((folders[path.rpartition("/")[0]], path) for path, _, own in shards if own == total)[1]
            raise FormatError(
                f"{where}{path} is one of {total:,} shards, but number {missing} is missing: copy the whole dataset, "
                "or name the files with a glob to read only those that are there",
                where + path,
            )


def _doubled(where: str, first: str, second: str) -> FormatError:
    return FormatError(
        f"{where}{first} and {second} seem to hold the same records: remove one, or name the files with a glob",
        where + second,
    )
