"""Collating requests from unrelated callers: no caller's sample may change what another's becomes."""

from collections.abc import Mapping, Sequence
from typing import Any

from aioloader.tensors.collate import Collator


class StrictCollator(Collator):
    """torch's rules drop keys that the first sample lacks, and promote dtypes. Here that splits the batch instead."""

    def _field(self, values: Sequence[Any], path: str) -> Any:
        self._check_equal([(type(value), getattr(value, "dtype", None)) for value in values], path, "type")
        if isinstance(values[0], Mapping):
            self._check_equal([set(value) for value in values], path, "key set")
        return super()._field(values, path)
