"""What several sources share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from aioloader.engine.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Permutable(Stage):
    """A source whose samples, or files, can be read in any order."""

    permuted: bool = False

    @property
    def shuffles(self) -> bool:
        return self.permuted

    def shuffled(self, *, must: bool) -> Self:
        return replace(self, permuted=True)


def show_source(name: str, arguments: Sequence[str], permuted: bool = False) -> str:
    return f"{name}({', '.join(arguments)})" + " -> shuffle()" * permuted


def forward_epoch(data: object, epoch: int) -> None:
    if callable(set_epoch := getattr(data, "set_epoch", None)):
        set_epoch(epoch)
