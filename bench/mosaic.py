"""mosaicml-streaming, from the folder that the Makefile installs it in."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def import_streaming() -> Any:
    if (folder := str(Path(sys.prefix) / "mds")) not in sys.path:
        sys.path.append(folder)
    # Only its ready-made vision datasets need torchvision, which must match the build of torch.
    sys.modules.setdefault("streaming.vision", ModuleType("streaming.vision"))
    return importlib.import_module("streaming")
