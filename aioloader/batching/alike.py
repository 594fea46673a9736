"""Collating requests from unrelated callers: no caller's sample may change what another's becomes."""

from collections.abc import Sequence
from typing import Any

from aioloader.tensors.collate import Collator


class StrictCollator(Collator):
    """The usual rules promote dtypes. Here that splits the batch instead."""

    def _field(self, values: Sequence[Any], path: str) -> Any:
        self._check_equal([(type(value), getattr(value, "dtype", None)) for value in values], path, "type")
        return super()._field(values, path)

    def _sequence(self, values: Sequence[Any], path: str) -> Any:
        """As in torch, it would become a tensor for each position, which `fn` could take for the callers' rows."""
        if type(first := values[0]) is list and first and all(type(item) in (int, float) for item in first):
            what = f"field {path}" if path else "the sample"
            self._fail(
                f"{what} is a list of numbers, which may be one vector or several fields",
                "Submit an array or a tensor for a vector and a tuple for fields, or pass collate= to the Batcher.",
            )
        return super()._sequence(values, path)
