"""Which rank this is, and its way to the others: the key-value store of `torch.distributed`."""

import math
import os
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist

from aioloader.errors import LoaderError, log
from aioloader.executors.limits import launched_as
from aioloader.order.permutation import digest
from aioloader.order.sharding import Even, ShardSpec

TIMEOUT = 300.0
POLL = 0.002

_exchanges: Counter[int] = Counter()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _absent(ranks: list[int], seconds: float | None) -> str:
    return (
        f"rank {', '.join(map(str, ranks))} did not call state_dict(all_ranks=True) within {seconds:g} s: "
        "every rank must call it, also those that write no checkpoint"
    )


@dataclass(frozen=True)
class Rendezvous:
    """Keys in the store for one exchange among some ranks. No call on the store waits for another rank."""

    store: Any
    name: str
    rank: int
    world: int
    timeout: float | None

    def key(self, rank: int | str) -> str:
        return f"aioloader/{self.name}/{rank}"

    def read(self, ranks: list[int]) -> dict[int, bytes]:
        """What those of `ranks` have posted that have."""
        if ranks and not self.store.check([self.key(rank) for rank in ranks]):
            ranks = [rank for rank in ranks if self.store.check([self.key(rank)])]
        return dict(zip(ranks, self.store.multi_get(list(map(self.key, ranks))), strict=True)) if ranks else {}

    def first(self, name: str, text: str) -> str:
        """What the first rank to call this has given. A store that is gone with its rank has nothing to compare."""
        try:
            found: bytes = self.store.compare_set(self.key(f"{attempt()}/{name}"), "", text)
        except RuntimeError:
            return text
        return found.decode()

    def problem(self) -> str | None:
        """What a rank has found to differ between it and another."""
        key = self.key(f"{attempt()}/problem")
        return self.store.get(key).decode() if self.store.check([key]) else None

    def clear(self, *more: str) -> None:
        for rank in (*range(self.world), *more):
            self.store.delete_key(self.key(rank))

    def gather(self, text: str, stall: float | None) -> list[str]:
        """Every rank's text. Rank 0 returns last, because the store may live in its process."""
        self.store.set(self.key(self.rank), text)
        found: dict[int, bytes] = {}
        deadline, warn_at = (time.monotonic() + (seconds or math.inf) for seconds in (self.timeout, stall))
        while missing := [rank for rank in range(self.world) if rank not in found]:
            if time.monotonic() > deadline:
                raise LoaderError(_absent(missing, self.timeout))
            if time.monotonic() > warn_at:
                warn_at = math.inf
                log.warning("%s", _absent(missing, stall))
            found |= self.read(missing)
            time.sleep(POLL * (len(found) < self.world))
        served = self.store.add(self.key("served"), 1)
        while not self.rank and served < self.world and time.monotonic() < deadline:
            time.sleep(POLL)
            served = self.store.add(self.key("served"), 0)
        if not self.rank:
            self.clear("served")
        return [found[rank].decode() for rank in range(self.world)]


@dataclass(frozen=True)
class Shard:
    """The options of `shard`. What is left open is looked up at each use, because a group may be made later."""

    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    even: Even | Literal["auto"] = "auto"
    timeout: float | None = TIMEOUT
    lanes: int | None = None
    longest: int = 0  # once "auto" is decided: see `ShardSpec`

    def show(self) -> str:
        given = "" if self.rank is None else f"rank={self.rank}, world_size={self.world_size}, "
        given += f"lanes={self.lanes}, " if self.lanes else ""
        return f"shard({given}even={self.even!r})"

    def spec(self) -> ShardSpec:
        if self.group is not None or is_distributed():
            rank, world = dist.get_rank(self.group), dist.get_world_size(self.group)
            if rank < 0:
                raise ValueError("this rank is not in the group that was given to shard()")
        else:
            rank, world = launched_as()
        world = self.world_size or world
        if self.lanes and self.lanes % world:
            raise ValueError(
                f"a world size of {world} does not divide lanes={self.lanes}: choose lanes that are a multiple of "
                f"every world size that the run may have, such as {math.lcm(self.lanes, world)}. A saved state needs "
                "the lanes that it was saved with"
            )
        even = None if self.even == "auto" else self.even
        return ShardSpec(rank if self.rank is None else self.rank, world, even, longest=self.longest)

    @property
    def savers(self) -> "Shard":
        """The ranks that a state is named for. With `world_size=1`, each rank of the run has data of its own."""
        return Shard(timeout=self.timeout) if self.world_size == 1 else self

    def rendezvous(self, *about: object) -> Rendezvous | None:
        """None if the ranks are not those of a process group. The ranks' n-th calls with one `about` match."""
        rank, world = self.spec()[:2]
        if world == 1 or not is_distributed() or (rank, world) != Shard(group=self.group).spec()[:2]:
            return None
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        name = digest(members, os.environ.get("TORCHELASTIC_RUN_ID"), *about)
        _exchanges[name] += 1
        store = dist.distributed_c10d._get_default_store()
        return Rendezvous(store, f"{name:x}/{_exchanges[name]}", rank, world, self.timeout)

    def gather(self, state: dict[str, str], stall: float | None) -> dict[str, str]:
        """Every rank's state, merged. A wait of `stall` seconds is logged."""
        rendezvous, world = self.rendezvous("state", attempt()), self.spec().world
        if rendezvous is None and world > 1:
            raise LoaderError(
                "all_ranks=True needs the ranks to be those of torch.distributed, or of shard(group=). "
                "Without that, merge their states yourself with |"
            )
        texts = rendezvous.gather("=".join(*state.items()), stall) if rendezvous else []
        return state | {key: value for key, _, value in (text.partition("=") for text in texts)}


def attempt() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def own_rank() -> int:
    return Shard().spec().rank
