"""`load_video` against a plain decode of the whole file."""

import io
import itertools
from functools import cache, partial

import av
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import FormatError, Loader, source
from aioloader.media import video
from aioloader.media.video import load_video
from tests.cases import slow_but
from tests.media.recordings import EXACT, encode_video, libsndfile_sound, picture
from tests.support import examples

COUNT = 150
UNEVEN = list(itertools.accumulate([1, 1, 4, 1, 2, 9, 1, 1, 1, 3] * (COUNT // 10)))
B_FRAMES = {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0"}
OPEN = {"x264-params": "keyint=22:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
X265 = "log-level=none:pools=none:frame-threads=1:keyint=22:bframes=3:b-adapt=0"
SOUGHT = {
    "mp4": B_FRAMES,
    "mp4 with sound": B_FRAMES | {"sound": 6},
    "mp4 with open groups": OPEN,
    "mp4 with one keyframe": {},
    "mp4 with a variable rate": B_FRAMES | {"stamps": UNEVEN},
    "mp4 that starts late": B_FRAMES | {"stamps": range(100, 100 + COUNT)},
    "mp4 cut by an edit list": B_FRAMES | {"stamps": range(-7, COUNT - 7)},
    "mp4 in fragments": B_FRAMES | {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc": {"codec": "libx265", "preset": "ultrafast", "x265-params": X265},
    "hevc in layers": {"codec": "libx265", "preset": "ultrafast", "x265-params": X265 + ":temporal-layers=3"},
    "mkv": OPEN | {"format": "matroska"},
    "mkv with a variable rate": B_FRAMES | {"format": "matroska", "stamps": UNEVEN},
    "webm": {"format": "webm", "codec": "libvpx-vp9", "g": "25", "cpu-used": "8"},
    "webm written live": {"format": "webm", "codec": "libvpx", "g": "25", "muxer": {"live": "1"}},
    "ts": OPEN | {"format": "mpegts", "stamps": range(900, 900 + COUNT)},
    "mpeg2": {"format": "mpegts", "codec": "mpeg2video", "bf": "2"},
    "flv": B_FRAMES | {"format": "flv"},
    "avi": {"format": "avi", "codec": "mpeg4"},
}
COUNTED = {
    "avi with B-frames": B_FRAMES | {"format": "avi"},
    "bare h264": B_FRAMES | {"format": "h264"},
    "wmv with a variable rate": {"format": "asf", "codec": "wmv2", "stamps": UNEVEN},
    "mpg": {"format": "mpeg", "codec": "mpeg2video", "bf": "2"},
    "mp4 with gradual refresh": {"x264-params": "keyint=24:intra-refresh=1:bframes=0"},
}
KINDS = SOUGHT | COUNTED
USUAL = ("mp4", "mp4 with open groups", "mp4 cut by an edit list", "mkv with a variable rate", "bare h264")


@cache
def recording(kind="mp4"):
    """The file, all its frames, and when each is shown, in thirtieths of a second."""
    data = encode_video([picture(number) for number in range(COUNT)], **KINDS[kind])
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        frames = [
            frame.to_ndarray(format="gbrp", interpolation=EXACT, threads=1) for frame in container.decode(video=0)
        ]
    stamps = np.array([stamp for stamp in KINDS[kind].get("stamps", range(COUNT)) if stamp >= 0])
    assert len(frames) == len(stamps)
    return data, torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2), stamps - stamps[0]


def numbers(clip, whole):
    """Which frame of the whole each one equals."""
    known = {frame.numpy().tobytes(): number for number, frame in enumerate(whole)}
    return [known.get(frame.numpy().tobytes()) for frame in clip]


def distance(one, other):
    assert one.shape == other.shape
    return float((one.float() - other.float()).abs().mean())


@pytest.fixture
def never_from_the_start(monkeypatch):
    monkeypatch.setattr(video, "counted_frames", None)


@pytest.mark.parametrize("kind", slow_but(KINDS, *USUAL))
def test_a_clip_has_exactly_the_frames_shown_at_its_times(kind, request):
    data, whole, stamps = recording(kind)
    if kind in SOUGHT:
        request.getfixturevalue("never_from_the_start")
    clip = load_video(data)
    assert clip.dtype == torch.uint8 and clip.is_contiguous() and torch.equal(clip, whole)

    @settings(max_examples=examples(20))
    @given(st.integers(0, 2 * stamps[-1]), st.integers(1, 9), st.sampled_from([None, 0.5, 3, 7.5, 30, 60]))
    def check(sixtieths, frames, fps):
        times = sixtieths / 2 + np.arange(frames if fps else 1) * 30 / (fps or 1)
        frames = int((times <= stamps[-1]).sum()) if fps else frames
        shown = (np.searchsorted(stamps, times[:frames], "right") - 1).tolist()
        expected = shown if fps else list(range(len(whole))[shown[0] : shown[0] + frames])
        assert numbers(load_video(data, len(expected), fps, sixtieths / 60), whole) == expected

    check()


@pytest.mark.parametrize("kind", ["mp4 with open groups", "mkv", "ts", "hevc", "mp4 cut by an edit list"])
def test_every_single_frame_can_be_sought(kind, never_from_the_start):
    data, whole, _ = recording(kind)
    found = torch.cat([load_video(data, 1, start=number / 30) for number in range(50)])
    assert numbers(found, whole) == list(range(50))


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_but(KINDS, *USUAL))
def test_a_random_clip_always_fits_and_reaches_both_ends(kind):
    data, whole, stamps = recording(kind)
    torch.manual_seed(0)
    starts = set()
    for _ in range(12):
        found = numbers(load_video(data, len(whole) - 2, start="random"), whole)
        assert found == list(range(found[0], found[0] + len(whole) - 2))
        starts.add(found[0])
        assert None not in numbers(load_video(data, 2, 30 / stamps[-1], "random"), whole)
    assert starts == {0, 1, 2} or ("variable" in kind and starts <= {0, 1, 2} and len(starts) > 1)


def test_only_the_packets_from_the_keyframe_before_each_frame_are_decoded(monkeypatch):
    runs, decode = [], video._decode
    monkeypatch.setattr(video, "_decode", lambda codec, run: runs.append(run) or decode(codec, run))
    load_video(recording()[0], 2, 30 / 96, start=28 / 30)
    assert [len(run.packets) for run in runs] == [2, 2]


@pytest.mark.parametrize("kind", ["mp4", "mkv", "bare h264"])
@pytest.mark.parametrize(("fps", "there"), [(None, [147, 148, 149]), (15, [147, 149])])
def test_a_clip_that_runs_past_the_end_raises_unless_told_otherwise(kind, fps, there):
    data, whole, _ = recording(kind)
    load = partial(load_video, data, 4, fps, 4.9)
    with pytest.raises(FormatError, match=f"only {len(there)} of the 4 frames.*past_end="):
        load()
    assert numbers(load(past_end="trim"), whole) == there
    assert numbers(load(past_end="pad"), whole) == [*there, 149, 149][:4]
    with pytest.raises(FormatError, match="ends before start=5"):
        load_video(data, 4, fps, 5, past_end="pad")
    assert numbers(load_video(data, 200, fps, "random", past_end="trim"), whole)[0] == 0


def test_a_rate_without_a_count_goes_to_the_end():
    data, whole, _ = recording()
    assert numbers(load_video(data, fps=2, start=1), whole) == list(range(30, 150, 15))


def resized(clip, size):
    return torch.nn.functional.interpolate(clip.float(), size, mode="bilinear", antialias=True)


@pytest.mark.parametrize("format", ["yuv420p", "yuv444p", "yuv422p10le", "gray", "rgb24", "yuv411p"])
def test_a_crop_is_that_part_of_the_resized_frame(format):
    codec = {"rgb24": "png", "yuv411p": "rawvideo"}.get(format, "libx264")
    data = encode_video([picture(n, 150, 64) for n in range(3)], "nut", codec, pixel_format=format)
    whole, limit = load_video(data), 5 if format == "yuv411p" else 2.5  # Its colour samples do not divide 150.
    if format != "gray":
        assert distance(whole[0, :, :, -6:], torch.from_numpy(picture(0, 150, 64)).permute(2, 0, 1)[..., -6:]) < 8
    assert distance(load_video(data, size=(30, 50)), resized(whole, (30, 50))) < limit
    assert distance(load_video(data, size=40), resized(whole, (40, 93))) < limit
    assert distance(load_video(data, size=40, crop="center"), resized(whole, (40, 93))[..., 26:66]) < limit
    assert distance(load_video(data, size=31, crop="center", resize=64), whole[..., 16:47, 60:91]) < limit


def test_the_whole_clip_gets_one_random_crop_and_one_flip():
    data = encode_video([picture(0)] * 3, qp="0")
    torch.manual_seed(0)
    clips = [load_video(data, size=32, crop="random", flip=True) for _ in range(8)]
    assert all(clip.shape == (3, 3, 32, 32) and torch.equal(clip[0], clip[2]) for clip in clips)
    assert len({clip.numpy().tobytes() for clip in clips}) == 8
    whole = load_video(data)
    flips = [load_video(data, flip=True) for _ in range(12)]
    assert {(torch.equal(each, whole), torch.equal(each, whole.flip(3))) for each in flips} == {(1, 0), (0, 1)}


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_rotation_tag_turns_the_frames_before_the_crop(turns, mirrored):
    pictures = [picture(number) for number in range(2)]
    data = encode_video(pictures, prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    upright = load_video(encode_video(pictures)).rot90(turns, (2, 3)).flip([3] * mirrored)
    assert torch.equal(load_video(data), upright)
    plain = encode_video(list(upright.permute(0, 2, 3, 1).contiguous().numpy()), qp="0")
    crops = []
    for each in (data, plain):
        torch.manual_seed(3)
        crops.append(load_video(each, size=(20, 30), crop="random", scale=(0.2, 0.3), flip=True))
    assert distance(*crops) < 3


@pytest.mark.parametrize("crop", [{}, {"size": 16, "crop": "center"}])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("tag", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_colours_follow_the_matrix_and_the_range_of_the_file(tag, red, blue, full, crop):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 2 if full else 1

    data = encode_video([np.full((32, 64, 3), (220, 40, 90), np.uint8)], qp="0", prepare=prepare)
    with av.open(io.BytesIO(data)) as container:
        y, u, v = (bytes(plane)[0] for plane in next(container.decode(video=0)).planes)
    y, chroma = (y, 1) if full else ((y - 16) * 255 / 219, 255 / 224)
    r, b = y + 2 * (1 - red) * (v - 128) * chroma, y + 2 * (1 - blue) * (u - 128) * chroma
    expected = (r, (y - red * r - blue * b) / (1 - red - blue), b)
    assert load_video(data, **crop)[0, :, 8, 8].tolist() == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize("crop", [{}, {"size": 16, "crop": "center"}])
def test_a_matrix_that_cannot_be_converted_is_named_and_a_reserved_one_counts_as_none(crop):
    def tagged(number):
        return encode_video([picture(0)], prepare=lambda stream: setattr(stream.codec_context, "colorspace", number))

    for number, name in {8: "YCgCo", 10: "constant luminance", 12: "the primaries", 14: "ICtCp"}.items():
        with pytest.raises(FormatError, match=f"{name}.*convert the video to BT.709"):
            load_video(tagged(number), **crop)
    assert torch.equal(load_video(tagged(3), **crop), load_video(tagged(2), **crop))


def test_frames_that_change_their_size_need_a_size():
    data = b"".join(encode_video([picture(0, side, side)] * 3, "h264") for side in (64, 32))
    with pytest.raises(FormatError, match=r"change their size.*size="):
        load_video(data)
    assert load_video(data, size=16, crop="center").shape == (6, 3, 16, 16)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi", "mp4 in fragments"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.7])
def test_a_truncated_file_is_a_format_error_that_names_it(kind, kept, tmp_path):
    data = recording(kind)[0]
    (path := tmp_path / "cut.bin").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(FormatError, match=r"cut\.bin: ") as caught:
        load_video(path)
    assert caught.value.file == str(path)


@pytest.mark.parametrize(("packet", "muxer"), [(188, {}), (192, {"mpegts_m2ts_mode": "1"})])
def test_a_transport_stream_that_is_cut_inside_a_packet_is_truncated(packet, muxer):
    data = encode_video(list(map(picture, range(COUNT))), "mpegts", muxer=muxer)
    assert len(load_video(data)) == COUNT
    for more in (1, 100, packet - 1):
        with pytest.raises(FormatError, match="it is truncated"):
            load_video(data[: len(data) // packet // 2 * packet + more], 1)


def test_damage_inside_a_frame_is_not_painted_over():
    data = bytearray(recording()[0])
    with av.open(io.BytesIO(data)) as container:
        packet = next(container.demux(video=0))
    data[packet.pos + packet.size - 300 : packet.pos + packet.size] = bytes(300)
    with pytest.raises(FormatError, match="damaged"):
        load_video(data, 1, start=0.2)
    assert numbers(load_video(data, 1, start=1), recording()[1]) == [30]


@settings(max_examples=examples(50))
@given(st.sampled_from(["mp4", "mkv", "ts", "avi"]), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255))))
def test_any_damage_gives_a_full_clip_or_a_format_error(kind, changes):
    data = bytearray(recording(kind)[0])
    for place, value in changes:
        data[int(place * len(data))] = value
    torch.manual_seed(0)
    try:
        assert load_video(data, 3, 5, "random", size=(8, 8)).shape == (3, 3, 8, 8)
    except FormatError as error:
        assert isinstance(error.__cause__, ValueError | av.FFmpegError)


@pytest.mark.parametrize("kind", ["mp4", "bare h264"])
@pytest.mark.parametrize(("limit", "enough"), [("max_pixels", 96 * 64), ("max_frames", 150), ("max_bytes", 2764800)])
def test_each_limit_is_exact(kind, limit, enough):
    assert len(load_video(recording(kind)[0], **{limit: enough})) == COUNT
    with pytest.raises(FormatError, match=f"{limit}={enough - 1}"):
        load_video(recording(kind)[0], **{limit: enough - 1})


def test_a_sound_is_not_a_video():
    with pytest.raises(FormatError, match="no video stream"):
        load_video(libsndfile_sound("WAV"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be at least 1"),
        ({"frames": 11, "max_frames": 10}, "more than max_frames"),
        ({"fps": 0}, "fps must be a positive"),
        ({"start": -1}, "0 or more"),
        ({"start": "middle"}, "or 'random'"),
        ({"start": "random"}, "needs frames="),
        ({"crop": "center"}, "needs size="),
        ({"past_end": "loop"}, "past_end must be"),
    ],
)
def test_a_bad_option_is_not_blamed_on_the_file(options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        load_video(b"", **options)
    assert not isinstance(caught.value, FormatError)


@pytest.mark.parametrize("kind", ["mp4", "hevc", "webm", "bare h264"])
def test_decoding_starts_no_thread(kind, monkeypatch):
    data, counts, convert = recording(kind)[0], [], video.FrameConverter.convert

    def counting(*arguments):
        convert(*arguments)
        counts.append(psutil.Process().num_threads())

    monkeypatch.setattr(video.FrameConverter, "convert", counting)
    before = psutil.Process().num_threads()
    load_video(data, 4, size=32, crop="center")
    assert max(counts) <= before


def test_threads_processes_and_workers_give_the_same_clips_and_skip_a_bad_file(warm_workers):
    load = partial(load_video, frames=2, fps=5, start="random", size=16, crop="random", flip=True)

    def epoch(workers=0, **options):
        clips = source([recording()[0]] * 5 + [b"junk"]).shard(lanes=2).map(load, errors="skip", **options)
        with Loader(clips.batch(1), seed=1, workers=workers) as loader:
            return [clip.numpy().tobytes() for clip in loader]

    clips = epoch(concurrency=4)
    assert len(set(clips)) == 5
    assert clips == epoch(on="process", concurrency=1) == epoch(workers=1)
