"""Which libraries the fork server imports for its workers. One that is left out only costs each worker its import."""

import importlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

# These are made to be forked, as torch's own workers do it. Any other package may be the user's: it may change, or
# make a generator or a connection on import, which the workers would then share.
_FORKABLE = {
    *("numpy", "torch", "scipy", "sklearn", "pandas", "pyarrow", "h5py"),
    *("torchvision", "PIL", "cv2", "skimage", "simplejpeg", "albumentations", "kornia", "timm"),
    *("torchaudio", "torchcodec", "av", "librosa", "soundfile"),
    *("transformers", "tokenizers", "datasets", "sentencepiece", "tiktoken"),
}
_NOT_SEARCHED = {"__main__", "aioloader", *sys.stdlib_module_names}
_HARMLESS = ("/dev/null", "/dev/urandom", "jemalloc_bg_thd")  # pyarrow's allocator prepares its thread for a fork.
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_STANDARD)


def module_of(value: object) -> str:
    """The name of the module that unpickling it by name would import."""
    kind = type(value)  # `isinstance` would wake a lazy proxy.
    if issubclass(kind, ModuleType):
        return str(_globals(value).get("__name__"))
    return str(
        getattr(value if issubclass(kind, type | FunctionType | BuiltinFunctionType) else kind, "__module__", "")
    )


def _globals(module: object) -> dict[str, Any]:
    """Without the import that a lazy module makes when it is asked for an attribute."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _file(name: str) -> str:
    return str(_globals(sys.modules.get(name)).get("__file__") or "")


def libraries_behind(modules: Iterable[str]) -> set[str]:
    """The forkable libraries' modules among these, and among what the others have imported at their top."""
    found, seen, waiting = set(), set(), set(modules)
    while waiting:
        seen.add(name := waiting.pop())
        library = name.partition(".")[0]
        if library in _FORKABLE and _is_installed(_file(library)):
            found.add(name)
        elif library not in _NOT_SEARCHED:
            # Not a package's submodules, which include those that only the training code has imported.
            values = _globals(sys.modules.get(name)).copy()
            used = {module_of(each) for key, each in values.items() if each is not sys.modules.get(f"{name}.{key}")}
            waiting |= {name.rpartition(".")[0], *used} - seen
    return {name for name in found if _file(name)}


def import_forkably(name: str) -> bool:
    """False if this process is now unfit to fork from.

    It is if the import left a thread or a descriptor, as starting CUDA does, or loaded a module of the user's.
    """
    if name in sys.modules or not os.path.isdir("/proc/self"):
        return True
    held, modules, own = _held(), set(sys.modules), tuple(os.path.join(os.path.abspath(each), "") for each in sys.path)
    with suppress(Exception):  # The worker that needs it raises this again.
        importlib.import_module(name)
    if _held() - held:  # OpenBLAS ends its threads before each fork.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    files = map(_file, sys.modules.keys() - modules)
    return not (_held() - held or any(file.startswith(own) and not _is_installed(file) for file in files))


def _held() -> set[tuple[str, str]]:
    """This process's threads and descriptors, by number and name."""
    found = set()
    for path in (*Path("/proc/self/task").iterdir(), *Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # It has just ended.
            found.add((path.name, os.readlink(path) if path.is_symlink() else (path / "comm").read_text().strip()))
    return {each for each in found if each[1] not in _HARMLESS}
