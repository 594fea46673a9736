"""The immutable description of what to load."""

import dataclasses
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeGuard, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aioloader import checks
from aioloader.engine.faults import Errors
from aioloader.engine.options import CheckedOptions, Concurrency, NoSetup, RunOptions, WithSetup
from aioloader.engine.source import is_live, show, source_of
from aioloader.engine.stage import Stage
from aioloader.order.sharding import Even
from aioloader.ranks.world import TIMEOUT, Shard
from aioloader.stages.balance import Balance, with_cost
from aioloader.stages.batch import Batch
from aioloader.stages.bucket import Bucket, measure
from aioloader.stages.cache.stage import CacheStage
from aioloader.stages.fetch import Fetch
from aioloader.stages.group import BatchByKey, Group, with_key
from aioloader.stages.map import Map
from aioloader.stages.pack import Pack, PackWhole, TooLong, default_window, fitting_document, fitting_pieces
from aioloader.stages.repeat import Repeat
from aioloader.stages.shuffle import Window, check_comes_first, shuffled_source
from aioloader.stages.sliding import Sliding, check_order
from aioloader.stages.split import SplitFilter, folds_of, split_stages
from aioloader.stages.take import Take
from aioloader.storage.settings import CACHE_SIZE, Folder
from aioloader.tensors.packed import RowMaker
from aioloader.tensors.padding import Fill, Padding

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from aioloader.look import Look

T = TypeVar("T", covariant=True)
U = TypeVar("U")
Listed: TypeAlias = Iterable[U] | Awaitable[Iterable[U]]
Several: TypeAlias = Listed[U] | AsyncIterable[U]

NEEDS_WINDOW = "a stream cannot be permuted as a whole: give shuffle() a window, such as shuffle(window=1000)"


class Pipeline(Generic[T]):
    """A source and its stages. Each method returns a new pipeline, and nothing runs until it is iterated.

    Start one with `source`, `files`, `read`, `tokens` or `mix`. A stage's `name` is what errors and `stats()` call it.
    """

    __slots__ = ("_next_look", "_stages")

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = tuple(stages)
        self._next_look: object = None  # says where the next loop over it starts. No `Loader` reads it.

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self._stages,)

    def __repr__(self) -> str:
        return f"<Pipeline {show(self._stages)}>"

    def __iter__(self) -> Iterator[T]:
        """For a look. Each loop gives the next epoch of `Loader(self)`, and then ends its threads."""
        return self._look(is_async=False)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._look(is_async=True)

    def _look(self, *, is_async: bool) -> "Look[T]":
        from aioloader.look import Look  # It needs `Loader`, which needs this module.

        return Look(self, is_async=is_async)

    @property
    def classes(self) -> list[str]:
        """By label: the folders of `files(labels="folder")`, or the names of a Hugging Face dataset's ClassLabel."""
        columns = source_of(self._stages).classes
        if not columns:
            raise AttributeError(
                'only files(..., labels="folder") has classes, and read() of a dataset with a ClassLabel column'
            )
        if len(columns) > 1 and "label" not in columns:
            raise AttributeError(f"the columns {list(columns)} all have classes: use read(..., columns=[one]).classes")
        return list(columns.get("label", next(iter(columns.values()))))

    @overload
    def map(
        self, fn: Callable[[T], Awaitable[U]], *, batch_size: None = None, **run: Unpack[NoSetup]
    ) -> "Pipeline[U]": ...
    @overload
    def map(self, fn: Callable[[T], U], *, batch_size: None = None, **run: Unpack[NoSetup]) -> "Pipeline[U]": ...
    @overload
    def map(self, fn: Callable[[T, Any], Awaitable[U]], **run: Unpack[WithSetup]) -> "Pipeline[U]": ...
    @overload
    def map(self, fn: Callable[[T, Any], U], **run: Unpack[WithSetup]) -> "Pipeline[U]": ...
    @overload
    def map(self, fn: Callable[[list[T]], Listed[U]], *, batch_size: int, **run: Unpack[NoSetup]) -> "Pipeline[U]": ...
    @overload
    def map(
        self, fn: Callable[[list[T], Any], Listed[U]], *, batch_size: int, **run: Unpack[WithSetup]
    ) -> "Pipeline[U]": ...
    def map(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        name: str | None = None,
        **run: Unpack[RunOptions],
    ) -> "Pipeline[Any]":
        """Replaces each sample by `fn(sample)`. With `batch_size`, `fn` takes a list and returns one as long.

        `run` is the same for `source`, `filter` and `flat_map`:

        - `on`: "thread" (default), "process", "ray" or an Executor; for an async `fn`, "caller" or "background".
        - `concurrency`: how many calls run at once, or "auto" (default) to tune that during the run.
        - `setup`: makes a context manager for each worker; the call becomes `fn(sample, resource)`.
        - `timeout`: seconds for one call. There is no limit by default.
        - `retries`: further tries after an exception, a timeout or a worker's death. The default is 0.
        - `errors`: "raise" (default), "skip", or a function from the exception to one of the two.

        Draws from `aioloader.rng()` repeat with the seed. So do those of torch, NumPy and `random`: a sync function
        with no `on` that makes them runs in seeded processes.
        """
        list_size = None if batch_size is None else checks.whole("batch_size", batch_size)
        return self._apply("map", fn, name, run, list_size)

    @overload
    def filter(self, fn: Callable[[T], TypeGuard[U]], **run: Unpack[NoSetup]) -> "Pipeline[U]": ...
    @overload
    def filter(self, fn: Callable[[T], "TypeIs[U]"], **run: Unpack[NoSetup]) -> "Pipeline[U]": ...
    @overload
    def filter(self, fn: Callable[[T], object], **run: Unpack[NoSetup]) -> "Pipeline[T]": ...
    @overload
    def filter(self, fn: Callable[[T, Any], object], **run: Unpack[WithSetup]) -> "Pipeline[T]": ...
    def filter(self, fn: Callable[..., Any], *, name: str | None = None, **run: Unpack[RunOptions]) -> "Pipeline[Any]":
        """Keeps the samples for which `fn(sample)` is true. `run` takes the options that `map` lists."""
        return self._apply("filter", fn, name, run)

    @overload
    def flat_map(self, fn: Callable[[T], Several[U]], **run: Unpack[NoSetup]) -> "Pipeline[U]": ...
    @overload
    def flat_map(self, fn: Callable[[T, Any], Several[U]], **run: Unpack[WithSetup]) -> "Pipeline[U]": ...
    def flat_map(
        self, fn: Callable[..., Any], *, name: str | None = None, **run: Unpack[RunOptions]
    ) -> "Pipeline[Any]":
        """Replaces each sample by those that `fn` returns or yields, which are held in memory together.

        `run` takes the options that `map` lists.
        """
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
        public_only: bool | None = None,
        errors: Errors = "raise",
        storage: Mapping[str, Any] | None = None,
        cache: Folder | None = None,
        cache_size: int | str = CACHE_SIZE,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Replaces a URL or a path by its bytes.

        - `field`: the key or index of the sample that holds the URL. The bytes replace it, or go `into` another.
        - `concurrency`, `per_host`: how many requests run at once, in all and to one host.
        - `timeout`, `retries`: seconds for each try, and further tries after a failure that may pass.
        - `hedge`: sends an unusually slow request a second time, and takes the first answer.
        - `max_bytes`: a larger body is an error. None is no limit.
        - `public_only`: True allows only public HTTP(S) URLs, and False anything. By default, a location that came
          from `read` or `connect` may be public, at its table's own origin or in a bucket, or local if its table is.
        - `errors`: "raise", "skip", or a function from the exception to one of the two.
        - `storage`: credentials, endpoint, headers and so on. The default is what `files` was given.
        - `cache`, `cache_size`: a folder that keeps downloads, and the most that it holds.
        """
        return self._then(
            Fetch.after(
                self._stages,
                field=field,
                into=into,
                concurrency=concurrency,
                per_host=per_host,
                timeout=timeout,
                retries=retries,
                hedge=hedge,
                max_bytes=max_bytes,
                public_only=public_only,
                errors=errors,
                storage=storage,
                cache=cache,
                cache_size=cache_size,
                name=name,
            )
        )

    def cache(
        self, folder: Folder, *, version: str | None = None, size: int | str = CACHE_SIZE, name: str | None = None
    ) -> "Pipeline[T]":
        """Keeps what the stages before it make of each sample, for later epochs. A hit runs none of them.

        - `version`: keeps the entries for later runs too. Change it when the source or those stages change.
        - `size`: the most that `folder` holds. Samples that do not fit are made again in each epoch.
        """
        return self._then(CacheStage.after(self._stages, folder, version=version, size=size, name=name))

    def split(
        self, fractions: Iterable[float], *, seed: int = 0, key: Callable[[T], Any] | None = None
    ) -> "list[Pipeline[T]]":
        """Divides the source's samples at random, and gives a pipeline for each of `fractions`, such as [0.9, 0.1].

        The parts depend on `seed` alone, and not on the epoch or the loader's seed. Their sizes are exact if the source
        has an index. Samples with the same `key(sample)`, such as one patient's, go to the same part.
        """
        if key is not None and checks.is_async(checks.function("key", key)):
            raise TypeError("key must be a plain function")
        if is_live(self._stages):
            raise ValueError(
                "a queue or an iterator can be read only once, so each part would lose the others' samples: "
                "pass a function that makes a new one, source(lambda epoch: ...)"
            )
        folds = folds_of(fractions, checks.whole("seed", seed, least=-(2**63)))
        return [Pipeline(split_stages(self._stages, fold, key)) for fold in folds]

    def shuffle(
        self,
        *,
        window: int | None = None,
        files: int | None = None,
        weights: ArrayLike | None = None,
        name: str | None = None,
    ) -> "Pipeline[T]":
        """Reads the source in a new random order in each epoch.

        `window` also shuffles each block of that many consecutive samples, at this point of the pipeline. An
        iterable needs one. After `read`, `files` files (default: 8) take turns to give a record, and the default
        window is 10,000 records or 32 MiB. After `batch`, `bucket` or `pack` it needs a `window`, and shuffles only
        their results and the order of the files.

        With `weights`, one for each sample of an indexed source, an epoch is as many draws, with replacement.
        """
        first, rest = source_of(self._stages), self._stages[1:]
        if weights is not None or files is not None:
            check_comes_first(rest, "shuffle(files=)" if weights is None else "shuffle(weights=)")
        if weights is not None:
            if (weighted := first.weighted(_checked_weights(weights))) is None:
                raise ValueError(
                    "shuffle(weights=) needs a source with an index: a dataset, a list, files() or read(indexed=True). "
                    "To weigh whole sources, use mix()"
                )
            first = weighted
        if files is not None:
            if (interleaved := first.interleaved(checks.whole("files", files))) is None:
                raise ValueError("shuffle(files=) is for the files that read() streams, and this source has none")
            first = interleaved
        shuffled = shuffled_source((first, *rest), must=window is None)
        if window is not None:
            rest += (Window(name=name or "shuffle", size=checks.whole("window", window)),)
        elif shuffled is None:
            raise ValueError(NEEDS_WINDOW)
        return Pipeline((shuffled or first, *rest))

    def shard(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        even: Even | Literal["auto"] = "auto",
        timeout: float | None = TIMEOUT,
        lanes: int | None = None,
        name: str | None = None,
    ) -> "Pipeline[T]":
        """Keeps this rank's share of the shuffled source. Only `shuffle` and `sliding` may come before it.

        - `rank`, `world_size`: both or neither. They default to those of `torch.distributed`, or of torchrun.
        - `group`: the process group or device mesh whose ranks share the data, if that is not all of them.
        - `even`: how all ranks take the same number of steps. "auto" makes the last batches smaller. Where it cannot,
          a shuffled pipeline pads and any other raises. "pad" repeats samples, and "drop" leaves some out. None gives
          each sample exactly once, in however many steps.
        - `timeout`: seconds that another rank may be silent before this one raises.
        - `lanes`: cuts the source into this many fixed shares, each of which runs the later stages by itself. The
          world size must divide it. All such world sizes then give the same batches, and `workers` scale better.
        """
        first, rest = source_of(self._stages), self._stages[1:]
        if first.shard is not None:
            raise ValueError("this pipeline is sharded already")
        sliding = max((at for at, stage in enumerate(rest) if stage.traits.shards), default=-1)
        for stage in rest[sliding + 1 :]:
            if not isinstance(stage, Window | SplitFilter):
                raise ValueError(f"shard() splits the source before anything is read: write it before {stage.name!r}")
        if even not in ("auto", "pad", "drop", None):
            raise ValueError(f"even must be 'auto', 'pad', 'drop' or None, not {even!r}")
        if (rank is None) != (world_size is None):
            raise ValueError("give shard() both rank and world_size, or neither")
        if rank is not None:
            rank, world_size = checks.whole("rank", rank, least=0), checks.whole("world_size", world_size)
            if rank >= world_size:
                raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
        lanes = None if lanes is None else checks.whole("lanes", lanes)
        if hasattr(group, "get_group"):  # a `DeviceMesh`
            if group.ndim != 1:
                raise ValueError(f"group= takes one dimension of a device mesh, such as mesh['dp'], not {group.ndim}")
            group = group.get_group()
        shard = Shard(rank, world_size, group, even, checks.seconds("timeout", timeout), lanes)
        if lanes:
            if is_live(self._stages):
                raise ValueError(
                    "a live source, such as a queue or an iterator, can be read only once, so it cannot have lanes: "
                    "pass a function that makes a new one, source(lambda epoch: ...)"
                )
            shard.spec()
        for each in first.sources():
            each.prepare_to_shard()
        return Pipeline((dataclasses.replace(first, shard=shard), *rest))

    def sliding(self, size: int, step: int = 1, key: Any = None, *, name: str | None = None) -> "Pipeline[Any]":
        """Collates each run of `size` consecutive samples into one sample. A new window begins every `step` samples.

        No window spans two files, or two values of `key`, which is a field's name or a function of the sample.
        """
        if callable(key) and checks.is_async(key):
            raise TypeError("key must be a field's name or a plain function")
        source = source_of(self._stages)
        one_series = key is None and not (source.has_files or any(isinstance(each, Repeat) for each in self._stages))
        size, step = checks.whole("size", size), checks.whole("step", step)
        pipeline = self._then(Sliding(name=name or "sliding", size=size, step=step, key=key, one_series=one_series))
        check_order(pipeline._stages)
        return pipeline

    def group(
        self,
        choose: Callable[[list[T]], Iterable[Iterable[int]]],
        window: int = 1000,
        collate: Callable[[list[T]], Any] | None = None,
        *,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Makes batches by your own rule, within each `window` of consecutive samples.

        `choose(samples)` returns lists of positions in the window, each position once. Each list becomes a batch, in
        that order. `collate` makes it from the samples, and the default is `aioloader.collate`.
        """
        choose, window = _plain("choose", choose), checks.whole("window", window)
        collate = None if collate is None else checks.function("collate", collate)
        return self._then(Group(name=name or "group", choose=choose, window=window, collate=collate))

    def bucket(
        self,
        length_fn: Callable[[T], int],
        max_tokens: int,
        *,
        window: int = 1000,
        collate: Callable[[list[T]], Any] | None = None,
        pad: Fill = 0,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Makes padded batches of samples whose `length_fn(sample)` is similar, and adds the lengths to each.

        - `max_tokens`: the limit on a batch's size times its longest sample. A longer sample raises.
        - `window`: how many consecutive samples are sorted by length together.
        - `pad`: the value that arrays and lists of numbers are padded with, or a dict with one for each field.
          Unless it names them, `labels` gets -100 and masks get 0.
        - `collate`: makes a batch from the list of samples, in place of the padding and the lengths.
        """
        _plain("length_fn", length_fn)
        max_tokens, window = checks.whole("max_tokens", max_tokens), checks.whole("window", window)
        collate = None if collate is None else checks.function("collate", collate)
        measured = self.map(partial(measure, length_fn, max_tokens), name=checks.name_for(length_fn, None))
        return measured._then(
            Bucket(name=name or "bucket", max_tokens=max_tokens, window=window, padding=Padding(pad), collate=collate)
        )

    def pack(
        self,
        row_length: int,
        *,
        eos: int | None = None,
        pad: int | None = None,
        whole: bool = False,
        window: int | None = None,
        too_long: TooLong = "error",
        name: str | None = None,
    ) -> "Pipeline[dict[str, Any]]":
        """Lays documents of tokens end to end, and cuts them into rows of `row_length` tokens.

        A row is a dict of `input_ids`, `position_ids`, `attention_mask`, and every other field that has a number for
        each token, such as `labels`. `assistant_masks` and `completion_mask` decide the labels. Other arrays, such as
        `pixel_values`, need `whole`, and are joined along their first axis.

        - `eos`: is added after each document.
        - `pad`: fills up a row (default: `eos`, or 0). The mask is 0 there, and `labels` is -100.
        - `whole`: cuts no document, and fills the rows by best fit among each `window` of documents.
        - `too_long`: with `whole`, a document longer than a row is an "error", or else "truncate" or "split" it.
        """
        row_length, name = checks.whole("row_length", row_length), name or "pack"
        eos = None if eos is None else checks.whole("eos", eos, least=-(2**63))
        rows = RowMaker(row_length, eos or 0 if pad is None else checks.whole("pad", pad, least=-(2**63)))
        if too_long not in ("error", "truncate", "split"):
            raise ValueError(f"too_long must be 'error', 'truncate' or 'split', not {too_long!r}")
        if not whole:
            if window is not None or too_long != "error":
                raise ValueError("window= and too_long= need whole=True: without it, pack() cuts wherever a row ends")
            return self._then(Pack(name=name, row_length=row_length, eos=eos, rows=rows))
        window = default_window(row_length) if window is None else checks.whole("window", window)
        if too_long == "split":
            documents = self.flat_map(partial(fitting_pieces, row_length, eos), name=f"{name} (documents)")
        else:
            documents = self.map(partial(fitting_document, row_length, eos, too_long), name=f"{name} (documents)")
        return documents._then(PackWhole(name=name, row_length=row_length, eos=eos, window=window, rows=rows))

    def batch(
        self,
        size: int,
        *,
        key: Callable[[T], Any] | str | int | None = None,
        drop_last: bool = False,
        collate: Callable[[list[T]], Any] | None = None,
        max_wait: float | None = None,
        name: str | None = None,
    ) -> "Pipeline[Any]":
        """Gathers `size` samples into a batch.

        - `key`: a function of the sample, or a field's name. The samples of a batch have equal keys. A batch is short
          at the end, or once it has waited for 256 * `size` samples, or if more than 64 * `size` are waiting.
        - `drop_last`: leaves out the last batch if it is short. With `key`, it leaves out every short one.
        - `collate`: makes a batch from a list of samples. The default is `aioloader.collate`.
        - `max_wait`: delivers a short batch once its first sample has waited this many seconds.
        """
        key_name = f"{name or 'batch'} (key)"
        if collate is not None:
            name = checks.name_for(checks.function("collate", collate), name)
        name, size = name or "batch", checks.whole("the batch size", size)
        max_wait = checks.seconds("max_wait", max_wait, zero=True)
        if key is None:
            return self._then(Batch(name=name, size=size, drop_last=drop_last, collate=collate, max_wait=max_wait))
        if max_wait is not None:
            raise ValueError("batch() takes key= or max_wait=, not both. To batch requests as they come, use Batcher")
        find = itemgetter(key) if isinstance(key, str | int) else _plain("key", key)
        keyed = self._then(Map(name=key_name, fn=partial(with_key, find), options=CheckedOptions(), keeps_samples=True))
        return keyed._then(BatchByKey(name=name, size=size, drop_last=drop_last, collate=collate))

    def balance(self, cost: Callable[[T], Any], window: int = 64, *, name: str | None = None) -> "Pipeline[T]":
        """Reorders each `window` of batches, so that all ranks meet their costly ones at the same steps.

        Each rank or lane sorts them by the number `cost(batch)`, and then applies a shuffle that they all share.
        """
        name, window = name or "balance", checks.whole("window", window)
        costed = self.map(partial(with_cost, _plain("cost", cost)), name=f"{name} (cost)")
        return costed._then(Balance(name=name, window=window))

    def take(self, n: int, *, name: str | None = None) -> "Pipeline[T]":
        """Ends each epoch after `n` items: samples before `batch`, and batches after it."""
        return self._then(Take(name=name or "take", count=checks.whole("n", n, least=0)))

    def repeat(self, times: int | None = None, *, name: str | None = None) -> "Pipeline[T]":
        """Runs everything before it `times` times in one epoch, or for ever. Each pass has its own draws."""
        if is_live(self._stages):
            raise ValueError(
                "a queue or an iterator can be read only once, so it cannot repeat: "
                "pass a function that makes a new one, source(lambda epoch: ...)"
            )
        times = None if times is None else checks.whole("times", times, least=0)
        return Pipeline(
            (source_of(self._stages).repeated(times), *self._stages[1:], Repeat(name=name or "repeat", times=times))
        )

    def _apply(
        self, kind: Any, fn: object, name: str | None, run: RunOptions, list_size: int | None = None
    ) -> "Pipeline[Any]":
        checked, options = checks.function(f"the argument of {kind}()", fn), CheckedOptions.of(run)
        options.executor(is_async=checks.is_async(fn))
        return self._then(
            Map(name=checks.name_for(fn, name), fn=checked, options=options, kind=kind, list_size=list_size)
        )

    def _then(self, stage: Stage) -> "Pipeline[Any]":
        return Pipeline((*self._stages, stage))


def _plain(what: str, fn: object) -> Callable[..., Any]:
    if checks.is_async(fn):
        raise TypeError(f"{what} must be a plain function")
    return checks.function(what, fn)


def _checked_weights(weights: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(weights).astype(np.float64, order="C")
    if array.ndim != 1 or not np.isfinite(array.sum()) or (array < 0).any():
        raise ValueError("weights must be a flat list of finite numbers, none of them negative")
    return array


def stages_of(pipeline: object) -> Sequence[Stage]:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(
            f"Loader takes a Pipeline, not a {type(pipeline).__name__}: wrap the data in aioloader.source(...)"
        )
    return pipeline._stages
