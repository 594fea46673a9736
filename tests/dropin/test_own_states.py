"""Samplers, datasets and iterators with a state of their own, beside torchdata's `StatefulDataLoader`."""

import copy
import json
import os
import pathlib
import random
import warnings

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as torchdata_samplers

from aioloader import CollateError, DataLoader, StateError
from aioloader.state.format import State, decode

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
GOLDEN = pathlib.Path(__file__).parents[1] / "golden"


class Stateful:
    """All its attributes are its state."""

    def state_dict(self):
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state))


class Striding(Stateful):
    """A sampler whose stride grows with each epoch."""

    def __init__(self):
        self.stride, self.given = 1, 0

    def __iter__(self):
        while self.given < 7:
            self.given += 1
            yield self.given * self.stride % 7
        self.stride, self.given = self.stride + 1, 0


class Batches(Striding):
    def __iter__(self):
        return ([index] for index in super().__iter__())


class Deck(Stateful):
    """An iterator whose order no seed repeats."""

    def __init__(self):
        self.left = random.SystemRandom().sample(range(7), 7)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Dealer(IterableDataset):
    def __iter__(self):
        return Deck()


class Visits(Stateful):
    """An indexed dataset that counts its calls."""

    def __init__(self):
        self.calls = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls


class OwnIterator(Stateful, IterableDataset):
    def __init__(self):
        self.given = 0

    def __iter__(self):
        self.given = 0
        return self

    def __next__(self):
        self.given += 1
        if self.given > 7:
            raise StopIteration
        return self.given


class Onward(OwnIterator):
    def __iter__(self):
        return self


CASES = {
    "sampler": lambda: {"dataset": range(7), "batch_size": 2, "sampler": Striding()},
    "unbatched sampler": lambda: {"dataset": range(7), "batch_size": None, "sampler": Striding()},
    "batch sampler": lambda: {"dataset": range(7), "batch_sampler": Batches()},
    "indexed dataset": lambda: {"dataset": Visits(), "batch_size": 2},
    "own iterator": lambda: {"dataset": OwnIterator(), "batch_size": 2},
}


def same(samples):
    return samples


def make(case, kind=DataLoader, **options):
    return kind(**CASES[case](), collate_fn=same, **options)


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)) if isinstance(loader, DataLoader) else state)
    return loader


@pytest.mark.parametrize(
    ("case", "workers"),
    [
        *((case, 0) for case in CASES),
        *(pytest.param(case, 2, marks=[pytest.mark.slow] * (case != "indexed dataset")) for case in CASES),
    ],
)
def test_the_second_epoch_resumes_as_with_torchdata(case, workers):
    def rest(kind):
        first = make(case, kind, num_workers=workers)
        list(first)
        batches = iter(first)
        next(batches)
        state, unbroken = first.state_dict(), [list(batches), list(first)]
        second = resumed(make(case, kind, num_workers=workers), state)
        assert [list(second), list(second)] == unbroken
        return unbroken

    assert rest(DataLoader) == rest(StatefulDataLoader)


def events(loader, epochs):
    for _ in range(epochs):
        yield from loader
        yield "end"


def check_every_cut(new_loader):
    with new_loader() as loader:
        states, whole = [loader.state_dict()], []
        for event in events(loader, 3):
            whole.append(event)
            states.append(loader.state_dict())
    for cut in range(2 * whole.index("end") + 3):
        with resumed(new_loader(), states[cut]) as loader:
            assert list(events(loader, 3 - whole[:cut].count("end"))) == whole[cut:], cut


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in CASES),
        *(
            pytest.param(case, options, marks=[pytest.mark.slow] * (case != "own iterator" or "num_workers" in options))
            for case in CASES
            for options in (
                {"sample_timeout": 30},
                {"snapshot_every_n_steps": 3},
                {"num_workers": 2, "persistent_workers": True},
            )
        ),
    ],
    ids=str,
)
def test_every_cut_goes_on_as_the_unbroken_run(case, options):
    check_every_cut(lambda: make(case, **options))


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: torchdata_samplers.StatefulDistributedSampler(range(9), 2, 1),
        lambda: torchdata_samplers.RandomSampler(range(9)),
    ],
    ids=["distributed", "random"],
)
@pytest.mark.parametrize("batching", [BatchSampler, torchdata_samplers.BatchSampler])
def test_torchdatas_samplers_resume_at_every_cut(sampler, batching):
    check_every_cut(lambda: DataLoader(range(9), batch_sampler=batching(sampler(), 2, False), collate_fn=list))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": range(7), "sampler": Dealer(), "batch_size": 2},
        {"dataset": range(7), "sampler": Dealer(), "batch_size": None},
        {"dataset": Dealer(), "batch_size": 2},
    ],
    ids=["sampler", "unbatched sampler", "dataset"],
)
def test_an_iterator_that_cannot_be_replayed_goes_on_from_its_state(arguments, workers):
    first, second, third = (DataLoader(**arguments, num_workers=workers, collate_fn=same) for _ in range(3))
    batches = iter(first)
    next(batches)
    again = iter(resumed(second, first.state_dict()))
    assert next(again) == next(batches)
    assert list(resumed(third, second.state_dict())) == list(again) == list(batches)


def test_a_sampler_that_repeats_its_delivered_batches_by_chance_keeps_its_read_ahead():
    def loader(order):
        class Stacked:
            def __iter__(self):
                deck = Deck()
                deck.left = order[::-1]
                return deck

        return DataLoader(range(3), None, sampler=Stacked(), num_workers=1)

    first = loader([0, 1, 2])
    next(iter(first))
    assert list(resumed(loader([0, 2, 1]), first.state_dict())) == [1, 2]


def test_a_sampler_whose_state_has_no_position_must_repeat_its_order():
    def loader(order):
        class Ordered(Stateful):
            def __iter__(self):
                yield from order

        return DataLoader(range(3), None, sampler=Ordered())

    first = loader([0, 1, 2])
    next(iter(first))
    assert list(resumed(loader([0, 1, 2]), first.state_dict())) == [1, 2]
    with pytest.raises(StateError, match="did not repeat"):
        iter(resumed(loader([2, 1, 0]), first.state_dict()))


def test_an_iterator_that_shuffles_as_it_is_made_keeps_its_order_in_a_worker():
    class Position(Stateful):
        given = 0

    class Shuffled(IterableDataset):
        def __iter__(self):
            order = random.sample(range(20), 20)

            class Reading(Position):
                def __next__(self):
                    self.given += 1
                    return next(iter(order[self.given - 1 :])), random.random()

            return Reading()

    first, second = (DataLoader(Shuffled(), 4, num_workers=1, collate_fn=list) for _ in range(2))
    batches = iter(first)
    next(batches)
    assert list(resumed(second, first.state_dict())) == list(batches)


def test_what_the_training_loop_gave_a_sampler_is_restored():
    first = make("sampler")
    batches = iter(first)
    next(batches)
    first.sampler.stride = 3
    assert list(resumed(make("sampler"), first.state_dict())) == list(batches) == [[2, 5], [1, 4], [0]]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("started", [False, True])
def test_a_state_from_before_the_first_batch_takes_the_dataset_back(kind, started):
    loader = kind(Onward(), batch_size=None)
    batches = iter(loader) if started else None
    state = loader.state_dict()
    next(batches if started else iter(loader))
    assert list(resumed(loader, state)) == list(range(1, 8))


def test_a_replacement_worker_goes_on_from_the_datasets_state():
    class Fatal(Visits):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 3 else os._exit(1)

    assert [calls for _, calls in DataLoader(Fatal(), None, num_workers=1, errors="skip")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("every", "taken"), [(1, [1, 2, 3, 4, 5, 6, 7]), (3, [1, 4, 7]), (None, [1])])
def test_snapshot_every_n_steps_spaces_the_calls_of_state_dict(every, taken):
    calls = []

    class Counted(OwnIterator):
        def state_dict(self):
            calls.append(self.given)
            return super().state_dict()

    list(DataLoader(Counted(), None, snapshot_every_n_steps=every))
    assert list(filter(None, calls)) == taken


def with_a_set(stateful):
    stateful.seen = {1}
    return stateful


class SetDealer(IterableDataset):
    def __iter__(self):
        return with_a_set(Deck())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize(
    ("what", "arguments"),
    [
        ("dataset", lambda: {"dataset": with_a_set(Visits())}),
        ("dataset", lambda: {"dataset": with_a_set(OwnIterator())}),
        ("dataset", lambda: {"dataset": with_a_set(OwnIterator()), "sample_timeout": 30}),
        ("dataset", lambda: {"dataset": SetDealer()}),
        ("sampler", lambda: {"dataset": range(7), "sampler": with_a_set(Striding())}),
        ("sampler", lambda: {"dataset": range(7), "sampler": SetDealer()}),
    ],
)
def test_a_state_that_cannot_be_stored_raises_only_when_saving(what, arguments, options):
    loader = DataLoader(**arguments(), **options)
    next(batches := iter(loader))
    with pytest.raises(StateError, match=rf"the {what}'s own state cannot be saved: its state_dict\(\)"):
        loader.state_dict()
    assert len(list(batches)) == 6


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_states_that_another_num_workers_would_drop_are_refused(persistent):
    with make("indexed dataset", num_workers=1, persistent_workers=persistent) as first:
        next(batches := iter(first))
        within, _, after = first.state_dict(), list(batches), first.state_dict()
    for state in (within, after) if persistent else (within,):
        with pytest.raises(StateError, match="pass num_workers=1"):
            resumed(make("indexed dataset"), state)
    if not persistent:
        assert list(resumed(make("indexed dataset"), after)) == list(make("indexed dataset"))


def test_an_async_datasets_state_is_not_ahead_of_its_batches():
    class Awaited(Visits):
        async def __getitem__(self, index):
            return super().__getitem__(index)

    check_every_cut(lambda: DataLoader(Awaited(), 1, collate_fn=list))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_field_that_the_first_sample_lacks_is_refused_unless_torch_collates(workers):
    samples = [{"x": 1}, {"x": 2, "mask": 3}]
    with pytest.raises(CollateError, match=r"(?s)\['mask'\] is in sample 1 but not in sample 0.*default_collate"):
        list(DataLoader(samples, 2, num_workers=workers))
    (batch,) = DataLoader(samples, 2, num_workers=workers, collate_fn=lambda samples: default_collate(samples))
    assert batch.keys() == {"x"} and batch["x"].tolist() == [1, 2]


def golden_loaders():
    return [
        DataLoader(Visits(), 2, sampler=Striding(), collate_fn=list),
        DataLoader(Visits(), 1, sampler=Dealer(), collate_fn=list, num_workers=1),
        DataLoader(Dealer(), 2, collate_fn=list),
        DataLoader(Listing(range(7)), 2, collate_fn=list),
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_the_golden_states_resume(version):
    goldens = json.loads((GOLDEN / f"dataloader_state_v{version}.json").read_text())
    for loader, golden in zip(golden_loaders(), goldens, strict=True):
        assert json.loads(json.dumps(list(resumed(loader, golden["state"])))) == golden["rest"]


def test_states_of_version_2_with_a_sample_timeout_resume():
    goldens = json.loads((GOLDEN / "dataloader_timed_v2.json").read_text())
    for data, golden in zip([Dealer(), Listing(range(7)), WithEpoch(range(7)), OwnIterator()], goldens, strict=True):
        loader = resumed(DataLoader(data, 2, collate_fn=list, sample_timeout=30), golden["state"])
        assert list(loader) == golden["rest"] and len(list(loader)) == 4


def test_a_state_of_a_later_version_asks_for_an_upgrade():
    state = decode(make("sampler").state_dict(), 0)
    with pytest.raises(StateError, match="upgrade aioloader"):
        make("sampler").load_state_dict(State(0, state.stages, 0, 0, False, {"version": 99}).encode(0))


class Listing(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class WithEpoch(Listing):
    def set_epoch(self, epoch):
        self.samples = range(epoch, epoch + 40)


MODES = [{}, {"num_workers": 1}, {"sample_timeout": 30}, {"sample_timeout": 30, "errors": "skip"}]


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("kind", [Listing, WithEpoch])
@pytest.mark.parametrize(("other", "words"), [(range(40, 0, -1), "did not repeat"), (range(21), "ends before")])
def test_an_iterable_that_does_not_repeat_itself_is_refused(kind, options, other, words):
    first = DataLoader(kind(range(40)), 12, **options)
    batches = iter(first)
    next(batches), next(batches)
    with pytest.raises(StateError, match=words):
        list(resumed(DataLoader(kind(other), 12, **options), first.state_dict()))


@pytest.mark.parametrize("options", MODES[:3], ids=str)
def test_other_augmentations_are_no_reason_to_refuse(options, caplog):
    def loader():
        return DataLoader(WithEpoch([(n, random.random()) for n in range(8)]), 4, **options)

    first = loader()
    next(iter(first))
    ((numbers, _),) = resumed(loader(), first.state_dict())
    assert numbers.tolist() == [4, 5, 6, 7] and not caplog.text


def test_a_sample_timeout_leaves_the_datasets_epoch_alone():
    data = WithEpoch(())
    data.set_epoch(5)
    assert next(iter(DataLoader(data, None, sample_timeout=30))) == 5


def test_an_iterables_place_is_not_lost_when_a_sample_timeout_is_added_or_removed():
    plain, timed = (DataLoader(Listing(range(4)), None, sample_timeout=timeout) for timeout in (None, 30))
    next(iter(plain)), next(iter(timed))
    plain_state, timed_state = plain.state_dict(), timed.state_dict()
    assert list(resumed(timed, plain_state)) == [1, 2, 3]
    assert list(resumed(plain, timed_state)) == [1, 2, 3]


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, DataLoader])
def test_workers_that_each_give_the_whole_dataset_are_warned_of_after_len(kind):
    class Sized(Listing):
        def __len__(self):
            return 3

    loader = kind(Sized(range(3)), None, num_workers=2)
    len(loader)
    batches = iter(loader)
    with warnings.catch_warnings(action="error"):
        next(batches), next(batches), next(batches)
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 3") as caught:
        next(batches)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "collate_fn": lambda batch: default_collate(batch)}])
def test_nested_tensors_are_said_to_need_a_collate_fn(options):
    sample = {"ragged": torch.nested.nested_tensor([torch.ones(1), torch.ones(4)])}
    with pytest.raises(CollateError, match=r"nested tensors .* collate_fn"):
        list(DataLoader([sample, sample], 2, **options))
