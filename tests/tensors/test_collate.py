import collections
import dataclasses
import datetime
import decimal
import sysconfig
import time
import uuid
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from aioloader import CollateError, DataLoader, Loader, collate, source
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator
from aioloader.tensors.placement import BatchBuffer
from tests.support import load

Point = collections.namedtuple("Point", "x y")

LEAVES = [
    int, float, bool, str, lambda n: b"%d" % n, np.float32, np.uint8, np.bool_, np.complex64,
    lambda n: n + 0.5 * (n % 2) if n % 2 else n,
    lambda n: np.array(n), lambda n: np.zeros((0, 3)), lambda n: np.full((2, 3), n, np.int16),
    lambda n: np.full(300, n, np.float32), lambda n: np.full((300, 2), n, np.float32).T,
    lambda n: np.full((150, 150), n, np.float64), lambda n: np.full(2, n, [np.int64, np.float32][n % 2]),
    torch.tensor, lambda n: torch.full((2,), n, dtype=torch.bfloat16), lambda n: torch.full((200, 300), float(n)).T,
    lambda n: torch.full((300, 300), n, dtype=torch.bfloat16),
    lambda n: range(n, n + 2),
]  # fmt: skip
CONTAINERS = [
    tuple, list, lambda pair: Point(*pair), collections.deque, lambda pair: dict(zip("ab", pair, strict=True)),
    lambda pair: collections.OrderedDict(enumerate(pair)), lambda pair: collections.UserDict(enumerate(pair)),
]  # fmt: skip
SHAPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(lambda kind, a, b: lambda n: kind((a(n), b(n))), st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=5,
)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(ours, np.ndarray):
        assert_same(torch.tensor(ours), torch.tensor(theirs))
    elif isinstance(ours, collections.abc.Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple | collections.deque):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@given(SHAPES, st.integers(1, 5))
def test_collate_and_batch_give_what_torch_gives(make, size):
    expected = [default_collate([make(n) for n in range(at, min(9, at + size))]) for at in range(0, 9, size)]
    assert_same(collate([make(n) for n in range(size)]), expected[0])
    assert_same(load(source(range(9)).map(make).batch(size)), expected)


WIDE = [1_700_000_001, np.int64(1_700_000_003), np.int32(2**24 + 1), 1_700_000_002.5, 0.1, np.float32(0.5), True, 3]


@given(st.lists(st.sampled_from(WIDE), min_size=2, max_size=4), st.sampled_from([None, np.array, torch.from_numpy]))
def test_no_number_is_rounded_whatever_the_order(numbers, wrap):
    samples = numbers if wrap is None else [wrap(np.array([number])) for number in numbers]
    expected = [np.array(number).item() for number in numbers]
    assert collate(samples).flatten().tolist() == expected


def test_padding_rounds_no_number():
    samples = [np.array([1_700_000_001]), np.array([0.5, 1], np.float32)]
    ((batch, _),) = load(source(samples).bucket(len, max_tokens=8))
    assert sorted(batch.tolist()) == [[0.5, 1], [1_700_000_001, 0]]


def test_only_a_long_list_of_numbers_warns_that_it_is_transposed():
    with pytest.warns(UserWarning, match=r"field \['v'\] is a list of numbers.*arrays=True"):
        (batch,) = load(source([{"v": [[0.5] * 16] * 2}] * 3).batch(3))
    assert [len(batch["v"]), len(batch["v"][0]), len(batch["v"][0][0])] == [2, 16, 3]
    with warnings.catch_warnings(action="error"):
        collate([{"box": [1, 2, 3, 4], "words": ["a"] * 16}])
        list(DataLoader([[0.5] * 16]))


def test_gradients_flow_as_with_torch():
    leaf = torch.ones(200, 200, requires_grad=True)
    load(source([leaf, leaf]).map(lambda x: x).batch(2))[0].sum().backward()
    assert torch.equal(leaf.grad, torch.full((200, 200), 2.0))


def test_a_dataclass_keeps_its_type():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Sample:
        image: np.ndarray
        label: int

        def __post_init__(self):
            assert isinstance(self.label, int)

    batch = collate([Sample(np.zeros(2), n) for n in range(3)])
    assert type(batch) is Sample and batch.image.shape == (3, 2) and batch.label.tolist() == [0, 1, 2]


def test_a_class_can_collate_itself_or_be_registered_with_torch(monkeypatch):
    class Graph(int):
        @classmethod
        def __collate__(cls, samples):
            return sum(samples)

    monkeypatch.setitem(default_collate_fn_map, complex, lambda batch, collate_fn_map: len(batch))
    assert collate([{"g": Graph(2), "c": 1j}, {"g": Graph(3), "c": 1j}]) == {"g": 5, "c": 2}


@pytest.mark.parametrize("value", [uuid.UUID(int=1), datetime.date(2020, 1, 2), decimal.Decimal("1.10"), None])
def test_other_values_stay_lists(value):
    assert collate([(value, 1), (value, 2)])[0] == [value, value]


@pytest.mark.parametrize("length", [3, 300, 30_000])
@pytest.mark.parametrize("kind", ["reversed", "read-only", "byte-swapped"])
def test_odd_arrays_collate_without_a_warning_into_memory_of_their_own(kind, length):
    original = np.arange(length, dtype=">f4" if kind == "byte-swapped" else "f4")
    array = original[::-1] if kind == "reversed" else original
    array.flags.writeable = kind != "read-only"
    with warnings.catch_warnings(action="error"):
        for batch in (collate([array]), load(source([array] * 2).map(lambda x: x).batch(2))[0]):
            assert batch[0].tolist() == array.tolist()
            batch.zero_()
    assert original.tolist() == list(range(length))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, None, "sample 5 is None"),
        ({"y": 1}, {"y": None}, r"field \['y'\] is a int in sample 4 but None in sample 5"),
        ({"y": 1.0}, {"y": None}, "None in sample 5"),
        ({"y": None}, {"y": torch.ones(1)}, "None in sample 4"),
        ((np.ones(1),), (None,), r"field \[0\] .* None in sample 5"),
        ({"y": [1, 2]}, {"y": [1]}, r"field \['y'\] has length 2 in sample 4 but 1 in sample 5"),
        ({"y": 1}, {"z": 1}, r"field \['y'\] is in sample 4 but not in sample 5"),
        ({"y": 1}, {"y": "1"}, "a str in sample 5"),
        (torch.ones(2), torch.ones(3), r"shape \(2,\) in sample 4 but \(3,\) in sample 5 \(batch 2\)"),
        (np.ones((2, 3)), np.ones((3, 2)), r"shape \(2, 3\)"),
        (np.ones(3), np.ones((3, 1)), r"shape \(3,\) in sample 4 but \(3, 1\)"),
        (np.ones((20, 30)), np.ones((30, 20)), r"shape \(20, 30\)"),
        (np.ones((3, 99, 99)), np.ones((1, 99, 99)), r"shape \(3, 99, 99\) in sample 4 but \(1, 99, 99\)"),
        (1, 2**70, "does not fit a tensor"),
        ({"y": 1}, {"y": 1, "z": 1}, r"field \['z'\] is in sample 5 but not in sample 4"),
        (({},), ({"z": 1},), r"field \[0\]\['z'\] is in sample 5 but not in sample 4"),
        (0.5, 2**60 + 1, "in sample 5 an integer that no float can hold"),
        (np.array([2**60 + 1]), np.ones(1), "in sample 4 an integer that no float can hold"),
    ],
)
def test_samples_that_do_not_fit_are_named_with_their_field(first, second, message):
    with pytest.raises(CollateError, match=message):
        load(source([first] * 5 + [second]).map(lambda x: x).batch(2))


def test_a_large_sample_is_copied_once_into_a_buffer_that_is_reused():
    # Free-threaded, a buffer comes back only when the worker that took it next runs, so reuse settles later.
    batches = 200 if sysconfig.get_config_var("Py_GIL_DISABLED") else 50
    pipeline = source(range(8 * batches)).map(lambda n: np.full((100, 100), n, np.float32)).batch(8)
    with Loader(pipeline, memory="4MiB") as loader:
        addresses = {batch.data_ptr() for batch in loader}
    assert len(addresses) < batches / 2


def test_a_large_sample_whose_copy_is_slow_does_not_have_its_batch_copied_again(monkeypatch):
    place, copied = BatchBuffer.place, []

    def slowly(buffer, sample, row):
        time.sleep(0.05 * (row in (40, 51)))
        return place(buffer, sample, row)

    monkeypatch.setattr(BatchBuffer, "place", slowly)
    monkeypatch.setattr(Collator, "_stack_arrays", lambda _, rows: copied.append(rows))
    (batch,) = load(source(range(64)).map(lambda n: np.full((100, 100), n, np.float32), on="thread").batch(64))
    assert not copied and batch[:, 0, 0].tolist() == list(range(64))


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int64, np.complex64])
def test_rows_of_middling_size_fill_a_buffer_that_is_reused_only_once_its_batch_is_gone(dtype):
    collator = Collator(BufferPool(1 << 30))
    rows = list(np.random.default_rng(0).integers(2, size=(128, 2, 512)).astype(dtype))
    kept, dropped = collator.batch(rows), collator.batch(rows[::-1])
    address = dropped.data_ptr()
    del dropped
    assert collator.batch(rows[::-1]).data_ptr() == address
    torch.testing.assert_close(kept, default_collate(rows), rtol=0, atol=0)
