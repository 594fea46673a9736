"""A state taken, or Ctrl-C pressed, at each Python call that a `DataLoader` makes."""

import itertools
import multiprocessing
import random
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from aioloader import DataLoader, LoaderError, dropin
from aioloader.epoch import Epoch
from tests.dropin.test_own_states import Stateful, Striding, Visits
from tests.support import PATIENCE

DROPIN = dropin.__path__[0]
GENERATOR = 0x20  # a flag of code objects


@contextmanager
def on_calls(action):
    """CPython runs signal handlers as a function is entered."""
    sys.setprofile(lambda frame, event, _: event == "call" and action(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)


class Noisy(Visits):
    def __getitem__(self, index):
        return super().__getitem__(index), torch.rand(()).item(), random.random(), np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return ((n, random.random()) for n in range(7))


class Tracked(Stateful, IterableDataset):
    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < 7:
            self.given += 1
            yield self.given
        self.given = 0


CASES = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True, collate_fn=list),
    "sampler": lambda: DataLoader(range(7), 3, sampler=Striding(), collate_fn=list),
    "iterable": lambda: DataLoader(Stream(), 3, collate_fn=list),
    "stateful iterable": lambda: DataLoader(Tracked(), 3, collate_fn=list),
    "timeout": lambda: DataLoader(Visits(), 3, shuffle=True, collate_fn=list, sample_timeout=30),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, collate_fn=list, num_workers=1),
}


def seeded(case):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return CASES[case]()


def rest(case, state):
    loader = CASES[case]()
    loader.load_state_dict(state)
    return list(loader)


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case == "workers")) for case in CASES])
def test_a_state_from_a_signal_handler_has_the_batches_not_yet_received(case):
    whole, seen, states = list(seeded(case)), [], set()
    loader = seeded(case)

    def save(code):
        if code.co_filename.startswith(DROPIN) or code.co_name == "__getitem__":
            states.add((len(seen), *loader.state_dict().items()))

    with on_calls(save):
        batches = iter(loader)
        for _ in whole:
            seen.append(next(batches))
    assert seen == whole and {count for count, _ in states} == set(range(len(whole)))
    for count, state in states:
        assert rest(case, dict([state])) == whole[count:]


def interrupt(number):
    calls = itertools.count()

    def action(code):
        if code.co_filename.startswith(DROPIN) and not code.co_flags & GENERATOR and next(calls) == number:
            raise KeyboardInterrupt

    return on_calls(action)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.slow) for case in CASES])
def test_ctrl_c_at_any_call_leaves_nothing_behind_and_a_state_that_loses_no_batch(case):
    whole, checked = list(seeded(case)), set()
    for number in itertools.count():
        seen = []
        with seeded(case) as loader:
            with suppress(KeyboardInterrupt), interrupt(number):
                batches = iter(loader)
                while len(seen) < 2:
                    seen.append(next(batches))
            state, batches = loader.state_dict(), None
        if (found := (len(seen), *state.items())) not in checked:
            checked.add(found)
            assert seen + rest(case, state) == whole, number
        if len(seen) == 2:
            break
    assert number > 20


def test_a_loaded_state_outlives_ctrl_c_as_the_iteration_starts():
    first = seeded("shuffled")
    batches = iter(first)
    next(batches)
    state, left = first.state_dict(), list(batches)
    for number in itertools.count():
        loader = CASES["shuffled"]()
        loader.load_state_dict(state)
        batches = None
        with suppress(KeyboardInterrupt), interrupt(number):
            batches = iter(loader)
        if batches is not None:
            break
        assert list(loader) == left, number
    assert number > 20


def test_an_iterator_goes_on_with_the_batch_that_ctrl_c_cut_short():
    class Interrupted(Visits):
        def __getitem__(self, index):
            if super().__getitem__(index)[1] == 2:
                raise KeyboardInterrupt
            return index

    batches = iter(DataLoader(Interrupted(), 4, collate_fn=list))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert list(batches) == [[0, 1, 2, 3], [4, 5, 6]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("case", ["iterable", "sampler", pytest.param("workers", marks=pytest.mark.slow)])
def test_after_ctrl_c_at_any_call_the_same_iterator_goes_on_or_says_how_to(case):
    def make():
        if case == "iterable":
            return DataLoader(Tracked(), 3, collate_fn=list)
        options = {"num_workers": 1, "timeout": PATIENCE} if case == "workers" else {}
        return DataLoader(range(7), 3, collate_fn=list, **options)

    whole, refusals = list(make()), 0
    for number in itertools.count():
        with make() as loader:
            batches = iter(loader)
            seen = [next(batches)]
            with suppress(KeyboardInterrupt), interrupt(number):
                seen.append(next(batches))
            if len(seen) == 2:
                break
            try:
                seen.extend(batches)
            except LoaderError as error:
                assert "loader.load_state_dict(loader.state_dict())" in str(error)
                refusals += 1
                loader.load_state_dict(loader.state_dict())
                seen.extend(loader)
        assert seen == whole, number
    assert 0 < refusals < number


def test_ctrl_c_while_waiting_for_a_worker_loses_nothing():
    go = multiprocessing.Event()

    def press_in_the_wait(code):
        if code is Epoch.wait.__code__:
            raise KeyboardInterrupt

    batches = iter(DataLoader(range(4), 2, num_workers=1, collate_fn=lambda batch: go.wait(PATIENCE) and batch))
    with pytest.raises(KeyboardInterrupt), on_calls(press_in_the_wait):
        next(batches)
    go.set()
    assert list(batches) == [[0, 1], [2, 3]]
