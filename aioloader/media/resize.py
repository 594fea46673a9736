"""Resizes a box of a picture, antialiased."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.media.crops import Crop


def resize(pixels: NDArray[Any], crop: Crop) -> NDArray[Any]:
    """From uint8 (H, W, C) to a new contiguous array (C, crop.height, crop.width)."""
    left, top = min(round(crop.left), pixels.shape[1] - 1), min(round(crop.top), pixels.shape[0] - 1)
    box = np.array(pixels[top : max(top + 1, round(crop.bottom)), left : max(left + 1, round(crop.right))])
    planes = torch.from_numpy(box).permute(2, 0, 1)[None]
    planes = torch.nn.functional.interpolate(planes, (crop.height, crop.width), mode="bilinear", antialias=True)
    return planes[0].numpy()[:, :, :: -1 if crop.flip else 1].copy()
