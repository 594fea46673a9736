import json
import pathlib
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, get_worker_info

from aioloader import DataLoader, Loader, StateError, rng, source
from aioloader.state.format import State, decode
from tests.support import run_script

EPOCHS = 3


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Drawn:
    def __init__(self, length=10, bad=None):
        self.length, self.bad, self.asked = length, bad, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        if index == self.bad:
            raise ValueError("bad")
        return int(index), int(rng().integers(1 << 30))


class Augmented(Drawn):
    def __getitem__(self, index):
        return super().__getitem__(index), torch.rand(()).item(), random.gauss(), np.random.randn()


class Awaited(Drawn):
    async def __getitem__(self, index):
        return super().__getitem__(index)


def share():
    info = get_worker_info()
    return range(10) if info is None else range(100 * info.id, 100 * info.id + 5 + 7 * info.id)


class Shuffling(IterableDataset):
    def __iter__(self):
        return ((n, int(rng().integers(99)), random.random()) for n in random.sample(share(), len(share())))


class Plain(IterableDataset):
    def __iter__(self):
        return iter(share())


class Counting(IterableDataset):
    def __init__(self):
        self.at = self.passes = self.made = 0

    def __iter__(self):
        for n in share()[self.at :]:
            self.at += 1
            self.made += 1
            yield n, self.passes
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class AsyncCounting(Counting):
    async def __aiter__(self):
        for sample in self:
            yield sample


class Eager:
    def __iter__(self):
        return iter(random.sample(range(10), 10))


class LazyBatches:
    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(), 0
        self.rng.bit_generator.state = np.random.default_rng(random.getrandbits(32)).bit_generator.state

    def __iter__(self):
        self.epoch += 1
        for _ in range(3):
            yield [self.epoch, *self.rng.integers(10, size=2).tolist()]


def loader_of(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, collate_fn=list, **options)


def generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
CASES = {
    "shuffled": lambda: loader_of(Augmented(), shuffle=True),
    "generator": lambda: loader_of(Drawn(), shuffle=True, generator=generator()),
    "replacement": lambda: loader_of(Drawn(), 24, sampler=RandomSampler(range(10), True, 70, generator())),
    "workers": lambda: loader_of(Augmented(), shuffle=True, num_workers=2),
    "persistent": lambda: loader_of(Augmented(), sampler=Eager(), prefetch_factor=1, **PERSISTENT),
    "lazy batches": lambda: loader_of(Drawn(), 1, batch_sampler=LazyBatches(), **PERSISTENT),
    "distributed": lambda: loader_of(Drawn(), 2, sampler=DistributedSampler(range(10), 2, 1)),
    "async": lambda: loader_of(Awaited(bad=3), shuffle=True, errors="skip"),
    "timeout": lambda: loader_of(Drawn(bad=3), shuffle=True, errors="skip", sample_timeout=30),
    "iterable": lambda: loader_of(Shuffling()),
    "iterable in workers": lambda: loader_of(Shuffling(), **PERSISTENT),
    "iterable with a timeout": lambda: loader_of(Plain(), sample_timeout=30),
    "stateful": lambda: loader_of(Counting()),
    "stateful in workers": lambda: loader_of(Counting(), **PERSISTENT),
    "stateful with a timeout": lambda: loader_of(Counting(), 5, sample_timeout=30),
    "stateful and async": lambda: loader_of(AsyncCounting()),
}


def events(loader, first=0):
    """Each batch, and the number of each epoch that ends."""
    for epoch in range(first, EPOCHS):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        yield from loader
        yield epoch


def resumed(make, state, seed=99):
    seed_all(seed)
    loader = make()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def ended(seen):
    return sum(isinstance(event, int) for event in seen)


def some_slow(cases):
    """Each cut starts its workers anew."""
    slow = {"workers", "lazy batches", "iterable in workers", "stateful in workers", "persistent"}
    return [pytest.param(case, marks=[pytest.mark.slow] * (case in slow)) for case in cases]


@pytest.mark.parametrize("case", some_slow(CASES))
def test_every_cut_goes_on_as_the_unbroken_run(case):
    seed_all(0)
    with CASES[case]() as loader:
        whole, states = [], [loader.state_dict()]
        for event in events(loader):
            whole.append(event)
            states.append(loader.state_dict())
    for cut in range(whole.index(1) + 2):
        with resumed(CASES[case], states[cut]) as loader:
            assert list(events(loader, ended(whole[:cut]))) == whole[cut:], cut


@pytest.mark.parametrize("case", some_slow(["shuffled", "persistent", "async", "stateful in workers", "iterable"]))
def test_resuming_after_every_batch_gives_the_unbroken_run(case):
    seed_all(0)
    with CASES[case]() as loader:
        state, whole, seen = loader.state_dict(), list(events(loader)), []
    for step in range(len(whole)):
        with resumed(CASES[case], resumed(CASES[case], state).state_dict(), step + 1) as loader:
            seen.append(next(events(loader, ended(seen))))
            state = loader.state_dict()
    assert seen == whole


@pytest.mark.parametrize("case", ["generator", "workers", "async", "stateful", "stateful and async"])
async def test_async_for_resumes(case):
    loader = CASES[case]()
    batches = aiter(loader)
    await anext(batches)
    state = loader.state_dict()
    rest = [batch async for batch in batches], [batch async for batch in loader]
    loader = resumed(CASES[case], state)
    assert ([batch async for batch in loader], [batch async for batch in loader]) == rest


def test_the_process_is_not_reseeded_and_delivered_samples_are_not_read():
    first = CASES["shuffled"]()
    seen = [sample[0][0] for sample in next(iter(first))]
    second = resumed(CASES["shuffled"], first.state_dict())
    before = torch.get_rng_state(), random.getstate()
    assert len(list(second)) == 2 and sorted(seen + second.dataset.asked) == list(range(10))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_restored_global_generator_is_shared_with_training_again():
    def train(batches):
        return ((batch, torch.rand(()).item()) for batch in batches)

    first = loader_of(Drawn(), shuffle=True)
    steps = train(events(first))
    next(steps)
    state, generator_state = first.state_dict(), torch.get_rng_state()
    rest = list(steps)
    second = resumed(lambda: loader_of(Drawn(), shuffle=True), state)
    torch.set_rng_state(generator_state)
    assert list(train(events(second))) == rest


def test_out_of_order_gives_exactly_the_batches_not_delivered():
    gate = torch.multiprocessing.Event()

    class Held(Drawn):
        def __getitem__(self, index):
            assert index or gate.wait(60)
            return super().__getitem__(index)

    first = loader_of(Held(), 1, num_workers=2, in_order=False)
    batches = iter(first)
    seen = [next(batches), next(batches)]
    state = first.state_dict()
    gate.set()
    second = resumed(lambda: loader_of(Held(), 1, num_workers=1, in_order=False), state)
    assert seen[0][0][0] != 0 and sorted(second) == sorted(batches)


def test_other_workers_do_not_repeat_the_first_augmentations():
    first = loader_of(Augmented(), num_workers=2)
    seen = next(iter(first))
    rest = next(iter(resumed(lambda: loader_of(Augmented(), num_workers=1), first.state_dict())))
    assert [sample[0][0] for sample in rest] == [4, 5, 6, 7] and rest[0][1] != seen[0][1]


def test_an_iterable_with_a_state_is_not_replayed():
    first = CASES["stateful"]()
    next(iter(first))
    second = resumed(CASES["stateful"], first.state_dict())
    assert len(list(second)) == 2 and second.dataset.made == 6


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"sample_timeout": 30}])
def test_replay_does_not_report_skips_again(options):
    class Flawed(IterableDataset):
        def __iter__(self):
            return map(lambda n: n // (n not in (1, 8)), range(12))  # noqa: C417 (a generator ends at an error)

    first = loader_of(Flawed(), errors="skip", **options)
    next(iter(first))
    second = resumed(lambda: loader_of(Flawed(), errors="skip", **options), first.state_dict())
    assert list(second) == [[5, 6, 7, 9], [10, 11]] and [skip.sample for skip in second.skipped] == [8]


def test_the_samplers_epoch_is_restored_and_another_starts_afresh():
    first = CASES["distributed"]()
    first.sampler.set_epoch(5)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    assert list(resumed(CASES["distributed"], state)) == list(batches)
    second = resumed(CASES["distributed"], state)
    second.sampler.set_epoch(6)
    assert [index for batch in second for index, _ in batch] == list(second.sampler)


def test_loading_ends_the_current_iterator():
    loader = loader_of(range(8), 2)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    assert list(batches) == [] and list(loader) == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: loader_of(Drawn(11), 2), "length 10 .* length 11"),
        (lambda: loader_of(Drawn(), 3), "batch_size=2 .* batch_size=3"),
        (lambda: loader_of(Drawn(), 2), "DistributedSampler .*SequentialSampler"),
        (lambda: loader_of(Drawn(), 2, sampler=DistributedSampler(range(10), 3, 1)), "1 of 2 .* 1 of 3"),
        (lambda: loader_of(Drawn(), 2, sampler=DistributedSampler(range(10), 2, 0)), "rank 1 .* rank 0"),
        (lambda: Loader(source(range(10))), "a DataLoader"),
    ],
)
def test_a_state_from_another_loader_says_what_differs(other, words):
    with pytest.raises(StateError, match=words):
        other().load_state_dict(CASES["distributed"]().state_dict())


def test_a_damaged_state_or_another_ranks_is_refused(monkeypatch):
    loader = loader_of(Drawn())
    state = loader.state_dict()
    hollow = State(0, decode(state, 0).stages, 0, 0, False, {}).encode(0)
    for damaged in (hollow, {key: text[:-8] for key, text in state.items()}):
        with pytest.raises(StateError, match="damaged"):
            loader.load_state_dict(damaged)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(StateError, match="rank 0, but this is rank 1"):
        loader.load_state_dict(state)


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    first = loader_of(Drawn(), sampler=list(range(10)))
    next(iter(first))
    with pytest.raises(StateError, match="did not repeat"):
        iter(resumed(lambda: loader_of(Drawn(), sampler=list(range(10))[::-1]), first.state_dict()))


@pytest.mark.slow
def test_a_state_crosses_to_a_new_process(tmp_path):
    first = loader_of(range(10), shuffle=True, num_workers=1)
    batches = iter(first)
    next(batches)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    code = """
        import aioloader, torch
        if __name__ == "__main__":
            loader = aioloader.DataLoader(range(10), 4, shuffle=True, num_workers=1, collate_fn=list)
            loader.load_state_dict(torch.load("state.pt", weights_only=True))
            print([list(loader), list(loader)])
    """
    done = run_script(tmp_path, code)
    assert done.stdout.strip() == str([list(batches), list(first)]), done.stderr


def test_the_golden_state_resumes():
    golden = json.loads((pathlib.Path(__file__).parents[1] / "golden/dataloader_state_v1.json").read_text())
    loader = resumed(lambda: loader_of(range(10), shuffle=True), golden["state"])
    assert [list(loader), list(loader)] == golden["rest"]


@pytest.mark.slow
def test_accelerate_still_prepares_the_loader():
    accelerate = pytest.importorskip("accelerate")
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(range(8), 4))
    assert [batch.tolist() for batch in prepared] == [[0, 1, 2, 3], [4, 5, 6, 7]]
