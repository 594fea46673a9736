"""The pixels of a Pillow image in each `mode` of `load_image`."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from aioloader.formats.images import bits_of_tiff, converted, deep_pixels, layout_of, stored_pixels

ImageMode = Literal["rgb", "grey", "gray", "mask", "deep"]
MODES = get_args(ImageMode)
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow multiplies values of 2 and 4 bits by these.


def pixels_in_mode(image: Any, data: bytes | None, mode: ImageMode, upright: bool) -> tuple[NDArray[Any], int]:
    """(H, W, C) as it is stored, and the orientation to turn it by. `data` is the file, if `image` was just opened."""
    if mode == "mask":
        pixels, orientation = stored_pixels(image, lambda: _indices(image, data))
    elif mode == "deep":
        pixels, orientation = stored_pixels(image, lambda: _values(image, data).astype(np.float32))
    else:
        pixels, orientation = stored_pixels(image, lambda: _eight_bits(image, "RGB" if mode == "rgb" else "L"))
    return np.atleast_3d(pixels), orientation if upright else 1


def _eight_bits(image: Any, mode: str) -> NDArray[Any]:
    if image.mode[0] not in "IF":
        return np.asarray(converted(image, mode))
    # Pillow's own conversion would make everything above 255 white.
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))):
        raise ValueError("its values are signed, floats or of 32 bits, with no fixed white. Pass mode='deep'")
    bits = bits_of_tiff(image) if image.format == "TIFF" else 16
    grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return np.dstack([grey] * len(mode))


def _values(image: Any, data: bytes | None) -> NDArray[Any]:
    if data is not None and (pixels := deep_pixels(image, data)) is not None:
        return pixels
    if image.mode[0] in "IF":
        return np.asarray(image)
    return np.asarray(converted(image, "L" if image.mode in ("1", "L", "LA") else "RGB"))


def _indices(image: Any, data: bytes | None) -> NDArray[Any]:
    if image.mode in ("1", "P", "PA"):
        return np.atleast_3d(image)[..., :1].astype(bool if image.mode == "1" else np.uint8).astype(np.uint8)
    if image.mode == "F":
        raise ValueError("a mask holds class indices, but this holds floats. Pass mode='deep'")
    stretch = _STRETCHED.get(layout_of(image)[:3], 1)
    pixels = np.atleast_3d(_values(image, data))
    if (pixels[..., 1:] != pixels[..., :1]).any():
        raise ValueError("a mask holds class indices, but this holds colours. Save it as a grey or a palette image")
    indices: NDArray[Any] = pixels[..., :1] // stretch
    return indices if indices.dtype == np.uint8 else indices.astype(np.int32)
