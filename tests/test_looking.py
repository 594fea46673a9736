"""`peek`, `epoch`, `origins` and the progress bar's position."""

import asyncio
import contextlib
import json
import re
from itertools import islice

import pytest

from aioloader import Loader, LoaderError, Origin, files, mix, read, source
from tests.support import AsyncNumbers, Numbers, load

pytestmark = pytest.mark.usefixtures("warm_workers")
PIPELINE = source(Numbers(12)).shuffle().batch(4, collate=list)


@pytest.mark.parametrize("workers", [0, 1])
def test_peek_uses_up_nothing(workers):
    with Loader(PIPELINE) as plain:
        epochs = [list(plain), list(plain)]
    with Loader(PIPELINE, workers=workers) as loader:
        for number, wanted in enumerate(epochs):
            state = loader.state_dict()
            loader.peek().clear()
            assert loader.peek() == wanted[0] and loader.epoch == number and loader.state_dict() == state
            batches = iter(loader)
            for batch in wanted:
                assert loader.peek() == batch == next(batches) and loader.epoch == number
            with pytest.raises(LoaderError, match="none left"):
                loader.peek()
            assert list(batches) == []
        assert loader.stats().batches == 6


def test_peek_follows_a_loaded_state_and_a_chosen_epoch():
    with Loader(PIPELINE) as first, Loader(PIPELINE) as second:
        batches = iter(first)
        second.peek(), next(batches)
        second.load_state_dict(first.state_dict())
        assert second.peek() == next(batches)
        first.set_epoch(7), second.set_epoch(7)
        assert second.epoch == 7 and [second.peek(), *list(second)[1:]] == list(first)


async def test_apeek_keeps_a_queues_item_and_peek_does_not_block_the_loop():
    queue = asyncio.Queue()
    queue.put_nowait(1)
    async with Loader(source(queue)) as loader:
        assert await loader.apeek() == 1
        samples = aiter(loader)
        assert await anext(samples) == 1
        with pytest.raises(LoaderError, match="apeek"):
            loader.peek()
    async with Loader(source(AsyncNumbers(3))) as loader:
        assert loader.peek() == 0 and [each async for each in loader] == [0, 1, 2]


def test_peek_raises_the_error_and_leaves_a_skip_for_the_loop():
    with Loader(source([0, 1]).map(lambda n: 1 // n, errors="skip")) as loader:
        assert loader.peek() == 1 and loader.skipped == []
        assert list(loader) == [1] and len(loader.skipped) == 1
    with Loader(source([0]).map(lambda n: 1 // n)) as loader, pytest.raises(ZeroDivisionError):
        loader.peek()


def test_the_epoch_and_the_device_cannot_be_assigned():
    with Loader(PIPELINE) as loader:
        with pytest.raises(AttributeError, match=r"set_epoch\(3\)"):
            loader.epoch = 3
        with pytest.raises(AttributeError, match="device"):
            loader.device = "cpu"


@pytest.mark.parametrize("live", [False, True])
def test_an_iterator_that_a_new_one_has_replaced_raises(live):
    with Loader(source(iter(range(9)), live=True) if live else source(range(9))) as loader:
        first = iter(loader)
        assert next(first) == 0 and next(second := iter(loader)) == live
        for _ in range(2):
            with pytest.raises(LoaderError, match=r"new iteration .* loader.peek\(\)"):
                next(first)
        assert list(second) == list(range(1 + live, 9))
        iter(loader)
        assert list(second) == []


async def test_a_waiting_loop_hears_that_another_has_begun():
    async with Loader(source(queue := asyncio.Queue())) as loader:
        queue.put_nowait(0)
        await anext(first := aiter(loader))
        waiting = asyncio.ensure_future(anext(first))
        await asyncio.sleep(0)
        second = aiter(loader)
        with pytest.raises(LoaderError, match="new iteration"):
            await waiting
        queue.put_nowait(1)
        assert await anext(second) == 1


@pytest.mark.parametrize("taken", [0, 1, 3, 4])
@pytest.mark.parametrize("make", [lambda: PIPELINE, lambda: source(iter(range(40))).batch(4, collate=list)])
def test_an_iterator_that_is_asked_for_nothing_does_not_use_up_a_loaded_position(make, taken):
    with Loader(make()) as first, Loader(make()) as plain, Loader(make()) as probed:
        list(islice(first, taken))
        plain.load_state_dict(first.state_dict()), probed.load_state_dict(first.state_dict())
        unasked = iter(probed)
        with contextlib.suppress(LoaderError):
            probed.peek()  # It has read ahead by now.
        del unasked
        iter(probed)
        assert probed.epoch == plain.epoch and list(probed) == list(plain) and probed.epoch == plain.epoch


def parse(row):
    if row["n"] % 7 == 3:
        raise ValueError(row)
    return [row["n"]] * (1 + row["n"] % 3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("whole", [False, True])
def test_origins_lead_through_mix_pack_skips_and_lanes_to_the_records(tmp_path, workers, whole):
    for name, base in (("web", 100), ("code", 200)):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"n": {base + n}}}\n' for n in range(30)))
    parts = {name: read(tmp_path / f"{name}.jsonl").map(parse, errors="skip") for name in ("web", "code")}
    rows = mix(parts, until="last").shard(lanes=2).shuffle(window=5).pack(4, whole=whole).batch(3)
    with Loader(rows, workers=workers, on_skip=lambda _: None) as loader:
        for batch in loader:
            found = set()
            for origin in loader.origins():
                assert origin.file == str(tmp_path / f"{origin.source}.jsonl")
                with open(origin.file) as file:
                    found.add((origin.row, json.loads(file.readlines()[origin.index])["n"]))
            assert found == {(at, n) for at, row in enumerate(batch["input_ids"].tolist()) for n in row if n}


@pytest.mark.parametrize("workers", [0, 2])
def test_origins_of_a_dataset_are_its_indices(workers):
    with Loader(source(Numbers(9), name="numbers").shuffle(weights=range(9)).batch(4), workers=workers) as loader:
        with pytest.raises(LoaderError, match="has not delivered"):
            loader.origins()
        for batch in loader:
            assert loader.origins() == [Origin("numbers", None, n, at) for at, n in enumerate(batch.tolist())]


def test_origins_name_listed_files(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    with Loader(files(tmp_path).shuffle().fetch()) as loader:
        assert sorted((data, loader.origins()[0].file) for data in loader) == [
            (name.encode(), str(tmp_path / f"{name}.txt")) for name in "ab"
        ]


def test_the_progress_bar_goes_on_from_a_state_and_estimates_its_total(capsys):
    pipeline = source(range(20)).map(lambda n: 1 // n, errors="skip")
    with Loader(pipeline) as first, Loader(pipeline, progress=True) as second:
        list(islice(first, 5))
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 14
    assert re.search(r"19/~20", capsys.readouterr().err) and len(load(pipeline)) == 19
