"""From how far each rank has got to how many steps all will take. No I/O."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Status(NamedTuple):
    count: int = 0  # type: ignore[assignment]  # steps that it has data for so far
    ended: bool = False  # and it has no more
    gone: bool = False  # it says nothing further: it knows the last step, or has left early
    heartbeat: int = 0  # changes while its process lives
    attempt: str = ""  # torchrun keeps the store when it restarts the ranks

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, data: bytes) -> "Status":
        return cls(*json.loads(data))


class Verdict(NamedTuple):
    sure: int  # every rank will take at least this many steps
    last: bool  # and no more


def verdict(statuses: Sequence[Status], even: Literal["pad", "drop"]) -> Verdict:
    """Once given, a verdict holds: later statuses can only raise `sure`, and not after `last`."""
    if even == "pad":
        return Verdict(max(each.count for each in statuses), all(each.ended for each in statuses))
    least = min(each.count for each in statuses)
    return Verdict(least, any(each.ended and each.count == least for each in statuses))


def awaited(statuses: Sequence[Status], even: Literal["pad", "drop"]) -> list[int]:
    """The ranks whose next status could take the verdict further."""
    sure = verdict(statuses, even).sure
    return [rank for rank, each in enumerate(statuses) if not each.ended and (even == "pad" or each.count == sure)]
