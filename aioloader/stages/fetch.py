"""`fetch`: from a URL or a path to its bytes, on the engine's own loop."""

import copy
import os
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from aioloader import checks
from aioloader.engine.context import Context
from aioloader.engine.faults import Errors
from aioloader.engine.options import CheckedOptions, Concurrency
from aioloader.engine.parallel_map import open_map
from aioloader.engine.pool import StagePool, pool_for
from aioloader.engine.source import Source, source_of
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.errors import FetchError
from aioloader.executors import limits
from aioloader.executors.base import ExecutorContext, Scaling
from aioloader.executors.job import Step, current_job
from aioloader.executors.loop import LoopTasks
from aioloader.executors.portals import Portal
from aioloader.observe.meters import Meter
from aioloader.order.identity import LABEL, MIXED, PARTS, RECORD, Identity
from aioloader.storage.addresses import LOCAL, redact, scheme_of
from aioloader.storage.cache import Cache
from aioloader.storage.client import Client
from aioloader.storage.reach import Reach
from aioloader.storage.settings import FetchSettings, Folder, Headers
from aioloader.storage.store import Info, Store

_MOST_WAITING = 2048


class Fetched(NamedTuple):
    """The result for a sample, if a cache follows."""

    sample: Any
    location: str
    info: Info


@dataclass(frozen=True, kw_only=True)
class Fetch(Stage):
    field: Hashable | None
    into: Hashable | None
    options: CheckedOptions
    settings: FetchSettings
    public_only: bool | None

    traits: ClassVar[Traits] = Traits(one_to_one=True, calls_function=True)

    @classmethod
    def after(
        cls,
        stages: Sequence[Stage],
        *,
        field: Hashable | None,
        into: Hashable | None,
        concurrency: Concurrency,
        per_host: int | None,
        timeout: float | None,
        retries: int,
        hedge: bool,
        max_bytes: int | str | None,
        public_only: bool | None,
        errors: Errors,
        storage: Mapping[str, Any] | None,
        cache: Folder | None,
        cache_size: int | str,
        name: str | None,
    ) -> Self:
        if into is not None and field is None:
            raise ValueError("into= needs field=, the key or index of the sample that holds the URL")
        settings = FetchSettings(
            timeout=checks.seconds("timeout", timeout),
            retries=checks.whole("retries", retries, least=0),
            per_host=None if per_host is None else checks.whole("per_host", per_host),
            max_bytes=None if max_bytes is None else checks.parse_bytes("max_bytes", max_bytes),
            hedge=hedge,
            private_redirects=public_only is False,
        ).with_cache(cache, checks.parse_bytes("cache_size", cache_size))
        if storage is None:
            settings = settings.with_storage(_inherited_storage(stages), any_key=True)
        else:
            settings = settings.with_storage(storage)
        options = CheckedOptions.of({"concurrency": concurrency, "errors": errors})
        stage = cls(
            name=name or "fetch", field=field, into=into, options=options, settings=settings, public_only=public_only
        )
        if settings.headers.unclaimed and not any(
            each.traits.calls_function for each in stages if type(each) is not cls
        ):
            # A second origin in a list is an error before the first has been sent anything.
            data = source_of(stages).data
            for sample in data if isinstance(data, list | tuple) else ():
                with suppress(FetchError):  # The fetch itself reports it.
                    settings.headers.claim(stage.location_in(sample))
        return stage

    def length(self, upstream: Length) -> Length:
        return upstream if self.options.policy.errors == "raise" or upstream in (0, ENDLESS) else None

    def without_skips(self) -> Self:
        return replace(self, options=self.options.without_skips())

    def signature(self) -> str:
        return "fetch"

    def in_worker(self) -> Self:
        self.settings.headers.check_claimed()
        return super().in_worker()

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        if context.spec is not None and context.spec.world > 1:
            self.settings.headers.check_claimed()
        fetcher = self.fetcher(planned, context)
        pool = fetcher.pool(context, Step(self.name, planned.key, fetcher.fetch, is_async=True), self.options)
        return open_map(context, _Labelled(planned.open_upstream(context, saved), self), pool, ordered=planned.ordered)

    def fetcher(self, planned: PlannedStage, context: Context) -> "SampleFetcher":
        meter = context.meters.stage(planned.key, self.name, "fetch")
        return context.engine.resource((planned.key, "client"), lambda: SampleFetcher(self, planned, context, meter))

    def location_in(self, sample: Any) -> str:
        value = sample
        if self.field is not None:
            try:
                value = sample[self.field]
            except (LookupError, TypeError):
                has = f"the fields {list(sample)}" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
                raise FetchError(f"fetch(field={self.field!r}) found no such field in {has}") from None
        if isinstance(value, str):
            return value
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if type(value).__name__ == "URL":  # yarl's or httpx's
            return str(value)
        hint = ": say which part holds it with field=" if isinstance(value, Mapping | tuple | list) else ""
        raise FetchError(f"fetch needs a URL or a path, but got a {type(value).__name__}{hint}")

    def with_bytes(self, sample: Any, body: bytes) -> Any:
        """A copy of the sample: the source's own must still hold its URL in the next epoch."""
        where: Any = self.field if self.into is None else self.into
        kind = type(sample)
        if kind is dict:
            return {**sample, where: body}
        if kind is not tuple and isinstance(sample, Mapping):
            clone = copy.copy(sample) if isinstance(sample, MutableMapping) else dict(sample)
            clone[where] = body
            return clone
        items = list(sample)
        if where == len(items):
            items.append(body)
        else:
            items[where] = body
        if kind is not tuple and hasattr(sample, "_make") and len(items) == len(sample):
            return sample._make(items)
        return tuple(items) if isinstance(sample, tuple) else items


def _inherited_storage(stages: Sequence[Stage]) -> dict[str, Any]:
    """The `storage` that `files` was given. Its headers stay with the origin of those files."""
    listed = [(source.data, source.listing) for source in source_of(stages).sources() if source.listing]
    options: dict[str, Any] | None = None
    by_origin: dict[str, dict[str, str]] = {}
    for samples, listing in listed:
        own = dict(listing.storage)
        headers = Headers(own.pop("headers", None))
        locations = (each if isinstance(each, str) else each[0] for each in samples)
        if len(listed) > 1 and all(scheme_of(location) in LOCAL for location in locations):
            continue
        for each in samples:
            if not headers.unclaimed:
                break
            headers.claim(each if isinstance(each, str) else each[0])
        if options not in (None, own) or any(
            by_origin.setdefault(*pair) != pair[1] for pair in headers.by_origin.items()
        ):
            raise ValueError(
                "the files() of this mix have different storage options: "
                "write fetch() in each pipeline before mix(), or pass it storage="
            )
        options = own
    return {**(options or {}), "headers": by_origin}


def _reaches(source: Source, identity: Identity) -> Iterator[Reach]:
    """One for each sample of `read` or `connect` that an item was made from."""
    if isinstance(identity, int):
        if source.untrusted:
            yield source.reach(identity)
        return
    tag, inner, detail = identity
    if tag == RECORD:
        yield Reach.of_table(detail[1])
    else:
        for each in detail if tag == PARTS else (inner,):
            yield from _reaches(source.part(detail) if tag == MIXED else source, each)


class SampleFetcher:
    def __init__(self, stage: Fetch, planned: PlannedStage, context: Context, meter: Meter) -> None:
        asked, settings, source = stage.options.concurrency, stage.settings, source_of(planned.stages)
        self.connections = limits.task_ceiling() if asked == "auto" else asked + max(1, asked // 16)
        self._stage = stage
        self._is_cached = planned.key in context.around
        settings = replace(settings, wants_versions=settings.wants_versions or self._is_cached)
        self._reach = Reach(stores=False) if stage.public_only else None
        self._tables = (
            source if stage.public_only is None and any(each.untrusted for each in source.sources()) else None
        )
        self.client = Client(settings, context.engine.thread_group, self.connections, meter)

    def pool(self, context: Context, step: Step, options: CheckedOptions) -> StagePool:
        """For an async step that uses this fetcher's connections."""
        start = partial(_FetchTasks, portal=context.engine.portal, fetcher=self)
        return pool_for(context, step.number, [step], [options], start)

    async def stat(self, location: str, known: Info) -> Info:
        """Of a remote file."""
        return await self.client.stat(self._store(location), location.strip(), known)

    async def fetch(self, sample: Any) -> Any:
        stage, client = self._stage, self.client
        store = self._store(location := stage.location_in(sample))
        exact = location.strip() if store.remote else location  # A path may begin or end with a space.
        if client.cache is not None and store.remote:
            body, info = await self._cached(client.cache, store, exact)
        else:
            body, info = await client.get(store, exact)
        result = body if stage.field is None else stage.with_bytes(sample, body)
        return Fetched(result, location, info) if self._is_cached else result

    def _store(self, location: str) -> Store:
        """Raises if the sample of this call may not name that location."""
        reach = self._reach
        if self._tables is not None:
            job = current_job.get()
            assert job is not None
            found = set(_reaches(self._tables, job.ids[len(job.results)]))
            reach = Reach() if len(found) > 1 else next(iter(found), None)
        return self.client.store(location.lstrip(), reach is not None and reach.must_be_public(location))

    async def _cached(self, cache: Cache, store: Store, location: str) -> tuple[bytes, Info]:
        settings = self._stage.settings
        key, doing = settings.cache_key("fetch", location), f"using the cache {cache.root.parent}"
        kept = await self.client.blocking.run(partial(cache.get, key, settings.max_bytes), doing)
        if kept is not None and await self.client.stat(store, location, kept[1]) == kept[1]:
            return kept
        body, info = await self.client.get(store, location)
        await self.client.blocking.run(partial(cache.put, key, info, body), doing)
        return body, info

    async def close(self) -> None:
        await self.client.close()


class _FetchTasks(LoopTasks):
    queued = 32
    refill_after = 16

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, portal: Portal, fetcher: SampleFetcher) -> None:
        # They run on the engine's thread, so they report without a wait, though outside their own task's context.
        super().__init__(steps, context._replace(post=copy_context().run), portal)
        self._fetcher = fetcher

    def scaling(self) -> Scaling:
        connections = self._fetcher.connections
        usual = super().scaling()
        return usual._replace(
            floor=8,
            ceiling=connections - connections // 16,  # The rest is left for hedges.
            largest_job=1,
            tick=min(1.0, (self._context.stall or 4.0) / 4),  # The client keeps its own timeouts.
            spare=lambda: min(self._fetcher.client.waiting, _MOST_WAITING),
        )


class _Shown:
    """A location that is redacted only if it is ever shown."""

    __slots__ = ("_location",)

    def __init__(self, location: str) -> None:
        self._location = location

    def __str__(self) -> str:
        return redact(self._location)


class _Labelled(Wrapper):
    """Adds the URL to each identity, so that an error in any later stage can name it."""

    def __init__(self, upstream: Stream, stage: Fetch) -> None:
        super().__init__(upstream, upstream.cursor)
        self._stage = stage

    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        if isinstance(message, Chunk):
            ids = list(message.ids)
            for at, sample in enumerate(message.values):
                try:
                    location = self._stage.location_in(sample)
                except Exception:
                    continue  # The fetch itself reports it.
                ids[at] = (LABEL, ids[at], _Shown(location))
                try:
                    self._stage.settings.headers.claim(location)
                except ValueError as error:  # Here, because errors="skip" must not drop every other host's samples.
                    return End(error)
            message.ids = ids
        return message
