"""`tokens` over each layout, locally and by ranges."""

import io
import os
import pickle
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FetchError, FormatError, Loader, StateError, mix, tokens
from aioloader.executors import limits
from aioloader.formats.token_files import layout_of
from tests.resume import check_resume
from tests.shards import Files
from tests.support import load, run_script

# By the IndexedDatasetBuilder of megatron-core 0.16.1: the ids from 60,000 to 60,102, as uint16, in three documents.
MEGATRON = Path(__file__).parent.parent / "golden" / "megatron"
IDS = np.arange(60_000, 60_103)


def npy(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def llmc(array, magic=20240520, version=1):
    return struct.pack("<3i", magic, version, len(array)).ljust(1024, b"\0") + array.tobytes()


def megatron(suffix):
    return MEGATRON.with_suffix(suffix).read_bytes()


LAYOUTS = {
    "bare": lambda: {"a.bin": IDS.astype("u2").tobytes()},
    "bare, named .npy": lambda: {"a.npy": IDS.astype("u2").tobytes()},
    "npy": lambda: {"a.npy": npy(IDS.astype("u2"))},
    "npy, named .bin": lambda: {"a.bin": npy(IDS.astype("i4"), (2, 0))},
    "npy, big-endian": lambda: {"a.npy": npy(IDS.astype(">u4"), (3, 0))},
    "npy, in rows": lambda: {"a.npy": npy(IDS[:100].reshape(5, 20))},
    "llm.c": lambda: {"a.bin": llmc(IDS.astype("u2"))},
    "llm.c, wide": lambda: {"a.bin": llmc(IDS.astype("u4"), 20240801, 7)},
    "megatron": lambda: {"a.bin": megatron(".bin"), "a.idx": megatron(".idx")},
}
TOLD = [name for name in LAYOUTS if not name.startswith("bare")]


def write(folder, contents):
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return folder / next(iter(contents))


def as_list(sample):
    return sample["input_ids"].tolist()


def rows(pipeline, **options):
    with Loader(pipeline, **options) as loader:
        return list(map(as_list, loader))


@pytest.fixture
def shards(tmp_path):
    """Rows of 4 whose first tokens are 0, 4, 8... 76, in files of which some have no whole row."""
    for number, (start, count, left) in enumerate([(0, 7, 3), (0, 0, 0), (7, 1, 0), (0, 0, 2), (8, 12, 1)]):
        np.save(tmp_path / f"{number}.npy", np.array([*range(4 * start, 4 * (start + count)), *[999] * left], "u2"))
    return tmp_path


ROWS = np.arange(80).reshape(20, 4).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_whole_rows(layout, tmp_path, server):
    path = write(tmp_path, LAYOUTS[layout]())
    write(tmp_path, {"README.md": b"about these files...", "meta.pkl": bytes(64), "stats.json": b"{}" * 32})
    server.answer = Files(tmp_path)
    for pattern in (path, tmp_path, tmp_path / "*", path.as_uri(), f"{server.url}/{path.name}"):
        pipeline = tokens(pattern, 10, None if layout in TOLD else "uint16")
        assert rows(pipeline) == IDS[:100].reshape(10, 10).tolist()
    assert sorted(rows(pipeline.shuffle())) == IDS[:100].reshape(10, 10).tolist()


def test_rows_are_int64_and_the_users_to_change(shards):
    def blank(sample):
        assert list(sample) == ["input_ids"] and sample["input_ids"].dtype == np.int64
        before, sample["input_ids"][:] = as_list(sample), -1
        return before

    assert load(tokens(shards, 4).map(blank).repeat(2)) == ROWS * 2
    (batch,) = load(tokens(shards, 4).batch(20))
    assert batch["input_ids"].dtype == torch.int64 and as_list(batch) == ROWS


def test_length_shuffle_peek_and_origins(shards):
    with Loader(tokens(shards, 4, name="web").shuffle().batch(1), seed=1) as loader:
        assert len(loader) == 20
        first, seen = as_list(loader.peek())[0], []
        for batch in loader:
            (row,), (origin,) = as_list(batch), loader.origins()
            assert origin.source == "web" and np.load(origin.file)[4 * origin.index] == row[0]
            seen.append(row)
        assert first == seen[0] and sorted(seen) == ROWS != seen != [as_list(batch)[0] for batch in loader]


@pytest.mark.parametrize("lanes", [None, 4])
def test_ranks_share_the_rows(shards, lanes):
    shares = [rows(tokens(shards, 4).shuffle().shard(rank=rank, world_size=2, lanes=lanes), seed=3) for rank in (0, 1)]
    assert len(shares[0]) == 10 and sorted(shares[0] + shares[1]) == ROWS


def test_split_weights_and_mix(shards):
    most, rest = (rows(part.shuffle()) for part in tokens(shards, 4).split([0.75, 0.25]))
    assert len(rest) == 5 and sorted(most + rest) == ROWS
    assert rows(tokens(shards, 4).shuffle(weights=np.arange(20) == 9)) == [ROWS[9]] * 20
    assert sorted(rows(mix([tokens(shards / "0.npy", 4), tokens(shards / "[1-4].npy", 4)], until="last"))) == ROWS


@pytest.mark.parametrize("size", [3, 40, 700])
def test_batches_hold_the_rows_in_their_order_and_share_no_memory(tmp_path, size):
    np.save(tmp_path / "a.npy", np.arange(1000 * 512, dtype=np.uint32))
    shuffled = tokens(tmp_path, 512).shuffle()
    batches = [batch["input_ids"] for batch in load(shuffled.batch(size), seed=1, memory="4MB")]
    assert np.array_equal(torch.cat(batches), [row["input_ids"] for row in load(shuffled, seed=1)])
    assert all(batch.untyped_storage().nbytes() == batch.nbytes for batch in batches)


def test_resume(shards):
    check_resume(lambda _: tokens(shards, 4).shuffle().batch(3).map(as_list))
    check_resume(lambda c: tokens(shards, 4).shuffle().map(as_list, concurrency=c).batch(3, collate=list))
    np.save(path := shards / "ten.npy", np.arange(10))
    with Loader(tokens(path, 4)) as before, pytest.raises(StateError, match="rows of 4 tokens"):
        Loader(tokens(path, 5)).load_state_dict(before.state_dict())


@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_give_the_same_batches_and_are_sent_no_tokens(tmp_path, lanes, warm_workers):
    np.save(tmp_path / "a.npy", np.arange(100_000))
    pipeline = tokens(tmp_path, 500).shuffle().shard(rank=0, world_size=1, lanes=lanes).batch(16)
    assert rows(pipeline, seed=1) == rows(pipeline, seed=1, workers=2)
    assert len(pickle.dumps(pipeline)) < 10_000


def test_more_files_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "descriptor_limit", lambda: 16)
    write(tmp_path, {f"{number:02}.bin": np.array(row, "u1").tobytes() for number, row in enumerate(ROWS)})
    assert sorted(rows(tokens(tmp_path, 2, torch.uint8).shuffle())) == np.reshape(ROWS, (-1, 2)).tolist()


def test_remote_rows_are_read_by_ranges_or_through_the_cache(tmp_path, server):
    (data := tmp_path / "data").mkdir()
    np.save(data / "a.npy", np.arange(1 << 18))
    server.answer = Files(data)
    pipeline = tokens(f"{server.url}/a.npy", 256, storage={"headers": {"X-Key": "k"}})
    assert len(rows(pipeline)) == 1024 and len(server.requests) < 10
    server.requests.clear()
    assert rows(pipeline.shuffle(weights=np.arange(1024) == 1).take(1)) == [list(range(256, 512))]
    assert {(headers["Range"], headers["X-Key"]) for _, headers in server.requests} == {("bytes=2176-4223", "k")}
    server.requests.clear()
    assert sorted(rows(tokens(f"{server.url}/a.npy", 256, cache=tmp_path / "cache").shuffle()))[5][0] == 1280
    assert len(server.requests) < 10
    np.save(data / "a.npy", np.arange(1 << 17))
    with pytest.raises(FetchError, match="changed"):
        rows(pipeline)


@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
def test_a_dtype_is_never_guessed(tmp_path, name):
    path = write(tmp_path, {name: bytes(6)})
    with pytest.raises(FormatError, match=rf"{name}.*cannot be known.*dtype="):
        tokens(path, 1)
    with pytest.raises(FormatError, match="6 bytes are no whole number of uint32"):
        tokens(path, 1, np.uint32)
    for wrong in ("float16", "tokens", int, bool, torch.float32):
        with pytest.raises(ValueError, match="dtype must be an integer type"):
            tokens(path, 1, wrong)


@pytest.mark.parametrize("layout", TOLD)
def test_a_header_must_agree_with_the_dtype_and_the_size(layout, tmp_path):
    data = (path := write(tmp_path, LAYOUTS[layout]())).read_bytes()
    with pytest.raises(FormatError, match="but dtype='int16' was given"):
        tokens(path, 10, "int16")
    for wrong, reason in ((data[:-8], "cut short"), (data[:20], "cut short"), (data + bytes(8), "unaccounted")):
        path.write_bytes(wrong)
        with pytest.raises(FormatError, match=reason) as caught:
            tokens(path, 10)
        assert caught.value.file == str(path)


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        ({"a.npy": npy(np.array([{}]))}, "holds object"),
        ({"a.npy": npy(np.zeros(4))}, "holds float64"),
        ({"a.npy": npy(np.zeros((2, 3), "u2", "F"))}, "Fortran order"),
        ({"a.npy": npy(np.zeros((11, 11), "u1")).replace(b"(11, 11)", b"(-1, -1)")[:129]}, "shape|damaged"),
        ({"a.bin": llmc(IDS.astype("u2"), version=2)}, "unknown version"),
        ({"a.bin": bytes(8), "a.idx": b"TNTIDX\0\0" + bytes(64)}, "no Megatron index"),
        ({"a.bin": bytes(8), "a.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 7, 0, 0)}, "no integer's"),
        ({"a.bin": bytes(8), "a.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 1 << 62, 0)}, "do not fit"),
        ({"a.bin.gz": bytes(8)}, "compressed"),
        ({"a.jsonl": bytes(8)}, r"use read\(\)"),
    ],
)
def test_what_holds_no_tokens_is_refused(tmp_path, contents, reason):
    with pytest.raises(ValueError, match=reason):
        tokens(write(tmp_path, contents), 1, "uint16")


def test_no_file_is_passed_over_and_no_epoch_is_empty(shards):
    with pytest.raises(ValueError, match="has no rows: lower row_length=100"):
        tokens(shards, 100)
    write(shards, {"5.npy.partial": bytes(64)})
    with pytest.raises(ValueError, match=r"whether .*5\.npy\.partial holds tokens.*glob"):
        tokens(shards, 4)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be cut there")
@pytest.mark.parametrize("mapped", [False, True])
def test_a_file_that_shrinks_is_an_error_and_no_crash(tmp_path, mapped):
    with Loader(tokens(path := write(tmp_path, {"a.bin": bytes(1 << 16)}), 512, "uint16")) as loader:
        if mapped:
            assert len(list(loader)) == 64
        os.truncate(path, 100)
        with pytest.raises(FormatError, match=r"a\.bin was cut short"):
            list(loader)
            list(loader)  # The first may have been read ahead.


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be cut there")
def test_a_file_that_shrinks_just_after_it_was_looked_at_is_no_crash(tmp_path):
    write(tmp_path, {"a.bin": bytes(1 << 22)})
    code = """
        import os, aioloader
        loader, fstat = aioloader.Loader(aioloader.tokens("a.bin", 512, "uint16").shuffle(), prefetch=0), os.fstat
        print(len(list(loader)))
        os.fstat = lambda descriptor: (fstat(descriptor), os.truncate("a.bin", 100))[0]
        list(loader)
    """
    done = run_script(tmp_path, code)
    assert (done.returncode, done.stdout) == (1, "4096\n") and "a.bin was cut short" in done.stderr


def test_a_missing_shard_is_an_error(tmp_path):
    write(tmp_path, {"a-00000-of-00002.bin": bytes(64)})
    with pytest.raises(FormatError, match="number 1 is missing"):
        tokens(tmp_path, 4, "uint16")


def test_a_file_that_is_replaced_before_it_is_read_is_an_error(shards):
    pipeline = tokens(shards / "0.npy", 4)
    np.save(shards / "new.npy", np.load(shards / "0.npy") + 1)
    shutil.move(shards / "new.npy", shards / "0.npy")
    with pytest.raises(FetchError, match="changed"):
        load(pipeline)


class InMemory(bytearray):
    name = "fuzzed"

    def size(self):
        return len(self)

    def range(self, start, stop):
        assert 0 <= start <= stop <= len(self)
        return bytes(self[start:stop])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::SyntaxWarning")
@given(
    st.sampled_from(TOLD),
    st.lists(st.tuples(st.integers(0, 127), st.integers(0, 255)), max_size=4),
    st.none() | st.integers(0, 1300),
)
def test_a_damaged_header_is_refused_or_accounts_for_every_byte(layout, changes, cut):
    file, index, *_ = *map(InMemory, LAYOUTS[layout]().values()), None
    damaged = file if index is None else index
    for at, value in changes:
        damaged[at % len(damaged)] = value
    damaged[:] = damaged[:cut]
    try:
        dtype, start, count = layout_of(file, index, None)
    except FormatError:
        return
    assert dtype.kind in "iu" and count >= 0 and start + count * dtype.itemsize == len(file)
