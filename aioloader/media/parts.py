"""Which part of a picture, a sound or a video to keep. It needs only their sizes."""

import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from aioloader.executors.job import current_job


def generator() -> np.random.Generator:
    """`rng()` inside a stage. Outside one, and under a `DataLoader`, it is seeded by a draw from torch's generator."""
    job = current_job.get()
    if job is not None and job.step is not None and not job.steps[job.step].torch_draws:
        return job.generator()
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


# Which part of a picture to keep, and at what size. It needs only the picture's width and height.

Size = int | Sequence[int]
CropKind = Literal["center", "random"]
SCALE = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)
_TRIES = 10


class Crop(NamedTuple):
    """A box in a picture, whose edges may lie inside pixels. It is resized to `width` by `height`, then flipped."""

    left: float
    top: float
    right: float
    bottom: float
    width: int
    height: int
    flip: bool = False
    alone: bool = False  # it is cut out before it is resized, so the pixels around it do not count


@dataclass(frozen=True)
class CropOptions:
    """The options that images and videos share. Making one checks them, so do that before a file is read."""

    size: Size | None = None
    crop: CropKind | None = None
    flip: bool = False
    scale: Sequence[float] | None = None
    ratio: Sequence[float] | None = None
    resize: Size | None = None

    def __post_init__(self) -> None:
        for name, size in (("size", self.size), ("resize", self.resize)):
            if not (size is None or _is_side(size) or (_is_pair(size) and all(map(_is_side, _sides(size))))):
                raise ValueError(f"{name} must be a positive int or (height, width), not {size!r}")
        if self.crop not in (None, "center", "random"):
            raise ValueError(f"crop must be 'center', 'random' or None, not {self.crop!r}")
        if self.crop is not None and self.size is None:
            raise ValueError(f"crop={self.crop!r} needs size=, the size of the result")
        if not isinstance(self.flip, bool | np.bool_):
            raise ValueError(f"flip must be True, which flips half of the samples, or False, not {self.flip!r}")
        if self.resize is not None and self.crop is None:
            raise ValueError("resize= is the size before the crop, so it needs crop=. To only resize, pass size=")
        if self.resize and self.size and any(map(operator.lt, _sides(self.resize), _sides(self.size))):
            raise ValueError(f"resize={self.resize} is less than size={self.size}, so the crop would not fit")
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if bounds is None:
                continue
            if self.crop != "random" or self.resize is not None:
                raise ValueError(f"{name}= applies only to crop='random' without resize=")
            numbers = _is_pair(bounds) and all(isinstance(each, Real) for each in bounds)
            if not (numbers and 0 < bounds[0] <= bounds[1] < math.inf):
                raise ValueError(f"{name} must be (lowest, highest), both above 0, not {bounds!r}")
        if self.scale is not None and self.scale[0] > 1:
            raise ValueError(f"scale is a share of the picture's area, so it cannot start above 1: {self.scale!r}")

    def choose(self, width: int, height: int, seed: int | None = None) -> Crop:
        """The crop for an upright picture of this size. Only a random crop or a flip draws any number."""
        draws: list[float] = []
        if self.flip or self.crop == "random":
            draws = (generator() if seed is None else np.random.default_rng(seed)).random(3 + 2 * _TRIES).tolist()
        flip = bool(self.flip and draws[0] < 0.5)
        if self.size is None:
            return Crop(0, 0, width, height, width, height, flip)
        if self.crop is None:
            return Crop(0, 0, width, height, *_resized(width, height, self.size), flip)
        out_height, out_width = _sides(self.size)
        if self.crop == "random" and self.resize is None:
            left, top, across, down = _random_box(width, height, self.scale or SCALE, self.ratio or RATIO, draws[1:])
            return Crop(left, top, left + across, top + down, out_width, out_height, flip, alone=True)
        across, down = _resized(width, height, self.resize or self.size)
        if self.crop == "center":
            left, top = round((across - out_width) / 2), round((down - out_height) / 2)
        else:
            left, top = int(draws[1] * (across - out_width + 1)), int(draws[2] * (down - out_height + 1))
        right, bottom = (left + out_width) * width / across, (top + out_height) * height / down
        return Crop(left * width / across, top * height / down, right, bottom, out_width, out_height, flip)


def as_stored(crop: Crop, width: int, height: int, orientation: int) -> Crop:
    """The crop of an upright picture of this size, as it lies in the picture before EXIF's `orientation` turns it."""
    left, top, right, bottom = crop[:4]
    if orientation in (2, 3, 6, 7):
        left, right = width - right, width - left
    if orientation in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    if orientation > 4:
        return Crop(top, left, bottom, right, crop.height, crop.width, *crop[6:])
    return Crop(left, top, right, bottom, *crop[4:])


def _is_side(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) > 0


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _sides(size: Size) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


def _resized(width: int, height: int, size: Size) -> tuple[int, int]:
    """The width and height that torchvision's `Resize` gives: an int is the shorter side."""
    if isinstance(size, Sequence):
        return size[1], size[0]
    return (size, int(size * height / width)) if width <= height else (int(size * width / height), size)


def _random_box(
    width: int, height: int, scale: Sequence[float], ratio: Sequence[float], draws: list[float]
) -> tuple[int, int, int, int]:
    """Left, top, width and height of the first drawn box that fits, or of the largest central one that is allowed."""
    for of_area, of_shape in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (scale[0] + of_area * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** of_shape
        across, down = round(math.sqrt(area * shape)), round(math.sqrt(area / shape))
        if 0 < across <= width and 0 < down <= height:
            return int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1)), across, down
    across, down = max(1, min(width, round(height * ratio[1]))), max(1, min(height, round(width / ratio[0])))
    return (width - across) // 2, (height - down) // 2, across, down


# The options that say which part of a sound or a video is wanted.

Start = float | Literal["random"]
PastEnd = Literal["raise", "trim", "pad"]


def positive(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{option} must be a positive number, not {value}")
    return float(value)


def check_span(start: object, past_end: object, length_option: str, length: object) -> None:
    if past_end not in get_args(PastEnd):
        raise ValueError(f"past_end must be 'raise', 'trim' or 'pad', not {past_end!r}")
    if start == "random":
        if length is None:
            raise ValueError(f"start='random' needs {length_option}=, the length of the clip")
    elif isinstance(start, bool) or not isinstance(start, numbers.Real):
        raise TypeError(f"start must be a number of seconds or 'random', not {start!r}")
    elif not 0 <= float(start) < math.inf:
        raise ValueError(f"start must be 0 or more seconds, not {start}")


def too_short(found: str, wanted: str) -> ValueError:
    return ValueError(f"it has only {found} of the {wanted} asked for: pass past_end='trim' or 'pad' to accept that")


def starts_too_late(start: float) -> ValueError:
    return ValueError(f"it ends before start={start:g}")
