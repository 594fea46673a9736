"""Whether a pipeline gives each of a trainer's ranks its own samples."""

from typing import Any

from aioloader.engine.source import source_of
from aioloader.loader import Loader
from aioloader.pipeline import stages_of
from aioloader.ranks.world import Shard
from aioloader.service.client import Connect


def shard_of(loader: Loader[Any]) -> Shard | None:
    return source_of(stages_of(loader.pipeline)).shard


def is_divided(loader: Loader[Any]) -> bool:
    """By `shard()`, or by a server among the clients of a job."""
    sources = source_of(stages_of(loader.pipeline)).sources()
    return shard_of(loader) is not None or all(isinstance(each, Connect) and each.target.job for each in sources)


def check_divided(loader: Loader[Any], replicas: int) -> None:
    """`replicas` is the number of copies of the model. Ranks that hold parts of one copy need the same batches."""
    if replicas > 1 and not is_divided(loader):
        raise ValueError(
            f"{replicas} ranks would train on the same batches: write .shard() after the source and its shuffle(), or "
            ".shard(rank=0, world_size=1) if each rank has its own data. With connect(), pass job= instead"
        )
    check_replicas(loader, replicas)


def check_replicas(loader: Loader[Any], replicas: int) -> None:
    if (shard := shard_of(loader)) and shard.rank is None and (world := shard.spec().world) > replicas:
        raise ValueError(
            f"shard() divides the data among {world} ranks, but the trainer has only {replicas} data-parallel ones: "
            "pass their process group as shard(group=), or pass rank= and world_size="
        )
