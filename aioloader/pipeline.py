"""The immutable description of what to load."""

import dataclasses
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack, overload

from aioloader.engine.budget import parse_bytes
from aioloader.engine.faults import Errors
from aioloader.stages import options
from aioloader.stages.apply import Apply
from aioloader.stages.base import Stage
from aioloader.stages.batch import Batch
from aioloader.stages.fetch import Fetch
from aioloader.stages.indexed import Listed, Listing
from aioloader.stages.options import Concurrency, Running, RunOptions
from aioloader.stages.plan import is_live
from aioloader.stages.repeat import Repeat
from aioloader.stages.shuffle import Window
from aioloader.stages.source import NEEDS_WINDOW, PerEpoch, permuted, source_for
from aioloader.stages.take import Take
from aioloader.storage.settings import CACHE_SIZE, FetchSettings, Folder

T = TypeVar("T")
U = TypeVar("U")


def source(data: Any, *, name: str | None = None, **run: Unpack[RunOptions]) -> "Pipeline[Any]":
    """Starts a pipeline from a dataset, a DataFrame, an `asyncio.Queue`, an iterable (sync or async),
    or a function that takes the epoch and returns one of these."""
    return Pipeline((source_for(data, name, Running.of(run)),))


class Pipeline(Generic[T]):
    """A source and its stages. Each method returns a new pipeline, and nothing runs until a `Loader` does."""

    __slots__ = ("_stages",)

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = tuple(stages)

    def __repr__(self) -> str:
        return f"<Pipeline {' -> '.join(stage.name for stage in self._stages)}>"

    @property
    def classes(self) -> list[str]:
        """After `files(labels="folder")`: the folders' names, by class index."""
        if self._listing is None or self._listing.classes is None:
            raise AttributeError('only a pipeline that starts with files(..., labels="folder") has classes')
        return list(self._listing.classes)

    @property
    def _listing(self) -> Listing | None:
        return self._stages[0].listing if isinstance(self._stages[0], Listed) else None

    @overload
    def map(
        self, fn: Callable[[T], Awaitable[U]], *, name: str | None = None, **run: Unpack[RunOptions]
    ) -> "Pipeline[U]": ...
    @overload
    def map(self, fn: Callable[[T], U], *, name: str | None = None, **run: Unpack[RunOptions]) -> "Pipeline[U]": ...
    @overload
    def map(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        name: str | None = None,
        **run: Unpack[RunOptions],
    ) -> "Pipeline[Any]": ...
    def map(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        name: str | None = None,
        **run: Unpack[RunOptions],
    ) -> "Pipeline[Any]":
        """Replaces each sample by `fn(sample)`. With `batch_size`, `fn` takes a list and returns one as long."""
        list_size = None if batch_size is None else options.whole("batch_size", batch_size)
        return self._apply("map", fn, name, run, list_size)

    def filter(self, fn: Callable[..., Any], *, name: str | None = None, **run: Unpack[RunOptions]) -> "Pipeline[T]":
        """Keeps the samples for which `fn` is true."""
        return self._apply("filter", fn, name, run)

    def flat_map(
        self,
        fn: Callable[..., Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U]]],
        *,
        name: str | None = None,
        **run: Unpack[RunOptions],
    ) -> "Pipeline[U]":
        """Replaces each sample by those that `fn` returns or yields, which are held in memory together."""
        return self._apply("flat_map", fn, name, run)

    def fetch(
        self,
        *,
        field: Hashable | None = None,
        into: Hashable | None = None,
        concurrency: Concurrency = "auto",
        per_host: int | None = None,
        timeout: float | None = 60.0,
        retries: int = 5,
        hedge: bool = True,
        max_bytes: int | str | None = "1GiB",
        public_only: bool = False,
        errors: Errors = "raise",
        storage: Mapping[str, Any] | None = None,
        cache: Folder | None = None,
        cache_size: int | str = CACHE_SIZE,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Replaces a URL or a path by its bytes.

        With `field`, that key or index of the sample holds the URL, and the bytes replace it or go `into`
        another. `timeout` is for each try. `storage` defaults to what `files` was given.
        """
        if into is not None and field is None:
            raise ValueError("into= needs field=, the key or index of the sample that holds the URL")
        settings = FetchSettings(
            timeout=options.seconds("timeout", timeout),
            retries=options.whole("retries", retries, least=0),
            per_host=None if per_host is None else options.whole("per_host", per_host),
            max_bytes=None if max_bytes is None else parse_bytes("max_bytes", max_bytes),
            hedge=hedge,
            public_only=public_only,
        ).with_cache(cache, parse_bytes("cache_size", cache_size))
        if storage is None and (listing := self._listing):
            # A function may have put in other URLs, which the headers were not meant for.
            same = all(getattr(stage, "kind", "filter") == "filter" for stage in self._stages)
            settings = settings.with_storage(listing.storage | ({} if same else {"headers": None}), any_key=True)
        else:
            settings = settings.with_storage(storage)
        running = Running.of({"concurrency": concurrency, "errors": errors})
        return self._then(Fetch(name=name or "fetch", field=field, into=into, running=running, settings=settings))

    def shuffle(self, *, window: int | None = None, name: str | None = None) -> "Pipeline[T]":
        """Permutes the source anew each epoch. With `window`, also permutes each consecutive block of that
        many samples at this point."""
        first, rest = self._stages[0], self._stages[1:]
        shuffled = permuted(first)
        if isinstance(first, PerEpoch):
            shuffled = dataclasses.replace(first, permutes=True, must_permute=first.must_permute or window is None)
        if window is not None:
            rest += (Window(name=name or "shuffle", size=options.whole("window", window)),)
        elif shuffled is None:
            raise ValueError(NEEDS_WINDOW)
        return Pipeline((shuffled or first, *rest))

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        collate: Callable[[list[T]], Any] | None = None,
        max_wait: float | None = None,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Gathers `size` samples and collates them. After `max_wait` seconds a partial batch goes as it is."""
        if collate is not None:
            name = options.name_for(options.function("collate", collate), name)
        return self._then(
            Batch(
                name=name or "batch",
                size=options.whole("the batch size", size),
                drop_last=drop_last,
                collate=collate,
                max_wait=options.seconds("max_wait", max_wait, zero=True),
            )
        )

    def take(self, n: int, *, name: str | None = None) -> "Pipeline[T]":
        """Ends each epoch after `n` items."""
        return self._then(Take(name=name or "take", count=options.whole("n", n, least=0)))

    def repeat(self, times: int | None = None, *, name: str | None = None) -> "Pipeline[T]":
        """Runs everything before it `times` times in one epoch, or for ever. Each pass has its own draws."""
        if is_live(self._stages):
            raise ValueError(
                "a queue or an iterator can be read only once, so it cannot repeat: "
                "pass a function that makes a new one, source(lambda epoch: ...)"
            )
        times = None if times is None else options.whole("times", times, least=0)
        return self._then(Repeat(name=name or "repeat", times=times))

    def _apply(
        self, kind: Any, fn: object, name: str | None, run: RunOptions, list_size: int | None = None
    ) -> "Pipeline[Any]":
        checked, running = options.function(f"the argument of {kind}()", fn), Running.of(run)
        running.place(is_async=options.is_async(fn))
        return self._then(
            Apply(name=options.name_for(fn, name), fn=checked, running=running, kind=kind, list_size=list_size)
        )

    def _then(self, stage: Stage) -> "Pipeline[Any]":
        return Pipeline((*self._stages, stage))


def stages_of(pipeline: object) -> Sequence[Stage]:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(
            f"Loader takes a Pipeline, not a {type(pipeline).__name__}: wrap the data in aioloader.source(...)"
        )
    return pipeline._stages
