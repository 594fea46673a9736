"""The header of a JPEG file, which says whether simplejpeg may be given it in place of Pillow."""

import struct
from typing import NamedTuple

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _METADATA = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1
_PASSED_OVER = frozenset([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])  # tables, comments and applications' data
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_END = b"\xff\xd9"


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
