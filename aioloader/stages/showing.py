"""A pipeline in one line, for `repr`. It reads no data and shows no secret."""

from collections.abc import Sequence
from typing import Any

from aioloader.engine.options import CheckedOptions
from aioloader.engine.stage import Stage
from aioloader.sources.mix import Mix
from aioloader.stages.batch import Batch
from aioloader.stages.bucket import Bucket
from aioloader.stages.map import Map
from aioloader.storage.addresses import redact


def show(stages: Sequence[Stage]) -> str:
    first, shard = stages[0], stages[0].shard
    steps = [_source(first)]
    steps += ["shuffle()"] * bool(getattr(first, "permuted", False) or getattr(first, "permutes", False))
    if shard is not None:
        place = "" if shard.rank is None else f"rank={shard.rank}, world_size={shard.world_size}, "
        steps.append(f"shard({place}even={shard.even!r})")
    return " -> ".join([*steps, *map(_stage, stages[1:])])


def _source(stage: Any) -> str:
    if isinstance(stage, Mix):
        what = [f"{weight:.3g} x [{show(part)}]" for weight, part in zip(stage.weights, stage.parts, strict=True)]
    elif hasattr(stage, "collection"):
        files = stage.collection.files
        what = [redact(files[0].location) + f" and {len(files) - 1:,} more" * (len(files) > 1)]
    elif hasattr(stage, "target"):
        what = [stage.target.address.shown]
    else:
        what = [type(stage.data).__name__ if hasattr(stage, "data") else "epoch"]
    return f"{stage.name}({', '.join(what + _options(stage))})"


def _stage(stage: Stage) -> str:
    if isinstance(stage, Map):
        return f"{stage.kind}({', '.join([stage.name, *_options(stage)])})"
    if isinstance(stage, Batch):
        return f"batch({stage.size})"
    return f"bucket(max_tokens={stage.max_tokens})" if isinstance(stage, Bucket) else stage.signature()


def _options(stage: Stage) -> list[str]:
    """Those that differ from the defaults."""
    options, usual = getattr(stage, "running", CheckedOptions()), CheckedOptions()
    found = {"on": options.on, "concurrency": options.concurrency} | vars(options.policy)
    defaults = {"on": usual.on, "concurrency": usual.concurrency} | vars(usual.policy)
    shown = {key: value if isinstance(value, str | int | float) else ... for key, value in found.items()}
    return [f"{key}={shown[key]!r}".replace("Ellipsis", "...") for key in found if found[key] != defaults[key]]
