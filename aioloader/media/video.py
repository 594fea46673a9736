"""`load_video`: the frames of a clip, by seeking, or from the start where timestamps cannot be relied on."""

import bisect
import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader import checks
from aioloader.checks import require
from aioloader.media.containers import SeekableFile, check_whole, is_mp4, open_container, packets_of, read_at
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
from aioloader.sources.read.read import RETRIES, TIMEOUT

# Which packets of a video must be decoded to get certain frames. Nothing is decoded here.
#
# Times are in the stream's own ticks. A frame is shown from its timestamp until the next frame's.

_REORDERED = 16  # the most frames that may be stored before a frame and shown after it
_FAR = 10  # seconds that are sought over even if no index says that there is a keyframe in them


class Unplannable(Exception):
    """The packets do not tell which frames they hold. The video has to be decoded from its start."""


class PacketRun(NamedTuple):
    """Packets from a keyframe on, and the timestamps of the frames wanted from them, in order, perhaps repeated."""

    packets: list[Any]
    wanted: list[int]


class PacketPlanner:
    """Holds the packets that have been read since some keyframe, and knows the order in which they are shown."""

    def __init__(self, container: Any, stream: Any, fully_indexed: bool) -> None:
        self._container = container
        self._stream = stream
        self._fully_indexed = fully_indexed
        self._second = float(1 / stream.time_base)
        self._packets: list[Any] = []  # in stored order; None for those that are no longer needed
        self._begin(None)
        self._read_past(-math.inf)
        if not self._shown:
            raise Unplannable
        self.origin = self._shown[0][0]

    def runs(self, times: Iterable[float]) -> Iterator[PacketRun]:
        """For the frame that is shown at each time. They stop where the video does."""
        return self._runs(times, consecutive=False)

    def runs_from(self, time: float, count: int) -> Iterator[PacketRun]:
        """For `count` frames in a row, from the one that is shown at `time`."""
        return self._runs((time for _ in range(count)), consecutive=True)

    def end(self) -> float:
        """When the last frame stops being shown."""
        self.time_of_last(2)
        return self._end()

    def time_of_last(self, count: int) -> int:
        """The timestamp of the first of the last `count` frames."""
        time = self.origin + (self._stream.duration or (self._container.duration or 0) * self._second / 1e6)
        back = self._second
        while True:
            self._seek(time)
            self._read_past(math.inf, keep=False)
            if len(self._shown) >= count or self._shown[0][0] <= self.origin:
                self._packets = []
                return self._shown[max(0, len(self._shown) - count)][0]
            time, back = self._shown[0][0] - back, 2 * back

    def _runs(self, times: Iterable[float], consecutive: bool) -> Iterator[PacketRun]:
        run, first = PacketRun([], []), 0  # `first`: where the run starts among the packets
        stamp = None
        for time in times:
            if consecutive and stamp is not None:
                self._read_past(stamp, more=1)
                if (place := bisect.bisect(self._shown, (stamp, math.inf))) == len(self._shown):
                    break
            else:
                if self._is_far(time):
                    if run.wanted:
                        yield run
                    run = PacketRun([], [])
                    self._seek(time)
                self._read_past(time)
                if self._source is None and time >= self._end():
                    break
                if (place := bisect.bisect(self._shown, (time, math.inf)) - 1) < 0:
                    raise Unplannable
            stamp, number = self._shown[place]
            # In an open group, frames that follow a keyframe but are shown before it need the keyframe before.
            key = self._keys[bisect.bisect(self._keys, (stamp, math.inf)) - 1][1]
            if not run.wanted or key >= first + len(run.packets):
                if run.wanted:
                    yield run
                run, first = PacketRun([], []), key
                self._forget(key)
            run.packets.extend(self._packets[first + len(run.packets) : number + 1])
            run.wanted.append(stamp)
        if run.wanted:
            yield run

    def _begin(self, before: float | None) -> None:
        """Reads up to the next keyframe, and gives up if that would come after `before`."""
        self._source: Iterator[Any] | None = packets_of(self._container, self._stream)
        self._packets = []
        self._forgotten = 0
        self._shown: list[tuple[int, int]] = []  # timestamps in order, with their packets' numbers
        self._keys: list[tuple[int, int]] = []
        self._last_length = 0
        for packet in self._source:
            if packet.pts is None:
                raise Unplannable
            if before is not None and packet.pts > before:
                return
            if packet.is_keyframe:
                return self._add(packet)

    def _add(self, packet: Any) -> None:
        entry = (packet.pts, len(self._packets))
        if entry[0] is None:
            raise Unplannable
        self._packets.append(packet)
        if packet.is_keyframe:
            if self._keys and entry < self._keys[-1]:
                raise Unplannable
            self._keys.append(entry)
        # An edit list hides some frames, and those that are shown before the first keyframe cannot be decoded.
        if not packet.is_discard and entry >= self._keys[0]:
            place = bisect.bisect(self._shown, entry)
            if len(self._shown) - place > _REORDERED or (place and self._shown[place - 1][0] == entry[0]):
                raise Unplannable
            if place == len(self._shown):
                self._last_length = packet.duration or 0
            self._shown.insert(place, entry)

    def _forget(self, stop: int) -> None:
        self._packets[self._forgotten : stop] = [None] * (stop - self._forgotten)
        self._forgotten = max(self._forgotten, stop)

    def _read_past(self, time: float, *, more: int = 0, keep: bool = True) -> None:
        """Until no frame can still come that is shown by `time`, or is among the `more` after it."""
        enough = _REORDERED + 1 + more
        while self._source is not None and (len(self._shown) < enough or self._shown[-enough][0] <= time):
            if (packet := next(self._source, None)) is None:
                self._source = None
                return
            self._add(packet)
            if not keep:
                self._packets[-1] = None

    def _end(self) -> float:
        last = self._shown[-1][0]
        return last + (self._last_length or (last - self._shown[-2][0] if len(self._shown) > 1 else self._second))

    def _is_far(self, time: float) -> bool:
        if not self._packets:
            return True
        if self._source is None or time <= (reached := self._shown[-1][0]):
            return False
        index = self._stream.index_entries
        if (entry := index.search_timestamp(int(time))) >= 0 and index[entry].timestamp > reached:
            return True
        return not self._fully_indexed and time - reached > _FAR * self._second

    def _seek(self, time: float) -> None:
        """To a keyframe that is shown by `time`. FFmpeg goes by stored order, or only roughly, and may land later."""
        back = 0.0
        while True:
            self._container.seek(math.floor(time - back), stream=self._stream)
            self._begin(time)
            if self._keys:
                self._read_past(-math.inf)
                if self._shown and self._shown[0][0] <= time:
                    return
            if time - back < self.origin - _FAR * self._second:
                raise Unplannable
            back = max(2 * back, self._second / 4)


# Decoding them.

_STAMPED = ("flv", "gif", "ivf", "matroska", "mov", "mpegts", "nut")  # these store when each frame is shown
_UNSTAMPED = ("avi", "h264", "hevc", "m4v", "mpeg", "mpegvideo")  # for these, FFmpeg guesses, and not always right
_INTRA = 1  # FFmpeg's type of a picture that needs no other
_ROUNDING = 0.001  # seconds: Matroska rounds timestamps to this


class ClipSpan(NamedTuple):
    """With `share`, the clip starts that far between the earliest and the latest start that let it fit."""

    start: float
    share: float | None
    frames: int
    fps: float | None

    def times(self, start: float, second: float) -> Iterator[float]:
        assert self.fps is not None
        return (start + number * second / self.fps for number in range(self.frames))


@contextmanager
def _opened(file: SeekableFile, max_pixels: int, **options: str) -> Iterator[tuple[Any, Any]]:
    # FFmpeg counts its own padding, so its limit only stops allocations: `_checked` is the exact one.
    limits = {"max_pixels": str(min(2 * max_pixels + 2**20, 2**31 - 1))}
    container, stream = open_container(file, "video", **limits, **options)
    with container:
        _checked(stream.codec_context, max_pixels)
        # The other decoders mark a frame whose damage they have painted over.
        stream.codec_context.options = limits | (
            {"err_detect": "explode"} if stream.codec_context.name == "hevc" else {}
        )
        yield container, stream


def _checked(picture: Any, max_pixels: int) -> Any:
    if picture.width * picture.height > max_pixels:
        raise ValueError(f"its frames of {picture.width} by {picture.height} are larger than max_pixels={max_pixels}")
    return picture


def _slack(stream: Any) -> float:
    """The seconds by which a frame may be stamped too late and still count as shown."""
    return min(_ROUNDING, 1 / 4 / float(stream.average_rate or 1))


def sought_frames(file: SeekableFile, span: ClipSpan, max_pixels: int) -> Generator[Any | None, None, None]:
    """The clip's frames, as far as the video goes. None takes back those given so far. It may raise Unplannable."""
    mp4 = bool(is_mp4(read_at(file, 0, 8)))
    # FFmpeg decodes the first frames to learn what an MP4 header tells anyway, unless it is allowed no decoder.
    with _opened(file, max_pixels, **({"codec_whitelist": "none"} if mp4 else {})) as (container, stream):
        codec, name = stream.codec_context, container.format.name.partition(",")[0]
        if name not in _STAMPED and (name != "avi" or codec.has_b_frames):
            raise Unplannable
        try:
            planner = PacketPlanner(container, stream, fully_indexed=mp4)
            second = float(1 / stream.time_base)
            earliest = planner.origin + _slack(stream) * second

            def frames(start: float) -> Iterator[Any]:
                runs = planner.runs(span.times(start, second)) if span.fps else planner.runs_from(start, span.frames)
                return (_checked(frame, max_pixels) for run in runs for frame in _decode(codec, run))

            if span.share is None:
                yield from frames(earliest + span.start * second)
                return
            # The header and the mean frame rate nearly always tell where a clip fits, and reading the end is slower.
            length = (span.frames - 1) * second / float(span.fps or stream.average_rate or 25)
            end = planner.origin + stream.duration if mp4 and stream.duration else planner.end()
            found = 0
            for frame in frames(earliest + span.share * max(0, end - earliest - length)):
                found += 1
                yield frame
            if found < span.frames:
                yield None
                latest = planner.end() - length if span.fps else planner.time_of_last(span.frames) + 1
                yield from frames(earliest + span.share * max(0, latest - earliest))
        except require("av", "video", "Decoding a video").FFmpegError as error:
            raise Unplannable from error


def _decode(codec: Any, run: PacketRun) -> Iterator[Any]:
    wanted, skips = Counter(run.wanted), _can_skip(codec)
    due, key = deque(wanted), run.packets[0]
    # With gradual refresh, H.264 marks keyframes that are not whole pictures, and what follows one is not exact.
    unproven = codec.name == "h264" and not key.is_discard
    for packet in (*run.packets, None):
        if skips and packet is not None:
            codec.skip_frame = "DEFAULT" if packet.pts in wanted or packet is key else "NONREF"
        for frame in codec.decode(packet):
            if frame.pts is not None and frame.pts < key.pts:
                continue
            if frame.is_corrupt or (unproven and (frame.pts, frame.pict_type) != (key.pts, _INTRA)):
                raise Unplannable
            unproven = False
            if frame.pts in wanted:
                if not due or frame.pts != due.popleft():
                    raise Unplannable
                yield from itertools.repeat(frame, wanted[frame.pts])
    if due:
        raise Unplannable
    codec.flush_buffers()


def _can_skip(codec: Any) -> bool:
    """Whether no frame depends on those that are marked as not for reference. In HEVC, higher temporal layers do."""
    if codec.name == "hevc":
        header = codec.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return codec.name in ("h264", "mpeg2video")


def counted_frames(file: SeekableFile, span: ClipSpan, max_pixels: int) -> Generator[Any, None, None]:
    """The same frames as `sought_frames`, from decoding all that come before them."""

    def usable(frame: Any | None, end: float) -> Any:
        if frame is None:
            raise ValueError(f"it is damaged at or before {end:.2f} s")
        return _checked(frame, max_pixels)

    start = span.start
    if span.share is not None:
        with _opened(file, max_pixels) as (container, stream):
            ends = [0.0, *(end for _, end in _with_ends(container, stream))]
            latest = ends[-1] - (span.frames - 1) / span.fps if span.fps else ends[max(0, len(ends) - span.frames)]
            start = span.share * max(0, latest - _slack(stream))
    with _opened(file, max_pixels) as (container, stream):
        start += _slack(stream)
        times: Iterable[float] = span.times(start, 1) if span.fps else ()
        shown = itertools.dropwhile(lambda each: each[1] <= start, _with_ends(container, stream))
        if not span.fps:
            yield from (usable(*each) for each in itertools.islice(shown, span.frames))
        frame, end = None, 0.0
        for time in times:
            while end <= time:
                if (following := next(shown, None)) is None:
                    return
                frame, end = following
            yield usable(frame, end)


def _with_ends(container: Any, stream: Any) -> Iterator[tuple[Any | None, float]]:
    """Each frame, and the seconds from the first at which it stops being shown. Damage gives None until a keyframe."""
    stamped = container.format.name not in _UNSTAMPED
    rate = stream.average_rate if container.format.name == "avi" else stream.codec_context.framerate
    length, tick = 1 / float(rate or stream.guessed_rate or 25), float(stream.time_base)
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(container, stream))
    previous, end, damaged = None, 0.0, False
    for packet in itertools.chain(packets, [None]):
        for frame in stream.codec_context.decode(packet):
            if previous is not None:
                if stamped and None not in (frame.pts, previous.pts) and frame.pts > previous.pts:
                    length = (frame.pts - previous.pts) * tick
                elif container.format.name == "mpeg" and previous.duration:  # A film on a DVD repeats fields.
                    length = previous.duration * tick
                yield None if damaged else previous, (end := end + length)
            previous, damaged = frame, frame.is_corrupt or (damaged and not frame.key_frame)
    if previous is None:
        raise ValueError("it has no frame that can be decoded")
    yield None if damaged else previous, end + (previous.duration * tick if stamped and previous.duration else length)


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
