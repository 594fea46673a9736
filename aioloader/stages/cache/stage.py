"""A lookup goes before the first function. A hit then passes each stage uncalled, in the place of its sample.

It is dropped or divided just where that sample was, so the order, the identities and the cursors are a miss's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from aioloader.checks import parse_bytes
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel.map import Bypass, ParallelMap
from aioloader.engine.parallel.pool import StagePool, pool_for
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Chunk, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.executors.job import Dropped, Step
from aioloader.log import log
from aioloader.order.identity import CHILD, ENTRY, Identity
from aioloader.stages.cache.folder import Outcome, Outcomes, claim
from aioloader.stages.cache.recipe import recipe_of, varying_part
from aioloader.storage.cache import Cache
from aioloader.storage.settings import CACHE_SIZE, Folder, cache_folder
from aioloader.tensors.codec import loads

_IN_THREADS = CheckedOptions(on="thread")  # in a worker too: they mostly wait for the disk


def _covered(stages: Sequence[Stage]) -> list[int]:
    """The places of the stages that a hit spares: those with functions, since any earlier cache."""
    after = max((at + 1 for at, stage in enumerate(stages) if isinstance(stage, CacheStage)), default=0)
    places = [at for at, stage in enumerate(stages) if at >= after and stage.calls_function]
    while places and stages[places[0]].precedes_shard:  # `split` may yet put such a filter there.
        del places[0]
    return places


@dataclass(frozen=True, kw_only=True)
class CacheStage(Stage):
    folder: str
    size: int
    prefix: str
    warns_when_full: bool

    one_to_one: ClassVar[bool] = True

    @classmethod
    def after(
        cls, stages: Sequence[Stage], folder: Folder, *, version: str | None, size: int | str, name: str | None
    ) -> "CacheStage":
        cache, name = Cache(cache_folder(folder), parse_bytes("size", size)), name or "cache"
        check, default_size = version is None, size == CACHE_SIZE
        if joining := next((stage for stage in stages if stage.joins_items), None):
            raise ValueError(
                f"cache() keeps single samples, and what {joining.name!r} puts together changes with their order. "
                "Write cache() before it. For a function that needs whole batches, use map(fn, batch_size=)"
            )
        if not (places := _covered(stages)):
            raise ValueError(
                "cache() keeps what a dataset, map, filter, flat_map or fetch has made, and none comes before it. "
                "To keep downloads, use read(cache=). In a mix, write cache() in each pipeline"
            )
        if any(stage.calls_function for part in getattr(stages[0], "parts", ()) for stage in part.stages[1:]):
            log.warning("the stages inside the mix run whatever %r holds: write cache() in each pipeline too", name)
        chain = [stages[0], *(stages[at] for at in places if at)]
        prefix = claim(cache, recipe := recipe_of([stage.made_with for stage in chain]), check)
        if check and (varying := varying_part(recipe)):
            log.warning(
                "%s comes before %r, which keeps each sample's first result, so every epoch gets the same. Write what "
                "should vary after cache(). If the results do not vary, pass version=",
                *(varying, name),
            )
        folder = str(cache.root.parent)
        return cls(name=name, folder=folder, size=cache.limit, prefix=prefix, warns_when_full=default_size)

    def signature(self) -> str:
        return "cache"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        def outcomes() -> Outcomes:
            return Outcomes(Cache(self.folder, self.size, warns_when_full=self.warns_when_full), self.prefix)

        chain = [planned]
        while chain[0].upstream is not None:
            chain.insert(0, chain[0].upstream)
        keys = [chain[at].key for at in _covered(planned.stages[:-1])]
        run = _Caching(planned, context, context.engine.resource((planned.key, "outcomes"), outcomes), keys)
        upstream = planned.open_upstream(replace(context, around=dict.fromkeys(keys, run.around)), saved)
        return run.keeping(upstream)


class _Caching:
    """One opening of the stage. `keys` are those of the stages that it covers."""

    def __init__(self, planned: PlannedStage, context: Context, outcomes: Outcomes, keys: list[float]) -> None:
        self._planned = planned
        self._context = context
        self._outcomes = outcomes
        self._keys = keys
        self._unwritten: list[tuple[str, Outcome]] = []  # of the samples that were dropped or divided

    def around(self, upstream: Stream, pool: StagePool, run: Callable[[Stream], Stream]) -> Stream:
        if pool.steps[0].number == self._keys[0]:
            name, key = f"{self._planned.stage.name} (lookup)", self._planned.key - self._planned.spacing / 2
            found = self._in_threads(upstream, Step(name, key, partial(_look_up, self._outcomes)), ordered=True)
            upstream = _EachChunk(found, _move_names_to_ids)
        return _EachChunk(run(upstream), partial(self._after_calls, pool))

    def keeping(self, upstream: Stream) -> Stream:
        step = Step(self._planned.stage.name, self._planned.key, partial(_keep, self._outcomes))
        named = _Writing(_EachChunk(upstream, _add_names), self._context, self._outcomes, self._unwritten)
        return self._in_threads(named, step, ordered=self._planned.ordered)

    def _in_threads(self, upstream: Stream, step: Step, ordered: bool) -> Stream:
        self._context.meters.stage(step.number, step.name, "cache")
        pool = pool_for(self._context, step.number, [step], [_IN_THREADS])
        return ParallelMap(self._context, upstream, pool, ordered=ordered, live=self._planned.live)

    def _after_calls(self, pool: StagePool, chunk: Chunk) -> None:
        """Gives each hit the result that these calls once had, and notes those that the cache stage will not see."""
        if pool.drew and not (meter := pool.meters[-1]).warned:
            meter.warned = True
            log.warning(
                "stage %s draws from rng(), and %r keeps its first result, so every epoch gets the same draws. "
                "Write random augmentations after cache()",
                *(" or ".join(repr(step.name) for step in pool.steps), self._planned.stage.name),
            )
        if all(step.kind == "map" for step in pool.steps):
            return
        place, divides = self._keys.index(pool.steps[-1].number), pool.steps[-1].kind == "flat_map"
        for at, value in enumerate(chunk.values):
            if type(value) is Bypass:
                kind, detail = value.payload
                if kind == "dropped" and detail <= place:
                    chunk.values[at] = Dropped
                elif divides:
                    chunk.values[at] = detail
            elif value is Dropped or divides:
                outcome = Outcome("dropped", place) if value is Dropped else Outcome("children", len(value))
                self._unwritten.append((_name_in(chunk.ids[at]), outcome))


def _look_up(outcomes: Outcomes, sample: Any) -> tuple[str, Any]:
    name = outcomes.name_for(sample)
    return name, outcomes.find(name) or sample


def _keep(outcomes: Outcomes, named: tuple[str, Any]) -> Any:
    """A miss gives what a hit would, so that later stages see the same types in every epoch."""
    name, value = named
    return value.payload.detail if type(value) is Bypass else loads(outcomes.keep(name, Outcome("value", value)))[1]


def _move_names_to_ids(chunk: Chunk) -> None:
    chunk.ids = [(ENTRY, identity, name) for identity, (name, _) in zip(chunk.ids, chunk.values, strict=True)]
    chunk.values = [value for _, value in chunk.values]


def _add_names(chunk: Chunk) -> None:
    chunk.values = list(zip(map(_name_in, chunk.ids), chunk.values, strict=True))


def _name_in(identity: Identity) -> str:
    assert not isinstance(identity, int)
    tag, inner, detail = identity
    return str(detail) if tag == ENTRY else _name_in(inner) + f"/{detail}" * (tag == CHILD)


class _EachChunk(Wrapper):
    def __init__(self, upstream: Stream, change: Callable[[Chunk], None]) -> None:
        super().__init__(upstream, upstream.cursor)
        self._change = change

    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        if isinstance(message, Chunk):
            self._change(message)
        return message


class _Writing(Wrapper):
    """Writes the outcomes that no sample carries."""

    def __init__(
        self, upstream: Stream, context: Context, outcomes: Outcomes, unwritten: list[tuple[str, Outcome]]
    ) -> None:
        super().__init__(upstream, upstream.cursor)
        self._context = context
        self._outcomes = outcomes
        self._unwritten = unwritten

    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        if due := self._unwritten.copy():
            self._unwritten.clear()
            await self._context.in_thread(lambda: [self._outcomes.keep(*each) for each in due], "writing to a cache")
        return message
