"""`ResumeLoader` for the package `lightning`, whose trainers find it through an entry point."""

from typing import TYPE_CHECKING

from aioloader.checks import require
from aioloader.trainers.callback import LoaderCallback

if not TYPE_CHECKING:
    require("lightning", "lightning", "aioloader.lightning")
import lightning


class ResumeLoader(LoaderCallback, lightning.pytorch.Callback):
    """Makes a resumed `fit` give the batches of an unbroken one, from any checkpoint and on any number of ranks.

    Every `Trainer` has one already. It acts only on a `Loader` or a `DataLoader` of aioloader.

    - `restart_epoch`: ignores the saved position, and reads the checkpoint's epoch again from its start.
    """

    _lightning_version = lightning.__version__
