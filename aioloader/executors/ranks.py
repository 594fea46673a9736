"""What a launcher's variables say of the ranks that it has started."""

import os


def launched_as() -> tuple[int, int]:
    """This rank and the world size, from torchrun alone.

    Slurm sets its count also for one process with a whole allocation, which would then read only part of the data.
    """
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def ranks_in_cluster() -> int:
    return _sharing("WORLD_SIZE", "SLURM_NTASKS")


def ranks_on_machine() -> int:
    return _sharing("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")


def cpus_of_job() -> int | None:
    """How many of this machine's CPUs Slurm has given to all its ranks together."""
    count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def _sharing(torchruns: str, slurms: str) -> int:
    """It only divides CPUs, so what is not a number, such as Slurm's `2(x3)`, counts as 1."""
    count = os.environ.get(torchruns) or os.environ.get(slurms) or ""
    return max(1, int(count)) if count.isdecimal() else 1
