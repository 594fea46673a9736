"""From `module:name` on a command line to the user's object."""

import importlib
import os
import sys
from typing import Any


def resolve(target: str) -> Any:
    """`file.py:name` works too. A class or a function is called."""
    module, _, name = target.rpartition(":")
    if not (module and name):
        raise ValueError(f"{target!r} is not of the form module:name, such as train:loader or train.py:loader")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found() if isinstance(found, type) or (callable(found) and not hasattr(found, "__getitem__")) else found
