"""Collating requests from unrelated callers: no caller's sample may change what another's becomes."""

from collections.abc import Sequence
from typing import Any

from aioloader.tensors.collate import Collator


class StrictCollator(Collator):
    """The usual rules promote dtypes. Here that splits the batch instead."""

    def _field(self, values: Sequence[Any], path: str) -> Any:
        self._check_equal([(type(value), getattr(value, "dtype", None)) for value in values], path, "type")
        return super()._field(values, path)

    def _long_list(self, path: str) -> None:
        """Requests do not come from `read`."""
