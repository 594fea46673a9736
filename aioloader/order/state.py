"""The saved form of a loader's position: `{"aioloader_rank_0": "<version>:<base64 of zlib of JSON>"}`."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from aioloader.errors import StateError

VERSION = 1
_KEY = "aioloader_rank_"
_MAX_JSON_BYTES = 1 << 26


@dataclass(frozen=True)
class State:
    seed: int
    stages: list[str]  # whatever about each stage gives the cursor its meaning
    epoch: int
    draws: int  # the epoch that random draws are keyed by; it stays put while a live stream goes on
    finished: bool
    cursor: Any

    def encode(self, rank: int) -> dict[str, str]:
        text = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return {f"{_KEY}{rank}": f"{VERSION}:{base64.b64encode(zlib.compress(text.encode())).decode()}"}

    def check_fits(self, seed: int, stages: list[str]) -> None:
        if self.seed != seed:
            raise StateError(f"the state was saved with seed={self.seed}, but this loader has seed={seed}")
        for saved, ours in zip_longest(self.stages, stages, fillvalue="nothing"):
            if saved != ours:
                raise StateError(f"the state is from another pipeline: it has {saved} where this one has {ours}")


def decode(saved: object, rank: int) -> State:
    keys = [key for key in saved if str(key).startswith(_KEY)] if isinstance(saved, Mapping) else []
    if not keys or not isinstance(saved, Mapping):
        raise StateError(f"this is not a loader's state: expected a dict with the key '{_KEY}{rank}'")
    if f"{_KEY}{rank}" not in keys:
        ranks = ", ".join(key.removeprefix(_KEY) for key in keys)
        raise StateError(f"the state was saved by rank {ranks}, but this is rank {rank}")
    version, _, body = str(saved[f"{_KEY}{rank}"]).partition(":")
    if version.isdecimal() and int(version) > VERSION:
        raise StateError(f"the state has format {version}, newer than format {VERSION}: upgrade aioloader")
    try:
        if version != str(VERSION):
            raise ValueError("it has no format version")
        inflater = zlib.decompressobj()
        text = inflater.decompress(base64.b64decode(body, validate=True), _MAX_JSON_BYTES)
        if not inflater.eof or inflater.unused_data:
            raise ValueError("its length is wrong")
        return State(**json.loads(text))
    except (ValueError, TypeError, zlib.error) as error:
        raise StateError(f"the state is damaged: {error}") from error
