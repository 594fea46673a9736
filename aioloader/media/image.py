"""`load_image`: from an image file to its pixels, and on to a cropped and resized tensor."""

import io
import math
import os
import re
import struct
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.media.opening import MediaInput, bytes_of_struct
from aioloader.media.parts import Crop, CropKind, CropOptions, Size, as_stored

if TYPE_CHECKING:
    from PIL.Image import Image

# JPEG through simplejpeg, which decodes no more than a crop needs. What it refuses is left to Pillow.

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


def decode_for_crop(data: bytes, header: JpegHeader, crop: Crop, grey: bool) -> tuple[NDArray[Any], Crop] | None:
    """Pixels (H, W, C) and where the crop lies in them, or None if simplejpeg refuses the file."""
    step_down = (crop.bottom - crop.top) / crop.height
    room = min((crop.right - crop.left) / crop.width, step_down) / _HEADROOM
    # simplejpeg is asked for a size, and of a tiny image several scales have the same.
    divisor = next((each for each in _DIVISORS if each <= room), 1) if min(header[:2]) >= _BLOCK else 1
    # The filter reads past the box, and a row's colour is interpolated from the next.
    height = min(header.height, _BLOCK * math.ceil((crop.bottom + step_down + 3 * divisor) / _BLOCK))
    # RGBX takes longer to decode and less to split into planes, which pays only if it is not shrunk first.
    colours = "GRAY" if grey else "RGBX" if crop[:6] == (0, 0, *header[:2], *header[:2]) else "RGB"
    pixels = _decode_rows(data, header, colours, height if header.single_scan else header.height, divisor)
    left, top, right, bottom = (edge / divisor for edge in crop[:4])
    return None if pixels is None else (pixels, Crop(left, top, right, bottom, *crop[4:]))


def _decode_rows(data: bytes, header: JpegHeader, colours: str, height: int, divisor: int) -> NDArray[Any] | None:
    """The first `height` rows as (H, W, C)."""
    simplejpeg = require("simplejpeg", "images", "Decoding a JPEG")
    if height < header.height:
        view = memoryview(data)
        data = b"".join([view[: header.height_offset], height.to_bytes(2), view[header.height_offset + 2 :]])
    shape = (math.ceil(height / divisor), math.ceil(header.width / divisor), 1 if colours == "GRAY" else len(colours))
    pixels = np.empty(math.prod(shape), np.uint8)
    last = pixels.data[-len(_UNWRITTEN) :]
    last[:] = _UNWRITTEN[: len(last)]
    try:
        simplejpeg.decode_jpeg(data, colours, min_height=shape[0], min_width=shape[1], buffer=pixels)
    except (ValueError, KeyError) as error:
        # The decoder complains of the rows that we left out, after it has written all the others.
        if not (height < header.height and _LEFT_OVER(str(error)) and last != _UNWRITTEN[: len(last)]):
            return None
    return pixels.reshape(shape)


# All other files, through Pillow.

ImageMode = Literal["rgb", "grey", "gray", "mask", "deep"]
MODES = get_args(ImageMode)
FORMATS = {
    "jpg": "JPEG",
    "jpeg": "JPEG",
    "jfif": "JPEG",
    "png": "PNG",
    "webp": "WEBP",
    "bmp": "BMP",
    "gif": "GIF",
    "tif": "TIFF",
    "tiff": "TIFF",
    "ppm": "PPM",
    "pgm": "PPM",
    "pbm": "PPM",
    "pnm": "PPM",
    "avif": "AVIF",
    "jp2": "JPEG2000",
    "qoi": "QOI",
    "tga": "TGA",
}
_COMMON = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# EPS runs Ghostscript, IPTC may hold an EPS, and WMF is drawn by Windows. Of the others, Pillow reads only headers.
_REFUSED = frozenset(["EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"])
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK = struct.Struct(">I4s")
_PNG_METADATA = (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
_MAY_HOLD_ORIENTATION = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")
_LONGEST_TEXT = 1 << 24
_ORIENTATION = 0x0112
_TIFF_BITS = 258
_QUICK_PIXELS = 80_000_000  # Without `max_pixels`, larger images stay subject to Pillow's own limit.
_WHOLE = CropOptions()
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow multiplies values of 2 and 4 bits by these.
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}


class NotAnImage(ValueError):
    pass


def open_image(data: bytes) -> Any:
    """Only its header is read."""
    pillow = require("PIL.Image", "images", "Decoding an image")
    file = io.BytesIO(_without_metadata(data) if data.startswith(_PNG) else data)
    with suppress(pillow.UnidentifiedImageError):
        return pillow.open(file, formats=_COMMON)
    pillow.init()  # It imports every other reader, which most programs need not wait for.
    with suppress(pillow.UnidentifiedImageError):
        return pillow.open(file, formats=[name for name in pillow.ID if name not in _REFUSED])
    raise NotAnImage("it is not an image in a format that the installed Pillow reads by itself")


def _without_metadata(png: bytes) -> bytes:
    """Pillow refuses a profile or a text that expands beyond 1 MiB. Only the orientation matters, so the rest goes."""
    pieces, kept_from, at, wanted = [], 0, len(_PNG), set(_MAY_HOLD_ORIENTATION)
    while at + _PNG_CHUNK.size <= len(png):
        size, kind = _PNG_CHUNK.unpack_from(png, at)
        start, at = at, at + size + 12
        if kind in _PNG_METADATA and at <= len(png):
            pieces.append(png[kept_from:start])
            keyword, _, text = png[start + 8 : at - 4].partition(b"\0")
            if keyword in wanted:
                wanted.remove(keyword)
                chunk = b"tEXt" + keyword + b"\0" + _plain_text(kind, text)
                pieces.append((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4))
            kept_from = at
    return b"".join([*pieces, memoryview(png)[kept_from:]]) if pieces else png


def _plain_text(kind: bytes, text: bytes) -> bytes:
    if kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1")):
        packed = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
        with suppress(zlib.error):
            return zlib.decompressobj().decompress(packed, _LONGEST_TEXT)
    return text[:_LONGEST_TEXT].lstrip(b"\0")


def read_pixels(
    content: Any, options: CropOptions, mode: str, seed: int | None, upright: bool, most: int, limit: str
) -> tuple[NDArray[Any], Crop, int]:
    """Pixels (H, W, C) as they are stored, the crop in them, and the orientation that turns the result upright.

    `content` is bytes, a Pillow image or such pixels. It may have `most` pixels, by the option that `limit` shows.
    Besides the modes of `load_image` there is "stored", which is RGB with as many bits as the file has.
    """

    def check(width: int, height: int, what: str = "it has") -> None:
        if width * height > most:
            raise ValueError(f"{what} {width:,} by {height:,} pixels, which is more than {limit}")
        if not width * height:
            raise ValueError("it has no pixels")

    def choose(width: int, height: int, orientation: int) -> Crop:
        sides = (height, width) if orientation > 4 else (width, height)
        crop = options.choose(*sides, seed)
        check(crop.width, crop.height, "resized it would have")
        return as_stored(crop, *sides, orientation)

    if isinstance(content, np.ndarray):
        check(content.shape[1], content.shape[0])
        return _array_in_mode(content, mode), choose(content.shape[1], content.shape[0], 1), 1
    crop, data = None, content if isinstance(content, bytes) else None
    header = plain_header(data) if data and mode not in ("mask", "deep") else None
    if data and header and (mode != "stored" or header.width * header.height <= _QUICK_PIXELS):
        check(header.width, header.height)
        orientation = orientation_of(open_image(data)) if upright and header.has_metadata else 1
        crop = choose(header.width, header.height, orientation)
        if decoded := decode_for_crop(data, header, crop, grey=mode in ("grey", "gray")):
            return *decoded, orientation
    image = content if data is None else open_image(data)
    check(*image.size)
    # Pillow turns a TIFF as it loads it, and then drops the tag.
    turn = orientation_of(image) if image.format == "TIFF" else None
    pixels = np.atleast_3d(_in_mode(image, data, mode))
    pixels = pixels if turn is None else turned(pixels, {6: 8, 8: 6}.get(turn, turn))
    orientation = (turn or orientation_of(image)) if upright else 1
    return pixels, crop or choose(pixels.shape[1], pixels.shape[0], orientation), orientation


def decode_image(data: bytes, max_bytes: int, upright: bool) -> NDArray[Any]:
    """(3, H, W)."""
    limit = f"max_bytes={max_bytes} allows"
    pixels, _, orientation = read_pixels(data, _WHOLE, "stored", None, upright, max_bytes // 3, limit)
    planes = _planes(pixels, False, orientation)
    return planes.repeat(3, 0) if len(planes) == 1 else planes


def _in_mode(image: Any, data: bytes | None, mode: str) -> NDArray[Any]:
    """`data` is the file, if `image` was just opened."""
    if mode == "mask":
        return _indices(image, data)
    if mode == "deep":
        return _values(image, data).astype(np.float32)
    if mode == "stored":
        pixels = None if data is None else _deep_pixels(image, data)
        return np.asarray(_converted(image, "RGB")) if pixels is None else pixels
    return _eight_bits(image, "RGB" if mode == "rgb" else "L")


def _array_in_mode(pixels: NDArray[Any], mode: str) -> NDArray[Any]:
    if mode == "deep":
        return pixels.astype(np.float32, copy=False)
    if mode == "rgb":
        return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
    if pixels.shape[2] == 1:
        return pixels
    return np.atleast_3d(_in_mode(require("PIL.Image", "images", "Making an image grey").fromarray(pixels), None, mode))


def _eight_bits(image: Any, mode: str) -> NDArray[Any]:
    if image.mode[0] not in "IF":
        return np.asarray(_converted(image, mode))
    # Pillow's own conversion would make everything above 255 white.
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))):
        raise ValueError("its values are signed, floats or of 32 bits, with no fixed white. Pass mode='deep'")
    bits = _bits_of_tiff(image) if image.format == "TIFF" else 16
    grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return np.dstack([grey] * len(mode))


def _values(image: Any, data: bytes | None) -> NDArray[Any]:
    if data is not None and (pixels := _deep_pixels(image, data)) is not None:
        return pixels
    if image.mode[0] in "IF":
        return np.asarray(image)
    return np.asarray(_converted(image, "L" if image.mode in ("1", "L", "LA") else "RGB"))


def _indices(image: Any, data: bytes | None) -> NDArray[Any]:
    if image.mode in ("1", "P", "PA"):
        return np.atleast_3d(image)[..., :1].astype(bool if image.mode == "1" else np.uint8).astype(np.uint8)
    if image.mode == "F":
        raise ValueError("a mask holds class indices, but this holds floats. Pass mode='deep'")
    stretch = _STRETCHED.get(_layout_of(image)[:3], 1)
    pixels = np.atleast_3d(_values(image, data))
    if (pixels[..., 1:] != pixels[..., :1]).any():
        raise ValueError("a mask holds class indices, but this holds colours. Save it as a grey or a palette image")
    indices: NDArray[Any] = pixels[..., :1] // stretch
    return indices if indices.dtype == np.uint8 else indices.astype(np.int32)


def _converted(image: Any, mode: str) -> Any:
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


def _layout_of(image: Any) -> str:
    """Pillow's name for how the file holds a pixel, or "" once the image is loaded."""
    arguments = image.tile[0][3] if getattr(image, "tile", None) else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _bits_of_tiff(image: Any) -> int:
    return int(max(image.tag_v2.get(_TIFF_BITS, (1,))))


def _deep_pixels(image: Any, data: bytes) -> NDArray[Any] | None:
    """(H, W) or (H, W, 3), if it has over 8 bits a channel, which Pillow would lose. It must not be loaded yet."""
    if image.format not in ("PNG", "TIFF", "PPM"):
        wide = np.uint16 if image.mode.startswith("I;16") else {"I": np.int32, "F": np.float32}.get(image.mode)
        return None if wide is None else np.asarray(image).astype(wide)
    decoder, _, offset, arguments = image.tile[0]
    layout = _layout_of(image)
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
    if image.format == "TIFF" and _bits_of_tiff(image) > 8:
        raise ValueError(f"Pillow cannot read every bit of this kind of {image.mode} TIFF: convert it first")
    return None


def _read_as(data: bytes, layout: str) -> NDArray[Any]:
    """Pillow keeps one byte of each value. Told of another layout, it keeps the other."""
    with open_image(data) as image:
        for at, tile in enumerate(image.tile):
            fields = (*tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:]))
            image.tile[at] = getattr(tile, "_make", tuple)(fields)
        return np.array(image)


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
    """A new array (C, H, W), without the X of RGBX."""
    pixels = turned(pixels, orientation)[:, :: -1 if flip else 1]
    if pixels.shape[2] != 4:
        return pixels.transpose(2, 0, 1).copy()
    # A channel is the low byte of the words that start at it. NumPy vectorises this cast, and no strided copy.
    words = np.ascontiguousarray(pixels.view("<u4"))
    planes = np.empty((3, words.size), np.uint8)
    planes[:, :-1] = np.ndarray((3, words.size - 1), "<u4", words, strides=(1, 4))
    planes[:, -1] = pixels[-1, -1, :3]  # Its words would reach past the end.
    return planes.reshape(3, *pixels.shape[:2])


def _interleaved(planes: NDArray[Any]) -> NDArray[Any]:
    """RGBX from (H, W, 3) whose channels lie apart, by steps that NumPy vectorises."""
    words = planes[..., 2:].astype("<u4", order="C")
    for channel in (1, 0):
        words <<= 8
        words |= planes[..., channel, None]
    return words.view(np.uint8)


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
    if box.dtype == np.uint8 and box.shape[2] == 3 and box.strides[2] != 1:
        box = _interleaved(box)
    # Its vectorised code is for exactly these strides: indexing with None would give others.
    source = torch.from_numpy(np.require(box, requirements=("C", "W")).reshape(1, *box.shape).transpose(0, 3, 1, 2))
    result: NDArray[Any] = _BILINEAR(source, (height, width), False, 1 / step_down, 1 / step_across).numpy()[0]
    return result.transpose(1, 2, 0)


def load_image(
    data: "MediaInput | Image | torch.Tensor | NDArray[Any]",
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

    It also takes decoded pixels, of one channel or three: a uint8 tensor (C, H, W), such as its own result, or a
    uint8 array (H, W, C), (C, H, W) or (H, W). The result never shares their memory.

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
    content, name = (_channels_last(data, mode), "") if isinstance(data, torch.Tensor | np.ndarray) else _content(data)
    try:
        if isinstance(content, bytes) and not content:
            raise ValueError("it is empty")
        limit = f"max_pixels={max_pixels:,}"
        pixels, box, orientation = read_pixels(content, options, mode, seed, upright, max_pixels, limit)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow raises errors of every type for bad data.
        raise FormatError(f"cannot load {name or 'the image'}: {error}", name) from error
    return torch.from_numpy((resize_nearest if mode == "mask" else resize_smoothly)(pixels, box, orientation))


def _channels_last(data: torch.Tensor | NDArray[Any], mode: str) -> NDArray[Any]:
    """A view (H, W, C). Besides uint8, each mode takes the dtype that it gives."""
    dtype = str(data.dtype).removeprefix("torch.") if isinstance(data, torch.Tensor) else data.dtype.type.__name__
    if dtype != "uint8" and (mode, dtype) not in (("deep", "float32"), ("mask", "int32")):
        raise TypeError(f"load_image takes pixels as uint8, not {dtype}. Call it before you convert or normalise them")
    pixels = data.numpy(force=True) if isinstance(data, torch.Tensor) else np.asarray(data)
    if pixels.ndim == 2:
        return pixels[..., None]
    first = pixels.ndim == 3 and pixels.shape[0] in (1, 3)
    last = pixels.ndim == 3 and pixels.shape[2] in (1, 3) and isinstance(data, np.ndarray)
    if first == last:
        problem = "may have its channels first or last" if first else "is not one image of 1 or 3 channels"
        raise ValueError(f"the shape {pixels.shape} {problem}. Pass load_image a tensor (C, H, W), or a file's bytes")
    return pixels.transpose(1, 2, 0) if first else pixels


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
        "load_image takes a file's bytes, a path, a dict of 'bytes' and 'path', a Pillow image, a tensor or an array, "
        f"not {type(data).__name__}. Pass it the field that holds the image"
    )
