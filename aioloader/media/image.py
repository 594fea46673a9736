"""`load_image`: from an image file to a cropped and resized tensor."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.media.image_files import MODES, ImageMode, read_pixels, turned
from aioloader.media.opening import bytes_of_struct
from aioloader.media.parts import Crop, CropKind, CropOptions, Size

if TYPE_CHECKING:
    from PIL.Image import Image

# Resizes a box of a picture, with the antialiased bilinear filter of torchvision and Pillow.

# It is what `interpolate(antialias=True)` calls, which cannot be given both a size and an exact scale.
_BILINEAR = torch.ops.aten._upsample_bilinear2d_aa.default
# torch shrinks the width first, which takes several times longer for each pixel than shrinking the height.
_ROWS_FIRST = 1.2
_SHIFT = 0.02  # how far from its place a box may be read, in pixels of the result


def resize_smoothly(pixels: NDArray[Any], crop: Crop, orientation: int = 1) -> NDArray[Any]:
    """From uint8 or float32 (H, W, C) to a new contiguous array (C, crop.height, crop.width).

    The result is turned by `orientation`, EXIF's number, before it is flipped.
    """
    rows, step_down, above = _span(crop.top, crop.bottom, crop.height, crop.alone)
    columns, step_across, before = _span(crop.left, crop.right, crop.width, crop.alone)
    box, height = pixels[rows, columns], above + crop.height
    if step_down > _ROWS_FIRST:
        box = _bilinear(box, height, box.shape[1], step_down, 1)[above:]
        height, step_down, above = crop.height, 1, 0
    box = _bilinear(box, height, before + crop.width, step_down, step_across)
    return _planes(box[above:, before:], crop.flip, orientation)


def resize_nearest(pixels: NDArray[Any], crop: Crop, orientation: int = 1) -> NDArray[Any]:
    """The same for any dtype, with the value that lies under the centre of each pixel of the result."""
    rows, columns = _centres(crop.top, crop.bottom, crop.height), _centres(crop.left, crop.right, crop.width)
    return _planes(pixels.take(rows, 0).take(columns, 1), crop.flip, orientation)


def _planes(pixels: NDArray[Any], flip: bool, orientation: int) -> NDArray[Any]:
    return turned(pixels, orientation)[:, :: -1 if flip else 1].transpose(2, 0, 1).copy()


def _centres(start: float, stop: float, count: int) -> NDArray[np.intp]:
    return (start + (np.arange(count) + 0.5) * ((stop - start) / count)).astype(np.intp)


def _span(start: float, stop: float, count: int, alone: bool) -> tuple[slice, float, int]:
    """The rows to read, how many of them make one row of the result, and how many extra rows come out first.

    torch starts at the edge of a pixel. A box that starts inside one is reached from an earlier edge, which lies
    a whole number of steps before it.
    """
    step = (stop - start) / count
    if alone and start % 1 == stop % 1 == 0:
        return slice(int(start), int(stop)), step, 0
    under_filter = min(math.ceil(0.5 / step), round(start / step))
    least, extra = math.inf, under_filter
    for steps in range(under_filter, int((start + 0.5) / step) + 1):
        if (shift := abs(math.remainder(start - steps * step, 1))) < least:
            least, extra = shift, steps
            if shift < _SHIFT * min(step, 1):
                break
    return slice(max(0, round(start - extra * step)), math.ceil(stop + max(step, 1))), step, extra


def _bilinear(box: NDArray[Any], height: int, width: int, step_down: float, step_across: float) -> NDArray[Any]:
    box = box[: height if step_down == 1 else None, : width if step_across == 1 else None]
    if step_down == step_across == 1:
        return box
    if width == 1 and step_down != 1:  # torch gives every row of a single column the weights of the first.
        column = _bilinear(box, len(box), 1, 1, step_across)
        return _bilinear(column.repeat(2, 1), height, 2, step_down, 1)[:, :1]
    # torch leaves an axis alone if its length stays, whatever the scale.
    padding = (step_down != 1 and box.shape[0] == height, step_across != 1 and box.shape[1] == width)
    if any(padding):
        box = np.pad(box, ((0, int(padding[0])), (0, int(padding[1])), (0, 0)), "edge")
    # Its vectorised code is for exactly these strides: indexing with None would give others.
    source = torch.from_numpy(np.require(box, requirements=("C", "W")).reshape(1, *box.shape).transpose(0, 3, 1, 2))
    result: NDArray[Any] = _BILINEAR(source, (height, width), False, 1 / step_down, 1 / step_across).numpy()[0]
    return result.transpose(1, 2, 0)


def load_image(
    data: "bytes | bytearray | memoryview | str | os.PathLike[str] | Mapping[str, Any] | Image",
    size: Size | None = None,
    crop: CropKind | None = None,
    flip: bool = False,
    *,
    scale: Sequence[float] | None = None,
    ratio: Sequence[float] | None = None,
    resize: Size | None = None,
    mode: ImageMode = "rgb",
    seed: int | None = None,
    upright: bool = True,
    max_pixels: int = 80_000_000,
) -> torch.Tensor:
    """A uint8 tensor (3, H, W) from an image's bytes, its path, a Hugging Face image struct or a Pillow image.

    `size` alone is torchvision's `Resize(size)`: an int is the shorter side, a pair is (height, width).
    `crop="center"` adds `CenterCrop(size)`. `crop="random"` is `RandomResizedCrop(size, scale, ratio)`. With
    `resize=`, the image is resized to that, and a central or random part of `size` is cut from it. `flip=True`
    mirrors half of the images.

    Random numbers come from `rng()` inside a stage and from torch's generator outside one. Calls with the same
    `seed` give images of the same size the same crop and flip, as an image and its mask need.

    `mode="grey"` gives one channel, `"mask"` one channel of class indices that are never blended, and `"deep"`
    the stored values as float32. `upright=False` ignores the EXIF orientation. A file that is empty, truncated or
    larger than `max_pixels` raises `FormatError`.
    """
    options = CropOptions(size, crop, flip, scale, ratio, resize)
    if mode not in MODES:
        raise ValueError(f"mode must be 'rgb', 'grey', 'mask' or 'deep', not {mode!r}")
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ValueError(f"seed must be an int from 0 up, such as rng().integers(2**63), not {seed!r}")
    if not (isinstance(max_pixels, int | float | Integral) and max_pixels > 0):
        raise ValueError(f"max_pixels must be a number above 0, not {max_pixels!r}")
    content, name = _content(data)
    try:
        if content == b"":
            raise ValueError("it is empty")
        limit = f"max_pixels={max_pixels:,}"
        pixels, box, orientation = read_pixels(content, options, mode, seed, upright, max_pixels, limit)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow raises errors of every type for bad data.
        raise FormatError(f"cannot load {name or 'the image'}: {error}", name) from error
    return torch.from_numpy((resize_nearest if mode == "mask" else resize_smoothly)(pixels, box, orientation))


def _content(data: Any) -> tuple[Any, str]:
    """Bytes or a Pillow image, and the file's name if it is known."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data), ""
    if isinstance(data, str | os.PathLike):
        if "://" in (name := os.fsdecode(data)):
            raise ValueError("load_image does not download: put fetch() before it, and pass it the bytes")
        with open(name, "rb", buffering=0) as file:
            return file.read(), name
    if isinstance(data, Mapping) and data.keys() == {"bytes", "path"}:
        name = data["path"] or ""
        try:
            return bytes_of_struct(data), name
        except ValueError as error:
            raise FormatError(f"cannot load {name or 'the image'}: {error}", name) from error
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(data, pillow.Image):
        return data, str(getattr(data, "filename", ""))
    if data is None:
        raise FormatError("cannot load the image: it is None")
    raise TypeError(
        "load_image takes a file's bytes, a path, a dict of 'bytes' and 'path' or a Pillow image, not "
        f"{type(data).__name__}. Pass it the field that holds the image, before any decode"
    )
