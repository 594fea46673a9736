"""`ResumeLoader` for the package `pytorch_lightning`, which has its own classes and its own entry point."""

import pytorch_lightning

from aioloader.trainers.callback import LoaderCallback


class ResumeLoader(LoaderCallback, pytorch_lightning.Callback):
    """As `aioloader.lightning.ResumeLoader`."""

    _lightning_version = pytorch_lightning.__version__  # type: ignore[attr-defined]
