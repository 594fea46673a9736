"""`load_audio`, and reading any run of a sound's samples: with libsndfile where it seeks exactly, else with FFmpeg."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader import checks
from aioloader.checks import MissingExtra, require
from aioloader.media.containers import (
    SeekableFile,
    check_whole,
    first_end,
    in_memory,
    is_counted,
    is_mp4,
    last_ogg_pages,
    next_file,
    open_container,
    packets_of,
    part_of,
    read_at,
)
from aioloader.media.opening import MediaInput, open_media
from aioloader.media.parts import PastEnd, Start, check_span, generator, positive, starts_too_late, too_short
from aioloader.sources.read.read import RETRIES, TIMEOUT

SOUND_EXTENSIONS = ("wav", "flac", "ogg", "oga", "opus", "mp3", "aiff", "aif", "m4a", "aac")

T = TypeVar("T")
Samples = NDArray[np.float32]  # (channels, samples)

_FOR_LIBSNDFILE = re.compile(rb"RIFF....WAVE|RF64|fLaC|OggS|FORM....AIF", re.DOTALL).match
_NO_LENGTH = 2**62
_WARM_UP = 0.5  # seconds that a lossy decoder runs before a part, since each frame depends on those before
_LONGEST_JITTER = 0.1  # seconds by which a frame may be late before that counts as a gap
_UNSTAMPED = ("aac", "ac3", "eac3", "mp3")  # FFmpeg makes up their timestamps, wrongly after a change of rate.
_FIXED_FRAMES = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3", "opus")


class SoundReader(Protocol):
    rate: int
    channels: int

    def length(self) -> int:
        """The number of samples in a channel."""

    def read(self, start: int, stop: int) -> Samples:
        """Shorter where the sound ends."""

    def close(self) -> None: ...


def read_sound(
    file: SeekableFile,
    read: Callable[[SoundReader], T],
    *,
    seek: bool = True,
    sync: bool = True,
    rate: int | None = None,
    mono: bool = False,
) -> T:
    """What `read` makes of the sound. `rate` and `mono` apply only to one whose rate or channels change.

    Without `seek`, FFmpeg decodes from the start. Only then is the noise that AAC and AC-3 make up repeated.
    """
    with closing(_open_sound(file, seek, sync)) as sound:
        try:
            return read(sound)
        except _FormatChanges:
            assert isinstance(sound, FFmpegSound)
            return read(ChangingSound(sound, rate or sound.rate, 1 if mono else sound.channels))


def _open_sound(file: SeekableFile, seek: bool, sync: bool) -> SoundReader:
    check_whole(file)
    head = read_at(file, 0, 18)
    pages = last_ogg_pages(file) if head.startswith(b"OggS") else ()
    several_streams = any(page[14:18] != head[14:18] for page in pages)  # libsndfile would read only the first
    if _FOR_LIBSNDFILE(head) and not several_streams:
        soundfile = require("soundfile", "audio", "Decoding a sound")
        file.seek(0)
        try:
            sound = soundfile.SoundFile(file, "r")
        except soundfile.LibsndfileError:
            return FFmpegSound(file, seek, sync)
        if 0 < sound.frames < _NO_LENGTH and sound.seekable() and not sound.subtype.startswith("MPEG"):
            ends = [int.from_bytes(page[6:14], "little", signed=True) for page in pages]
            return LibsndfileSound(sound, ends[1] - ends[0] if sound.subtype == "VORBIS" else 0)
        sound.close()
    return FFmpegSound(file, seek, sync)


def decode_sound(data: bytes, max_bytes: int) -> dict[str, Any]:
    def whole(sound: SoundReader) -> dict[str, Any]:
        most = max_bytes // (4 * sound.channels)
        samples = sound.read(0, most + 1)
        if samples.shape[1] > most:
            raise ValueError(f"its samples take more than max_bytes={max_bytes}")
        return {"array": torch.from_numpy(np.ascontiguousarray(samples)), "sampling_rate": sound.rate}

    return read_sound(in_memory(data), whole)


def is_only_sound(data: bytes) -> bool:
    """Of a container that may also hold a video. A program that leaves its videos alone needs no FFmpeg."""
    with suppress(ValueError, MissingExtra):
        open_container(in_memory(data), "video", codec_whitelist="none")[0].close()
        return False
    with suppress(ValueError, MissingExtra):
        open_container(in_memory(data), "audio")[0].close()
        return True
    return False


class LibsndfileSound:
    """It never seeks into the last `unseekable` samples: in the last page of Vorbis, libsndfile lands too late."""

    def __init__(self, sound: Any, unseekable: int) -> None:
        self._sound = sound
        self._unseekable = unseekable
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels

    def length(self) -> int:
        return int(self._sound.frames)

    def read(self, start: int, stop: int) -> Samples:
        stop = min(stop, self.length())
        if start >= stop:
            return np.empty((self.channels, 0), np.float32)
        warm_up = int(_WARM_UP * self.rate) if self._sound.format == "OGG" else 0
        first = max(0, min(start, self.length() - self._unseekable) - warm_up)
        if first != self._sound.tell():
            self._sound.seek(first)
        samples: Samples = self._sound.read(stop - first, dtype="float32", always_2d=True)
        if len(samples) < stop - first:
            raise ValueError(f"it is truncated or damaged: it ends at sample {first + len(samples):,}")
        return samples[start - first :].T

    def close(self) -> None:
        self._sound.close()


class _CannotSeek(Exception):
    """The timestamps do not tell exactly which sample a frame starts with."""


class _FormatChanges(Exception):
    """A frame's rate or channels are not those of the first."""


class FFmpegSound:
    """Samples are counted from the first that is decoded, with silence for a gap in the stream.

    A seek stands in for that count only where the timestamps agree with it. With `sync`, the sample that is heard with
    a video's first frame is sample 0 to `read` and `length`.
    """

    def __init__(self, file: SeekableFile, seek: bool, sync: bool) -> None:
        self._av = require("av", "audio", "Decoding this sound")
        self._file = file
        self._mp4 = bool(is_mp4(read_at(file, 0, 8)))
        self._seek = seek
        self._counted_mp3 = is_counted(file)
        self._open(0)
        try:
            early, first_picture = self._until_picture() if sync else ([], None)
            self._rest: Iterator[Any] | None = self._decode_all(early)
            self._head = list(itertools.islice(self._rest, 3))
            if not self._head:
                raise ValueError("it has no samples")
        except BaseException:
            self.close()
            raise
        self.rate: int = self._head[0].sample_rate
        self.channels: int = self._head[0].layout.nb_channels
        self.layout: str = self._head[0].layout.name
        self._anchor_offset, self._bit_rate = self._offset, self._stream.codec_context.bit_rate or 0
        self._tick = float(self._stream.time_base * self.rate)  # in samples
        self._stated: int | None = round(self._stream.duration * self._tick) if self._stream.duration else None
        self.lead = 0  # the samples before the first picture, negative if that comes first
        if first_picture is not None and self._head[-1].pts is not None:
            lead = self._stamped(first_picture / self._stream.time_base)
            self.lead = round(lead) if abs(lead) > 1.5 * self._tick else 0  # Less is the rounding of timestamps.

    def close(self) -> None:
        self._container.close()

    def length(self) -> int:
        if self._stated and self._counted_mp3:
            return self._stated
        about = self._stated or (self._container.duration or 0) * self.rate // 1_000_000
        try:
            end = max(at + frame.samples for at, frame in self._unchanged(self._after_seek(about - self.rate)))
        except _CannotSeek:
            end = max(at + frame.samples for at, frame in self._unchanged(self.from_start()))
        return self._without_padding(end) - self.lead

    def read(self, start: int, stop: int) -> Samples:
        start, stop = start + self.lead, stop + self.lead

        def gather(frames: Iterator[tuple[int, Any]]) -> Samples:
            pieces = ((at, _as_floats(each)) for at, each in self._unchanged(frames) if at + each.samples > start)
            # The extra frame is enough to see whether the last has begun.
            return _gather(pieces, self.channels, start, stop + self._head[-1].samples)

        try:
            samples = gather(self._after_seek(start) if self._seek else self.from_start())
        except _CannotSeek:
            samples = gather(self.from_start())
        return samples[:, : max(0, min(stop, self._without_padding(start + samples.shape[1])) - start)]

    def _without_padding(self, end: int) -> int:
        """An encoder fills up its last frame, and MP4 records how much of that is sound."""
        stated = self._stated if self._mp4 and self._stated else end
        return stated if 0 < end - stated < self._head[-1].samples else end

    def _unchanged(self, frames: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        for at, frame in frames:
            if frame.sample_rate != self.rate or frame.layout.nb_channels != self.channels:
                raise _FormatChanges
            yield at, frame

    def _open(self, start: int) -> None:
        """Of joined files, FFmpeg gets one at a time."""
        end = first_end(rest := part_of(self._file, start))
        if start:
            check_whole(rest)
        self._start, self._end = start, end and start + end
        self._container, self._stream = open_container(part_of(self._file, start, self._end), "audio")

    def _until_picture(self) -> tuple[list[Any], Fraction | None]:
        """The packets of sound that are stored before a video's first frame, and that frame's time in seconds."""
        early: list[Any] = []
        picture = self._container.streams.best("video")
        if picture is None or picture.disposition & self._av.stream.Disposition.attached_pic:
            return early, None
        picture.discard, first = self._av.stream.Discard.default, None
        for packet in self._container.demux(self._stream, picture):
            if packet.stream is not picture:
                early += [packet] * bool(packet.size)
            elif packet.is_keyframe:
                # An edit list may hide the frames from the keyframe up to the stream's start.
                # AVI stores no times, and FFmpeg's guess is a frame late.
                own = (packet.dts,) if self._container.format.name == "avi" else (packet.pts, picture.start_time)
                stamps = [each for each in own if each is not None]
                first = max(stamps) * picture.time_base if stamps else None
                break
        picture.discard = self._av.stream.Discard.all
        return early, first

    def _decode_all(self, early: Iterable[Any] = ()) -> Iterator[Any]:
        yield from self._decode(early)
        while self._end and (start := next_file(self._file, self._end)):
            self._container.close()
            self._open(start)
            yield from self._decode()

    def _decode(self, early: Iterable[Any] = ()) -> Iterator[Any]:
        """Up to the end, or to the tags before another MP3 file."""
        refusal, is_mp3 = None, self._container.format.name == "mp3"
        for packet in itertools.chain(early, packets_of(self._container, self._stream)):
            self._offset: int | None = packet.pos
            if is_mp3 and memoryview(packet)[0] != 0xFF and next_file(self._file, end := self._start + packet.pos):
                self._end = end
                break
            try:
                frames = packet.decode()
            except self._av.InvalidDataError as error:
                if not is_mp3:
                    raise
                refusal = error  # Tags and padding often follow the last frame of an MP3 file.
                continue
            if frames and refusal:
                raise refusal
            yield from frames
        last = self._av.Packet()
        last.time_base = self._stream.time_base
        yield from self._stream.decode(last)

    def from_start(self) -> Iterator[tuple[int, Any]]:
        """Each frame, with the time at which it starts, in samples of the first frame's rate."""
        if self._rest is None:
            self._container.close()
            self._open(0)
        frames = self._decode_all() if self._rest is None else itertools.chain(self._head, self._rest)
        self._rest, at = None, 0.0
        has_stamps = self._container.format.name not in _UNSTAMPED and self._head[-1].pts is not None
        for frame in frames:
            if has_stamps and not self._start and frame.pts is not None:
                stamped = self._stamped(frame.pts)
                if stamped - at > _LONGEST_JITTER * self.rate:
                    at = self._on_grid(stamped)
            yield round(at), frame
            at += frame.samples * self.rate / frame.sample_rate

    def _stamped(self, pts: int | Fraction) -> float:
        """The sample that a timestamp stands for."""
        anchor = self._head[-1]  # The first frame may be trimmed, and its timestamp is then less reliable.
        return float((pts - anchor.pts) * self._tick + sum(each.samples for each in self._head[:-1]))

    def _on_grid(self, stamped: float) -> int:
        """Matroska's timestamps are in milliseconds, but frames of one size can start only at certain samples."""
        size, first = int(self._head[-1].samples), sum(each.samples for each in self._head[:-1])
        return int(first + round((stamped - first) / size) * size)

    def _after_seek(self, start: int) -> Iterator[tuple[int, Any]]:
        """As `from_start`, but from a little before `start`."""
        anchor, codec = self._head[-1], self._stream.codec_context.codec.canonical_name
        exact = self._tick <= 1 and codec.startswith("pcm_")
        name = self._container.format.name
        target = start - _WARM_UP * self.rate
        if target < self.rate or anchor.pts is None or name == "ogg" or not (exact or codec in _FIXED_FRAMES):
            raise _CannotSeek
        if self._start or self._end:  # joined files
            raise _CannotSeek
        self._rest, expected = None, None
        try:
            self._container.seek(
                anchor.pts + int((target - self._stamped(anchor.pts)) / self._tick), stream=self._stream
            )
            for frame in self._decode():
                if frame.pts is None:
                    raise _CannotSeek
                stamped = self._stamped(frame.pts)
                at = round(stamped) if exact else self._on_grid(stamped)
                if expected is None and (at > start - _WARM_UP * self.rate / 2 or not self._index_agrees(frame, at)):
                    raise _CannotSeek
                if abs(at - stamped) > 1.5 * max(self._tick, 1) or expected not in (None, at):
                    raise _CannotSeek
                yield at, frame
                expected = at + frame.samples
        except self._av.FFmpegError as error:
            raise _CannotSeek from error
        if expected is None or self._end:
            raise _CannotSeek

    def _index_agrees(self, frame: Any, at: int) -> bool:
        """MP4 lists every packet, so there the samples before a frame can be counted without decoding them.

        In MP3 of one bit rate, a frame's offset counts them, and shows any tags that the seek has passed over.
        """
        if self._container.format.name == "mp3" and not self._counted_mp3:
            size = self._head[-1].samples
            count, step = (at - self._stamped(self._head[-1].pts)) / size, self._bit_rate * size / 8 / self.rate
            passed = (self._offset or 0) - (self._anchor_offset or 0)
            return any(abs(passed - count * each) < 3 for each in (step, math.floor(step)))  # Some never pad a frame.
        if self._container.format.name == "aac":  # The seek may have passed over frames of another rate.
            index = self._stream.index_entries
            offsets = (index[number].pos for number in range(0, index.search_timestamp(frame.pts) + 1, 32))
            return len({read_at(self._file, offset + 2, 1)[0] & 0x3C for offset in offsets}) == 1
        if not self._mp4 or self._stream.codec_context.name.startswith("pcm_"):
            return True
        anchor, index = self._head[-1], self._stream.index_entries
        first, this = (index.search_timestamp(each.pts, any_frame=True) for each in (anchor, frame))
        return bool((this - first) * anchor.samples == at - self._stamped(anchor.pts))


class ChangingSound:
    """A sound whose rate or channels change. Each run of one format is converted by itself, from the start."""

    def __init__(self, sound: FFmpegSound, rate: int, channels: int) -> None:
        self.rate = rate
        self.channels = channels
        self._sound = sound

    def close(self) -> None:
        self._sound.close()

    def length(self) -> int:
        return int(max(at + samples.shape[1] for at, samples in self._pieces()))

    def read(self, start: int, stop: int) -> Samples:
        return _gather(self._pieces(), self.channels, start, stop)

    def _pieces(self) -> Iterator[tuple[int, Samples]]:
        sound, at, gaps, due = self._sound, -math.inf, 0, 0.0

        def run_of(placed: tuple[int, Any]) -> tuple[int, str, int]:
            nonlocal gaps, due
            time, frame = placed
            gaps, due = gaps + (time > due + 1), time + frame.samples * sound.rate / frame.sample_rate
            return frame.sample_rate, frame.layout.name, gaps

        for (rate, *_), run in itertools.groupby(sound.from_start(), run_of):
            time, first = next(run)
            at = max(at, round((time - sound.lead) * self.rate / sound.rate))
            for samples in self._resampled(self._mixed(first, (frame for _, frame in run)), rate):
                yield int(at), samples
                at += samples.shape[1]

    def _mixed(self, first: Any, others: Iterator[Any]) -> Iterator[Samples]:
        frames, channels = itertools.chain([first], others), first.layout.nb_channels
        if channels == self.channels:
            return map(_as_floats, frames)
        if 1 in (channels, self.channels):
            return (_as_floats(frame).mean(0, keepdims=True).repeat(self.channels, 0) for frame in frames)
        mixer = require("av", "audio", "Decoding this sound").AudioResampler("fltp", self._sound.layout)
        return (_as_floats(mixed) for frame in frames for mixed in mixer.resample(frame))

    def _resampled(self, pieces: Iterator[Samples], rate: int) -> Iterator[Samples]:
        if rate == self.rate:
            yield from pieces
            return
        stream = require("soxr", "audio", "Resampling a sound").ResampleStream(rate, self.rate, self.channels)
        for samples in pieces:
            yield stream.resample_chunk(np.ascontiguousarray(samples.T)).T
        yield stream.resample_chunk(np.empty((0, self.channels), np.float32), last=True).T


def _gather(pieces: Iterator[tuple[int, Samples]], channels: int, start: int, stop: int) -> Samples:
    """From pieces with the numbers of their first samples. What lies before one is silence."""
    found, reached = [np.empty((channels, 0), np.float32)], start
    for at, samples in pieces:
        if at > reached:
            found.append(np.zeros((channels, min(at, stop) - reached), np.float32))
        if at < stop and at + samples.shape[1] > start:
            found.append(samples[:, max(0, start - at) : stop - at])
        if (reached := max(reached, at + samples.shape[1])) >= stop:
            break
    return np.concatenate(found, axis=1)


def _as_floats(frame: Any) -> Samples:
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    floats: Samples = values.astype(np.float32, copy=False)
    if values.dtype.kind != "f":
        floats /= 2 ** (8 * values.itemsize - 1)
    if values.dtype.kind == "u":
        floats -= 1
    return floats


_FILTER_REACH = 512  # samples at the lower rate, on each side, beyond which the resampler's filter is below float32


def load_audio(
    data: MediaInput,
    rate: int | None = None,
    mono: bool = False,
    start: Start = 0,
    seconds: float | None = None,
    *,
    past_end: PastEnd = "raise",
    seek: bool = True,
    sync: bool = True,
    max_seconds: float | None = 3600,
    max_bytes: int | str = "2GiB",
    storage: Mapping[str, Any] | None = None,
    timeout: float | None = TIMEOUT,
    retries: int = RETRIES,
) -> torch.Tensor:
    """A sound, or a video's sound track, as float32 (channels, samples). Only the part that is asked for is decoded.

    Args:
        data: Bytes, a path, a URL, or a Hugging Face struct of "bytes" and "path".
        rate: The samples a second to resample to. The default is the file's own.
        mono: Averages the channels into one.
        start, seconds: The part, which has `round(seconds * rate)` samples. `start` is in seconds, or "random".
        past_end: If the sound ends before the part does: "raise" a FormatError, "trim" the part, or "pad" with zeros.
        seek: False decodes AAC and AC-3 from the start, so that the noise they synthesise is that of the whole.
        sync: A video's sound starts with its first frame, as `load_video` does. False starts at its own first sample.
        max_seconds, max_bytes: A longer part, or one whose samples take more memory, is a FormatError.
        storage, timeout, retries: For a URL, as in `read`.
    """
    rate = None if rate is None else checks.whole("rate", rate)
    seconds = None if seconds is None else positive("seconds", seconds)
    check_span(start, past_end, "seconds", seconds)
    longest, max_bytes = checks.seconds("max_seconds", max_seconds), checks.parse_bytes("max_bytes", max_bytes)
    if seconds and longest and seconds > longest:
        raise ValueError(f"seconds={seconds:g} is more than max_seconds={longest:g}")
    share = generator().random() if start == "random" else 0.0

    def part(sound: SoundReader, rate: int) -> Samples:
        most, limit = max_bytes * rate // (4 * sound.channels * max(rate, sound.rate)), f"max_bytes={max_bytes}"
        if longest and round(longest * rate) < most:
            most, limit = round(longest * rate), f"max_seconds={longest:g}"
        oversized = ValueError(f"it is longer than {limit} allows: raise that, or ask for a part with seconds=")
        count = None if seconds is None else max(1, round(seconds * rate))
        if count and count > most:
            raise oversized
        if start == "random":
            first = int(share * (max(0, sound.length() * rate // sound.rate - (count or 0)) + 1))
        else:
            first = round(start * rate)
        samples = _read(sound, rate, mono, first, count or most + 1)
        found = samples.shape[1]
        if found > most:
            raise oversized
        if not found:
            raise starts_too_late(first / rate)
        if count and found < count and past_end != "trim":
            if past_end == "raise":
                raise too_short(f"{found / rate:g} s", f"{count / rate:g} s")
            samples = np.pad(samples, ((0, 0), (0, count - found)))
        return samples

    with open_media(data, "sound", storage, timeout, retries) as file:
        samples = read_sound(
            file, lambda sound: part(sound, rate or sound.rate), seek=seek, sync=sync, rate=rate, mono=mono
        )
    return torch.from_numpy(np.ascontiguousarray(samples))


def _read(sound: SoundReader, rate: int, mono: bool, first: int, count: int) -> Samples:
    """The samples from `first` on, numbered as in the whole sound at `rate`. Fewer than `count` where it ends."""
    if rate == sound.rate:
        return _mixed(sound.read(first, first + count), mono)
    # Resampling starts where a sample of each rate falls on the same instant, so that the part has the whole's phase.
    common, margin = math.gcd(rate, sound.rate), math.ceil(_FILTER_REACH * max(1, rate / sound.rate))
    periods = max(0, first - margin) // (rate // common)
    stop = math.ceil((first + count + margin) * sound.rate / rate)
    samples = _mixed(sound.read(periods * (sound.rate // common), stop), mono)
    resampled: Samples = require("soxr", "audio", "Resampling a sound").resample(samples.T, sound.rate, rate).T
    skipped = first - periods * (rate // common)
    return resampled[:, skipped : skipped + count]


def _mixed(samples: Samples, mono: bool) -> Samples:
    if not mono or len(samples) == 1:
        return samples
    total: Samples = samples[:1].copy()
    for channel in samples[1:]:  # NumPy's mean is many times slower over a short axis of interleaved values.
        total += channel
    total /= len(samples)
    return total
