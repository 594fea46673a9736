"""The stage that a loader with `workers` adds. What comes before it runs in those processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from aioloader import checks
from aioloader.engine.context import Context
from aioloader.engine.plan import Plan
from aioloader.engine.run import Settings
from aioloader.engine.source import source_of
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Stream
from aioloader.executors import limits, pickling
from aioloader.observe.meters import WorkerLayout
from aioloader.process.shared_pickle import check_picklable
from aioloader.process.worker import prepare_for_workers
from aioloader.sources.indexed import Indexed
from aioloader.stages.lanes import Lanes
from aioloader.stages.map import Map
from aioloader.workers.child import Export, PipelineService
from aioloader.workers.splits import ByBatches, ByLanes, Split, spreads_by_batches
from aioloader.workers.stream import RESOURCE, PipelineWorkers, Receiving

WorkerCount = int | Literal["auto"]

_MOST_AUTOMATIC = 32


def worker_count(text: str) -> WorkerCount:
    """From the command line."""
    return checks.auto_or_whole("workers", text if text == "auto" else int(text))


def automatic_workers() -> int:
    """This rank's cores, less one for the training step."""
    return max(1, min(limits.cores() - 1, limits.process_ceiling(), _MOST_AUTOMATIC))


def sendable(stages: Sequence[Stage]) -> list[Stage]:
    """The stages as a worker has them. Raises if one cannot move to another process."""
    return _with_modules(stages)[0]


def _with_modules(stages: Sequence[Stage]) -> tuple[list[Stage], set[str]]:
    sent = [stage.in_worker() for stage in stages]
    try:
        return sent, check_picklable(sent)
    except Exception as error:
        raise pickling.unsendable_among({stage.name: stage for stage in sent}, error) from None


def asks_for_processes(stages: Sequence[Stage]) -> bool:
    mixed = any(map(asks_for_processes, source_of(stages).pipelines.values()))
    return mixed or any(isinstance(stage, Map) and stage.options.on == "process" for stage in stages)


@dataclass(frozen=True, kw_only=True)
class WorkerStage(Stage):
    sent: Sequence[Stage]  # the pipeline, as a worker has it
    workers: WorkerCount
    lanes: int | None
    ordered: bool
    settings: Settings

    traits: ClassVar[Traits] = Traits(one_to_one=True, spans_ranks=True)

    @classmethod
    def of(cls, stages: Sequence[Stage], workers: WorkerCount, settings: Settings, *, ordered: bool) -> "WorkerStage":
        count = automatic_workers() if workers == "auto" else workers
        lanes = shard.lanes if (shard := source_of(stages).shard) else None
        # A dataset's samples depend on its index alone, so each worker can have a copy.
        serial = next((each for each in stages if each.traits.serial and not isinstance(each, Indexed)), None)
        if serial and lanes and min(lanes, count) > 1:
            raise ValueError(
                f"stage {serial.name!r} has concurrency=1, but each worker would call its own copy on its own lanes. "
                "If it remembers anything between samples, leave out lanes=. If not, leave out concurrency=1: a worker "
                "makes one call at a time"
            )
        sent, modules = _with_modules(stages)
        prepare_for_workers(modules)
        return cls(name="workers", sent=sent, workers=workers, lanes=lanes, ordered=ordered, settings=settings)

    @cached_property
    def count(self) -> int:
        """As the first epoch starts, because a trainer may launch its ranks after the loader has been made."""
        return automatic_workers() if self.workers == "auto" else self.workers

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        stages = planned.stages[: len(self.sent)]
        split: Split
        if not self.lanes and spreads_by_batches(stages) and not _was_resharded(saved):
            split = ByBatches(stages, self.count, context, saved)
            layout = WorkerLayout(self.count, self.count, "batches")
        else:
            split = ByLanes(self.lanes, self.count, context, saved)
            layout = WorkerLayout(self.count, len(split.lanes), "lanes" if self.lanes else "coordinator")
        context.meters.workers = layout
        pool = self._pool(planned, context, layout)
        weights = source_of(stages).weights
        return Receiving(context, pool, split, weights, ordered=planned.ordered, reserved=self.settings.memory // 2)

    def _pool(self, planned: PlannedStage, context: Context, layout: WorkerLayout) -> PipelineWorkers:
        """Workers are kept for as long as the pipeline is the one that they were sent, but for its weights."""
        whole = Plan(planned.stages, self.ordered).reweighted(source_of(self.sent).weights)
        signature = (whole.signature(), whole.notes(), layout.how)

        def make() -> PipelineWorkers:
            lanes = [Lanes(name="lanes", count=self.lanes)] if self.lanes else []
            plan = Plan([*self.sent, Export(name="export"), *lanes], self.ordered)
            memory = self.settings.memory // 2 // max(1, layout.running)
            settings = replace(self.settings, memory=max(1, memory), in_worker=True)
            # A worker that has helpers only passes samples on, so it is not counted among them.
            helpers = each if (each := self.count // max(1, layout.running)) > 1 else 0
            return PipelineWorkers(context.engine, PipelineService(plan, settings, helpers), signature)

        if context.engine.resource(RESOURCE, make).signature != signature:
            context.engine.discard(RESOURCE)
        return context.engine.resource(RESOURCE, make)


def _was_resharded(saved: Any) -> bool:
    """After a change of world size, old ranks' samples come first, which only the pipeline itself can put in order."""
    return isinstance(saved, dict) or (isinstance(saved, list) and any(map(_was_resharded, saved[1:2])))
