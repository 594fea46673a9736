"""Taking and loading the own state of a user's iterable."""

import io
from itertools import islice

import pytest
import torch

from aioloader import DataLoader, Loader, StateError, loads, source
from aioloader.sources.iterable.resume import UNSAVED, load_if_different, load_own_state, open_iterator, own_state


class Counter:
    """Its own iterator, which `iter` rewinds."""

    def __init__(self, count=0):
        self.count, self.loads = count, 0

    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.loads = state["count"], self.loads + 1


def test_a_missing_state_and_one_that_cannot_be_saved_are_told_apart():
    assert loads(own_state(Counter(3))) == {"count": 3}
    assert own_state([1]) is None and own_state(Counter(object())) == UNSAVED


def test_a_state_outlives_an_iter_that_rewinds():
    assert next(open_iterator(Counter(), iter, own_state(Counter(3)), None)) == 4


def test_an_iterators_state_goes_to_the_iterator():
    assert next(open_iterator([], lambda _: Counter(), None, own_state(Counter(5)))) == 6


def test_an_equal_state_is_not_loaded():
    counter = Counter(3)
    for count in (3, 4, 4):
        load_if_different(counter, own_state(Counter(count)))
    assert (counter.count, counter.loads) == (4, 1)


def test_an_object_that_cannot_load_a_state_is_named():
    with pytest.raises(StateError, match="this list cannot load"):
        load_own_state([], own_state(Counter()))


class OwnIterator(torch.utils.data.IterableDataset):
    """Only `__iter__` makes what holds its position."""

    def __iter__(self):
        self.file = io.BytesIO(bytes(range(10)))
        return self

    def __next__(self):
        return next(iter(self.file.read(1)))

    def state_dict(self):
        return {"at": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["at"])


class Rewinding(OwnIterator):
    def __init__(self):
        iter(self)


class OpensAtItsState(OwnIterator):
    start = 0

    def __iter__(self):
        super().__iter__().file.seek(self.start)
        self.start = 0
        return self

    def load_state_dict(self, state):
        self.start = state["at"]


class Skipping(Rewinding):
    def load_state_dict(self, state):
        self.file.read(state["at"])


@pytest.mark.parametrize("kind", [OwnIterator, Rewinding, OpensAtItsState, Skipping])
@pytest.mark.parametrize(
    "make",
    [
        lambda data: Loader(source(data).batch(2)),
        lambda data: Loader(source(data, live=False).batch(2)),
        lambda data: DataLoader(data, 2),
        lambda data: DataLoader(data, 2, sample_timeout=30),
        pytest.param(lambda data: DataLoader(data, 2, num_workers=1), marks=pytest.mark.slow),
    ],
    ids=["source", "not live", "DataLoader", "timeout", "worker"],
)
def test_a_dataset_that_is_its_own_iterator_resumes(kind, make):
    found, state = [], None
    for count in (0, 2, 1, None):
        with make(kind()) as loader:
            if state:
                loader.load_state_dict(state)
            found += [n for batch in islice(loader, count) for n in batch.tolist()]
            state = loader.state_dict()
    assert found == list(range(10))
