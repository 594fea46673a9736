"""The saved form of a loader's position: `{"aioloader_rank_0": "<version>:<base64 of zlib of JSON>"}`.

What differs in earlier formats is in `aioloader.state.migrate`.
"""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from typing import Any

from aioloader.errors import StateError

VERSION = 4
_PREFIX = "aioloader_rank_"
_MAX_JSON_BYTES = 1 << 26
_EVEN_BY_DEFAULT = "shard(even='auto')"  # It may ask for a choice in the middle of an epoch.
_SAME_LANES = ". The lanes decide the order: keep lanes= as it was when the state was saved"


@dataclass(frozen=True)
class State:
    seed: int
    stages: list[str]  # whatever about each stage gives the cursor its meaning
    epoch: int
    draws: int  # the epoch that random draws are seeded by; it stays put while a live stream goes on
    finished: bool
    cursor: Any
    world: int | None = None  # of a sharded pipeline
    redealt: bool = False  # the world size changed in this epoch, so the ranks' parts may differ in length
    delivered: int = 0  # about how many batches of the epoch, for the progress bar
    sources: dict[str, list[Any]] | None = None  # of a mix: a `SourceNote` for each
    weights: dict[str, float] | None = None  # the shares from `set_weights`. `sources` has the program's own
    remixed: bool = False  # the mix changed in this epoch, so that its length is not known
    continues: bool = False  # its server has said that each epoch goes on from the last one's places
    orders: dict[str, list[str]] = field(default_factory=dict)  # marks of some samples of each list
    first_samples: dict[str, Any] = field(default_factory=dict)  # of each list that a source's function has made
    longest: int | None = None  # as `shard(even="auto")` has decided for this epoch
    format: int = VERSION  # in which the epoch was first saved

    def encode(self, rank: int) -> dict[str, str]:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        text = json.dumps(given, separators=(",", ":"))
        return {f"{_PREFIX}{rank}": f"{VERSION}:{base64.b64encode(zlib.compress(text.encode())).decode()}"}

    def check_fits(self, seed: int, stages: list[str]) -> None:
        if self.seed != seed:
            raise StateError(
                f"the state was saved with seed={self.seed}, but this loader has seed={seed}: "
                f"pass seed={self.seed} to the Loader"
            )
        for saved, ours in zip_longest(self.stages, stages, fillvalue="nothing"):
            if saved != ours and not (saved == _EVEN_BY_DEFAULT and ours.startswith("shard(even=")):
                remedy = _SAME_LANES if "shard(lanes=" in saved + ours else ""
                raise StateError(
                    f"the state is from another pipeline: it has {saved} where this one has {ours}{remedy}"
                )


def ranks_in(saved: object) -> list[int]:
    names = [str(name) for name in saved if str(name).startswith(_PREFIX)] if isinstance(saved, Mapping) else []
    ranks = sorted(int(rank) for name in names if (rank := name.removeprefix(_PREFIX)).isdecimal())
    if not ranks:
        raise StateError(f"this is not a loader's state: expected a dict with a key such as '{_PREFIX}0'")
    return ranks


def decode(saved: Any, rank: int) -> State:
    if rank not in (ranks := ranks_in(saved)):
        raise StateError(
            f"the state was saved by rank {', '.join(map(str, ranks))}, but this is rank {rank}: "
            "call state_dict(all_ranks=True) on every rank, and save that"
        )
    version, _, body = str(saved[f"{_PREFIX}{rank}"]).partition(":")
    if version.isdecimal() and int(version) > VERSION:
        raise StateError(f"the state has format {version}, newer than format {VERSION}: upgrade aioloader")
    try:
        if not version.isdecimal() or not int(version):
            raise ValueError("it has no format version")
        inflater = zlib.decompressobj()
        text = inflater.decompress(base64.b64decode(body, validate=True), _MAX_JSON_BYTES)
        if not inflater.eof or inflater.unused_data:
            raise ValueError("its length is wrong")
        return State(**{"format": int(version), **json.loads(text)})
    except (ValueError, TypeError, zlib.error) as error:
        raise StateError(f"the state is damaged: {error}") from error


def decode_world(saved: Any, world: int, following: Callable[[State], State]) -> list[State]:
    """The state of each of `world` ranks, all in one epoch. `following` gives the start of the epoch after one."""
    ranks = ranks_in(saved)
    if missing := [str(rank) for rank in range(world) if rank not in ranks]:
        raise StateError(
            f"the state is from a world size of {world}, and another needs every old rank's, but rank "
            f"{', '.join(missing)} is missing: merge them with |, or save state_dict(all_ranks=True)"
        )
    states = [decode(saved, rank) for rank in ranks]
    epoch = max(state.epoch for state in states)
    for at, state in enumerate(states):
        if state.finished and state.epoch == epoch - 1:
            kept = replace(following(state), stages=state.stages, world=state.world)
            states[at] = replace(kept, sources=state.sources, weights=state.weights)
    for what, found in (("world sizes", {each.world for each in states}), ("epochs", {each.epoch for each in states})):
        if len(found) > 1:
            raise StateError(f"the ranks' states are not from one moment: they have the {what} {found}")
    return states
