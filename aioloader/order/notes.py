"""What a state remembers about each source of a mix, and what has changed since."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from aioloader.errors import StateError

Notes = Mapping[str, Sequence[Any]]  # a `SourceNote` for each name


class SourceNote(NamedTuple):
    stages: list[str]  # its signature
    mark: str  # of its contents. It changes when data is moved, so it only shows that two have been swapped
    weight: float | None  # its share. None if it has been removed
    by: str | None


def rounded(weight: float) -> float:
    return float(f"{weight:.12g}")


def with_weights(notes: Notes, weights: Mapping[str, float] | None) -> Notes:
    new = {name: SourceNote(*notes[name])._replace(weight=rounded(share)) for name, share in (weights or {}).items()}
    return {**notes, **new}


def with_removed(saved: Notes | None, ours: Notes) -> dict[str, list[Any]] | None:
    removed = {name: SourceNote(*note)._replace(weight=None) for name, note in (saved or {}).items()}
    notes = {**ours, **{name: note for name, note in removed.items() if name not in ours}}
    return {name: list(note) for name, note in notes.items()} or None


def check_sources(saved: Notes, ours: Notes) -> None:
    before, now = _parsed(saved), _parsed(ours)
    for name in sorted(before.keys() & now.keys()):
        twin = next((other for other, note in before.items() if note.mark == now[name].mark), name)
        if now[name].mark != before[name].mark and twin != name:
            raise StateError(
                f"the mix's pipeline {name!r} now has the data that {twin!r} had when the state was saved, so it would "
                "go on from the wrong place. Swap them back. In mix({name: pipeline}), a place follows its name"
            )
        for old, new in zip_longest(before[name].stages, now[name].stages, fillvalue="nothing"):
            if old != new:
                raise StateError(
                    f"the state is from another pipeline: the mix's source {name!r} has {old} there, and {new} here. "
                    "To read it from its start, give it a new name"
                )


def changes(saved: Notes, ours: Notes) -> list[str]:
    """Those that alter the order of the samples."""
    before, now = _parsed(saved), _parsed(ours)
    found = [f"{name!r} is removed" for name, note in before.items() if note.weight is not None and name not in now]
    for name, note in now.items():
        if name not in before:
            found.append(f"{name!r} is new, with weight {note.weight:.3g}")
        elif (weight := before[name].weight) is None:
            found.append(f"{name!r} is back where it stopped, with weight {note.weight:.3g}")
        elif weight != note.weight:
            found.append(f"the weight of {name!r} goes from {weight:.3g} to {note.weight:.3g}")
    old, new = (next(iter(notes.values())).by for notes in (before, now))
    return found + [f"by= goes from {old} to {new}"] * (old != new)


def is_reordered(saved: Notes, ours: Notes) -> bool:
    return [name for name in saved if name in ours] != [name for name in ours if name in saved]


def _parsed(notes: Notes) -> dict[str, SourceNote]:
    return {name: SourceNote(*note) for name, note in notes.items()}
