"""A lookup goes before the first function. A hit then passes each stage uncalled, in the place of its sample.

It is dropped or divided just where that sample was, so the order, the identities and the cursors are a miss's.
"""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import torch

from aioloader.checks import parse_bytes
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import Bypass, ParallelMap
from aioloader.engine.pool import StagePool, pool_for
from aioloader.engine.source import Source, has_set_epoch, source_of
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.errors import FetchError, LoaderError, log
from aioloader.executors.job import Dropped, Step
from aioloader.order.identity import CHILD, ENTRY, Identity
from aioloader.order.permutation import digest
from aioloader.ranks.world import attempt, is_distributed
from aioloader.stages.cache.encoding import decode
from aioloader.stages.cache.entries import LAYOUT, Adopted, FetchedFile, Key, Lookup, Outcome, Outcomes, adopt
from aioloader.stages.fetch import Fetch, Fetched, SampleFetcher
from aioloader.stages.split import SplitFilter
from aioloader.storage.cache import Cache, Lease
from aioloader.storage.settings import CACHE_SIZE, Folder, cache_folder
from aioloader.storage.store import Info
from aioloader.tensors.codec import dumps
from aioloader.tensors.samples import mean_size

_MOST_BYTES = 1 << 30  # Beyond this, comparing would hold up the start.
_IN_THREADS = CheckedOptions(on="thread")  # in a worker too: they mostly wait for the disk


def lease_for(stages: Sequence[Stage], root: Path) -> Lease:
    """Without a version, ranks share their entries if their stages pickle to the same bytes, as a worker's copy does.

    `shard()` says that they have the same data. The order of the calls tells nothing: ranks may build pipelines in any.
    """
    own, shard = Lease(root), source_of(stages).shard
    if shard is None or not is_distributed() or shard.spec().world == 1:
        return own
    content = _Digest()
    try:
        _Comparable(content).dump([root, replace(source_of(stages), shard=None), *stages[1:]])
    except Exception:
        return own
    if (rendezvous := shard.rendezvous("cache", content.hash.hexdigest(), attempt())) is None:
        return own
    return Lease(root, rendezvous.store.compare_set(rendezvous.key("lease"), "", own.name).decode())


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.room = _MOST_BYTES

    def check(self, size: int) -> None:
        if size > self.room:
            raise pickle.PicklingError("it is too large to compare")

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self.check(len(raw))
        self.room -= len(raw)
        self.hash.update(raw)


class _Comparable(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the ids and addresses that differ between processes. What it writes is never unpickled."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest = digest

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Lease):
            return str, (value.root,)
        if isinstance(value, np.ndarray | torch.Tensor):
            self._digest.check(value.nbytes)  # before it is copied
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            return bytes, (dumps(value.detach().cpu()),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return tuple, ((value.__qualname__, value.__bases__),), reduced[2]
        return reduced


def _covered(stages: Sequence[Stage]) -> list[int]:
    """The places of the stages that a hit spares: those with functions, since any earlier cache."""
    after = max((at + 1 for at, stage in enumerate(stages) if isinstance(stage, CacheStage)), default=0)
    places = [at for at, stage in enumerate(stages) if at >= after and stage.traits.calls_function]
    while places and isinstance(stages[places[0]], SplitFilter):  # `split` may yet put such a filter there.
        del places[0]
    return places


def _shape(stages: Sequence[Stage], places: Sequence[int]) -> list[object]:
    """What an entry's meaning depends on, whatever the version: the kinds of the stages, and whose index it is."""
    kinds = [stages[at].signature().partition("(batch_size")[0] for at in places if at]
    caches = sum(isinstance(stage, CacheStage) for stage in stages)
    dataset = source_of(stages).data if places[0] == 0 else None
    return [kinds, caches, None if dataset is None else len(dataset)]


@dataclass(frozen=True, kw_only=True)
class CacheStage(Stage):
    lease: Lease
    size: int
    prefix: str
    lasts: bool  # it has a version
    adopted: Adopted | None
    warns_when_full: bool

    traits: ClassVar[Traits] = Traits(one_to_one=True)

    @classmethod
    def after(
        cls, stages: Sequence[Stage], folder: Folder, *, version: str | None, size: int | str, name: str | None
    ) -> "CacheStage":
        folder, limit, name = cache_folder(folder), parse_bytes("size", size), name or "cache"
        if not isinstance(version, str | None) or version == "":
            raise TypeError(f"version must be some text, such as '1', or None, not {version!r:.40}")
        if joining := next((stage for stage in stages if stage.traits.joins_items), None):
            raise ValueError(
                f"cache() keeps single samples, and what {joining.name!r} puts together changes with their order. "
                "Write cache() before it. For a function that needs whole batches, use map(fn, batch_size=)"
            )
        if not (places := _covered(stages)):
            raise ValueError(
                "cache() keeps what a dataset, map, filter, flat_map or fetch has made, and none comes before it. "
                "To keep downloads, use read(cache=). In a mix, write cache() in each pipeline"
            )
        if places[0] == 0 and has_set_epoch(source_of(stages).data):
            raise ValueError(
                "the dataset has set_epoch, so its samples may differ between epochs, and cache() would keep the "
                "first. If they do not differ, start with source(range(len(dataset))).map(dataset.__getitem__)"
            )
        if any(stage.traits.calls_function for own in source_of(stages).pipelines.values() for stage in own[1:]):
            log.warning("to save the time of the stages inside the mix, write cache() in each pipeline too")
        lasts = version is not None
        lease = Lease(Path(folder, LAYOUT)) if lasts else lease_for(stages, Path(folder, LAYOUT))
        prefix = f"{digest(lasts, version or lease.name, _shape(stages, places)):032x}"
        adopted = adopt(folder, prefix if lasts else None)
        with suppress(OSError):  # The first write reports it.
            Cache(lease, limit).prepare(lasts)
        return cls(
            name=name,
            lease=lease,
            size=limit,
            prefix=prefix,
            lasts=lasts,
            adopted=adopted,
            warns_when_full=size == CACHE_SIZE,
        )

    def signature(self) -> str:
        return "cache"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        chain = [planned]
        while chain[0].upstream is not None:
            chain.insert(0, chain[0].upstream)
        covered = [chain[at] for at in _covered(planned.stages[:-1])]
        fetches = [(each.stage, each) for each in covered if isinstance(each.stage, Fetch)]

        def outcomes() -> Outcomes:
            cache, first = Cache(self.lease, self.size, warns_when_full=self.warns_when_full), covered[0].stage
            indexed = first if isinstance(first, Source) and first.versions() else None
            return Outcomes(cache, self.prefix, self.lasts, self.adopted, [stage for stage, _ in fetches], indexed)

        keys = [each.key for each in covered]
        kept = context.engine.resource((planned.key, "outcomes"), outcomes)
        kept.packs.expire()
        run = _Caching(planned, context, kept, keys)
        inner = replace(context, around=dict.fromkeys(keys, run.around))
        run.fetchers = {each.key: stage.fetcher(each, inner) for stage, each in fetches}
        return run.keeping(planned.open_upstream(inner, saved))


class _Caching:
    """One opening of the stage. `keys` are those of the stages that it covers."""

    def __init__(self, planned: PlannedStage, context: Context, outcomes: Outcomes, keys: list[float]) -> None:
        self.fetchers: dict[float, SampleFetcher] = {}
        self._planned = planned
        self._context = context
        self._outcomes = outcomes
        self._keys = keys
        self._unwritten: list[tuple[Key, Outcome]] = []  # of the samples that were dropped or divided

    def around(self, upstream: Stream, pool: StagePool, run: Callable[[Stream], Stream]) -> Stream:
        if pool.steps[0].number == self._keys[0]:
            upstream = _EachChunk(self._looked_up(upstream), _move_keys_to_ids)
        return _EachChunk(run(upstream), partial(self._after_calls, pool))

    def keeping(self, upstream: Stream) -> Stream:
        step = Step(self._planned.stage.name, self._planned.key, partial(_keep, self._outcomes))
        named = _Writing(_EachChunk(upstream, _add_keys), self._context, self._outcomes, self._unwritten)
        return _EachChunk(self._in_threads(named, step, ordered=self._planned.ordered, bypassed=True), _unwrap_hits)

    def _looked_up(self, upstream: Stream) -> Stream:
        planned, context, fetchers = self._planned, self._context, [*self.fetchers.values()]
        name, key = planned.stage.name, planned.key - planned.spacing / 2
        step = Step(f"{name} (lookup)", key, partial(_look_up, self._outcomes))
        found = self._in_threads(upstream, step, ordered=True)
        if not fetchers:
            return found
        step = Step(f"{name} (check)", key + planned.spacing / 4, partial(_check, fetchers), is_async=True)
        context.meters.stage(step.number, step.name, "cache")
        pool = fetchers[0].pool(context, step, CheckedOptions())
        return ParallelMap(context, found, pool, ordered=True, live=planned.live, bypassed=True)

    def _in_threads(self, upstream: Stream, step: Step, ordered: bool, bypassed: bool = False) -> Stream:
        self._context.meters.stage(step.number, step.name, "cache")
        pool = pool_for(self._context, step.number, [step], [_IN_THREADS])
        return ParallelMap(self._context, upstream, pool, ordered=ordered, live=self._planned.live, bypassed=bypassed)

    def _after_calls(self, pool: StagePool, chunk: Chunk) -> End | None:
        """Gives each hit the result that these calls once had, and notes those that the cache stage will not see."""
        if pool.drew:
            names = " or ".join(repr(step.name) for step in pool.steps)
            return End(
                LoaderError(
                    f"stage {names} draws random numbers, and {self._planned.stage.name!r} would keep its first "
                    "result for every epoch. Write random augmentations after cache(). To keep a draw, make it with "
                    "a generator that the sample seeds, such as np.random.default_rng(index)"
                )
            )
        if pool.steps[0].number in self.fetchers:
            _move_files_to_ids(list(self.fetchers).index(pool.steps[0].number), chunk)
        if all(step.kind == "map" for step in pool.steps):
            return None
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
                self._unwritten.append((_key_in(chunk.ids[at]), outcome))
        return None


def _look_up(outcomes: Outcomes, sample: Any) -> Lookup | Bypass:
    """What needs no request bypasses `_check`."""
    found = outcomes.look_up(sample)
    return found if found.unchecked else Bypass((found.key, found.hit or sample))


async def _check(fetchers: Sequence[SampleFetcher], found: Lookup) -> Bypass:
    for file in found.unchecked:
        with suppress(FetchError, ValueError):  # The fetch itself reports it.
            if file.is_unchanged(await fetchers[file.fetch].stat(file.location, Info(file.size, file.version))):
                continue
        return Bypass((found.key, found.sample))
    return Bypass((found.key, found.hit))


def _keep(outcomes: Outcomes, keyed: tuple[Key, Any]) -> Any:
    """A miss gives what a hit would, so that later stages see the same types in every epoch."""
    key, value = keyed
    return decode(outcomes.keep(key, Outcome("value", value)))[1]


def _unwrap_hits(chunk: Chunk) -> None:
    if Bypass in map(type, chunk.values):
        chunk.values = [value.payload.detail if type(value) is Bypass else value for value in chunk.values]
        chunk.size = mean_size(chunk.values)


def _move_keys_to_ids(chunk: Chunk) -> None:
    chunk.ids = [(ENTRY, identity, each.payload[0]) for identity, each in zip(chunk.ids, chunk.values, strict=True)]
    chunk.values = [each.payload[1] for each in chunk.values]


def _move_files_to_ids(fetch: int, chunk: Chunk) -> None:
    chunk.ids = ids = list(chunk.ids)
    for at, value in enumerate(chunk.values):
        if type(value) is Fetched:
            chunk.values[at], ids[at] = value.sample, (ENTRY, ids[at], FetchedFile(fetch, value.location, *value.info))


def _add_keys(chunk: Chunk) -> None:
    pairs = zip(chunk.ids, chunk.values, strict=True)
    chunk.values = [value if type(value) is Bypass else (_key_in(identity), value) for identity, value in pairs]


def _key_in(identity: Identity) -> Key:
    assert not isinstance(identity, int)
    tag, inner, detail = identity
    if type(detail) is Key:
        return detail
    key = _key_in(inner)
    if tag == ENTRY:
        return key._replace(files=[*key.files, detail])
    return key._replace(name=f"{key.name}/{detail}") if tag == CHILD else key


class _EachChunk(Wrapper):
    """`change` may give a message to send instead."""

    def __init__(self, upstream: Stream, change: Callable[[Chunk], End | None]) -> None:
        super().__init__(upstream, upstream.cursor)
        self._change = change

    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        return (self._change(message) if isinstance(message, Chunk) else None) or message


class _Writing(Wrapper):
    """Writes the outcomes that no sample carries."""

    def __init__(
        self, upstream: Stream, context: Context, outcomes: Outcomes, unwritten: list[tuple[Key, Outcome]]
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
