"""`sliding` gives each window once, on any source, rank, lane or worker."""

import asyncio
import json
from itertools import groupby, islice

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import CollateError, Loader, mix, read, source
from tests.resume import check_resume, through_json
from tests.support import examples

FILES = [range(23), range(23, 26), range(26, 70)]


def row(at):
    return {"t": at, "series": at // 17, "x": at / 2, "text": str(at)}


def expected(size, step, keyed, files=FILES):
    series = [list(run) for ids in files for _, run in groupby(ids, lambda at: keyed and at // 17)]
    return [each[at : at + size] for each in series for at in range(0, len(each) - size + 1, step)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    kinds = {"t": pyarrow.int32(), "series": pyarrow.int8(), "x": pyarrow.float32(), "text": pyarrow.string()}
    for number, ids in enumerate(FILES):
        table = pyarrow.Table.from_pylist(list(map(row, ids)), pyarrow.schema(kinds))
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet", row_group_size=5)
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row(at)) + "\n" for at in ids))
    return folder


SOURCES = {
    "parquet": lambda folder: read(folder / "*.parquet"),
    "indexed": lambda folder: read(folder / "*.parquet", indexed=True),
    "mapped": lambda folder: read(folder / "*.jsonl").map(dict),
    "frame": lambda _: source(pandas.DataFrame(map(row, range(70)))),
    "iterable": lambda _: source(lambda epoch: map(row, range(70))),
}


def times(batch):
    return batch["t"].tolist()


def windows_of(pipeline, **options):
    with Loader(pipeline.batch(4), **options) as loader:
        return [window for batch in loader for window in times(batch)]


@settings(max_examples=examples(30))
@given(
    st.sampled_from(list(SOURCES)),
    st.integers(1, 9),
    st.integers(1, 11),
    st.sampled_from([None, "series", lambda sample: sample["series"]]),
    st.sampled_from([1, 2, 5]),
)
def test_each_window_comes_once(folder, name, size, step, key, shares):
    windows = SOURCES[name](folder).sliding(size, step, key)
    wanted = expected(size, step, key is not None, [range(70)] if name in ("frame", "iterable") else FILES)
    assert [window["t"].tolist() for window in Loader(windows)] == windows_of(windows) == wanted
    assert sorted(windows_of(windows.shuffle(window=10).shard(lanes=shares))) == wanted
    ranks = [windows.shard(rank=rank, world_size=shares, even=None) for rank in range(shares)]
    assert sorted(each for rank in ranks for each in windows_of(rank)) == wanted


def test_a_batch_of_columns_is_that_of_its_windows(folder):
    windows = read(folder / "*.parquet").sliding(3).shuffle(window=20).filter(lambda window: window["t"][0] % 4)
    for ours, plain in zip(Loader(windows.batch(7)), Loader(windows.map(dict).batch(7)), strict=True):
        assert (ours["t"].dtype, ours["x"].dtype, plain["x"].dtype) == (torch.int64, torch.float32, torch.float32)
        assert torch.equal(ours["x"], plain["x"]) and times(ours) == times(plain) and ours["text"] == plain["text"]
        ours["x"].zero_()


@pytest.mark.parametrize("name", ["parquet", "mapped", "iterable"])
@pytest.mark.parametrize("shard", [None, {"lanes": 2}, {"rank": 1, "world_size": 2, "even": None}])
def test_it_resumes(folder, name, shard):
    windows = SOURCES[name](folder).sliding(4, 2, "series").shuffle(window=6)
    windows = windows.shard(**shard) if shard else windows
    check_resume(lambda _: windows.batch(3).map(times), epochs=1)


def test_it_resumes_out_of_order_and_past_skips():
    def checked(at):
        return at // (at % 10 != 7)

    def build(concurrency):
        return (
            source(range(40))
            .map(checked, errors="skip")
            .sliding(3, 5)
            .map(lambda each: str(each.tolist()), concurrency=concurrency)
        )

    assert check_resume(build, ordered=False, on_skip=lambda skip: None)


@pytest.mark.parametrize("worlds", [(2, 3), (3, 1), (1, 2)])
def test_the_world_size_may_change(folder, worlds):
    found, state = [], None
    for world, steps in zip((*worlds, 2), (2, 1, None), strict=True):
        states = {}
        for rank in range(world):
            windows = read(folder / "*.parquet").shard(rank=rank, world_size=world, even=None).sliding(3)
            with Loader(windows.shuffle(window=7).batch(4)) as loader:
                if state:
                    loader.load_state_dict(state)
                found += [window for batch in islice(loader, steps) for window in times(batch)]
                states |= through_json(loader)
        state = states
    assert sorted(found) == expected(3, 1, False)


@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_give_the_same_windows_and_origins(folder, lanes, warm_workers):
    windows = read(folder / "*.parquet").shard(lanes=lanes).sliding(3).shuffle(window=30)
    assert windows_of(windows, workers=2) == windows_of(windows)
    with Loader(windows.batch(2), workers=2) as loader:
        for batch in loader:
            found = [(each.row, FILES[int(each.file[-9])][each.index]) for each in loader.origins()]
            assert found == [(at, time) for at, window in enumerate(times(batch)) for time in window]


def test_no_window_spans_two_passes_and_a_plain_source_has_a_length():
    assert [each.tolist() for each in Loader(source(range(3)).repeat(2).sliding(2))] == [[0, 1], [1, 2]] * 2
    assert len(loader := Loader(source(np.arange(20)).sliding(5, 3).batch(4))) == len(list(loader)) == 2


@pytest.mark.parametrize("lanes", [None, 4])
def test_ranks_take_equally_many_steps_over_the_windows_of_an_array(lanes):
    windows = source(np.arange(27)).sliding(3)
    loaders = [Loader(windows.shard(rank=rank, world_size=2, lanes=lanes).batch(3)) for rank in range(2)]
    ranks = [[batch[:, 0].tolist() for batch in loader] for loader in loaders]
    assert len(ranks[0]) == len(ranks[1]) and sorted(at for rank in ranks for batch in rank for at in batch) == [
        *range(25)
    ]


def test_shuffled_episodes_keep_their_steps_in_order():
    episodes = source(range(6)).shuffle().flat_map(lambda number: [(number, at) for at in range(4)])
    found = [(key.tolist(), at.tolist()) for key, at in Loader(episodes.sliding(3, key=0))]
    assert sorted(found) == [([number] * 3, steps) for number in range(6) for steps in ([0, 1, 2], [1, 2, 3])]


async def test_a_queue_goes_on_in_the_next_iteration():
    queue, found = asyncio.Queue(), []
    async with Loader(source(queue).sliding(3)) as loader:
        for at in range(6):
            queue.put_nowait(at)
        for _ in range(4):
            async for window in loader:
                found.append(window.tolist())
                break
    assert found == [[at, at + 1, at + 2] for at in range(4)]


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: rows.shuffle().sliding(2),
        lambda rows: rows.shuffle(window=5).sliding(2),
        lambda rows: rows.split([0.5, 0.5])[0].sliding(2),
        lambda rows: rows.sliding(2).split([0.5, 0.5]),
        lambda rows: mix([rows, rows]).sliding(2),
        lambda rows: mix([rows, rows], [1, 2]).flat_map(list).sliding(2),
        lambda rows: mix({"a": rows, "b": rows}).flat_map(list).sliding(2),
    ],
)
def test_what_parts_neighbours_is_refused(folder, build):
    for rows in (source(range(9)), read(folder / "*.parquet")):
        with pytest.raises(ValueError, match="stored order"):
            build(rows)


def test_a_full_shuffle_of_windows_names_the_remedy_that_works():
    with pytest.raises(ValueError, match=r"puts together\. To shuffle what that has made"):
        source(range(9)).sliding(2).shuffle()


def test_errors_name_the_sample(folder):
    with pytest.raises(Exception, match="no field 'nope'"):
        list(Loader(read(folder / "*.parquet").sliding(2, key="nope")))
    with pytest.raises(CollateError, match="of a window"):
        list(Loader(source([np.ones(2), np.ones(3)]).sliding(2)))


def test_no_window_spans_two_files_whose_records_are_shuffled(folder):
    def steps(record):
        return [next(at for at, ids in enumerate(FILES) if record["t"] in ids)] * 2

    windows = read(folder / "*.parquet").repeat(5).shuffle(window=70).flat_map(steps).sliding(2)
    [batch] = Loader(windows.batch(1000))
    assert len(batch) >= 350 and torch.equal(batch[:, 0], batch[:, 1])


@pytest.mark.parametrize("prefetch", [0, "auto"])
@pytest.mark.parametrize("kind", [list, pandas.DataFrame])
def test_nan_is_one_key(kind, prefetch):
    rows = kind([{"t": at, "series": np.nan if at < 4 else 1.0} for at in range(6)])
    assert windows_of(source(rows).sliding(2, key="series"), prefetch=prefetch) == [[0, 1], [1, 2], [2, 3], [4, 5]]


def test_a_key_that_raises_stop_iteration_is_reported(folder):
    windows = read(folder / "0.parquet").sliding(2, key=lambda row: next(iter([0] * (row["t"] != 7))))
    with pytest.raises(Exception, match="StopIteration"):
        list(Loader(windows))


def test_it_warns_when_no_series_is_long_enough(folder, caplog):
    assert windows_of(read(folder / "*.parquet").sliding(5)) and not caplog.text
    assert windows_of(read(folder / "*.parquet").sliding(2, key="t")) == []
    assert "no window of 70 samples" in caplog.text


def test_other_columns_batch_as_their_windows_do_and_a_null_names_its_window(tmp_path):
    days = pyarrow.array(range(6), pyarrow.int32()).cast(pyarrow.date32())
    table = {"day": days, "n": [0, 1, 2, 3, 4, None], "inner": [{"a": at, "b": None} for at in "uvwxyz"]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    windows = read(tmp_path / "a.parquet").sliding(3)
    assert repr(list(Loader(windows.take(3).batch(2)))) == repr(list(Loader(windows.take(3).map(dict).batch(2))))
    with pytest.raises(CollateError, match=r"\['n'\] is null in sample 2 of the window that begins at record 3 of"):
        list(Loader(windows.batch(2)))
