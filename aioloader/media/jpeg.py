"""Decodes no more of a JPEG than a crop needs: at a reduced scale, and only down to the crop's last row."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.formats.jpeg import JpegHeader
from aioloader.media.crops import Crop

# The decoder shrinks with another filter than `resize`. While it leaves this much to `resize`, that hardly shows.
_HEADROOM = 1.2
_DIVISORS = (8, 4, 2)  # The other eighths are not vectorised, and take longer than the full size.
_BLOCK = 16
_LEFT_OVER = re.compile(r"extraneous bytes before marker 0xd[0-79]").search
_UNWRITTEN = b"not decoded yet"


def decode_for_crop(data: bytes, header: JpegHeader, crop: Crop, grey: bool) -> tuple[NDArray[Any], Crop] | None:
    """Pixels (H, W, C) and where the crop lies in them, or None if simplejpeg refuses the file."""
    simplejpeg = require("simplejpeg", "images", "load_image")
    step_down = (crop.bottom - crop.top) / crop.height
    room = min((crop.right - crop.left) / crop.width, step_down) / _HEADROOM
    # simplejpeg is asked for a size, and of a tiny image several scales have the same.
    divisor = next((each for each in _DIVISORS if each <= room), 1) if min(header[:2]) >= _BLOCK else 1
    # The filter reads past the box, and a row's colour is interpolated from the next.
    height = min(header.height, _BLOCK * math.ceil((crop.bottom + step_down + 3 * divisor) / _BLOCK))
    if not header.single_scan:
        height = header.height
    elif height < header.height:
        view = memoryview(data)
        data = b"".join([view[: header.height_offset], height.to_bytes(2), view[header.height_offset + 2 :]])
    rows, columns = math.ceil(height / divisor), math.ceil(header.width / divisor)
    pixels = np.empty((rows, columns, 1 if grey else 3), np.uint8)
    last = pixels.reshape(-1).data[-len(_UNWRITTEN) :]
    last[:] = _UNWRITTEN[: len(last)]
    try:
        simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", min_height=rows, min_width=columns, buffer=pixels)
    except (ValueError, KeyError) as error:
        # The decoder complains of the rows that we left out, after it has written all the others.
        if not (height < header.height and _LEFT_OVER(str(error)) and last != _UNWRITTEN[: len(last)]):
            return None
    left, top, right, bottom = (edge / divisor for edge in crop[:4])
    return pixels, Crop(left, top, right, bottom, *crop[4:])
