"""Importing a package that only some users need."""

import importlib
from typing import Any


class MissingExtra(ImportError):
    """It is no sample's fault, so it is never skipped."""


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtra(f'{purpose} needs {package}: pip install "aioloader[{extra}]"', name=module) from error
