"""The source that `mix` makes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from aioloader.checks import name_for
from aioloader.engine.context import Context
from aioloader.engine.plan import plan_stages
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, is_live, length_of, show
from aioloader.engine.stream import Stream
from aioloader.order.cursors import unpack
from aioloader.order.mixed import Mixed
from aioloader.order.notes import SourceNote
from aioloader.order.permutation import digest
from aioloader.order.schedules import MeasuredTurns, RandomTurns, Schedule
from aioloader.order.selection import Fold
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.sources.base import show_source
from aioloader.sources.mix.inputs import MixInput
from aioloader.sources.mix.stream import Mixing
from aioloader.stages.split import split_stages


class MixPart(NamedTuple):
    name: Any  # or its position in a list
    stages: Sequence[Stage]
    weight: float  # its share
    written: int  # its position in the call
    mark: str  # see `SourceNote`


@dataclass(frozen=True, kw_only=True)
class Mix(Stage):
    parts: Sequence[MixPart]  # in the order of their names
    until: Literal["first", "last"]
    by: Callable[[Any], Any] | None

    def sources(self) -> Sequence[Stage]:
        return [source for part in self.parts for source in part.stages[0].sources()]

    def part(self, name: int | str) -> Stage:
        return next(part.stages[0] for part in self.parts if part.name == name)

    def _with_stages(self, stages: Iterable[Sequence[Stage]]) -> Self:
        return replace(self, parts=[part._replace(stages=new) for part, new in zip(self.parts, stages, strict=True)])

    def _with_sources(self, firsts: Iterable[Stage | None]) -> Self:
        pairs = zip(firsts, self.parts, strict=True)
        return self._with_stages((first or part.stages[0], *part.stages[1:]) for first, part in pairs)

    def measured(self, length_of: Callable[[Any], int] = len) -> Self:
        return self._with_sources(part.stages[0].measured(length_of) for part in self.parts)

    def in_worker(self) -> Self:
        return replace(self, shard=None)._with_stages([each.in_worker() for each in part.stages] for part in self.parts)

    def without_skips(self) -> Self:
        return self._with_stages([each.without_skips() for each in part.stages] for part in self.parts)

    def split(self, fold: Fold) -> Self:
        return self._with_stages(split_stages(part.stages, fold) for part in self.parts)

    def shuffled(self, *, must: bool) -> Self | None:
        firsts = [part.stages[0].shuffled(must=must) for part in self.parts]
        return None if must and None in firsts else self._with_sources(firsts)

    def interleaved(self, files: int) -> Self | None:
        firsts = [part.stages[0].interleaved(files) for part in self.parts]
        return self._with_sources(firsts) if any(firsts) else None

    def own_length(self, spec: ShardSpec | None) -> Length:
        lengths = [length_of(part.stages, spec) for part in self.parts if part.weight]
        if (all if self.until == "first" else any)(length == ENDLESS for length in lengths):
            return ENDLESS
        known = [length for length in lengths if length is not None]
        return sum(known) if len(known) == len(lengths) and (self.until == "last" or len(known) == 1) else None

    def signature(self) -> str:
        by = "" if self.by is None else f", by={name_for(self.by, None)}"
        return f"mix(weights={[round(part.weight, 9) for part in self.parts]}, until={self.until!r}{by})"

    def signatures(self, planned: PlannedStage) -> list[str]:
        inside = [(part.name, self._signatures(planned, at)) for at, part in enumerate(self.parts)]
        return [self.signature(), *(f"{text} in the mix's pipeline {name}" for name, texts in inside for text in texts)]

    def _signatures(self, planned: PlannedStage, at: int) -> list[str]:
        return [text for each in self._plan(planned, at) for text in each.stage.signatures(each)]

    def notes(self, planned: PlannedStage) -> dict[str, SourceNote]:
        by = None if self.by is None else name_for(self.by, None)
        return {
            str(part.name): SourceNote(self._signatures(planned, at), part.mark, float(f"{part.weight:.12g}"), by)
            for at, part in sorted(enumerate(self.parts), key=lambda pair: pair[1].written)
        }

    def show(self) -> str:
        return show_source(self.name, [f"{part.weight:.3g} x [{show(part.stages)}]" for part in self.parts])

    def warnings(self, later: Sequence[Stage], lanes: int | None) -> list[str]:
        return [each for part in self.parts for each in part.stages[0].warnings([*part.stages[1:], *later], lanes)]

    @property
    def makes_batches(self) -> bool:
        return any(stage.makes_batches for part in self.parts for stage in part.stages)

    def _plan(self, planned: PlannedStage, at: int) -> list[PlannedStage]:
        return self._plan_stages(planned, at, self.parts[at].stages, named=planned.draw_key is not None)

    def _plan_stages(self, planned: PlannedStage, at: int, stages: Sequence[Stage], named: bool) -> list[PlannedStage]:
        """The parts' keys lie in the gap before the mix's own."""
        count = len(self.parts)
        spacing = planned.spacing / count / (len(stages) + 2)
        origin = planned.key - planned.spacing * (count - at) / count + 1.5 * spacing
        return plan_stages(stages, origin=origin, spacing=spacing, mixed=True, named=named)

    def _draws_number(self, at: int) -> int:
        return at

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        turns, dumps = saved or (None, [None] * len(self.parts))
        inputs = {at: self._open_part(planned, context, at, dump) for at, dump in enumerate(dumps)}
        schedule = self._schedule(context, turns)
        cursor = Mixed(schedule, {at: each.stream.cursor for at, each in inputs.items()})
        return Mixing(planned, context, inputs, schedule, cursor, until=self.until, by=self.by)

    def _open_part(self, planned: PlannedStage, context: Context, at: int, saved: Any) -> MixInput:
        part = self.parts[at]
        # A negative number is no pass of `repeat`, so each part has draws of its own.
        passes = (*context.draws.passes, -1 - self._draws_number(at))
        own = replace(context, draws=context.draws._replace(passes=passes))
        if planned.live and not is_live(part.stages):  # Beside a stream that goes on, it starts anew with each epoch.
            own = replace(own, draws=own.draws._replace(epoch=context.epoch), continues_live=False)
            saved = None if context.continues_live else saved
        stream = self._plan(planned, at)[-1].open(own, saved)
        return MixInput(part.name, part.weight, stream, part.stages[0].sources())

    def _schedule(self, context: Context, saved: Any) -> Schedule:
        weights = [part.weight for part in self.parts]
        if self.by is not None:
            return MeasuredTurns(weights, saved)
        return RandomTurns(weights, digest("mix", *context.draws, context.spec.rank if context.spec else 0), saved)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = []
        for at in range(len(self.parts)):
            old = [DONE if dump == DONE else dump and unpack(dump)[1][at] for dump in dumps]
            own.append(self._plan(planned, at)[-1].reshard(old, spec))
        return [None, own]
