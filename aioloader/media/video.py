"""`load_video`."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader import checks
from aioloader.checks import require
from aioloader.media.containers import check_whole
from aioloader.media.opening import MediaInput, open_media
from aioloader.media.parts import (
    CropKind,
    CropOptions,
    PastEnd,
    Size,
    Start,
    check_span,
    generator,
    positive,
    starts_too_late,
    too_short,
)
from aioloader.media.video_frames import ClipSpan, Unplannable, counted_frames, sought_frames
from aioloader.sources.read.read import RETRIES, TIMEOUT

# From decoded frames to upright RGB. They are cropped and scaled first, so that few pixels change colour space.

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


def load_video(
    data: MediaInput,
    frames: int | None = None,
    fps: float | None = None,
    start: Start = 0,
    size: Size | None = None,
    crop: CropKind | None = None,
    flip: bool = False,
    *,
    scale: Sequence[float] | None = None,
    ratio: Sequence[float] | None = None,
    resize: Size | None = None,
    past_end: PastEnd = "raise",
    max_pixels: int = 2**26,
    max_frames: int = 10_000,
    max_bytes: int | str = "2GiB",
    storage: Mapping[str, Any] | None = None,
    timeout: float | None = TIMEOUT,
    retries: int = RETRIES,
) -> torch.Tensor:
    """A clip of a video as upright uint8 RGB (T, 3, H, W). It is decoded from the keyframe before it.

    Args:
        data: Bytes, a path, a URL, or a Hugging Face struct of "bytes" and "path".
        frames: How many frames. The default is all up to the end.
        fps: Takes the frames that are shown at `start`, `start + 1 / fps` and so on. The default is every frame.
        start: Seconds from the first frame, or "random" for anywhere that the clip fits.
        size, crop, flip, scale, ratio, resize: As in `load_image`. The whole clip gets one crop and one flip.
        past_end: If the video ends before the clip does: "raise" a FormatError, "trim" the clip, or "pad" it by
            repeating its last frame.
        max_pixels, max_frames, max_bytes: Larger frames, or a longer or larger clip, are a FormatError.
        storage, timeout, retries: For a URL, as in `read`.
    """
    frames = None if frames is None else checks.whole("frames", frames)
    fps = None if fps is None else positive("fps", fps)
    check_span(start, past_end, "frames", frames)
    options = CropOptions(size, crop, flip, scale, ratio, resize)
    max_pixels, max_frames = checks.whole("max_pixels", max_pixels), checks.whole("max_frames", max_frames)
    if frames and frames > max_frames:
        raise ValueError(f"frames={frames} is more than max_frames={max_frames}")
    draws = generator() if start == "random" or crop == "random" or flip else None
    share, seed = (None, None) if draws is None else (draws.random(), int(draws.integers(2**62)))
    count = frames or max_frames + 1
    span = ClipSpan(0, share, count, fps) if start == "random" else ClipSpan(float(start), None, count, fps)
    clip = ClipBuilder(options, seed, frames, max_frames, checks.parse_bytes("max_bytes", max_bytes))

    with open_media(data, "video", storage, timeout, retries) as file:
        check_whole(file)
        try:
            pixels, found = clip.build(sought_frames(file, span, max_pixels))
        except Unplannable:
            pixels, found = clip.build(counted_frames(file, span, max_pixels))
        if not found:
            raise starts_too_late(span.start)
        if frames and found < frames and past_end != "trim":
            if past_end == "raise":
                raise too_short(str(found), f"{frames} frames")
            pixels[found:], found = pixels[found - 1], frames
    if found < len(pixels):
        pixels.resize((found, *pixels.shape[1:]), refcheck=False)
    return torch.from_numpy(pixels)


class ClipBuilder:
    """Converts frames straight into the clip's array, which grows if their number is not known."""

    def __init__(
        self, options: CropOptions, seed: int | None, frames: int | None, max_frames: int, max_bytes: int
    ) -> None:
        self._options = options
        self._seed = seed
        self._frames = frames
        self._max_frames = max_frames
        self._max_bytes = max_bytes

    def build(self, frames: Generator[Any | None, None, None]) -> tuple[NDArray[np.uint8], int]:
        """The array, and how many of its frames are filled."""
        pixels, found = np.empty(0, np.uint8), 0
        converter = previous = None
        with closing(frames):
            for frame in frames:
                if frame is None:
                    found, previous = 0, None
                    continue
                converter = converter or FrameConverter(frame, self._options, self._seed)
                if found == len(pixels):
                    shape = (self._room(found, converter.shape), *converter.shape)
                    if found:
                        pixels.resize(shape, refcheck=False)
                    else:
                        pixels = np.empty(shape, np.uint8)
                if frame is previous:
                    pixels[found] = pixels[found - 1]
                else:
                    converter.convert(frame, pixels[found])
                found, previous = found + 1, frame
        return pixels, found

    def _room(self, found: int, shape: tuple[int, int, int]) -> int:
        fit = self._max_bytes // (shape[0] * shape[1] * shape[2])
        if found == self._max_frames:
            raise ValueError(f"it has more than max_frames={found} frames: raise that, or pass frames= or fps=")
        if (self._frames or found + 1) > fit:
            raise ValueError(f"its frames take more than max_bytes={self._max_bytes}: raise that, or pass size=")
        return self._frames or min(found + found // 4 + 8, fit, self._max_frames)
