"""The `mix` function, which checks its arguments."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from aioloader import checks
from aioloader.engine.stage import ENDLESS
from aioloader.order.fingerprint import mark_of
from aioloader.pipeline import Pipeline, stages_of
from aioloader.sources.mix.stage import Mix, MixPart, Until

T = TypeVar("T")


def mix(
    pipelines: Iterable[Pipeline[T]] | Mapping[str, Pipeline[T]],
    weights: Iterable[float] | Mapping[str, float] | None = None,
    *,
    until: Until = "auto",
    by: Callable[[T], float] | None = None,
    name: str | None = None,
) -> Pipeline[T]:
    """Draws each item from one of `pipelines`, by weight.

    Without `weights`, an epoch has every sample. With them it ends with its first source, and the others go on from
    their places in the next. `until="first"` starts them all afresh instead, and `until="last"` waits for the last.

    With a dict from names to pipelines, and `weights` by the same names, a state resumes with other weights and
    sources. `pipelines` may also be a list, or a dict from each pipeline to its weight. With `by`, such as `len`, the
    weights are shares of that measure, and not of the items.
    """
    given: dict[Any, Any]
    named = isinstance(pipelines, Mapping) and all(isinstance(key, str) for key in pipelines)
    if isinstance(pipelines, Mapping) and named:
        given = dict(pipelines)
        weights = _by_name(weights, list(given))
    else:
        given = {} if isinstance(pipelines, Pipeline) else dict(enumerate(pipelines))
        if weights is None and isinstance(pipelines, Mapping):
            weights = list[Any](pipelines.values())
    if not given or not all(isinstance(each, Pipeline) for each in given.values()):
        raise TypeError("mix() takes a list of one or more pipelines, such as [source(a), read(b)], or a dict by name")
    if isinstance(weights, Mapping):
        raise TypeError(
            "weights by name need pipelines by name: mix({'web': web, 'code': code}, {'web': 3, 'code': 1})"
        )
    shares = [1.0] * len(given) if weights is None else list(map(float, weights))
    if len(shares) != len(given) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights must be {len(given)} numbers, none negative and not all zero, not {shares}")
    if until not in ("auto", "first", "last"):
        raise ValueError(f"until must be 'auto', 'first' or 'last', not {until!r}")
    if by is not None and checks.is_async(checks.function("by", by)):
        raise TypeError("by must be a plain function")
    if max(shares) > 1e300:  # Their sum would overflow.
        shares = [share / max(shares) for share in shares]
    total = math.fsum(shares) if named else sum(shares)
    parts = [
        _part(key, given[key], share / total, at) for at, (key, share) in enumerate(zip(given, shares, strict=True))
    ]
    parts.sort(key=lambda part: part.name)
    shard = parts[0].stages[0].shard
    if any(part.stages[0].shard != shard for part in parts):
        raise ValueError("the pipelines of a mix must be sharded alike: shard none of them, and write mix(...).shard()")
    for part in parts:
        if part.stages[0].continues and part.stages[0].own_length(None) != ENDLESS:
            raise ValueError(
                f"the mix's pipeline {part.name!r} is itself a mix with weights, which would leave out the same "
                "samples in each epoch. Write repeat() after it, or pass it until='first' or until='last'"
            )
    stage = Mix(name=name or "mix", parts=parts, until=until, by=by, has_weights=weights is not None, shard=shard)
    return Pipeline((stage,))


def _by_name(weights: Any, names: list[Any]) -> Any:
    if not isinstance(weights, Mapping):
        return weights
    if weights.keys() != set(names):
        raise ValueError(f"the weights are for {list(weights)}, but the pipelines are {names}: give each a weight")
    return [weights[name] for name in names]


def _part(name: Any, pipeline: Pipeline[Any], weight: float, written: int) -> MixPart:
    stages = stages_of(pipeline)
    return MixPart(
        name, stages, weight, written, mark_of(each for source in stages[0].sources() for each in source.contents)
    )
