"""JPEG through simplejpeg, which decodes no more than a crop needs. What it refuses is left to Pillow."""

import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.media.crops import Crop

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _METADATA = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1
_PASSED_OVER = frozenset([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, comments and applications' data
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_END = b"\xff\xd9"
# The decoder shrinks with another filter than `resize`. While it leaves this much to `resize`, that hardly shows.
_HEADROOM = 1.2
_DIVISORS = (8, 4, 2)  # The other eighths are not vectorised, and take longer than the full size.
_BLOCK = 16
_LEFT_OVER = re.compile(r"extraneous bytes before marker 0xd[0-79]").search
_UNWRITTEN = b"not decoded yet"


class JpegHeader(NamedTuple):
    width: int
    height: int
    channels: int
    height_offset: int  # where in the file the height is written
    single_scan: bool  # its rows are stored once each, from top to bottom
    has_metadata: bool  # EXIF or XMP, which may turn it


def plain_header(data: bytes) -> JpegHeader | None:
    """None unless it is a regular 8-bit JPEG, grey or in three colours, that has the marker for its end."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, frame_kind, has_metadata = 2, 0, 0, False
    while at + _SEGMENT.size + _FRAME.size <= len(data):
        lead, kind, length = _SEGMENT.unpack_from(data, at)
        if lead != 0xFF:
            return None
        if kind == _SCAN and frame:
            bits, height, width, channels = _FRAME.unpack_from(data, frame)
            if bits != 8 or channels not in (1, 3) or not height or not width or data.rfind(_END, at) < 0:
                return None
            single_scan = frame_kind != _PROGRESSIVE and data[at + _SEGMENT.size] == channels
            return JpegHeader(width, height, channels, frame + 1, single_scan, has_metadata)
        if kind in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame:
            frame, frame_kind = at + _SEGMENT.size, kind
        elif kind not in _PASSED_OVER:
            return None
        has_metadata |= kind == _METADATA
        at += 2 + length
    return None


def decode_whole(data: bytes, header: JpegHeader) -> NDArray[Any] | None:
    """(3, H, W), or None if simplejpeg refuses the file."""
    if (pixels := _decode(data, header, "RGBX", header.height, 1)) is None:
        return None
    # A channel is the low byte of the words that start at it. NumPy vectorises this cast, and no strided copy.
    words = np.ndarray((3, header.height * header.width), "<u4", pixels.base, strides=(1, 4))
    return words.astype(np.uint8, order="C").reshape(3, header.height, header.width)


def decode_for_crop(data: bytes, header: JpegHeader, crop: Crop, grey: bool) -> tuple[NDArray[Any], Crop] | None:
    """Pixels (H, W, C) and where the crop lies in them, or None if simplejpeg refuses the file."""
    step_down = (crop.bottom - crop.top) / crop.height
    room = min((crop.right - crop.left) / crop.width, step_down) / _HEADROOM
    # simplejpeg is asked for a size, and of a tiny image several scales have the same.
    divisor = next((each for each in _DIVISORS if each <= room), 1) if min(header[:2]) >= _BLOCK else 1
    # The filter reads past the box, and a row's colour is interpolated from the next.
    height = min(header.height, _BLOCK * math.ceil((crop.bottom + step_down + 3 * divisor) / _BLOCK))
    pixels = _decode(data, header, "GRAY" if grey else "RGB", height if header.single_scan else header.height, divisor)
    left, top, right, bottom = (edge / divisor for edge in crop[:4])
    return None if pixels is None else (pixels, Crop(left, top, right, bottom, *crop[4:]))


def _decode(data: bytes, header: JpegHeader, colours: str, height: int, divisor: int) -> NDArray[Any] | None:
    """The first `height` rows as (H, W, C), in a buffer that has a spare word at its end."""
    simplejpeg = require("simplejpeg", "images", "Decoding a JPEG")
    if height < header.height:
        view = memoryview(data)
        data = b"".join([view[: header.height_offset], height.to_bytes(2), view[header.height_offset + 2 :]])
    shape = (math.ceil(height / divisor), math.ceil(header.width / divisor), 1 if colours == "GRAY" else len(colours))
    pixels = np.empty(math.prod(shape) + 4, np.uint8)[:-4]
    last = pixels.data[-len(_UNWRITTEN) :]
    last[:] = _UNWRITTEN[: len(last)]
    try:
        simplejpeg.decode_jpeg(data, colours, min_height=shape[0], min_width=shape[1], buffer=pixels)
    except (ValueError, KeyError) as error:
        # The decoder complains of the rows that we left out, after it has written all the others.
        if not (height < header.height and _LEFT_OVER(str(error)) and last != _UNWRITTEN[: len(last)]):
            return None
    return pixels.reshape(shape)
