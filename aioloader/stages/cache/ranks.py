"""Which `cache()` calls of a run's ranks share their entries, when no version says so.

The order of the calls does not tell, since ranks may build their pipelines in any. Stages that pickle to the same bytes
are to each other what a worker's copy is to its loader's, and `shard()` says that the ranks have the same data.
"""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from aioloader.engine.stage import Stage
from aioloader.ranks.world import attempt, is_distributed
from aioloader.storage.lease import Lease
from aioloader.tensors.codec import dumps

_MOST_BYTES = 1 << 30  # Beyond this, comparing would hold up the start.


def lease_for(stages: Sequence[Stage], root: Path) -> Lease:
    own, shard = Lease(root), stages[0].shard
    if shard is None or not is_distributed() or shard.spec().world == 1:
        return own
    content = _Digest()
    try:
        _Comparable(content).dump([root, replace(stages[0], shard=None), *stages[1:]])
    except Exception:
        return own
    if (rendezvous := shard.rendezvous("cache", content.hash.hexdigest(), attempt())) is None:
        return own
    return Lease(root, rendezvous.store.compare_set(rendezvous.key("lease"), "", own.name).decode())


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.room = _MOST_BYTES

    def check(self, size: int) -> None:
        if size > self.room:
            raise pickle.PicklingError("it is too large to compare")

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self.check(len(raw))
        self.room -= len(raw)
        self.hash.update(raw)


class _Comparable(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the ids and addresses that differ between processes. What it writes is never unpickled."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest = digest

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Lease):
            return str, (value.root,)
        if isinstance(value, np.ndarray | torch.Tensor):
            self._digest.check(value.nbytes)  # before it is copied
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            return bytes, (dumps(value.detach().cpu()),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return tuple, ((value.__qualname__, value.__bases__),), reduced[2]
        return reduced
