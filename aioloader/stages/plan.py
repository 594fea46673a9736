"""What follows from a pipeline's stages taken together."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, is_live, length_of
from aioloader.engine.stream import Stream
from aioloader.order.sharding import ShardSpec
from aioloader.sources.files.streamed import StreamedFiles
from aioloader.sources.mix import Mix
from aioloader.stages.batch import Batch
from aioloader.stages.bucket import Bucket
from aioloader.stages.device import ToDevice
from aioloader.stages.map import Map
from aioloader.stages.repeat import Repeat
from aioloader.stages.shard import EvenRanks
from aioloader.stages.take import Take
from aioloader.tensors.choice import DeviceChoice


class Plan:
    def __init__(self, stages: Sequence[Stage], *, ordered: bool, device: DeviceChoice) -> None:
        self.sources = stages[0].sources()
        self.shard = stages[0].shard
        self.live = is_live(stages)
        self.batched = _is_batched(stages)
        self._stages = stages
        running = [*stages, EvenRanks(name="shard", batched=self.batched)] if self.shard else list(stages)
        running += [ToDevice(name="device", device=device)] if device.name is not None else []
        ordered_up_to = len(running) if ordered else _ordered_up_to(stages)
        self._last = PlannedStage(running, len(running) - 1, ordered_up_to, self.live, _joint(stages))

    def measured(self, length_of: Callable[[Any], int] = len) -> "Plan":
        """The same, with the length that each dataset has now."""
        plan, source = copy.copy(self), self._stages[0].measured(length_of)
        plan._stages, plan._last = (source, *self._stages[1:]), self._last.with_source(source)
        return plan

    def spec(self) -> ShardSpec | None:
        return self.shard.spec() if self.shard else None

    def length(self) -> Length:
        return length_of(self._stages, self.spec())

    def why_no_length(self) -> str:
        stage, *rest = stages = self._stages
        length = stage.own_length(self.spec())
        for later in rest:
            if length not in (None, ENDLESS):
                stage = later
            length = later.length(length)
        if isinstance(stage, StreamedFiles):
            return f"{stage.name!r} streams its files; read(indexed=True) counts their records first"
        if stage is stages[0]:
            return f"its source {stage.name!r} is endless, has no length, or skips samples"
        return f"stage {stage.name!r} is endless, or decides the number as it runs (as filters and skips do)"

    def signature(self) -> list[str]:
        found = signature_of(self._stages, self._last)
        return [*found, f"shard(even={self.shard.even!r})"] if self.shard else found

    def open(self, context: Context, saved: Any) -> Stream:
        return self._last.open(context, saved)

    def reshard(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return self._last.reshard(dumps, spec)


def signature_of(stages: Sequence[Stage], last: PlannedStage | None = None) -> list[str]:
    """Without `last`, as a part of a `mix`, which counts what each part gives."""
    found = []
    for number, stage in enumerate(stages):
        planned, text = (last or PlannedStage(stages, 0, len(stages), is_live(stages))).at(number), stage.signature()
        if isinstance(stage, Batch | Bucket) and (last is None or any(map(_counts_its_input, stages[number + 1 :]))):
            text += f"({stage.size if isinstance(stage, Batch) else stage.max_tokens})"
        if isinstance(stage, Map) and stage.replays_lists(planned):
            text += " in order"
        found.append(text)
        for at, part in enumerate(stage.parts if isinstance(stage, Mix) else ()):
            found += [f"{text} in the mix's pipeline {at}" for text in signature_of(part)]
    return found


def _is_batched(stages: Sequence[Stage]) -> bool:
    in_parts = isinstance(stages[0], Mix) and any(map(_is_batched, stages[0].parts))
    return in_parts or any(stage.makes_batches for stage in stages)


def _counts_its_input(stage: Stage) -> bool:
    """Its cursor means something else when its input is cut up in another way."""
    return stage.needs_order or (isinstance(stage, Map) and (stage.kind == "flat_map" or bool(stage.list_size)))


def _joint(stages: Sequence[Stage]) -> int:
    """Where old ranks' blocks join this rank's own samples: after every block, and if it can be, before `batch`."""
    blocks = [at for at, stage in enumerate(stages) if _counts_its_input(stage) and not isinstance(stage, Take)]
    for at in range(max(blocks, default=0) + 1, len(stages)):
        if isinstance(stages[at], Batch | Take | Repeat):
            return at - 1
    return len(stages) - 1


def _ordered_up_to(stages: Sequence[Stage]) -> int:
    up_to = latest_batch = 0
    for number, stage in enumerate(stages):
        if stage.needs_order:
            up_to = number
        elif isinstance(stage, Batch):
            latest_batch = number
        elif isinstance(stage, Map) and stage.kind == "flat_map":
            # To finish a half-delivered batch after a resume, the same batch must form again.
            up_to = max(up_to, latest_batch)
    return up_to
