"""Which device a name means. Nothing here initialises CUDA: a trainer may still fork, or pick its GPU later."""

import os

import torch

from aioloader.errors import LoaderError


def current_gpu() -> int:
    """The calling thread's current CUDA device. `set_device` initialises CUDA, so until then it is 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]


class DeviceChoice:
    """A `device=` option. Its name is checked at once, and `resolve` says what it means when the work starts."""

    def __init__(self, name: str | int | torch.device | None) -> None:
        self.name = name
        self.fixed: torch.device | None = None  # by `fix`
        self._made_on = current_gpu()
        if name is not None and name != "auto":
            _existing(name, ask_driver=False)

    def resolve(self) -> torch.device | None:
        return None if self.name is None else resolve_device(self.name, self._current())

    def fix(self) -> int:
        """On the consumer's thread, as work starts: sets `fixed`, and returns the GPU for our threads."""
        device = self.fixed = self.resolve()
        return device.index if device is not None and device.type == "cuda" else self._current()

    def _current(self) -> int:
        # Every new thread starts on GPU 0, so 0 is no sign that anybody chose it.
        return current_gpu() or self._made_on


def resolve_device(device: str | int | torch.device, current: int = 0) -> torch.device:
    """The device that a name means on this thread, with its index. Raises if there is no such device."""
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        local = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
        # A launcher may show each rank one GPU only, hence the remainder.
        device = current or current_gpu() or int(local) % torch.cuda.device_count()
    found = _existing(device, ask_driver=True)
    return torch.device("cuda", current or current_gpu()) if found == torch.device("cuda") else found


def _existing(device: str | int | torch.device, *, ask_driver: bool) -> torch.device:
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}: use 'cuda', 'cuda:1', 'mps', 'cpu' or 'auto'") from None
    if found.type in ("cpu", "meta"):
        return found
    backend = getattr(torch, found.type, None)
    checker = torch.backends.mps if found.type == "mps" else backend  # torch 2.4 has no `torch.mps.is_available`.
    # `cuda.is_available` starts the driver, which a forked child then cannot use. `device_count` does not.
    usable = (found.type == "cuda" and not ask_driver) or (checker and checker.is_available())
    count = backend.device_count() if backend and usable else 0
    if (found.index or 0) >= count:
        raise LoaderError(
            f"device {str(found)!r} is not available: torch {torch.__version__} sees {count} "
            f"{found.type.upper()} devices here; use device='auto' to fall back to the CPU"
        )
    return found
