"""`load_audio`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from aioloader import checks
from aioloader.checks import require
from aioloader.media.opening import MediaInput, open_media
from aioloader.media.parts import PastEnd, Start, check_span, generator, positive, starts_too_late, too_short
from aioloader.media.sounds import Samples, SoundReader, read_sound
from aioloader.sources.read.read import RETRIES, TIMEOUT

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
