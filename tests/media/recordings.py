"""Sounds and videos made by real encoders, and a server that answers ranges."""

import io
import re
from fractions import Fraction
from functools import cache

import av
import numpy as np
import soundfile
from av.video.reformatter import Interpolation

EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def tones(seconds, rate, channels=2):
    """Sweeps with clicks, so that no two parts are alike and an encoder changes its block size."""
    time = np.arange(round(seconds * rate)) / rate
    waves = np.stack([0.3 * np.sin(2 * np.pi * (200 + 90 * n + 40 * time) * time) for n in range(channels)])
    waves[:, :: rate // 3 + 7] += 0.5
    return waves.astype(np.float32)


@cache
def libsndfile_sound(format, subtype=None, rate=48000, seconds=6):
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, 2, subtype, format=format) as sound:
        for piece in np.array_split(tones(seconds, rate).T, 10 * seconds):
            sound.write(piece)
    return file.getvalue()


def add_sound(container, codec, rate, **options):
    stream = container.add_stream(codec, rate, options={"strict": "-2"} | options, layout="stereo")

    def write(seconds, shift=lambda pts: pts):
        frame = av.AudioFrame.from_ndarray(tones(seconds, rate), "fltp", "stereo")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for packet in [*stream.encode(frame), *stream.encode()]:
            packet.pts = packet.dts = shift(packet.pts)
            container.mux(packet)

    return write


@cache
def ffmpeg_sound(format, codec, rate=44100, seconds=6, shift=lambda pts: pts, muxer=(), **options):
    with av.open(file := io.BytesIO(), "w", format, dict(muxer)) as container:
        add_sound(container, codec, rate, **options)(seconds, shift)
    return file.getvalue()


def serve_ranges(server, data):
    """Gives a list that grows by the length of each answer."""
    sent = []

    def answer(request):
        start, stop = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "bytes=0-").groups()
        body = data[int(start) : int(stop or len(data)) + 1]
        sent.append(len(body))
        request.reply(206, body, ETag='"1"', Content_Range=f"bytes {start}-{int(start) + len(body) - 1}/{len(data)}")

    server.answer = answer
    return sent


def picture(number, width=96, height=64):
    """Smooth colours that move, so that every frame differs and is predicted from its neighbours."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + 2 * number) / 9), np.sin((y + number) / 7), np.sin((x + y) / 15 + number / 11)]
    return (128 + 100 * np.stack(waves, -1)).astype(np.uint8)


def encode_video(
    pictures, format="mp4", codec="libx264", *, stamps=None, sound=None, muxer=None, prepare=None, **options
):
    """At 30 frames a second. `stamps` are in thirtieths. `prepare` is given the stream before it is opened."""
    with av.open(file := io.BytesIO(), "w", format, muxer) as container:
        stream = container.add_stream(codec, 30, options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt, stream.thread_count = options.get("pixel_format", "yuv420p"), 1
        if prepare:
            prepare(stream)
        if sound:
            add_sound(container, "aac", 44100, aac_pns="0")(sound)
        for stamp, pixels in zip(stamps or range(len(pictures)), pictures, strict=True):
            frame = pixels if isinstance(pixels, av.VideoFrame) else av.VideoFrame.from_ndarray(pixels, "rgb24")
            colours = {
                "dst_color_range": stream.color_range,
                "dst_colorspace": {1: "itu709", 9: "bt2020"}.get(stream.colorspace),
            }
            frame = frame.reformat(format=stream.pix_fmt, interpolation=EXACT, threads=1, **colours)
            frame.pts, frame.time_base = stamp, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
