"""Image files through Pillow, with every bit of their values, and their EXIF orientation."""

import importlib
import io
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.formats.jpeg import JpegHeader, plain_header

FORMATS = {
    "jpg": "JPEG",
    "jpeg": "JPEG",
    "png": "PNG",
    "webp": "WEBP",
    "bmp": "BMP",
    "gif": "GIF",
    "tif": "TIFF",
    "tiff": "TIFF",
    "ppm": "PPM",
    "pgm": "PPM",
}
# Pillow goes by content, and some of its other readers run outside programs.
_OPENED = tuple(dict.fromkeys(FORMATS.values()))
_ORIENTATION = 0x0112
_TIFF_BITS = 258
_QUICK_PIXELS = 80_000_000  # Larger images stay subject to Pillow's own limit.
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}


class ImageBytes(bytes):
    """The bytes of an image file, which `decode` decodes whatever their field is called."""

    __slots__ = ()


class NotAnImage(ValueError):
    pass


def open_image(data: bytes) -> Any:
    """Only its header is read."""
    pillow = require("PIL.Image", "images", "Decoding an image")
    try:
        return pillow.open(io.BytesIO(data), formats=_OPENED)
    except pillow.UnidentifiedImageError:
        raise NotAnImage(f"it is not an image in one of the formats {', '.join(_OPENED)}") from None


def decode_image(data: bytes, max_bytes: int, upright: bool) -> NDArray[Any]:
    """(3, H, W)."""
    header = plain_header(data)
    if header and (planes := _jpeg_planes(data, header, max_bytes)) is not None:
        pixels, orientation = planes.transpose(1, 2, 0), orientation_of(open_image(data)) if header.has_metadata else 1
        if orientation == 1:
            return planes
    else:
        with open_image(data) as image:
            if 3 * image.width * image.height > max_bytes:
                raise ValueError(f"{image.width} by {image.height} pixels take more than max_bytes={max_bytes}")
            pixels, orientation = stored_pixels(image, lambda: _every_bit(image, data))
    pixels = turned(pixels, orientation) if upright else pixels
    return np.stack([pixels] * 3) if pixels.ndim == 2 else pixels.transpose(2, 0, 1).copy()


@cache
def _decoder_like_pillows() -> Any:
    """simplejpeg, if it is installed and Pillow is built on the same library, so that their pixels are the same."""
    if not require("PIL.features", "images", "Decoding an image").check_feature("libjpeg_turbo"):
        return None
    try:
        return importlib.import_module("simplejpeg")
    except ImportError:
        return None


def _jpeg_planes(data: bytes, header: JpegHeader, max_bytes: int) -> NDArray[Any] | None:
    """(3, H, W), or None for a file that is left to Pillow, as is any that the decoder has a warning about."""
    count = header.width * header.height
    if not header.single_scan or 3 * count > max_bytes or count > _QUICK_PIXELS or not _decoder_like_pillows():
        return None
    buffer = np.empty(4 * count + 2, np.uint8)
    try:
        _decoder_like_pillows().decode_jpeg(data, "RGBX", buffer=buffer)
    except (ValueError, KeyError):
        return None
    # A channel is the low byte of the words that start at it. NumPy vectorises this cast, and no strided copy.
    words = np.ndarray((3, count), "<u4", buffer, strides=(1, 4))
    return words.astype(np.uint8, order="C").reshape(3, header.height, header.width)


def _every_bit(image: Any, data: bytes) -> NDArray[Any]:
    pixels = deep_pixels(image, data)
    return np.asarray(converted(image, "RGB")) if pixels is None else pixels


def stored_pixels(image: Any, read: Callable[[], NDArray[Any]]) -> tuple[NDArray[Any], int]:
    """What `read` makes of the image, lying as it does in the file, and its orientation."""
    if image.format != "TIFF":
        return read(), orientation_of(image)
    orientation = orientation_of(image)  # Pillow turns a TIFF as it loads it, and then drops the tag.
    return turned(read(), {6: 8, 8: 6}.get(orientation, orientation)), orientation


def converted(image: Any, mode: str) -> Any:
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # going straight to RGB warns
    return image if image.mode == mode else image.convert(mode)


def orientation_of(image: Any) -> int:
    """EXIF's number, from 1 for upright to 8. A tag that cannot be read counts as upright, as it does in viewers."""
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except Exception:
        return 1
    return orientation if type(orientation) is int and 1 <= orientation <= 8 else 1


def turned(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """A view that is upright. The first two axes are the height and the width."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def layout_of(image: Any) -> str:
    """Pillow's name for how the file holds a pixel, or "" once the image is loaded."""
    arguments = image.tile[0][3] if getattr(image, "tile", None) else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def bits_of_tiff(image: Any) -> int:
    return int(max(image.tag_v2.get(_TIFF_BITS, (1,))))


def deep_pixels(image: Any, data: bytes) -> NDArray[Any] | None:
    """(H, W) or (H, W, 3), if it has over 8 bits a channel, which Pillow would lose. It must not be loaded yet."""
    if image.format not in ("PNG", "TIFF", "PPM"):
        return None
    decoder, _, offset, arguments = image.tile[0]
    layout = layout_of(image)
    if image.format == "PPM" and decoder != "raw" and image.mode != "1" and arguments[-1] > 255:
        shape = (image.height, image.width, 3)[: 3 if image.mode == "RGB" else 2]
        values = np.frombuffer(data, ">u2", np.prod(shape), offset) if decoder == "ppm" else data[offset:].split()
        return np.array(values, np.uint16).reshape(shape)
    if image.mode[0] in "IF":
        unsigned = image.mode != "I" or image.format != "TIFF"
        pixels = np.asarray(image).astype(np.float32 if image.mode == "F" else np.uint16 if unsigned else np.int32)
        return pixels.view(np.uint32).astype(np.int64) if layout == "I;32N" else pixels
    if layout == "LA;16B":
        return _read_as(data, "RGBA").view(">u2")[..., 0].astype(np.uint16)
    if layout.startswith("RGB") and layout[-4:] in _OTHER_BYTE and layout[3] != "a":
        low = _read_as(data, layout[:-4] + _OTHER_BYTE[layout[-4:]])
        return np.asarray(np.asarray(image).astype(np.uint16) << 8 | low)[..., :3]
    if image.format == "TIFF" and bits_of_tiff(image) > 8:
        raise ValueError(f"Pillow cannot read every bit of this kind of {image.mode} TIFF: convert it first")
    return None


def _read_as(data: bytes, layout: str) -> NDArray[Any]:
    """Pillow keeps one byte of each value. Told of another layout, it keeps the other."""
    with open_image(data) as image:
        for at, tile in enumerate(image.tile):
            fields = (*tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:]))
            image.tile[at] = getattr(tile, "_make", tuple)(fields)
        return np.array(image)
