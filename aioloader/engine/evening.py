"""What `shard(even="auto")` means for one epoch of one pipeline."""

from collections.abc import Sequence
from dataclasses import replace

from aioloader.engine.source import is_shuffled, length_of, source_of
from aioloader.engine.stage import ENDLESS, Stage
from aioloader.order.sharding import BatchSizes, ShardSpec
from aioloader.ranks.world import Shard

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
    whole = length_of(stages, shares[0]._replace(even="pad"))
    lengths = [None] if whole is None or disturbed else [length_of(stages, share) for share in shares]
    if whole == ENDLESS or len(shares) == 1:
        return plain
    if None not in lengths:
        # After a change of world size, equal lanes may have unequal rests.
        equal = replace(shard, even="pad" if shard.lanes and not exact else None)
        at = next((at for at, stage in enumerate(stages) if stage.traits.batching), 0)
        size, drops, *_ = stages[at].traits.batching or (1, False)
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
