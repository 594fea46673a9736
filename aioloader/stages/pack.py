"""`pack`: documents of tokens, end to end in rows of one length."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.engine.context import Context
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.order.cursors import unpack
from aioloader.order.identity import CHILD, Identity, essence
from aioloader.order.joined import PackedRow, Rows, RowsDump
from aioloader.order.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Pack(Stage):
    row_length: int
    eos: int | None
    pad: int

    needs_order: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def signature(self) -> str:
        return f"pack({self.row_length}, eos={self.eos})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        packing = _Packing(self, planned, context, planned.open_upstream(context, before), own)
        return undelivered(packing, holes_in(RowsDump(*own or ()).finished))

    def tokens(self, document: Any) -> NDArray[np.int64]:
        found = (
            document.get("input_ids", document) if isinstance(document, Mapping) else getattr(document, "ids", document)
        )
        array = np.asarray(found if isinstance(found, list | tuple | range | np.ndarray | torch.Tensor) else None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            shape = f" of {array.dtype} with shape {array.shape}" if array.ndim else ""
            shape += f" with the keys {list(found)!s:.200}" if isinstance(found, Mapping) else ""
            raise TypeError(
                "pack() takes a flat list, array or tensor of token ids, or a dict that has one as 'input_ids', "
                f"not a {type(found).__name__}{shape}: tokenize in a map stage first"
            )
        tokens = np.empty(array.size + (self.eos is not None), np.int64)
        tokens[: array.size], tokens[array.size :] = array, self.eos or 0
        return tokens


@dataclass(slots=True)
class _Document:
    tokens: NDArray[np.int64]
    identity: Identity
    key: Any
    used: int = 0

    @property
    def name(self) -> str:
        return repr(essence(self.identity))


class _Packing(Wrapper):
    def __init__(self, stage: Pack, planned: PlannedStage, context: Context, upstream: Stream, saved: Any) -> None:
        self._rows = Rows(upstream.cursor, saved)
        super().__init__(upstream, self._rows)
        finished, self._rest = unpack(saved)
        self._stage = stage
        self._context = context
        self._meter = context.meters.stage(planned.key, stage.name)
        self._number = Ledger(finished).low
        self._documents: deque[_Document] = deque()
        self._tokens = 0  # unused, in `_documents`
        self._seen = (0, 0)  # documents and their tokens so far
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        length = self._stage.row_length
        while self._tokens < length and self._end is None:
            documents, tokens = self._seen
            message = await self._upstream.pull(max(1, (want * length - self._tokens) * documents // max(1, tokens)))
            if isinstance(message, Notice):
                return message
            if isinstance(message, Chunk):
                self._add(message)
            else:
                self._end = message
        count = min(want, self._tokens // length)
        if not count and self._end is not None:
            if self._end.error is not None or not self._documents:
                return self._end
            if not self._tokens:  # Only empty documents are left.
                return Notice(self._upstream.cursor, [self._documents.popleft().key for _ in list(self._documents)])
        started = perf_counter()
        ids, rows = zip(*(self._row() for _ in range(count or 1)), strict=True)
        self._meter.record(len(rows), perf_counter() - started)
        self._context.budget.report(self, 8 * self._tokens)
        self._number += len(rows)
        return Chunk(list(rows), ids, range(self._number - len(rows), self._number), 24 * length + 400)

    def close(self) -> None:
        self._context.budget.report(self, 0)
        super().close()

    def _add(self, chunk: Chunk) -> None:
        before, started = self._tokens, perf_counter()
        for value, identity, key in zip(chunk.values, chunk.ids, chunk.keys, strict=True):
            try:
                document = _Document(self._stage.tokens(value), identity, key)
            except Exception as error:
                self._end = End(explained(error, in_stage(self._stage.name, identity)))
                return
            if self._rest is not None:
                # A fault may have taken the half-used document away, and the next must not lose its start.
                document.used = min(self._rest[1], len(document.tokens)) if self._rest[0] == document.name else 0
                self._rest = None
            self._documents.append(document)
            self._tokens += len(document.tokens) - document.used
        self._seen = (self._seen[0] + len(chunk), self._seen[1] + self._tokens - before)
        self._meter.record(0, perf_counter() - started)
        self._context.watchdog.headway += 1

    def _row(self) -> tuple[Identity, dict[str, torch.Tensor]]:
        length, documents = self._stage.row_length, self._documents
        identity = (CHILD, documents[0].identity, documents[0].used)
        tokens, positions, mask = (np.full(length, fill, np.int64) for fill in (self._stage.pad, 0, 0))
        filled, whole = 0, []
        while documents and filled < length:
            document = documents[0]
            piece = document.tokens[document.used : document.used + length - filled]
            tokens[filled : filled + len(piece)] = piece
            positions[filled : filled + len(piece)] = np.arange(len(piece))
            filled += len(piece)
            document.used += len(piece)
            if document.used == len(document.tokens):
                whole.append(documents.popleft().key)
        mask[:filled] = 1
        self._tokens -= filled
        half = documents[0] if documents and documents[0].used else None
        self._rows.note(PackedRow(whole, [half.key] if half else [], (half.name, half.used) if half else None))
        fields = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        return identity, {name: torch.from_numpy(array) for name, array in fields.items()}
