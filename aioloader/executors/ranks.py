"""What a launcher's variables say of the ranks that it has started."""

import os

import torch
import torch.distributed as dist

told_by_trainer: int | None = None  # the ranks on this machine, while Lightning's Trainer runs on several


def launched_as() -> tuple[int, int]:
    """This rank and the world size, from torchrun alone.

    Slurm sets its count also for one process with a whole allocation, which would then read only part of the data.
    """
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def ranks_in_cluster() -> int:
    return _sharing("WORLD_SIZE", "SLURM_NTASKS")


def ranks_on_machine() -> int:
    if told_by_trainer is not None:
        return told_by_trainer
    names, local = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"), os.environ.get("LOCAL_RANK", "")
    if any(map(os.environ.get, names)) or not local.isdecimal():
        return _sharing(*names)
    # Lightning's launchers do not say how many machines the ranks are on. Each rank has a GPU, if there are any.
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else ranks_in_cluster()
    return max(int(local) + 1, min(world, torch.cuda.device_count() or world))


def cpus_of_job() -> int | None:
    """How many of this machine's CPUs Slurm has given to all its ranks together."""
    count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def _sharing(torchruns: str, slurms: str) -> int:
    """It only divides CPUs, so what is not a number, such as Slurm's `2(x3)`, counts as 1."""
    count = os.environ.get(torchruns) or os.environ.get(slurms) or ""
    return max(1, int(count)) if count.isdecimal() else 1
