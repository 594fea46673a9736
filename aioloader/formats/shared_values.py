"""How large Arrow values are once each has its own copy of what they share, through a dictionary, a run or a view."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require

_REFERENCE = 8.0  # the least that any value takes


def shares_values(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return any(word in str(kind) for word in ("dictionary<", "_view", "run_end_encoded", "dense_union"))


def value_bytes(array: Any) -> NDArray[np.float64]:
    """For each value of a valid array. They are floats, since views of views can pass any integer."""
    types = require("pyarrow.types", "tables", "reading a table")
    array = getattr(array, "storage", array)
    kind, first, count = array.type, array.offset, len(array)
    if not count:
        return np.empty(0)
    sizes: Any
    if types.is_dictionary(kind):
        sizes = np.append(value_bytes(array.dictionary), 0)[array.indices.fill_null(0).to_numpy()]
    elif types.is_run_end_encoded(kind):
        sizes = value_bytes(array.values)[array.run_ends.to_numpy().searchsorted(first + np.arange(count), "right")]
    elif types.is_union(kind):
        sizes = max((value_bytes(array.field(at)).max(initial=0) for at in range(kind.num_fields)), default=0)
    elif types.is_struct(kind):
        sizes = sum(value_bytes(array.field(at)) for at in range(kind.num_fields))
    elif kind.num_fields:
        before = np.concatenate([[0], value_bytes(array.values).cumsum()])
        if types.is_fixed_size_list(kind):
            sizes = np.diff(before[(first + np.arange(count + 1)) * kind.list_size])
        elif hasattr(array, "sizes"):
            starts = array.offsets.to_numpy()
            sizes = before.take(starts + array.sizes.to_numpy(), mode="clip") - before.take(starts, mode="clip")
        else:
            sizes = np.diff(before[array.offsets.to_numpy()])
    elif str(kind) in ("string_view", "binary_view"):
        sizes = np.frombuffer(array.buffers()[1], "<i4", 4 * count, 16 * first)[::4]
    elif str(kind).removeprefix("large_") in ("string", "binary"):
        width = 8 if str(kind).startswith("large_") else 4
        sizes = np.diff(np.frombuffer(array.buffers()[1], f"<i{width}", count + 1, width * first))
    else:
        sizes = kind.byte_width if types.is_fixed_size_binary(kind) else 0
    valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(count)
    found: NDArray[np.float64] = _REFERENCE + valid * sizes
    return found
