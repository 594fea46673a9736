import bz2
import gzip
import lzma
import random
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FormatError
from aioloader.formats.base import Limits
from aioloader.formats.compression import SUFFIXES, codec_of, inflated

COMPRESS = {
    "gzip": gzip.compress,
    "zstd": lambda data: zstandard.ZstdCompressor(write_checksum=True).compress(data),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
TEXT = b"".join(b"line %d\n" % number for number in range(100))
every_codec = pytest.mark.parametrize("codec", COMPRESS)


def inflate(data, codec, size=1 << 20):
    """The bytes, and the error that followed them."""
    out = []
    try:
        out.extend(inflated((data[at : at + size] for at in range(0, len(data), size)), codec, "file", Limits()))
    except FormatError as error:
        return b"".join(out), error
    return b"".join(out), None


@every_codec
def test_a_codec_is_known_by_its_first_bytes(codec):
    assert codec_of(COMPRESS[codec](TEXT)[:16]) == codec_of(COMPRESS[codec](b"")[:16]) == codec
    assert codec in SUFFIXES.values()
    assert codec_of(b"BZh9,name\n1,2\n") is codec_of(b"") is None


@every_codec
@given(st.lists(st.tuples(st.binary(), st.integers(0, 20)), max_size=3), st.integers(1, 100))
def test_members_and_padding_however_they_are_cut(codec, members, size):
    data = b"".join(COMPRESS[codec](plain * 9) + bytes(padding) for plain, padding in members)
    assert inflate(data, codec, size) == (b"".join(plain * 9 for plain, _ in members), None)


@every_codec
def test_large_data_comes_back(codec):
    plain = random.Random(0).randbytes(300_000) + bytes(1 << 20) + TEXT * 999
    assert inflate(COMPRESS[codec](plain) * 2, codec, 100_001) == (plain * 2, None)


@every_codec
def test_a_cut_at_any_byte_gives_a_prefix_and_an_error(codec):
    data = COMPRESS[codec](TEXT)
    for cut in range(1, len(data)):
        out, error = inflate(data[:cut], codec)
        assert TEXT.startswith(out) and "truncated" in str(error) and error.file == "file"
    assert out == TEXT


@every_codec
def test_no_changed_byte_is_misread(codec):
    data = COMPRESS[codec](TEXT)
    for at in range(len(data)):
        out, error = inflate(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :], codec)
        assert error or out == TEXT


@every_codec
def test_trailing_garbage_is_an_error_after_the_data(codec):
    out, error = inflate(COMPRESS[codec](TEXT) + b"\0\0junk", codec)
    assert out == TEXT and "garbage" in str(error)


def test_gzip_gives_everything_before_the_damage():
    out, error = inflate(gzip.compress(TEXT)[:-1] + b"\x01", "gzip")
    assert out == TEXT and "corrupt" in str(error)


def test_zstd_skips_skippable_frames_and_needs_no_checksum():
    data = b"\x50\x2a\x4d\x18\x03\0\0\0abc" + zstandard.compress(TEXT)
    assert codec_of(data[:16]) == "zstd" and inflate(data, "zstd") == (TEXT, None)


@every_codec
def test_a_bomb_is_refused_in_bounded_memory(codec):
    data, sizes = COMPRESS[codec](bytes(16 << 20)) * 6, []
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="max_ratio="):
            sizes.extend(map(len, inflated([data], codec, "file", Limits(max_ratio=100))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) > 60 << 20 and max(sizes) <= 1 << 18 and peak < 8 << 20


@every_codec
@pytest.mark.parametrize("error", [OSError("gone"), EOFError(), FormatError("theirs")])
def test_the_sources_errors_pass_through(codec, error):
    def pieces():
        yield COMPRESS[codec](TEXT)[:40]
        raise error

    with pytest.raises(type(error)) as caught:
        list(inflated(pieces(), codec, "file", Limits()))
    assert caught.value is error
