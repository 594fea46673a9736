"""After a change of world size: the old ranks' half-delivered blocks, then this rank's part of the rest.

The dump is a dict, which no stage's own is: {"old": [[rank, world], ...], "passes": a pass for each, and a last}.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.passes import InPasses, dump_of_pass, dump_of_passes
from aioloader.engine.stream import End, Stream
from aioloader.order.cursors import Passes
from aioloader.order.sharding import DONE, ShardSpec


def reshard_blocks(dumps: Sequence[Any], spec: ShardSpec, reshard: Callable[[Sequence[Any]], Any]) -> Any:
    """From every old rank's dump to the new rank's. `redeal` does that for what nobody has begun."""
    unfinished, current = [], []
    for rank, dump in enumerate(dumps):
        if isinstance(dump, dict):
            unfinished += [(old, dump_of_pass(dump["passes"], at)) for at, old in enumerate(dump["old"])]
            dump = dump_of_pass(dump["passes"], len(dump["old"]))
        unfinished.append(([rank, len(dumps)], dump))
        current.append(dump)
    own = [pair for pair in unfinished if pair[1] not in (None, DONE)][spec.rank :: spec.world]
    passes = dump_of_passes(dict(enumerate([*(dump for _, dump in own), reshard(current)])))
    return {"old": [old for old, _ in own], "passes": passes}


def parts_of_resharded(saved: Any, spec: ShardSpec) -> list[tuple[Any, ShardSpec]]:
    """The dump of each pass that is not over, and whose it is."""
    specs = [*(ShardSpec(rank, world, finishing=True) for rank, world in saved["old"]), spec]
    dumps = [dump_of_pass(saved["passes"], at) for at in range(len(specs))]
    return [pair for pair in zip(dumps, specs, strict=True) if pair[0] != DONE]


def renew_resharded(saved: Any, renew: Callable[[Any], Any]) -> Any:
    *old, own = (dump_of_pass(saved["passes"], at) for at in range(len(saved["old"]) + 1))
    left = [pair for pair in zip(saved["old"], old, strict=True) if pair[1] != DONE]
    passes = dump_of_passes(dict(enumerate([*(dump for _, dump in left), renew(own)])))
    return {"old": [rank for rank, _ in left], "passes": passes} if left else renew(own)


class _ReshardedCursor(Passes):
    def __init__(self, saved: Any) -> None:
        super().__init__(saved["passes"])
        self._old = saved["old"]

    def dump(self) -> Any:
        return {"old": self._old, "passes": super().dump()}


class Resharded(InPasses):
    def __init__(
        self, open_stream: Callable[[Context, Any], Stream], context: Context, saved: Any, *, continues: bool
    ) -> None:
        super().__init__(saved["passes"], kept=len(saved["old"]) if continues else None)
        self.cursor = self.passes = _ReshardedCursor(saved)
        self._open_stream = open_stream
        self._context = replace(context, resharded=True)
        self._old = saved["old"]

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        context = self._context
        assert context.spec is not None
        if number < len(self._old):
            rank, world = self._old[number]
            context = replace(context, spec=ShardSpec(rank, world, context.spec.even, finishing=True))
        return End() if number > len(self._old) else self._open_stream(context, saved)
