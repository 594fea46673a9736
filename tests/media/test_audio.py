"""`load_audio`, and `decode(audio=True)`."""

import gzip
import io
import itertools
from fractions import Fraction
from functools import cache, partial

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aioloader import FormatError, Loader, decode, source
from aioloader.media import load_audio, load_video
from aioloader.media.audio import FFmpegSound
from tests.cases import slow_but
from tests.media.recordings import encode_video, ffmpeg_sound, libsndfile_sound, picture, tones
from tests.support import examples

aac = partial(ffmpeg_sound, codec="aac", aac_pns="0")  # The decoder makes up the noise of that tool anew.
# These record their exact length and the encoder's delay.
EXACT = {
    "wav": partial(libsndfile_sound, "WAV"),
    "rf64": partial(libsndfile_sound, "RF64", "FLOAT"),
    "aiff": partial(libsndfile_sound, "AIFF"),
    "flac": partial(libsndfile_sound, "FLAC", "PCM_24"),
    "ogg": partial(libsndfile_sound, "OGG", "VORBIS", 44100),
    "opus": partial(libsndfile_sound, "OGG", "OPUS"),
    "mp3": partial(ffmpeg_sound, "mp3", "libmp3lame"),
    "mp3 of variable rate": partial(libsndfile_sound, "MP3"),
    "mp3 of low rate": partial(ffmpeg_sound, "mp3", "libmp3lame", 16000, b="24k"),
    "m4a": partial(aac, "ipod"),
    "alac": partial(ffmpeg_sound, "ipod", "alac"),
    "webm": partial(ffmpeg_sound, "webm", "libopus", 48000),
    "mov": partial(ffmpeg_sound, "mov", "pcm_s16le"),
    "video": cache(lambda: encode_video([picture(number) for number in range(180)], sound=6)),
}
SOUGHT = EXACT | {
    "mp3 without a header": partial(ffmpeg_sound, "mp3", "libmp3lame", muxer=(("write_xing", "0"),)),
    "aac": partial(aac, "adts"),
    "mka": partial(aac, "matroska"),
    "ts": partial(aac, "mpegts"),
    "ogg from FFmpeg": partial(ffmpeg_sound, "ogg", "vorbis"),
}
KINDS = SOUGHT | {
    "vorbis in webm": partial(ffmpeg_sound, "webm", "vorbis"),
    "8 bits in mka": partial(ffmpeg_sound, "matroska", "pcm_u8"),
    "m4a with a short gap": partial(aac, "ipod", shift=lambda pts: pts + 2048 * (pts > 20000)),
    "m4a that jitters": partial(aac, "ipod", shift=lambda pts: pts + max(pts, 0) // 1024 % 3 * 200),
    "mka with a long gap": partial(aac, "matroska", shift=lambda pts: pts + 20480 * (pts > 20000)),
}
USUAL = ("wav", "ogg", "mp3", "m4a", "mka with a long gap")


def own_rate(data):
    return decode({"wav": data}, audio=True)["wav"]["sampling_rate"]


@pytest.mark.parametrize("kind", slow_but(EXACT, "wav", "ogg", "mp3", "m4a", "video"))
def test_the_whole_is_what_was_recorded(kind):
    data = EXACT[kind]()
    sound, recorded = load_audio(data), torch.from_numpy(tones(6, own_rate(data)))
    assert (sound.dtype, sound.shape, sound.is_contiguous()) == (torch.float32, recorded.shape, True)
    assert (sound - recorded).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("kind", "rate"),
    slow_but(
        [*itertools.product(KINDS, [None, 16000]), *itertools.product(["wav", "mp3"], [2000, 22051, 96000])], *USUAL
    ),
)
def test_a_part_equals_that_slice_of_the_whole(kind, rate):
    data = KINDS[kind]()
    whole, now = load_audio(data, rate), rate or own_rate(data)

    @settings(max_examples=examples(3 if rate else 15))
    @given(st.floats(0, 1), st.integers(1, 9000))
    @example(1, 700)
    @example(0.6, 5000)
    def check(share, count):
        first = int(share * (whole.shape[1] - count))
        part = load_audio(data, rate, start=first / now, seconds=count / now)
        torch.testing.assert_close(part, whole[:, first : first + count], rtol=0, atol=1e-5)

    check()


@pytest.mark.parametrize("kind", slow_but(SOUGHT, "mp3", "m4a", "mka"))
def test_a_late_part_is_not_decoded_from_the_start(kind, monkeypatch):
    monkeypatch.setattr(FFmpegSound, "from_start", None)
    assert load_audio(SOUGHT[kind](), 8000, start=4, seconds=1).shape == (2, 8000)


@pytest.mark.parametrize("kind", slow_but(KINDS, *USUAL))
def test_a_random_part_can_start_at_every_sample_that_lets_it_fit(kind):
    data = KINDS[kind]()
    whole, found = load_audio(data), set()
    count, rate = whole.shape[1] - 1, own_rate(data)
    torch.manual_seed(0)
    for _ in range(5):
        part = load_audio(data, start="random", seconds=count / rate)
        found.add((torch.equal(part, whole[:, :-1]), torch.equal(part, whole[:, 1:])))
    assert found == {(True, False), (False, True)}
    assert load_audio(data, 16000, start="random", seconds=5.99).shape == (2, 95840)


@pytest.mark.parametrize("codec", ["aac", "ac3"])
def test_synthesised_noise_is_that_of_the_whole_only_without_a_seek(codec):
    data = ffmpeg_sound("mp4", codec)
    expected = load_audio(data)[:, 3 * 44100 : 5 * 44100]
    assert (load_audio(data, start=3, seconds=2) - expected).abs().mean() < 1e-3
    assert torch.equal(load_audio(data, start=3, seconds=2, seek=False), expected)


def test_resampling_and_mixing_are_those_of_the_libraries():
    samples, rate = soundfile.read(io.BytesIO(data := EXACT["flac"]()), dtype="float32")
    expected = torch.from_numpy(soxr.resample(samples.mean(1), rate, 16000))[None]
    torch.testing.assert_close(load_audio(data, 16000, True), expected, rtol=0, atol=1e-6)


def test_a_gap_in_the_stream_is_silence():
    sound, plain = load_audio(KINDS["mka with a long gap"]()), load_audio(KINDS["mka"]())
    assert not sound[:, 22000:40000].any() and torch.equal(sound[:, 50000 + 20480 :], plain[:, 50000:])


def test_every_stream_of_a_chained_ogg_file_is_read():
    data = b"".join(ffmpeg_sound("ogg", "libopus", 48000, seconds) for seconds in (1, 2))
    assert load_audio(data).shape[1] == pytest.approx(3 * 48000, abs=1000)


@pytest.mark.parametrize("tail", [b"TAG" + bytes(125), bytes(3000), b"LYRICSBEGIN" + b"la " * 400])
def test_tags_and_padding_may_follow_an_mp3_file(tail):
    data = EXACT["mp3"]()
    assert torch.equal(load_audio(data + tail), load_audio(data))


def note(hertz, rate, layout="stereo", format="mp3", codec="libmp3lame", seconds=2, **muxer):
    """The same sine in every channel."""
    wave = 0.25 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate, dtype=np.float32)
    with av.open(file := io.BytesIO(), "w", format, muxer) as container:
        stream = container.add_stream(codec, rate, layout=layout, options={"aac_pns": "0"})
        frame = av.AudioFrame.from_ndarray(np.tile(wave, (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples.numpy())).argmax() * rate / len(samples)


def id3(content):
    return b"ID3\3\0\0" + bytes(len(content) >> shift & 127 for shift in (21, 14, 7, 0)) + content


def assert_parts_are_slices(data, whole, rate, **options):
    for first in range(0, whole.shape[1] - 4000, whole.shape[1] // 11):
        part = load_audio(data, rate, start=first / rate, seconds=4000 / rate, **options)
        torch.testing.assert_close(part, whole[:, first : first + 4000], rtol=0, atol=1e-5)
    longest = load_audio(data, rate, start="random", seconds=whole.shape[1] / rate, **options)
    assert torch.equal(longest, whole)


BARE = {"write_xing": "0", "id3v2_version": "0"}
APE = b"APETAGEX" + (2000).to_bytes(4, "little") + (40).to_bytes(4, "little") + bytes(16)
TAGS = {
    "ID3v1": b"TAG" + b"title".ljust(125),
    "a cover that looks like frames": id3(note(50, 48000, seconds=0.2, **BARE) + np.random.default_rng(0).bytes(99999)),
    "several": APE + b"an item." + APE + b"LYRICSBEGIN la 000015LYRICS200" + b"TAG" + bytes(125) + id3(b"x") + bytes(9),
}


@pytest.mark.parametrize(
    ("tag", "muxer"),
    [("", {}), ("", {"id3v2_version": "0"}), *itertools.product(TAGS, [{}, BARE])],
    ids=str,
)
def test_joined_mp3_files_give_what_each_gives(tag, muxer):
    parts = [note(hertz, 24000, seconds=seconds, **muxer) for hertz, seconds in ((300, 4), (500, 3), (900, 0.2))]
    data, expected = TAGS.get(tag, b"").join(parts), torch.cat([load_audio(part) for part in parts], 1)
    assert torch.equal(load_audio(data), expected)
    assert torch.equal(decode({"mp3": data}, audio=True)["mp3"]["array"], expected)
    assert_parts_are_slices(data, expected, 24000)


@pytest.mark.parametrize("muxers", [({}, BARE), (BARE, {"id3v2_version": "0"}), (BARE, {})], ids=str)
def test_joined_mp3_files_may_differ_in_having_a_header(muxers):
    data = note(300, 24000, seconds=4, **muxers[0]) + note(900, 24000, seconds=0.2, **muxers[1])
    whole = load_audio(data)
    assert whole.shape[1] / 24000 == pytest.approx(4.3, abs=0.1) and pitch(whole[0, -4000:], 24000) == 900
    assert_parts_are_slices(data, whole, 24000)


def test_joined_mp3_files_must_be_whole_and_have_only_tags_between_them():
    with pytest.raises(FormatError, match="truncated"):
        load_audio(note(300, 24000) + note(900, 24000)[:-2000])
    with pytest.raises(FormatError, match="Invalid data"):
        load_audio(note(300, 24000, **BARE) + b"damage" * 99 + note(900, 24000, **BARE))


def vorbis(hertz, rate, layout="stereo"):
    wave = 0.25 * np.sin(2 * np.pi * hertz * np.arange(2 * rate) / rate)
    soundfile.write(file := io.BytesIO(), np.tile(wave[:, None], 1 if layout == "mono" else 2), rate, format="OGG")
    return file.getvalue()


CHANGING = {
    "ogg": vorbis,
    "mp3": note,
    "bare mp3": partial(note, **BARE),
    "aac": partial(note, format="adts", codec="aac"),
    "ts": partial(note, format="mpegts", codec="ac3"),
}


@pytest.mark.parametrize("rate", [None, 16000])
@pytest.mark.parametrize("kind", slow_but(CHANGING, "mp3"))
def test_a_rate_that_changes_is_resampled(kind, rate):
    data, now = b"".join(CHANGING[kind](*each) for each in ((300, 44100), (900, 48000), (500, 32000))), rate or 44100
    whole = load_audio(data, rate)
    assert whole.shape == (2, pytest.approx(6 * now, abs=0.2 * now))
    assert [pitch(whole[0, n * now : (n + 1) * now], now) for n in (0, 3, 5)] == pytest.approx([300, 900, 500], abs=1)
    assert_parts_are_slices(data, whole, now)
    if rate is None:
        sound = decode({"mp3": data}, audio=True)["mp3"]
        assert sound["sampling_rate"] == 44100 and torch.equal(sound["array"], whole)


@pytest.mark.parametrize("kind", ["bare mp3", "aac"])
def test_a_late_part_counts_the_time_of_another_rate_before_it(kind):
    data = b"".join(CHANGING[kind](300 + n, rate, seconds=3) for n, rate in enumerate((48000, 32000, 48000)))
    assert_parts_are_slices(data, load_audio(data), 48000)


def test_a_low_first_rate_does_not_limit_what_follows():
    whole = load_audio(note(300, 8000) + note(9000, 48000), 48000)
    assert whole.shape == (2, 4 * 48000) and pitch(whole[0, -48000:], 48000) == 9000


@pytest.mark.parametrize(
    ("kind", "first", "second", "channels"),
    slow_but(
        [
            *((kind, *each) for kind in CHANGING for each in (("mono", "stereo", 1), ("stereo", "mono", 2))),
            *((kind, *each) for kind in ("aac", "ts") for each in (("stereo", "5.1", 2), ("5.1", "stereo", 6))),
        ],
        "aac",
    ),
)
def test_channels_that_change_are_mixed_to_those_of_the_start(kind, first, second, channels):
    data = CHANGING[kind](60, 48000, first) + CHANGING[kind](100, 48000, second)
    whole, mono = load_audio(data), load_audio(data, mono=True)
    assert len(whole) == channels and pitch(whole[0, -60000:-12000], 48000) == 100
    assert mono.shape == (1, whole.shape[1]) and mono[0, -60000:-12000].std() == pytest.approx(0.25 / 2**0.5, rel=0.1)
    assert_parts_are_slices(data, whole, 48000)


def clapperboard(format, codec, picture_from, sound_from, skipped_packets=0, **options):
    """The picture turns white, and a tone begins, at second 4 of the file's clock."""
    with av.open(file := io.BytesIO(), "w", format) as container:
        video = container.add_stream("libx264", 25, {"g": "25", "sc_threshold": "0"} | options, width=32, height=32)
        audio = container.add_stream(codec, 48000, layout="mono")
        packets = []
        for number in range(round(25 * picture_from), 150):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 255 if number >= 100 else 0, np.uint8))
            frame.pts, frame.time_base = number, Fraction(1, 25)
            packets += video.encode(frame)
        time = np.arange(round(48000 * sound_from), 6 * 48000) / 48000
        frame = av.AudioFrame.from_ndarray((np.cos(4000 * time) * (time >= 4) / 2)[None].astype("f4"), "fltp", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 48000, round(48000 * sound_from), Fraction(1, 48000)
        packets = (packets + video.encode())[skipped_packets:] + audio.encode(frame) + audio.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def onset(sound, rate=48000):
    return int((sound[0].abs() > 0.2).int().argmax()) / rate


@pytest.mark.parametrize(
    ("format", "codec", "picture_from", "sound_from", "skipped_packets"),
    slow_but(
        [
            *(
                (*kind, *starts, 0)
                for kind in (
                    ("mp4", "aac"),
                    ("matroska", "libopus"),
                    ("matroska", "aac"),
                    ("mpegts", "ac3"),
                    ("flv", "aac"),
                )
                for starts in ((0, 0), (1, 0), (0, 1.3), (1.2, 0.5))
            ),
            ("avi", "pcm_s16le", 0, 0, 0),
            ("mp4", "aac", -0.4, 0, 0),  # An edit list hides the first frames.
            ("mpegts", "aac", 0, 0, 7),  # A recording begins between two keyframes.
        ],
        "mp4",
        "avi",
    ),
)
def test_sound_and_picture_share_one_clock(format, codec, picture_from, sound_from, skipped_packets):
    data = clapperboard(format, codec, picture_from, sound_from, skipped_packets)
    for start in (0, 1, 2.4):
        flash = int(load_video(data, start=start, fps=25)[:, 0, 0, 0].gt(128).int().argmax()) / 25
        assert flash > 0 and onset(load_audio(data, start=start)) == pytest.approx(flash, abs=0.003)
    assert_parts_are_slices(data, load_audio(data, 16000, seek=False), 16000, seek=False)
    assert onset(load_audio(data, sync=False)) == pytest.approx(4 - sound_from, abs=0.025)


@pytest.mark.parametrize(
    "data",
    [
        EXACT["m4a"],
        EXACT["webm"],
        partial(aac, "mp4"),
        partial(aac, "adts"),
        partial(aac, "mpegts"),
        partial(ffmpeg_sound, "ac3", "ac3"),
        partial(ffmpeg_sound, "asf", "wmav2", b="128k"),
        partial(ffmpeg_sound, "caf", "pcm_s16le"),
        partial(ffmpeg_sound, "au", "pcm_s16be"),
    ],
    ids=lambda each: each.args[0],
)
def test_a_struct_is_known_for_a_sound_by_its_content(data):
    expected = load_audio(data())
    for path in (None, "5d41402abc4b", "talk.v2", "talk.mp4"):
        assert torch.equal(decode({"speech": {"bytes": data(), "path": path}})["speech"]["array"], expected)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_a_struct_that_holds_a_video_with_sound_stays(format):
    record = {"clip": {"bytes": encode_video([picture(0)] * 9, format, sound=0.3), "path": "5d41402abc4b"}}
    assert decode(record) == record


@pytest.mark.parametrize("length", [b"\xff\xff\xff\xff", bytes(4)])
def test_a_wav_file_written_to_a_pipe_has_no_length(length):
    data = EXACT["wav"]()
    assert torch.equal(load_audio(data[:4] + length + data[8:40] + length + data[44:]), load_audio(data))


@pytest.mark.parametrize("rate", [None, 16000])
@pytest.mark.parametrize("kind", ["wav", "mp3", "m4a"])
def test_a_part_that_runs_past_the_end_raises_unless_told_otherwise(kind, rate):
    load = partial(load_audio, EXACT[kind](), rate)
    with pytest.raises(FormatError, match=r"only 1 s of the 2 s.*past_end="):
        load(start=5, seconds=2)
    last = load(start=5)
    assert torch.equal(load(start=5, seconds=2, past_end="trim"), last)
    assert torch.equal(load(start=5, seconds=2, past_end="pad"), torch.cat([last, 0 * last], 1))
    assert torch.equal(load(start="random", seconds=7, past_end="trim"), load())
    for start in (6, 6.001, 6.02, 60):
        with pytest.raises(FormatError, match="ends before start=6"):
            load(start=start, seconds=1, past_end="pad")


@pytest.mark.parametrize("kept", [0, 0.0001, 0.5, 0.97])
@pytest.mark.parametrize("kind", [*EXACT, "mka"])
def test_a_truncated_file_is_a_format_error_that_names_it(kind, kept):
    data = KINDS[kind]()
    with pytest.raises(FormatError, match=r"^cut\.bin: "):
        load_audio({"bytes": data[: int(kept * len(data))], "path": "cut.bin"})


@pytest.mark.parametrize(("format", "codec"), [("mpegts", "aac"), ("au", "pcm_s16be")])
def test_a_cut_that_only_the_size_shows_is_a_format_error(format, codec):
    data = ffmpeg_sound(format, codec)
    assert load_audio(data, seconds=1).shape == (2, 44100)
    with pytest.raises(FormatError, match="it is truncated"):
        load_audio(data[:-100], seconds=1)


def test_a_sound_of_no_samples_and_a_silent_video_are_format_errors():
    soundfile.write(file := io.BytesIO(), np.zeros(0), 8000, format="WAV")
    with pytest.raises(FormatError, match="no samples"):
        load_audio(file.getvalue())
    with pytest.raises(FormatError, match="no audio stream"):
        load_audio(encode_video([picture(0)]))


@settings(max_examples=examples(50))
@given(st.sampled_from(["wav", "flac", "ogg", "mp3", "m4a", "webm"]), st.data())
def test_any_damage_gives_a_full_part_or_a_format_error(kind, draw):
    data = bytearray(EXACT[kind]())
    for place in draw.draw(st.lists(st.integers(-2000, 200) | st.integers(0, len(data) - 1))):
        data[place] = draw.draw(st.integers(0, 255))
    torch.manual_seed(0)
    try:
        assert load_audio(data, 8000, True, "random", 0.1).shape == (1, 800)
    except FormatError as error:
        assert isinstance(error.__cause__, ValueError | av.FFmpegError | soundfile.LibsndfileError)


@pytest.mark.parametrize("kind", ["flac", "webm"])
@pytest.mark.parametrize(("limit", "enough"), [("max_seconds", 6), ("max_bytes", 6 * 48000 * 8)])
def test_each_limit_is_on_the_part_and_not_on_the_file(kind, limit, enough):
    load = partial(load_audio, EXACT[kind]())
    assert load(**{limit: enough}).shape == (2, 6 * 48000)
    assert load(start=3, **{limit: enough - 1}).shape == (2, 3 * 48000)
    with pytest.raises(FormatError, match=f"{limit}={enough - 1}"):
        load(**{limit: enough - 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.5}, "rate must be a whole"),
        ({"seconds": 0}, "seconds must be a positive"),
        ({"seconds": 4000}, "more than max_seconds"),
        ({"start": "random"}, "needs seconds="),
    ],
)
def test_a_bad_option_is_not_blamed_on_the_file(options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        load_audio(b"", **options)
    assert not isinstance(caught.value, FormatError)


@pytest.mark.slow
def test_threads_processes_and_workers_give_the_same_parts_and_skip_a_bad_file(warm_workers):
    load = partial(load_audio, rate=8000, start="random", seconds=0.5)

    def epoch(workers=0, **options):
        files = source([EXACT[kind]() for kind in ("wav", "wav", "ogg", "mp3", "m4a")] + [b"junk"])
        parts = files.shard(lanes=2).map(load, errors="skip", **options)
        with Loader(parts.batch(1), seed=1, workers=workers) as loader:
            return [part.numpy().tobytes() for part in loader]

    parts = epoch(concurrency=4)
    assert len(set(parts)) == 5
    assert parts == epoch(on="process", concurrency=1) == epoch(workers=1)


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "ogg", "opus", "mp3", "m4a", "aac"])
def test_decode_leaves_sounds_as_bytes_unless_asked(kind):
    data = KINDS[kind]()
    record = {kind: data, f"clean.{kind}.gz": gzip.compress(data, 0), "hub": {"bytes": data, "path": f"a.{kind}"}}
    assert decode(record)[kind] is data
    for sound in decode(record, audio=True).values():
        assert torch.equal(sound["array"], load_audio(data)) and sound["sampling_rate"] in (44100, 48000)
    with pytest.raises(FormatError, match=f"key 'k', field '{kind}'.*max_bytes=1000"):
        decode({"__key__": "k", kind: data}, audio=True, max_bytes=1000)
