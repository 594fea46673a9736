"""Arrays of unequal lengths as one jagged nested tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def jagged(rows: Sequence[Any]) -> torch.Tensor | None:
    """None unless they are arrays of numbers, or empty lists, that differ in their first axis and in no other."""
    arrays = [row for row in rows if type(row) is np.ndarray]
    if any(type(row) is list and row for row in rows) or len({array.shape[1:] for array in arrays}) != 1:
        return None
    if not all(array.ndim and array.dtype.kind in "biuf" for array in arrays) or len(set(map(len, rows))) == 1:
        return None
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return from_parts(torch.from_numpy(np.concatenate(arrays)), torch.from_numpy(offsets))


def from_parts(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    # Unless it is told the longest, `to_padded_tensor` pads each row to the length of all. torch 2.4 cannot be told.
    lengths = offsets.diff()
    known = {"min_seqlen": int(lengths.min()), "max_seqlen": int(lengths.max())} if torch.__version__ >= "2.5" else {}
    return torch.nested.nested_tensor_from_jagged(values, offsets, **known)  # type: ignore[arg-type]
