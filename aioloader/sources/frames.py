"""A pandas or Polars DataFrame as a source."""

from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.observe.meters import Meter
from aioloader.order.columns import Column, Nullable
from aioloader.sources.dataset import DatasetSource
from aioloader.tensors.table import Table, row_size

_LEAST_ROWS = 4096  # Taking rows from a frame costs much for each column, however few they are.


def is_frame(data: Any) -> bool:
    named = any(base.__name__ == "DataFrame" for base in type(data).__mro__)
    return named and (hasattr(data, "iloc") or hasattr(data, "to_dicts"))


class _Rows:
    """A frame as a dataset of dicts. Saved states hold this class's name."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> Any:
        if hasattr(self._frame, "iloc"):
            return self._frame.iloc[indices].to_dict("records")
        return self._frame[indices].to_dicts()

    def table(self, indices: list[int]) -> Table:
        if hasattr(self._frame, "iloc"):
            return Table({name: _of_pandas(each) for name, each in self._frame.take(np.array(indices)).items()})
        return Table({each.name: _of_polars(each) for each in self._frame[np.array(indices)]})


def _of_pandas(series: Any) -> Column:
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        values: list[Any] = series.to_frame("").to_dict("list")[""]
        return values
    if dtype is series.dtype:
        return _numbers(series.to_numpy(), None)
    filler = {"f": np.nan, "b": False}.get(dtype.kind, 0)
    return _numbers(series.to_numpy(dtype, na_value=filler), series.notna().to_numpy())


def _of_polars(series: Any) -> Column:
    kind = str(series.dtype)
    if not (series.dtype.is_float() or series.dtype.is_integer() or kind == "Boolean") or "128" in kind:
        values: list[Any] = series.to_list()
        return values
    filled = series if series.dtype.is_float() else series.fill_null(False if kind == "Boolean" else 0)
    return _numbers(filled.to_numpy(), series.is_not_null().to_numpy() if series.null_count() else None)


def _numbers(values: Any, valid: Any) -> Column:
    values = values.tolist() if values.dtype == np.uint64 else values  # Each batch then has the type that it needs.
    return values if valid is None or valid.all() else Nullable.of(values, valid)


@dataclass(frozen=True, kw_only=True)
class FrameSource(DatasetSource):
    @classmethod
    def of(cls, data: Any, name: str, options: Any) -> DatasetSource:
        if hasattr(data, "iloc") and (twice := list(data.columns[data.columns.duplicated()])):
            raise ValueError(f"the DataFrame has several columns named {twice[0]!r}, and a row holds one: rename them")
        return super().of(_Rows(data), name, options)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        if not planned.tables or not self.data._frame.shape[1]:
            return super().open(planned, context, saved)
        meter = context.meters.stage(planned.key, self.name)
        return _ByColumn(self.open_indices(context, saved), self.data, context, meter)


class _ByColumn(Wrapper):
    def __init__(self, indices: Stream, rows: _Rows, context: Context, meter: Meter) -> None:
        super().__init__(indices, indices.cursor)
        self._rows = rows
        self._context = context
        self._meter = meter
        self._size = 0

    async def pull(self, want: int) -> Message:
        room = self._context.budget.room // 4 // self._size if self._size and self._context.reads_ahead else 0
        message = await self._upstream.pull(max(want, min(room, _LEAST_ROWS)))
        if isinstance(message, Chunk):
            started = perf_counter()
            table = await self._context.in_thread(partial(self._rows.table, message.values), "reading a DataFrame")
            self._size = max(1, row_size(table))
            self._meter.record(len(table), perf_counter() - started)
            return Chunk(table, message.ids, message.keys, self._size)
        return message
