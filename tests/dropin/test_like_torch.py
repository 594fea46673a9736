import copy
import importlib.util
import inspect
import json
import os
import random
import sqlite3
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from aioloader import DataLoader
from tests.faulty import Faulty, global_draws
from tests.support import PATIENCE, Numbers, run_script
from tests.systems import WINDOWS, needs_fork
from tests.tensors.test_collate import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory' argument")


def augmented(index):
    info = data.get_worker_info()
    worker = (info.id, info.num_workers, info.seed, info.dataset.mark) if info else ()
    return {
        "index": index,
        "draws": global_draws(),
        "worker": worker,
        "image": np.full((96, 96), index, np.float32),
    }


class Augmented(Numbers):
    mark = 0

    def __getitem__(self, index):
        return augmented(index)


class Listed(Augmented):
    def __getitems__(self, indices):
        return [{**augmented(index), "of": len(indices)} for index in indices]


class Streamed(data.IterableDataset):
    mark = 0

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = data.get_worker_info()
        return map(augmented, range(self.length // (1 + 2 * info.id) if info else self.length))


class Drawing(data.Sampler):
    """It draws from the global generator as it goes, so when it is read matters."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))

    def __len__(self):
        return self.length


def mark_worker(number):
    data.get_worker_info().dataset.mark += 1 + number
    np.random.random()


def stack_images(samples):
    return data.default_collate([sample["image"] for sample in samples]) if isinstance(samples, list) else samples


@st.composite
def arguments(draw):
    kind, length = draw(st.sampled_from([Augmented, Listed, Streamed])), draw(st.integers(1, 14))
    options = {
        "batch_size": draw(st.sampled_from([None, 1, 3, 4])),
        "num_workers": draw(st.integers(0, 3)),
        "collate_fn": draw(st.sampled_from([None, None, stack_images])),
        "worker_init_fn": draw(st.sampled_from([None, mark_worker])),
        "pin_memory": draw(st.booleans()),
    }
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    if options["num_workers"]:
        options |= {
            "prefetch_factor": draw(st.sampled_from([None, 1, 3])),
            "persistent_workers": draw(st.booleans()),
        }
    if kind is not Streamed:
        options |= draw(
            st.sampled_from([
                {},
                {"shuffle": True},
                {"sampler": Drawing(length)},
                {"sampler": data.DistributedSampler(range(length), 2, 1)},
                {"batch_sampler": [[0], list(range(length)), [0, 0]], "batch_size": 1, "drop_last": False},
            ])
        )  # fmt: skip
    return kind, length, options, draw(st.booleans())


def train(loader_class, kind, length, options, own_generator):
    torch.manual_seed(1)
    np.random.seed(2)
    random.seed(3)
    generator = torch.Generator().manual_seed(4) if own_generator else None
    loader, seen = loader_class(kind(length), generator=generator, **options), []
    for epoch in range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        loader.dataset.mark += 100
        # Only workers that end with the epoch can be left early: what torch's others skip depends on timing.
        stop = 2 if epoch == 1 and not options.get("persistent_workers") else None
        seen += [(batch, global_draws()) for batch in islice(loader, stop)]
    return seen


@pytest.mark.parametrize("share", [0.03 if WINDOWS else 0.1, pytest.param(0.6, marks=pytest.mark.slow)])
def test_one_seed_gives_torchs_own_batches_and_leaves_the_same_random_state(share):
    @settings(max_examples=max(3, int(settings.default.max_examples * share)))
    @given(arguments())
    def check(chosen):
        assert_same(train(DataLoader, *chosen), train(data.DataLoader, *chosen))

    check()


@pytest.mark.parametrize("workers", [0, 2])
async def test_async_for_gives_torchs_batches_too(workers):
    def loader(kind):
        torch.manual_seed(0)
        return kind(data.TensorDataset(torch.rand(20, 3)), 4, shuffle=True, num_workers=workers)

    assert_same([batch async for batch in loader(DataLoader)], list(loader(data.DataLoader)))


def test_it_has_torchs_arguments_and_attributes():
    theirs, ours = (inspect.signature(kind).parameters for kind in (data.DataLoader, DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    loader, reference = (kind(range(9), 2, num_workers=1) for kind in (DataLoader, data.DataLoader))
    assert isinstance(loader, data.DataLoader) and len(loader) == len(iter(loader)) == 5
    for name in theirs.keys() - {"shuffle", "sampler", "batch_sampler"}:
        assert getattr(loader, name) == getattr(reference, name)
    assert len(list(copy.deepcopy(loader))) == 5
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(range(3), shuffle=True, sampler=[0])
    with pytest.raises(ValueError, match="sample_timeout"):
        DataLoader(range(3), sample_timeout=-1)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterators_are_independent(workers):
    loader = DataLoader(range(6), 2, num_workers=workers)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == [
        ([n, n + 1],) * 2 for n in (0, 2, 4)
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_goes_on_after_an_error_as_torchs_does(workers):
    batches = iter(DataLoader(Faulty(6, "raise", 2), 2, num_workers=workers))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(Exception, match="bad sample"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[4, 5]]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=needs_fork)])
def test_a_handle_that_is_bound_to_the_calling_thread_works(workers):
    database, threads = sqlite3.connect(":memory:"), threading.active_count()

    class Rows(Numbers):
        def __getitem__(self, index):
            assert workers or threading.active_count() == threads
            return database.execute("select ? * 2", (index,)).fetchone()[0]

    loader = DataLoader(Rows(3), 3, num_workers=workers, multiprocessing_context="fork" if workers else None)
    assert next(iter(loader)).tolist() == [0, 2, 4]
    database.close()


def test_keys_need_not_be_numbers_and_getitems_may_return_a_batch():
    class Columns(Numbers):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    assert [b.tolist() for b in DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a"], num_workers=1)] == [[2, 1]]
    assert [b["x"].tolist() for b in DataLoader(Columns(3), 2, collate_fn=lambda b: b, num_workers=1)] == [
        [0, 1],
        [2],
    ]


def test_persistent_workers_stay_and_start_a_whole_epoch_after_break():
    class Workers(Numbers):
        def __getitem__(self, index):
            return index, os.getpid()

    with DataLoader(Workers(20), 2, num_workers=2, persistent_workers=True) as loader:
        first = list(islice(loader, 2))
        indices, workers = map(torch.cat, zip(*loader, strict=True))
    assert indices.tolist() == list(range(20)) and set(workers.tolist()) == {int(pids[0]) for _, pids in first}


def test_in_order_false_lets_batches_pass_a_slow_one():
    release = torch.multiprocessing.Event()

    class Slow(Numbers):
        def __getitem__(self, index):
            return (index == 0 and release.wait(), index)[1]

    batches = iter(DataLoader(Slow(20), None, num_workers=2, in_order=False))
    early = list(islice(batches, 18))
    release.set()
    assert 0 not in early and sorted(early + list(batches)) == list(range(20))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="lightning is not installed")
def test_lightning_trains_on_two_ranks_with_our_workers_and_disjoint_samples(tmp_path):
    code = """
        import json, multiprocessing, os, pathlib
        import lightning, torch, aioloader
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 32
            def __getitem__(self, index):
                return torch.ones(2), index, multiprocessing.current_process().name

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen, self.makers = torch.nn.Linear(2, 1), [[], []], set()
            def training_step(self, batch):
                self.seen[self.current_epoch] += batch[1].tolist()
                self.makers.update(batch[2])
                return self.layer(batch[0]).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def on_train_end(self):
                loader = self.trainer.train_dataloader
                report = [self.seen, list(self.makers), loader.stats().batches, loader.sample_timeout]
                pathlib.Path(f"{self.global_rank}.json").write_text(json.dumps(report))

        if __name__ == "__main__":
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
            )
            trainer.fit(Model(), aioloader.DataLoader(Data(), 4, shuffle=True, num_workers=1, sample_timeout=20))
    """
    done = run_script(tmp_path, code, timeout=170)
    assert done.returncode == 0, done.stderr
    (seen_0, *rest_0), (seen_1, *rest_1) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert rest_0 == rest_1 == [["aioloader-worker"], 8, 20]
    assert [sorted(a + b) for a, b in zip(seen_0, seen_1, strict=True)] == [list(range(32))] * 2
    assert seen_0[0] != seen_0[1]


def test_leaving_an_epoch_does_not_take_a_shared_lock_away():
    lock = torch.multiprocessing.Lock()

    class Locked(Numbers):
        def __getitem__(self, index):
            with lock:
                time.sleep(0.02)
            return index

    loader = DataLoader(Locked(16), 2, num_workers=2, timeout=3 * PATIENCE)
    for _ in range(3):
        next(iter(loader))
    assert len(list(loader)) == 8


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_gets_the_batch_samplers_own_object_and_the_memory_format_is_kept(workers):
    class Doubled(Numbers):
        def __getitems__(self, indices):
            return (2 * indices).view(-1, 1, 1, 1).expand(-1, 3, 4, 4).contiguous(memory_format=torch.channels_last)

    (batch,) = DataLoader(Doubled(2), batch_sampler=[torch.arange(2)], collate_fn=lambda b: b, num_workers=workers)
    assert batch[:, 0, 0, 0].tolist() == [0, 2] and batch.is_contiguous(memory_format=torch.channels_last)


@needs_fork
def test_a_batch_that_another_loaders_worker_inherited_is_not_overwritten():
    class Holder(Numbers):
        def __getitem__(self, index):
            return self.batch.max()

    first, holder = iter(DataLoader(torch.arange(40.0)[:, None].expand(40, 50_000), num_workers=1)), Holder(1)
    holder.batch = next(first)
    with DataLoader(holder, num_workers=1, persistent_workers=True) as second:
        assert list(second) == [0]
        holder.batch = None
        assert sum(1 for _ in first) == 39
        assert list(second) == [0]
