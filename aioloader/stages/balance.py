"""`balance`: all ranks meet their costly batches at the same steps, without communicating."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from aioloader.engine.blocks import DividingReader
from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, Message, Stream, merge
from aioloader.engine.wrappers import Wrapper
from aioloader.order.permutation import digest, uniform


def with_cost(cost: Callable[[Any], Any], batch: Any) -> tuple[float, Any]:
    """For the `map` that goes before the stage."""
    found = cost(batch)
    if not hasattr(found, "__float__") or math.prod(getattr(found, "shape", ())) != 1 or math.isnan(found):
        raise TypeError(f"the cost of balance() must be one number, not {found!r:.80}")
    return float(found), batch


@dataclass(frozen=True, kw_only=True)
class Balance(Stage):
    window: int

    traits: ClassVar[Traits] = Traits(scatters=True, needs_order=True, holds_blocks=True)

    def signature(self) -> str:
        return f"balance(window={self.window})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        seed = digest("balance", *context.draws, planned.number)

        def arrange(block: Chunk) -> list[list[int]]:
            by_cost = sorted(range(len(block)), key=lambda at: block.values[at][0])
            # Each step has its own draw, so a rank whose last window is shorter still keeps close to the others.
            draws = uniform(seed, block.keys[0], block.keys[0] + len(block))
            return [[by_cost[place]] for place in draws.argsort().argsort()]

        reader = DividingReader(planned, context, saved, self.window, arrange, ahead=context.reads_ahead)
        return _Balancing(reader, reader.cursor)


class _Balancing(Wrapper):
    async def pull(self, want: int) -> Message:
        groups = await self._upstream.pull(want)
        if not isinstance(groups, Chunk):
            return groups
        singles = merge(groups.values)
        return Chunk([batch for _, batch in singles.values], singles.ids, groups.keys, singles.size)
