"""A loop over a pipeline itself."""

import asyncio
import pickle
import threading
from itertools import islice

import anyio
import pytest
import torch

from aioloader import DataLoader, Loader, LoaderError, files, mix, read, rng, source
from tests.support import Numbers


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aioloader")]


def drawn(number):
    return number, rng().random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: source(Numbers(20)).shuffle().map(drawn).batch(3, collate=list),
        lambda: source(lambda epoch: range(epoch, 9)),
        lambda: mix([source(range(5)), source(range(100, 200))], [1, 1]),
    ],
    ids=["shuffled", "by epoch", "a mix that goes on"],
)
def test_loops_over_a_pipeline_are_the_epochs_of_a_loader_and_change_no_loader(make):
    pipeline = make()
    looks = [list(pipeline), list(islice(kept := iter(pipeline), 2)), list(pipeline), list(pipeline)]
    del kept
    assert not our_threads() and looks[0] != looks[2] != looks[3]
    with Loader(pipeline) as loader:
        assert looks == [list(loader), list(islice(loader, 2)), list(loader), list(loader)]


def test_a_pipeline_still_pickles_after_a_look():
    pipeline = source(range(20)).shuffle()
    assert list(pipeline) == list(pickle.loads(pickle.dumps(pipeline)))


def test_no_thread_is_left_however_the_loop_ends():
    pipeline = source(Numbers(10**6)).map(lambda n: 1 // (3 - n))
    first = next(iter(pipeline))  # not in the assertion, which would keep the iterator
    assert first == 0 and not our_threads()
    assert list(ended := iter(pipeline.take(2))) == [0, 0] and not our_threads() and list(ended) == []
    with pytest.raises(ZeroDivisionError) as kept:
        list(pipeline)
    assert kept.tb and not our_threads()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_both_kinds_of_loop_work_inside_an_event_loop_as_in_a_notebook(backend):
    async def doubled(number):
        await anyio.sleep(0)
        return 2 * number

    async def main():
        pipeline = source(range(4)).map(doubled)
        assert [each async for each in pipeline] == list(pipeline) == [0, 2, 4, 6] and not our_threads()
        async for _ in pipeline.repeat():
            break
        assert not our_threads()

    anyio.run(main, backend=backend)


async def test_a_cancelled_loop_cleans_up_and_does_not_pass_for_a_whole_one():
    samples = aiter(source(asyncio.Queue()))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(samples), 0.01)
    assert not our_threads()
    with pytest.raises(LoaderError, match="early"):
        await anext(samples)


async def test_a_look_takes_from_an_iterator_only_what_it_shows_and_only_once():
    async def counting():
        for number in range(3):
            yield number

    pipeline = source(numbers := iter(range(1000))).map(abs).batch(4, collate=list)
    assert next(iter(pipeline)) == [0, 1, 2, 3] and next(numbers) == 4
    with pytest.raises(LoaderError, match=r"Loader\(pipeline\)"):
        iter(pipeline)
    assert [each async for each in source(counting())] == [0, 1, 2]


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __iter__(self):
        return iter(self.pipeline)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (source, "Pipeline already"),
        (lambda pipeline: list(Loader(source(lambda epoch: pipeline))), "Pipeline already"),
        (lambda pipeline: list(Loader(source([0]).flat_map(lambda _: pipeline))), "inside a loader"),
        (lambda pipeline: list(Loader(source(Wrapped(pipeline)))), "inside a loader"),
        (mix, "a list of one or more pipelines"),
        (read, "a pattern is a path"),
        (files, "a pattern is a path"),
        (DataLoader, "aioloader.Loader"),
        (lambda pipeline: list(torch.utils.data.DataLoader(pipeline)), "len"),
        pytest.param(
            lambda pipeline: list(DataLoader(Wrapped(pipeline), num_workers=1)),
            "inside a loader",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pipeline_is_refused_where_its_epochs_or_its_shuffle_would_be_lost(use, message):
    with pytest.raises(TypeError, match=message):
        use(source(["a", "b"]).shuffle())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["fit", "validate", "test", "predict"])
def test_lightning_refuses_a_pipeline_and_allows_a_look(method):
    lightning = pytest.importorskip("lightning")
    pipeline = source(torch.ones(4, 1)).batch(2)

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            assert len(next(iter(pipeline))) == 2

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return None

    def run(data):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        getattr(lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet), method)(Model(), data)

    with Loader(pipeline) as loader:
        run(loader)
    with pytest.raises(ValueError, match=r"Loader\(pipeline\)"):
        run(pipeline)
