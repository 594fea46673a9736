"""What this process may use of the machine, which sets the ceilings of `concurrency="auto"`."""

import math
import os
import sys
from pathlib import Path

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


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of our control group and its parents, in cores. Infinite without one."""
    folders = {root, root / "cpu"}
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders.update((root / "cpu" if controllers else root) / part for part in (own, *own.parents))
    tightest = math.inf
    for folder in folders:
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        words = (_read(folder / "cpu.max") or version_1).split()
        if len(words) == 2 and words[0].isdecimal():
            tightest = min(tightest, int(words[0]) / int(words[1]))
    return tightest


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cores() -> int:
    """This rank's share of the machine's cores, within its affinity. Where srun binds tasks, that is the share."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared = min(cpus_of_job() or max(allowed, os.cpu_count() or 1), cpu_quota())
    return max(1, min(allowed, math.ceil(shared) // ranks_on_machine()))


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return 2048
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def thread_ceiling() -> int:
    return max(2, min(16 * cores(), 128, descriptor_limit() // 8))


def process_ceiling() -> int:
    return max(2, min(2 * cores(), descriptor_limit() // 16))


def task_ceiling() -> int:
    """For async calls, each of which may hold a connection."""
    return max(2, min(128 * cores(), 256, descriptor_limit() // 4))
