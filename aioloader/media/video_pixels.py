"""From decoded frames to upright RGB. They are cropped and scaled first, so that few pixels change colour space."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.media.crops import CropOptions

_PLANAR = re.compile(r"yuv[aj]?4\d\dp|gbra?p|gray").match
_MARGINS = 8
_RESERVED, _UNTAGGED = 3, 2
# By their numbers in H.273, the colour matrices that FFmpeg's scaler does not convert.
_UNKNOWN_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "a matrix that is derived from the primaries",
    13: "a matrix that is derived from the primaries, with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


class _Cut(NamedTuple):
    """Along one axis: the pixels from `start` to `stop` are scaled to `scaled`, of which `kept` are the crop."""

    start: int
    stop: int
    scaled: int
    kept: slice


def _cut(low: float, high: float, size: int, whole: int, step: int) -> _Cut:
    """A frame can be cut only between its colour samples, every `step` pixels, and a crop's edges lie anywhere.

    So a little more is scaled: up to the nearby cuts that fall closest to the edge of a pixel of the result.
    """
    scale = size / (high - low)

    def error(margin: float) -> float:
        return round(abs(margin * scale - round(margin * scale)), 1)

    starts = (max(0, (math.floor(low / step) - n) * step) for n in range(_MARGINS))
    stops = (min(whole, (math.ceil(high / step) + n) * step) for n in range(_MARGINS))
    start, stop = min(starts, key=lambda at: error(low - at)), min(stops, key=lambda at: error(at - high))
    before, after = round((low - start) * scale), round((stop - high) * scale)
    return _Cut(start, stop, before + size + after, slice(before, before + size))


def _plane(plane: Any, depth: int) -> NDArray[Any]:
    return np.ndarray((plane.height, plane.width), f"u{depth}", plane, strides=(plane.line_size, depth))


class FrameConverter:
    """Gives every frame of a clip the one crop that is chosen for its first."""

    def __init__(self, first: Any, options: CropOptions, seed: int | None) -> None:
        self._av = require("av", "video", "Decoding a video")
        self._scaler = self._av.video.reformatter.VideoReformatter()
        # Without these, FFmpeg's shortcut for unscaled frames is 3 levels off and leaves the last columns unwritten.
        flags = self._av.video.reformatter.Interpolation
        self._exactly = {"interpolation": flags.BILINEAR | flags.ACCURATE_RND | flags.FULL_CHR_H_INT, "threads": 1}
        self._resizes = options.size is not None
        self._stored = (first.width, first.height)
        self._layout: tuple[int, int, str] | None = None

        # `first.side_data` would tie the frame into a cycle, which only the garbage collector frees.
        matrix = self._av.sidedata.sidedata.SideDataContainer(first).get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        self._turned = abs(b) > abs(a)
        mirrored, upside_down = (c < 0, b < 0) if self._turned else (a < 0, d < 0)
        width, height = self._stored[:: -1 if self._turned else 1]
        crop = options.choose(width, height, seed)
        self.shape = (3, crop.height, crop.width)
        self._steps = (-1 if upside_down else 1, -1 if mirrored != crop.flip else 1)
        across = (width - crop.right, width - crop.left) if mirrored else (crop.left, crop.right)
        down = (height - crop.bottom, height - crop.top) if upside_down else (crop.top, crop.bottom)
        self._box = ((*across, crop.width), (*down, crop.height))[:: -1 if self._turned else 1]

    def convert(self, frame: Any, into: NDArray[np.uint8]) -> None:
        if (matrix := _UNKNOWN_MATRICES.get(frame.colorspace)) and not frame.format.is_rgb:
            raise ValueError(
                f"its colours are stored in {matrix}, which FFmpeg's scaler cannot turn into RGB: "
                "convert the video to BT.709 first, as with FFmpeg's zscale filter"
            )
        if frame.colorspace == _RESERVED:
            frame.colorspace = _UNTAGGED
        if not _PLANAR(frame.format.name) or frame.planes[0].line_size < 0:
            frame = frame.reformat(format="gbrap", **self._exactly)
        if self._layout != (frame.width, frame.height, frame.format.name):
            self._prepare(frame)
        across, down = self._cuts
        rgb = self._scaler.reformat(self._cropped(frame), across.scaled, down.scaled, "gbrp", **self._exactly)
        for channel, plane in zip((1, 2, 0), rgb.planes, strict=True):
            pixels = _plane(plane, 1)[down.kept, across.kept]
            into[channel] = (pixels.T if self._turned else pixels)[:: self._steps[0], :: self._steps[1]]

    def _prepare(self, frame: Any) -> None:
        sides, format = (frame.width, frame.height), frame.format
        if sides != self._stored and not self._resizes:
            raise ValueError("its frames change their size within the clip: pass size= to make them equal")
        self._layout = (*sides, format.name)
        self._subsampling = (256 // format.chroma_width(256), 256 // format.chroma_height(256))
        self._depth = -(-format.components[0].bits // 8)
        across, down = self._cuts = [
            _cut(low * side / stored, high * side / stored, size, side, step)
            for (low, high, size), side, stored, step in zip(
                self._box, sides, self._stored, self._subsampling, strict=True
            )
        ]
        part = (across.stop - across.start, down.stop - down.start)
        self._part = None if part == sides else self._av.VideoFrame(*part, format.name)

    def _cropped(self, frame: Any) -> Any:
        if self._part is None:
            return frame
        for number, (source, target) in enumerate(zip(frame.planes, self._part.planes, strict=True)):
            steps = self._subsampling if number in (1, 2) else (1, 1)
            left, top = (cut.start // step for cut, step in zip(self._cuts, steps, strict=True))
            pixels = _plane(source, self._depth)[top : top + target.height, left : left + target.width]
            _plane(target, self._depth)[:] = pixels
        self._part.colorspace, self._part.color_range = frame.colorspace, frame.color_range
        return self._part
