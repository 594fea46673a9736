"""`load_video`."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader import checks
from aioloader.media.containers import check_whole
from aioloader.media.crops import CropKind, CropOptions, Size
from aioloader.media.draws import generator
from aioloader.media.opening import MediaInput, open_media
from aioloader.media.spans import PastEnd, Start, check_span, positive, starts_too_late, too_short
from aioloader.media.video_frames import ClipSpan, counted_frames, sought_frames
from aioloader.media.video_pixels import FrameConverter
from aioloader.media.video_plan import Unplannable
from aioloader.sources.files.read import RETRIES, TIMEOUT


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
