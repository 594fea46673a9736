"""Reading any run of a sound's samples: with libsndfile where it seeks exactly, and else with FFmpeg."""

import io
import itertools
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.formats.containers import (
    SeekableFile,
    check_whole,
    is_mp4,
    last_ogg_pages,
    mp3_size,
    open_container,
    packets_of,
    read_at,
)

SOUND_EXTENSIONS = ("wav", "flac", "ogg", "oga", "opus", "mp3", "aiff", "aif", "m4a", "aac")

Samples = NDArray[np.float32]  # (channels, samples)

_FOR_LIBSNDFILE = re.compile(rb"RIFF....WAVE|RF64|fLaC|OggS|FORM....AIF", re.DOTALL).match
_NO_LENGTH = 2**62
_WARM_UP = 0.5  # seconds that a lossy decoder runs before a part, since each frame depends on those before
_LONGEST_JITTER = 0.1  # seconds by which a frame may be late before that counts as a gap
_FIXED_FRAMES = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3", "opus")


class SoundReader(Protocol):
    rate: int
    channels: int

    def length(self) -> int:
        """The number of samples in a channel."""

    def read(self, start: int, stop: int) -> Samples:
        """Shorter where the sound ends."""

    def close(self) -> None: ...


def open_sound(file: SeekableFile, seek: bool = True) -> SoundReader:
    """Without `seek`, FFmpeg decodes from the start. Only then is the noise that AAC and AC-3 make up repeated."""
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
            return FFmpegSound(file, seek)
        if 0 < sound.frames < _NO_LENGTH and sound.seekable() and not sound.subtype.startswith("MPEG"):
            ends = [int.from_bytes(page[6:14], "little", signed=True) for page in pages]
            return LibsndfileSound(sound, ends[1] - ends[0] if sound.subtype == "VORBIS" else 0)
        sound.close()
    return FFmpegSound(file, seek)


def decode_sound(data: bytes, max_bytes: int) -> dict[str, Any]:
    with closing(open_sound(io.BytesIO(data))) as sound:
        most = max_bytes // (4 * sound.channels)
        samples = sound.read(0, most + 1)
        if samples.shape[1] > most:
            raise ValueError(f"its samples take more than max_bytes={max_bytes}")
        return {"array": torch.from_numpy(np.ascontiguousarray(samples)), "sampling_rate": sound.rate}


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


class FFmpegSound:
    """Sample 0 is the first that is decoded. The others are counted from it, with silence for a gap in the stream.

    A seek stands in for that count only where the timestamps agree with it.
    """

    def __init__(self, file: SeekableFile, seek: bool) -> None:
        self._seek = seek
        self._av = require("av", "audio", "Decoding this sound")
        self._file = file
        self._mp4 = bool(is_mp4(read_at(file, 0, 8)))
        self._counted_mp3 = bool(mp3_size(file))
        self._container, self._stream = open_container(file, "audio")
        try:
            self._rest: Iterator[Any] | None = self._decode()
            self._head = list(itertools.islice(self._rest, 3))
            if not self._head:
                raise ValueError("it has no samples")
        except BaseException:
            self.close()
            raise
        self.rate: int = self._head[0].sample_rate
        self.channels: int = self._head[0].layout.nb_channels
        self._tick = float(self._stream.time_base * self.rate)  # in samples
        self._stated: int | None = round(self._stream.duration * self._tick) if self._stream.duration else None

    def close(self) -> None:
        self._container.close()

    def length(self) -> int:
        if self._stated and self._counted_mp3:
            return self._stated
        about = self._stated or (self._container.duration or 0) * self.rate // 1_000_000
        try:
            end = max(at + frame.samples for at, frame in self._after_seek(about - self.rate))
        except _CannotSeek:
            end = max(at + frame.samples for at, frame in self._from_start())
        return self._without_padding(end)

    def read(self, start: int, stop: int) -> Samples:
        further = stop + self._head[-1].samples  # enough to see whether the last frame has begun
        try:
            samples = self._gather(self._after_seek(start) if self._seek else self._from_start(), start, further)
        except _CannotSeek:
            samples = self._gather(self._from_start(), start, further)
        return samples[:, : max(0, min(stop, self._without_padding(start + samples.shape[1])) - start)]

    def _without_padding(self, end: int) -> int:
        """An encoder fills up its last frame, and MP4 records how much of that is sound."""
        stated = self._stated if self._mp4 and self._stated else end
        return stated if 0 < end - stated < self._head[-1].samples else end

    def _gather(self, frames: Iterator[tuple[int, Any]], start: int, stop: int) -> Samples:
        pieces, reached = [np.empty((self.channels, 0), np.float32)], start
        for at, frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise ValueError(f"its sampling rate or its channels change at {at / self.rate:.2f} s")
            if at > reached:
                pieces.append(np.zeros((self.channels, min(at, stop) - reached), np.float32))
            if at < stop and at + frame.samples > start:
                pieces.append(_as_floats(frame)[:, max(0, start - at) : stop - at])
            if (reached := max(reached, at + frame.samples)) >= stop:
                break
        return np.concatenate(pieces, axis=1)

    def _decode(self) -> Iterator[Any]:
        refusal = None
        for packet in packets_of(self._container, self._stream):
            try:
                frames = packet.decode()
            except self._av.InvalidDataError as error:
                if self._container.format.name != "mp3":
                    raise
                refusal = error  # Tags and padding often follow the last frame of an MP3 file.
                continue
            if frames and refusal:
                raise refusal
            yield from frames
        last = self._av.Packet()
        last.time_base = self._stream.time_base
        yield from self._stream.decode(last)

    def _from_start(self) -> Iterator[tuple[int, Any]]:
        """Each frame, with the number of its first sample."""
        if self._rest is None:
            self._container.close()
            self._container, self._stream = open_container(self._file, "audio")
        frames = self._decode() if self._rest is None else itertools.chain(self._head, self._rest)
        self._rest, at = None, 0
        for frame in frames:
            if frame.pts is not None and self._head[0].pts is not None:
                stamped = self._stamped(frame)
                if stamped - at > _LONGEST_JITTER * self.rate:
                    at = self._on_grid(stamped)
            yield at, frame
            at += frame.samples

    def _stamped(self, frame: Any) -> float:
        """The sample that its timestamp says it starts with."""
        anchor = self._head[-1]  # The first frame may be trimmed, and its timestamp is then less reliable.
        return float((frame.pts - anchor.pts) * self._tick + sum(each.samples for each in self._head[:-1]))

    def _on_grid(self, stamped: float) -> int:
        """Matroska's timestamps are in milliseconds, but frames of one size can start only at certain samples."""
        size, first = int(self._head[-1].samples), sum(each.samples for each in self._head[:-1])
        return int(first + round((stamped - first) / size) * size)

    def _after_seek(self, start: int) -> Iterator[tuple[int, Any]]:
        """As `_from_start`, but from a little before `start`."""
        anchor, codec = self._head[-1], self._stream.codec_context.codec.canonical_name
        exact = self._tick <= 1 and codec.startswith("pcm_")
        name = self._container.format.name
        target = start - _WARM_UP * self.rate
        if target < self.rate or anchor.pts is None or name == "ogg" or not (exact or codec in _FIXED_FRAMES):
            raise _CannotSeek
        self._rest, expected = None, None
        try:
            self._container.seek(anchor.pts + int((target - self._stamped(anchor)) / self._tick), stream=self._stream)
            for frame in self._decode():
                if frame.pts is None:
                    raise _CannotSeek
                stamped = self._stamped(frame)
                at = round(stamped) if exact else self._on_grid(stamped)
                if expected is None and (at > start - _WARM_UP * self.rate / 2 or not self._index_agrees(frame, at)):
                    raise _CannotSeek
                if abs(at - stamped) > 1.5 * max(self._tick, 1) or expected not in (None, at):
                    raise _CannotSeek
                yield at, frame
                expected = at + frame.samples
        except self._av.FFmpegError as error:
            raise _CannotSeek from error
        if expected is None:
            raise _CannotSeek

    def _index_agrees(self, frame: Any, at: int) -> bool:
        """MP4 lists every packet, so there the samples before a frame can be counted without decoding them."""
        if not self._mp4 or self._stream.codec_context.name.startswith("pcm_"):
            return True
        anchor, index = self._head[-1], self._stream.index_entries
        first, this = (index.search_timestamp(each.pts, any_frame=True) for each in (anchor, frame))
        return bool((this - first) * anchor.samples == at - self._stamped(anchor))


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
