"""What follows from a pipeline's stages taken together."""

from collections.abc import Sequence
from typing import Any

import torch

from aioloader.engine.context import Context
from aioloader.engine.stream import Stream
from aioloader.stages.apply import Apply
from aioloader.stages.base import Length, Site, Stage
from aioloader.stages.batch import Batch
from aioloader.stages.streamed import Streamed
from aioloader.stages.transfer import ToDevice


def is_live(stages: Sequence[Stage]) -> bool:
    return isinstance(stages[0], Streamed) and stages[0].live


class Plan:
    def __init__(self, stages: Sequence[Stage], *, ordered: bool, device: torch.device | None) -> None:
        self.source = stages[0]
        self.live = is_live(stages)
        self.batched = any(isinstance(stage, Batch) for stage in stages)
        self._stages = stages
        running = [*stages, ToDevice(name="device", device=device)] if device else stages
        self._last = Site(running, len(running) - 1, len(running) if ordered else _ordered_up_to(stages), self.live)

    def length(self) -> Length:
        length: Length = None
        for stage in self._stages:
            length = stage.length(length)
        return length

    def signature(self) -> list[str]:
        found = []
        for number, stage in enumerate(self._stages):
            site, text = self._last.at(number), stage.signature()
            if isinstance(stage, Batch) and any(map(_counts_its_input, self._stages[number + 1 :])):
                text += f"({stage.size})"
            if isinstance(stage, Apply) and stage.replays_lists(site):
                text += " in order"
            found.append(text)
        return found

    def open(self, context: Context, saved: Any) -> Stream:
        return self._last.open(context, saved)


def _counts_its_input(stage: Stage) -> bool:
    """Its cursor means something else when its input is cut up in another way."""
    return stage.needs_order or (isinstance(stage, Apply) and (stage.kind == "flat_map" or bool(stage.list_size)))


def _ordered_up_to(stages: Sequence[Stage]) -> int:
    up_to = latest_batch = 0
    for number, stage in enumerate(stages):
        if stage.needs_order:
            up_to = number
        elif isinstance(stage, Batch):
            latest_batch = number
        elif isinstance(stage, Apply) and stage.kind == "flat_map":
            # To finish a half-delivered batch after a resume, the same batch must form again.
            up_to = max(up_to, latest_batch)
    return up_to
