"""Brace ranges and globs. No I/O."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

_TOKENS = re.compile(r"\{\d+\.\.\d+(?:\.\.\d+)?\}|[{},]|[^{},]+")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)(?:\.\.(\d+))?\}")
_WILD = re.compile(r"[*?]|\[[^\]/]+\]")
MOST_NAMES = 10_000_000
_MOST_NESTED = 100


@dataclass(frozen=True)
class _Braces:
    """A range or a list of choices. Its names are counted before any is made."""

    count: int
    names: Iterable[str]


def expand(pattern: str) -> list[str]:
    """Every name that `{000..099}` and `{a,b}` in it stand for. Other braces are part of the name."""
    parts: list[str | _Braces] = []
    opened: list[int] = []
    for token in _TOKENS.findall(pattern):
        if numbers := _RANGE.fullmatch(token):
            parts.append(_range(numbers))
        elif token == "}" and opened and "," in parts[opened[-1] :]:
            if len(opened) > _MOST_NESTED:
                raise ValueError(f"the pattern nests braces more than {_MOST_NESTED} deep: pass a list of names")
            start = opened.pop()
            parts[start:] = [_choice(parts[start + 1 :])]
        else:
            if token == "{":
                opened.append(len(parts))
            elif token == "}":  # Braces around plain ones are plain too, as in a query that holds JSON.
                opened.clear()
            parts.append(token)
    return list(_joined(parts).names)


def _range(numbers: re.Match[str]) -> _Braces:
    ends, step = numbers.group(1, 2), int(numbers[3] or 1) or 1
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    low, high = sorted(map(int, ends))
    return _Braces((high - low) // step + 1, (f"{number:0{width}}" for number in range(low, high + 1, step)))


def _choice(parts: list[str | _Braces]) -> _Braces:
    commas = [-1, *(at for at, part in enumerate(parts) if part == ","), len(parts)]
    choices = [_joined(parts[start + 1 : stop]) for start, stop in pairwise(commas)]
    return _Braces(sum(each.count for each in choices), (name for each in choices for name in each.names))


def _joined(parts: list[str | _Braces]) -> _Braces:
    count = 1
    for part in parts:
        count *= 1 if isinstance(part, str) else part.count
        if count > MOST_NAMES:
            raise ValueError(f"the pattern stands for more than {MOST_NAMES:,} names: narrow its braces, or use a glob")

    def names() -> Iterator[str]:  # `product` would make its factors' names at once
        yield from map("".join, product(*([part] if isinstance(part, str) else part.names for part in parts)))

    return _Braces(count, names())


def has_range(pattern: str) -> bool:
    return _RANGE.search(pattern) is not None


def is_glob(pattern: str) -> bool:
    return _WILD.search(pattern) is not None


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """The folder that holds every match, with its closing slash, and the steps below it."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:].split("/")


def matches(steps: Sequence[str], parts: Sequence[str]) -> bool:
    """As a shell does: `*` stays within a folder, `**` crosses them, and neither matches a leading dot."""
    reached = {0}  # how many of the steps the parts so far may have used up
    for part in parts:
        visible, after = not part.startswith("."), set()
        for at, step in enumerate(steps):
            if at not in reached:
                continue
            if step == "**":
                reached.add(at + 1)
                after |= {at, at + 1} if visible else set()
            elif (visible or step.startswith(".")) and fnmatch.fnmatchcase(part, step):
                after.add(at + 1)
        reached = after
    return len(steps) in reached
