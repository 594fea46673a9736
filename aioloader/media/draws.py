"""Where the media functions get their random numbers."""

import numpy as np
import torch

from aioloader.executors.job import current_job


def generator() -> np.random.Generator:
    """`rng()` inside a stage. Outside one, and under a `DataLoader`, it is seeded by a draw from torch's generator."""
    job = current_job.get()
    if job is not None and job.step is not None and not job.steps[job.step].torch_draws:
        return job.generator()
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
