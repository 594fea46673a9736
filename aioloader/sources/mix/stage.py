"""The source that `mix` makes. A list is a mix whose names are its positions.

Where names are given and it is the loader's own source, each source keeps its place whatever happens to the others.
One that is not in the mix when the world size changes cannot be dealt out, since its stages are unknown. Its dump is
then {"ranks": each old rank's dump}, until it returns.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from aioloader import checks
from aioloader.checks import name_for
from aioloader.engine.context import Context
from aioloader.engine.plan import plan_stages
from aioloader.engine.source import Source, is_live, is_shuffled, length_of, show, show_source, source_of
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.order.cursors import unpack
from aioloader.order.fingerprint import mark_of
from aioloader.order.flushing import Flushed
from aioloader.order.ledger import Ledger
from aioloader.order.notes import SourceNote, rounded
from aioloader.order.permutation import Fold, digest
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.pipeline import Pipeline, stages_of
from aioloader.sources.mix.cursors import MeasuredTurns, Mixed, MixedByName, Numbered, RandomTurns, Schedule
from aioloader.sources.mix.stream import Mixing, MixInput, OwnEpochs
from aioloader.stages.repeat import Repeat
from aioloader.stages.shuffle import shuffled_source
from aioloader.stages.split import split_stages

# The last stage of each source of a mix that may change.


@dataclass(frozen=True, kw_only=True)
class Numbering(Stage):
    """It lets a state say exactly which of that source's items were delivered."""

    traits: ClassVar[Traits] = Traits(columns="keeps")

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _NumberedItems(planned.open_upstream(context, unpack(saved)[1]), saved)


class _NumberedItems(Wrapper):
    def __init__(self, upstream: Stream, saved: Any) -> None:
        own = unpack(saved)[0]
        self._numbered = Numbered(upstream.cursor, own, Flushed.of(saved))
        super().__init__(upstream, self._numbered)
        self._finished = Ledger(unpack(own)[1])
        self._read_before = Ledger(unpack(Flushed.of(saved).own)[1]).high
        self._next = self._numbered.start
        self._due: list[int] = []  # numbers that no item will carry

    async def pull(self, want: int) -> Message:
        if self._due:
            due, self._due = self._due, []
            return Notice(self.cursor, due)
        message = await self._upstream.pull(want)
        if isinstance(message, Notice) and message.skip is not None and self._next < self._read_before:
            # Earlier skips are not read again, so this sample had a number the first time, and keeps it.
            self._due += self._number([Numbered.NO_KEY])
        if not isinstance(message, Chunk):
            return message
        numbers = self._number(message.keys)
        chunk = Chunk(message.values, message.ids, numbers, message.size)
        if numbers.start >= self._read_before:
            return chunk
        self._due = [number for number in numbers if number in self._finished]
        new = chunk.pick([at for at, number in enumerate(numbers) if number not in self._finished])
        return new or await self.pull(want)

    def _number(self, keys: Sequence[Any]) -> range:
        self._numbered.note(keys)
        self._next += len(keys)
        return range(self._next - len(keys), self._next)


# The source.

Until = Literal["auto", "first", "last"]


class MixPart(NamedTuple):
    name: Any  # or its position in a list
    stages: Sequence[Stage]
    weight: float  # its share
    written: int  # its position in the call
    mark: str  # see `SourceNote`

    @property
    def source(self) -> Source:
        return source_of(self.stages)


@dataclass(frozen=True, kw_only=True)
class Mix(Source):
    parts: Sequence[MixPart]  # in the order of their names
    until: Until
    by: Callable[[Any], Any] | None
    has_weights: bool  # the user gave the weights

    @property
    def changeable(self) -> bool:
        return isinstance(self.parts[0].name, str)

    @property
    def continues(self) -> bool:
        return self._keeps_places and not is_live([self])

    @property
    def _keeps_places(self) -> bool:
        return self.until == "auto" and self.has_weights and not self._repeats

    @property
    def _repeats(self) -> bool:
        return any(isinstance(stage, Repeat) and stage.implied for part in self.parts for stage in part.stages)

    @property
    def _ends_with_first(self) -> bool:
        return self.until == "first" or (self.until == "auto" and self.has_weights)

    @property
    def shuffles(self) -> bool:
        return any(is_shuffled(part.stages) for part in self.parts)

    def repeated(self, times: int | None) -> Self:
        if not self.continues:
            return self
        if times is not None and self.own_length(None) != ENDLESS:
            raise ValueError(
                "a mix with weights ends with its first source, so each pass of repeat() would leave out the same "
                "samples of the others. Repeat the sources instead, or pass until='first' or until='last' to mix()"
            )
        return self._with_stages([*part.stages, Repeat(name="repeat", times=None, implied=True)] for part in self.parts)

    @property
    def pipelines(self) -> Mapping[int | str, Sequence[Stage]]:
        return {part.name: part.stages for part in self.parts}

    def orders(self) -> dict[str, Any]:
        return {f"{part.name}/{name}": each for part in self.parts for name, each in part.source.orders().items()}

    def _with_stages(self, stages: Iterable[Sequence[Stage]]) -> Self:
        return replace(self, parts=[part._replace(stages=new) for part, new in zip(self.parts, stages, strict=True)])

    def _with_sources(self, firsts: Iterable[Stage | None]) -> Self:
        pairs = zip(firsts, self.parts, strict=True)
        return self._with_stages((first or part.source, *part.stages[1:]) for first, part in pairs)

    @property
    def weights(self) -> dict[str, float]:
        return {part.name: part.weight for part in self.parts if self.changeable}

    def reweighted(self, weights: Mapping[str, float]) -> Self:
        return replace(self, parts=[part._replace(weight=weights[part.name]) for part in self.parts])

    def measured(self) -> Self:
        return self._with_sources(part.source.measured() for part in self.parts)

    def in_worker(self) -> Self:
        return replace(self, shard=None)._with_stages([each.in_worker() for each in part.stages] for part in self.parts)

    def without_skips(self) -> Self:
        return self._with_stages([each.without_skips() for each in part.stages] for part in self.parts)

    def split(self, fold: Fold) -> Self:
        return self._with_stages(split_stages(part.stages, fold) for part in self.parts)

    def shuffled(self, *, must: bool) -> Self | None:
        firsts = [shuffled_source(part.stages, must=must) for part in self.parts]
        return None if must and None in firsts else self._with_sources(firsts)

    def with_shuffled_files(self) -> Self:
        return self._with_sources(part.source.with_shuffled_files() for part in self.parts)

    def interleaved(self, files: int) -> Self | None:
        firsts = [part.source.interleaved(files) for part in self.parts]
        return self._with_sources(firsts) if any(firsts) else None

    def own_length(self, spec: ShardSpec | None) -> Length:
        lengths = [length_of(part.stages, spec) for part in self.parts if part.weight]
        if (any if self.until == "last" else all)(length == ENDLESS for length in lengths):
            return ENDLESS
        if None in lengths or ENDLESS in lengths or self.continues or (self._ends_with_first and len(lengths) > 1):
            return None
        return sum(length or 0 for length in lengths)

    def signature(self) -> str:
        by = "" if self.by is None else f", by={name_for(self.by, None)}"
        return f"mix(weights={[round(part.weight, 9) for part in self.parts]}, until={self.until!r}{by})"

    def signatures(self, planned: PlannedStage) -> list[str]:
        if planned.changeable:
            return [f"a mix of named sources, until={self.until!r}"]
        inside = [(part.name, self._signatures(planned, at)) for at, part in enumerate(self.parts)]
        return [self.signature(), *(f"{text} in the mix's pipeline {name}" for name, texts in inside for text in texts)]

    def _signatures(self, planned: PlannedStage, at: int) -> list[str]:
        return [text for each in self._plan(planned, at) for text in each.stage.signatures(each)]

    def notes(self, planned: PlannedStage) -> dict[str, SourceNote]:
        by = None if self.by is None else name_for(self.by, None)
        return {
            str(part.name): SourceNote(self._signatures(planned, at), part.mark, rounded(part.weight), by)
            for at, part in sorted(enumerate(self.parts), key=lambda pair: pair[1].written)
        }

    def show(self) -> str:
        shown = [
            f"{each.name}: " * self.changeable + f"{each.weight:.3g} x [{show(each.stages)}]" for each in self.parts
        ]
        return show_source(self.name, shown)

    def _plan(self, planned: PlannedStage, at: int) -> list[PlannedStage]:
        """The parts' keys lie in the gap before the mix's own."""
        count, own = len(self.parts), self.parts[at].stages
        beside_live = planned.live and self._keeps_places and not is_live(own)
        epochs = [OwnEpochs(name="mix")] * (beside_live or (self.until == "auto" and not planned.live))
        numbering = [Numbering(name="mix")] * planned.changeable
        spacing = planned.spacing / count / (len(own) + len(numbering) + 2)
        *stages, last = plan_stages(
            [*own, *epochs, *numbering],
            origin=planned.key - planned.spacing * (count - at) / count + 1.5 * spacing,
            spacing=spacing,
            mixed=True,
            named=self.changeable or planned.draw_key is not None,
            continues=beside_live or (self.continues and planned.continues),
            tables=planned.tables,
        )
        return [*stages, replace(last, joins_ranks=planned.changeable)]

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        turns, dumps = unpack(saved)
        schedule = self._schedule(context, turns, Flushed.of(saved))
        if planned.changeable:
            dumps = dumps or {}
            running = {at: dumps.get(part.name) for at, part in enumerate(self.parts) if part.weight}
            running = {at: self._dealt(planned, at, dump, context.spec) for at, dump in running.items()}
        else:
            running = dict(enumerate(dumps or [None] * len(self.parts)))
        inputs = {at: self._open_part(planned, context, at, dump) for at, dump in running.items()}
        cursors, names = {at: each.stream.cursor for at, each in inputs.items()}, [part.name for part in self.parts]
        cursor = MixedByName(schedule, cursors, names, saved) if planned.changeable else Mixed(schedule, cursors)
        return Mixing(planned, context, inputs, schedule, cursor, self._awaited(context), self.by)

    def _awaited(self, context: Context) -> list[int] | None:
        """The sources that must all have run out for it to end, or None if any one of them ends it."""
        running = [at for at, part in enumerate(self.parts) if part.weight]
        if self.until == "last" or (context.spec is not None and context.spec.finishing):
            return running
        if self._ends_with_first:
            return None
        return [at for at in running if not is_endless(self.parts[at].stages)] or running

    def _open_part(self, planned: PlannedStage, context: Context, at: int, saved: Any) -> MixInput:
        part = self.parts[at]
        # A negative number is no pass of `repeat`, so each part has draws of its own.
        passes = (*context.draws.passes, -1 - (digest(part.name) % 2**62 if self.changeable else at))
        sources = context.sources * sum(bool(each.weight) for each in self.parts)
        own = replace(context, draws=context.draws._replace(passes=passes), sources=sources, within_bound=None)
        last = self._plan(planned, at)[-1]
        if planned.live and not is_live(part.stages):  # The loader goes on from its last dump, for the live one's sake.
            draws = own.draws if last.continues else own.draws._replace(epoch=context.epoch)
            own = replace(own, draws=draws, continues_live=False)
            if context.continues_live:
                saved = last.renewed(saved) if last.continues else None
        stream = last.open(own, saved)
        return MixInput(part.name, part.weight, stream, part.source.sources())

    def _schedule(self, context: Context, saved: Any, flushed: Flushed) -> Schedule:
        weights = [part.weight for part in self.parts]
        if self.by is not None:
            return MeasuredTurns(weights, [part.name for part in self.parts], saved)
        seed = digest("mix", *context.draws, context.spec.rank if context.spec else 0)
        return RandomTurns(weights, seed, saved, flushed)

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        dumps = saved[1].copy()
        for at, part in enumerate(self.parts):
            dump = dumps.get(part.name) if planned.changeable else dumps[at]
            if dump and not _is_undealt(dump):
                dumps[part.name if planned.changeable else at] = self._plan(planned, at)[-1].renewed(dump)
        return [saved[0], dumps, *saved[2:]]

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        if not planned.changeable:
            old = [[DONE if dump == DONE else dump and dump[1][at] for dump in dumps] for at in range(len(self.parts))]
            return [None, [self._plan(planned, at)[-1].reshard(each, spec) for at, each in enumerate(old)]]
        by_rank: list[Any] = [DONE if dump == DONE else unpack(dump)[1] or {} for dump in dumps]
        places = {}
        for name in {name: None for each in by_rank if each != DONE for name in each}:
            own = [DONE if each == DONE else each.get(name) for each in by_rank]
            untouched = _is_undealt(own[0]) and all(dump == own[0] for dump in own)
            places[name] = own[0] if untouched else {"ranks": own} if any(own) else None
        for at, part in enumerate(self.parts):
            if part.weight:
                places[part.name] = self._dealt(planned, at, places.get(part.name), spec)
        return [None, places]

    def _dealt(self, planned: PlannedStage, at: int, dump: Any, spec: ShardSpec | None) -> Any:
        if not _is_undealt(dump):
            return dump
        assert spec is not None
        world = len(dump["ranks"])
        old = [self._dealt(planned, at, each, ShardSpec(rank, world)) for rank, each in enumerate(dump["ranks"])]
        return self._plan(planned, at)[-1].reshard(old, spec)


def _is_undealt(dump: Any) -> bool:
    return isinstance(dump, dict) and "ranks" in dump


def is_endless(stages: Sequence[Stage]) -> bool:
    """Whether it repeats for ever, or is a stream that goes on in the next epoch."""
    return length_of(stages, None) == ENDLESS or all(source.never_replays for source in source_of(stages).sources())


# The `mix` function, which checks its arguments.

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
    shares = _shares([1.0] * len(given) if weights is None else weights, len(given), math.fsum if named else sum)
    if until not in ("auto", "first", "last"):
        raise ValueError(f"until must be 'auto', 'first' or 'last', not {until!r}")
    if by is not None and checks.is_async(checks.function("by", by)):
        raise TypeError("by must be a plain function")
    parts = [_part(key, given[key], share, at) for at, (key, share) in enumerate(zip(given, shares, strict=True))]
    parts.sort(key=lambda part: part.name)
    shard = parts[0].source.shard
    if any(part.source.shard != shard for part in parts):
        raise ValueError("the pipelines of a mix must be sharded alike: shard none of them, and write mix(...).shard()")
    for part in parts:
        if part.source.continues and part.source.own_length(None) != ENDLESS:
            raise ValueError(
                f"the mix's pipeline {part.name!r} is itself a mix with weights, which would leave out the same "
                "samples in each epoch. Write repeat() after it, or pass it until='first' or until='last'"
            )
    stage = Mix(name=name or "mix", parts=parts, until=until, by=by, has_weights=weights is not None, shard=shard)
    return Pipeline((stage,))


def shares_by_name(source: Source, weights: Mapping[str, float]) -> dict[str, float]:
    """For `Loader.set_weights`: the shares that `mix` would make of them."""
    if not source.changeable:
        raise TypeError(
            "set_weights() needs a pipeline that begins with a mix by name: mix({'web': web, 'code': code})"
        )
    names = list(source.weights)
    if not isinstance(weights, Mapping):
        raise TypeError(f"set_weights() takes a dict with a weight for each of {names}, not {weights!r:.80}")
    return dict(zip(names, _shares(_by_name(weights, names), len(names), math.fsum), strict=True))


def _shares(weights: Iterable[float], count: int, add: Callable[[list[float]], float]) -> list[float]:
    shares = list(map(float, weights))
    if len(shares) != count or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights must be {count} numbers, none negative and not all zero, not {shares}")
    if max(shares) > 1e300:  # Their sum would overflow.
        shares = [share / max(shares) for share in shares]
    total = add(shares)
    return [share / total for share in shares]


def _by_name(weights: Any, names: list[Any]) -> Any:
    if not isinstance(weights, Mapping):
        return weights
    if weights.keys() != set(names):
        raise ValueError(f"the weights are for {list(weights)}, but the pipelines are {names}: give each a weight")
    return [weights[name] for name in names]


def _part(name: Any, pipeline: Pipeline[Any], weight: float, written: int) -> MixPart:
    stages = stages_of(pipeline)
    return MixPart(
        name,
        stages,
        weight,
        written,
        mark_of(each for source in source_of(stages).sources() for each in source.contents),
    )
