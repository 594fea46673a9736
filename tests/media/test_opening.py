"""Where `load_audio` and `load_video` get their bytes."""

import contextlib
from functools import cache, partial

import numpy as np
import pytest
import torch

from aioloader import FetchError, FormatError, Loader, source
from aioloader.media.audio import load_audio
from aioloader.media.video import load_video
from bench.s3 import bucket
from tests.media.recordings import encode_video, libsndfile_sound, picture, serve_ranges


@cache
def large_video(format="mp4"):
    """20 seconds and about 10 MB. An MP4 file's index is at its end."""
    noise = np.random.default_rng(0).integers(0, 256, (600, 96, 96, 3), np.uint8)
    return encode_video(noise, format, preset="ultrafast", qp="0", g="10", sound=20 if format == "mp4" else None)


CLIP = partial(load_video, frames=4, fps=10, start=12)
PART = partial(load_audio, start=12, seconds=1)
LARGE = {
    "mp4": (CLIP, large_video),
    "mkv": (CLIP, partial(large_video, "matroska")),
    "far apart": (partial(load_video, frames=2, fps=0.06), partial(large_video, "matroska")),
    "sound track": (PART, large_video),
    "wav": (PART, partial(libsndfile_sound, "WAV", "FLOAT", seconds=30)),
    "flac": (PART, partial(libsndfile_sound, "FLAC", "PCM_24", 192000, seconds=30)),
}


@pytest.mark.parametrize("load", [load_audio, load_video])
def test_bytes_paths_and_structs_are_alike(load, tmp_path):
    (path := tmp_path / "a: b%d.m3u8").write_bytes(data := encode_video([picture(0)] * 3, sound=0.2))
    structs = [{"bytes": data, "path": None}, {"bytes": None, "path": str(path)}]
    for given in (bytearray(data), memoryview(data), path, str(path), path.with_name("b").as_uri(), *structs):
        path.with_name("b").write_bytes(data)
        assert torch.equal(load(given), load(data))
    with pytest.raises(FetchError, match="missing"):
        load(tmp_path / "missing")
    with pytest.raises(TypeError, match="bytes, a path, a URL"):
        load(3)


@pytest.mark.parametrize("kind", LARGE)
def test_a_url_costs_a_few_ranges_and_not_the_whole_file(kind, server):
    load, make = LARGE[kind]
    sent = serve_ranges(server, data := make())
    assert torch.equal(load(f"{server.url}/a", storage={"headers": {"X-Key": "1"}}), load(data))
    assert len(sent) <= 8 and sum(sent) < len(data) / 3 and server.connections == 1
    assert all(headers["X-Key"] == "1" for _, headers in server.requests)


def test_ranges_grow_while_a_whole_file_is_read(server):
    sent = serve_ranges(server, data := LARGE["wav"][1]())
    assert torch.equal(load_audio(f"{server.url}/a"), load_audio(data))
    assert len(sent) <= 6 and sum(sent) == len(data)


@pytest.mark.parametrize("kind", ["mp4", "wav"])
@pytest.mark.parametrize("sized", [True, False])
def test_a_server_may_ignore_ranges(kind, sized, server):
    load, make = LARGE[kind]

    def without_a_length(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + make())
        request.drop()

    server.answer = (lambda request: request.reply(body=make())) if sized else without_a_length
    assert torch.equal(load(f"{server.url}/a"), load(make()))
    assert len(server.requests) <= 3


@pytest.mark.slow
def test_a_clip_from_a_bucket(s3):
    bucket(s3).put("clips/a.mp4", large_video())
    assert torch.equal(CLIP("s3://data/clips/a.mp4", storage=s3), CLIP(large_video()))


@pytest.mark.parametrize("kind", ["mp4", "mkv", "sound track", "wav"])
def test_a_network_failure_at_any_request_stays_a_fetch_error(kind, server, capfd):
    load, make = LARGE[kind]
    sent = serve_ranges(server, make())
    load(f"{server.url}/all")
    ranges = server.answer
    server.answer = lambda request: request.reply(503) if request.number > int(request.path[1]) else ranges(request)
    for answered in range(len(sent)):
        with pytest.raises(FetchError) as caught:
            load(f"{server.url}/{answered}?token=secret", retries=0)
        assert caught.value.status == 503 and "secret" not in str(caught.value)
    assert not capfd.readouterr().err


def test_a_bad_file_is_named_without_its_query(server):
    server.answer = lambda request: request.reply(body=b"<html>")
    with pytest.raises(FormatError, match=r"/a\.mp4") as caught:
        load_video(f"{server.url}/a.mp4?token=secret")
    assert "secret" not in str(caught.value)


def test_urls_load_in_threads(server):
    serve_ranges(server, large_video())
    with Loader(source(server.urls(6)).map(CLIP, concurrency=3).batch(6)) as loader:
        assert torch.equal(*loader, CLIP(large_video()).expand(6, -1, -1, -1, -1))


@pytest.mark.parametrize("load", [load_audio, load_video])
def test_a_file_cannot_make_the_decoder_open_another(load, server, tmp_path):
    (tmp_path / "a.ts").write_bytes(data := encode_video([picture(0)] * 9, "mpegts", sound=0.3))
    serve_ranges(server, data)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
    for text in (playlist(f"{server.url}/a.ts"), playlist(tmp_path / "a.ts"), "ffconcat version 1.0\nfile a.ts\n"):
        (path := tmp_path / "list.m3u8").write_text(text)
        with contextlib.chdir(tmp_path), pytest.raises(FormatError, match="not in a known"):
            load(path)
    with pytest.raises(FormatError, match="to fetch it, pass its 'path'"):
        load({"bytes": None, "path": f"{server.url}/a.ts"})
    assert not server.connections
