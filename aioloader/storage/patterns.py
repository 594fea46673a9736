"""Brace ranges and globs. No I/O."""

import fnmatch
import re
from collections.abc import Sequence

_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?:\.\.(\d+))?")
_WILD = re.compile(r"[*?]|\[[^\]/]+\]")
MOST_NAMES = 10_000_000


def expand(pattern: str) -> list[str]:
    """Every name that `{000..099}` and `{a,b}` in it stand for. Other braces are part of the name."""
    for match in _BRACES.finditer(pattern):
        if numbers := _RANGE.fullmatch(match[1]):
            ends = numbers.group(1, 2)
            width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
            low, high = sorted(map(int, ends))
            if high - low >= MOST_NAMES:
                raise ValueError(f"the range {match[0]} stands for more than {MOST_NAMES:,} names")
            choices = [f"{number:0{width}}" for number in range(low, high + 1, int(numbers[3] or 1) or 1)]
        elif "," in match[1]:
            choices = match[1].split(",")
        else:
            continue
        names: list[str] = []
        for choice in choices:
            names += expand(pattern[: match.start()] + choice + pattern[match.end() :])
            if len(names) > MOST_NAMES:
                raise ValueError(f"the pattern stands for more than {MOST_NAMES:,} names")
        return names
    return [pattern]


def has_range(pattern: str) -> bool:
    return any(map(_RANGE.fullmatch, _BRACES.findall(pattern)))


def is_glob(pattern: str) -> bool:
    return _WILD.search(pattern) is not None


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """The folder that holds every match, with its closing slash, and the steps below it."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:].split("/")


def matches(steps: Sequence[str], parts: Sequence[str]) -> bool:
    """As a shell does: `*` stays within a folder, `**` crosses them, and neither matches a leading dot."""
    if not steps or not parts:
        return not steps and not parts
    if steps[0] == "**":
        deeper = not parts[0].startswith(".") and (len(steps) == len(parts) == 1 or matches(steps, parts[1:]))
        return deeper or matches(steps[1:], parts)
    hidden = parts[0].startswith(".") and not steps[0].startswith(".")
    return not hidden and fnmatch.fnmatchcase(parts[0], steps[0]) and matches(steps[1:], parts[1:])
