"""What the tests serve."""

import numpy as np

from aioloader import rng, source


def sample(n):
    return {"n": n, "noise": rng().random(3000, np.float32), "name": f"sample {n}"}


numbered = source(range(400)).shuffle(window=32).map(sample).batch(4)


def made():
    return numbered
