"""All that follows from a pipeline's stages taken together. No stage looks at its neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from aioloader.engine.source import Source, is_live, is_shuffled, lane_lengths, length_of, source_of
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.errors import StateError
from aioloader.order.lanes import steps_of
from aioloader.order.notes import SourceNote
from aioloader.order.sharding import BatchSizes, ShardSpec
from aioloader.ranks.world import Shard

# What `shard(even="auto")` means for one epoch of one pipeline.

CHOOSE_EVEN = (
    "Pass shard(even=None) to get each sample once, as validation needs, in a loop whose steps do not wait for the "
    "other ranks. Or pass even='pad' to repeat some samples, or even='drop' to leave some out"
)


def evened(stages: Sequence[Stage], *, disturbed: bool, exact: bool, longest: int | None) -> Shard:
    """The shard of these measured stages, with "auto" decided. Every rank decides alike.

    `disturbed`: the world size or the mix has changed in this epoch, so the stages do not tell what is left.
    `exact`: nothing may be repeated, even if the ranks then take different numbers of steps.
    `longest`: what was decided for the lanes when the epoch began, since they keep that on any world size.
    """
    shard = source_of(stages).shard
    assert shard is not None
    world, plain = shard.spec().world, replace(shard, even=None)
    shares = [ShardSpec(share, shard.lanes or world) for share in range(shard.lanes or world)]
    # An iterable has no length under "pad", since it need not keep to its `__len__`.
    padded = shares[0]._replace(even="pad")
    whole = length_of(stages, padded if source_of(stages).own_length(padded) is None else shares[0])
    lengths = [None] if whole is None or disturbed else [length_of(stages, share) for share in shares]
    if whole == ENDLESS or len(shares) == 1:
        return plain
    if None not in lengths:
        # After a change of world size, equal lanes may have unequal rests.
        equal = replace(shard, even="pad" if shard.lanes and not exact else None)
        at = next((at for at, stage in enumerate(stages) if stage.traits.batching), 0)
        batching = stages[at].traits.batching
        size, drops = (batching.size, batching.drops_last) if batching else (1, False)
        counts = {length_of(stages[:at], share) or 0 for share in shares} if at and not drops else set()
        even_already = len({sum(each or 0 for each in lengths[rank::world]) for rank in range(world)}) == 1
        if drops and not (even_already or exact):
            return replace(shard, even="drop")
        if shard.lanes and (even_already or longest is not None):
            return replace(equal, longest=longest or 0)
        if len(counts) > 1 and ENDLESS not in counts:  # Even for equal steps, since a resume may change the batch size.
            sizes = BatchSizes(size, int(min(counts)), int(max(counts)))
            if sizes.possible:
                return replace(equal, longest=sizes.longest)
        if even_already:
            return equal
    if exact or world == 1:
        return plain
    if is_shuffled(stages):
        return replace(shard, even="pad")
    why = "their lengths are not known beforehand" if None in lengths else "the samples cannot be cut into equally many"
    why += " after a change of world size or mix" * disturbed
    raise ValueError(
        f"the {world} ranks cannot take the same number of steps and also get each sample once, because {why}"
        f"{'' if None in lengths else ' batches'}. {CHOOSE_EVEN}"
    )


# The plan.


def plan_stages(
    stages: Sequence[Stage],
    *,
    ordered: bool = True,
    origin: float = 0,
    spacing: float = 1,
    mixed: bool = False,
    named: bool = False,
    continues: bool = False,
    tables: bool = False,
) -> list[PlannedStage]:
    """`mixed`: they are one of the pipelines of a `mix`, whose keys start at `origin` and lie `spacing` apart."""
    ordered_up_to = len(stages) if ordered else _ordered_up_to(stages)
    changeable, live = source_of(stages).changeable and not mixed, is_live(stages)
    joint = -1 if mixed or changeable else _joint(stages)  # The sources of a named mix each have their own.
    planned: list[PlannedStage] = []
    traits = [stage.traits for stage in stages]
    for number, stage in enumerate(stages):
        following = traits[number + 1 :]
        taker = next((each for each in following if each.columns != "keeps"), None)
        stacking = following[0].batching if following else None
        planned.append(
            PlannedStage(
                stage=stage,
                number=number,
                key=origin + number * spacing,
                spacing=spacing,
                upstream=planned[-1] if planned else None,
                live=live,
                continues=continues if mixed else source_of(stages).continues,
                evens=not mixed
                and bool(traits[number].batching)
                and not any(each.batching for each in traits[:number]),
                ordered=number < ordered_up_to,
                fused=bool(number) and stages[number - 1].fuses_with(stage),
                collation=stacking if stacking and stacking.stacks else None,
                tables=tables if taker is None else taker.columns == "takes",
                batch_size=next((each.batching.size for each in following if each.batching), None),
                counted=mixed or any(each.needs_order or each.holds_blocks for each in following),
                passed_on=not mixed and all(each.one_to_one for each in following),
                mixed=mixed,
                joins_ranks=number == joint,
                is_last=not following,
                changeable=changeable,
                draw_key=number if named else None,
            )
        )
    return planned


def _joint(stages: Sequence[Stage]) -> int:
    """Where old ranks' blocks join this rank's own samples: after every block, and if it can be, before `batch`."""
    after = max((at for at, stage in enumerate(stages) if stage.traits.holds_blocks), default=0) + 1
    return next((at for at in range(after, len(stages)) if stages[at].traits.spans_ranks), len(stages)) - 1


def _ordered_up_to(stages: Sequence[Stage]) -> int:
    up_to = latest_batch = 0
    for number, stage in enumerate(stages):
        if stage.traits.needs_order:
            up_to = number
        elif stage.traits.batching:
            latest_batch = number
        elif stage.traits.cuts_items:  # To finish a half-delivered batch, a resume must form the same batch again.
            up_to = max(up_to, latest_batch)
    return up_to


@dataclass(frozen=True)
class Plan:
    """One loader's stages, with those that it adds at the end."""

    stages: Sequence[Stage]
    ordered: bool

    @property
    def source(self) -> Source:
        return source_of(self.stages)

    @property
    def lanes(self) -> int | None:
        return self.source.shard.lanes if self.source.shard else None

    @property
    def last(self) -> PlannedStage:
        return plan_stages(self.stages, ordered=self.ordered)[-1]

    def measured(self) -> "Plan":
        """The same, with the length that each dataset has now."""
        return replace(self, stages=(self.source.measured(), *self.stages[1:]))

    def evened(self, *, disturbed: bool = False, exact: bool = False, longest: int | None = None) -> "Plan":
        """Of a measured plan: the same, with `even="auto"` decided. `exact` also overrides "pad" and "drop"."""
        if (shard := self.source.shard) is None:
            return self
        if shard.even != "auto":
            return self.with_shard(replace(shard, even=None)) if exact else self
        return self.with_shard(evened(self.stages, disturbed=disturbed, exact=exact, longest=longest))

    def with_shard(self, shard: Shard) -> "Plan":
        return replace(self, stages=(replace(self.source, shard=shard), *self.stages[1:]))

    def reweighted(self, weights: Mapping[str, float] | None) -> "Plan":
        return replace(self, stages=(self.source.reweighted(weights), *self.stages[1:])) if weights else self

    def set_epoch(self, epoch: int) -> None:
        for source in self.source.sources():
            source.set_epoch(epoch)

    def spec(self) -> ShardSpec | None:
        return self.source.shard.spec() if self.source.shard else None

    def length(self) -> Length:
        spec = self.spec()
        if spec is None or not self.lanes:
            return length_of(self.stages, spec)
        lengths = lane_lengths(self.stages)
        return None if lengths is None else steps_of(lengths, spec)

    def without_skips(self) -> "Plan":
        return replace(self, stages=[stage.without_skips() for stage in self.stages])

    def why_no_length(self) -> str:
        stage: Stage = self.source
        length = self.source.own_length(self.spec())
        for later in self.stages[1:]:
            if length not in (None, ENDLESS):
                stage = later
            length = later.length(length)
        if stage is self.source:
            return self.source.why_no_length()
        return f"stage {stage.name!r} is endless, or decides the number as it runs (as filters and skips do)"

    def check_can_flush(self) -> None:
        for one, later in combinations(self.stages, 2):
            if one.traits.joins_items and later.traits.cuts_items:
                raise StateError(
                    f"stage {later.name!r} cuts up what {one.name!r} has put together, which another mix or world size "
                    "would not form again. Go on without the change. To keep such stages in a mix that changes, write "
                    "them before the mix, or use map(batch_size=) in their place"
                )

    def notes(self) -> dict[str, SourceNote]:
        return self.source.notes(plan_stages(self.stages)[0])

    def signature(self) -> list[str]:
        """What a state must share with this plan."""
        planned = plan_stages(self.stages, ordered=self.ordered)
        return [text for each in planned for text in each.stage.signatures(each)]
