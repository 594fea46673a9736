"""All that is known about states of earlier formats.

Formats 1 and 2 of a `Loader`'s state are subsets of format 3. Format 4 came with other defaults. An epoch
that began under the old ones ends under them: it runs the stages that the same program had then.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aioloader.engine.source import source_of
from aioloader.engine.stage import Stage
from aioloader.order.cursors import unpack
from aioloader.sources.iterable.resume import from_base64, to_base64
from aioloader.sources.mix.stage import Mix
from aioloader.sources.read.streamed import StreamedFiles
from aioloader.stages.repeat import Repeat
from aioloader.stages.shuffle import Window
from aioloader.state.format import VERSION, State, decode, ranks_in
from aioloader.tensors.codec import dumps, loads


def migrate(state: State, stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages that `state`'s epoch runs, given those of today's program."""
    if state.format == VERSION:
        return stages
    old = _with_old_defaults(stages, shuffled=False)
    source, rest = source_of(old), old[1:]
    if (shard := source.shard) is not None:
        saved = [text for text in state.stages if text.startswith("shard(even=")]
        if not saved and shard.world_size == 1 and not shard.lanes:
            shard = None  # A trainer now asks for this `shard`, where each rank has its own data.
        elif shard.even == "auto" or saved == ["shard(even='pad')"]:
            shard = replace(shard, even="pad")
    return [replace(source, shard=shard), *rest]


def _with_old_defaults(stages: Sequence[Stage], *, shuffled: bool) -> list[Stage]:
    """`shuffled`: a window follows them. Any window shuffled the source, wherever it stood."""
    source, rest = source_of(stages), stages[1:]
    shuffled = shuffled or any(isinstance(stage, Window) for stage in rest)
    if isinstance(source, Mix):
        parts = [part._replace(stages=_with_old_defaults(part.stages, shuffled=shuffled)) for part in source.parts]
        source = replace(source, parts=parts, until="first" if source.until == "auto" else source.until)
    elif shuffled:
        source = source.shuffled(must=False) or source
    if isinstance(source, StreamedFiles):
        source = replace(source, has_window=False)
    written = [stage for stage in rest if not (isinstance(stage, Repeat) and stage.implied)]
    return [source, *(replace(stage, borrows=False) if isinstance(stage, Repeat) else stage for stage in written)]


def migrate_dataloader(cursor: dict[str, Any]) -> dict[str, Any]:
    """The cursor of a `DataLoader`'s state, in version 3 or later."""
    if cursor.get("version", 1) == 1:
        cursor = _dataloader_from_1(cursor)
    return _dataloader_from_2(cursor) if cursor["version"] == 2 else cursor


def _dataloader_from_1(cursor: dict[str, Any]) -> dict[str, Any]:
    """It lacks the own states of samplers, indexed datasets and iterators, and the fingerprints of iterables."""
    if (progress := cursor["progress"]) is not None:
        places: list[Any] = []
        for worker, (epoch, draws, state, read, since, made) in progress["places"]:
            own = loads(data) if (data := from_base64(state)) else None
            if isinstance(own, dict) and own.keys() == {"examples_iterable", "epoch"}:
                # A Hugging Face dataset's. It lacks the rows in a shuffle buffer, so the dataset is read again.
                draws, state, read, since = {}, None, 0, 0
            place = {"epoch": epoch, "draws": draws, "state": state, "read": read, "since": since, "made": made}
            places.append([worker, place | {"reached": 0, "fingerprint": {}, "opening": {}, "iterator_state": None}])
        progress = {"reopens": progress["workers"], "samplers": {}} | progress | {"places": places}
    return cursor | {"version": 2, "progress": progress, "samplers": {}, "pending": None, "dataset": None}


def _dataloader_from_2(cursor: dict[str, Any]) -> dict[str, Any]:
    """It has each pending batch's offset. For an iterable that was async or timed, it may have a `Loader`'s state."""
    if pending := from_base64(cursor["pending"]):
        cursor = cursor | {"pending": to_base64(dumps([(number, indices) for number, _, indices in loads(pending)]))}
    progress = cursor["progress"]
    if progress and (stream := progress.get("stream")) and not progress["finished"]:
        saved = unpack(decode(stream, ranks_in(stream)[0]).cursor)[1] or [0]
        extra = saved[-1] if isinstance(saved[-1], dict) else {}
        place = {"epoch": 0, "draws": {}, "opening": {}, "state": None, "read": 0, "since": 0}
        place |= {"made": progress["delivered"], "reached": saved[0], "fingerprint": extra.get("fingerprint", {})}
        progress = progress | {"places": [[0, place | {"iterator_state": extra.get("first")}]]}
    return cursor | {"version": 3, "progress": progress}
