import contextvars
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import source
from aioloader.engine.jobs import Reorder
from aioloader.order.ledger import Ledger, packs_dumps
from aioloader.order.permutation import Permutation
from tests.support import load


@pytest.mark.parametrize("length", [0, 1, 2, 1000, 2**16, 2**16 + 1, 2**17, 150_001])
def test_a_permutation_has_each_index_once_however_it_is_sliced(length):
    whole = Permutation(length, 5).slice(0, length)
    assert sorted(whole) == list(range(length))
    sliced = Permutation(length, 5)
    assert [n for at in range(0, length, 777) for n in sliced.slice(at, min(length, at + 777))] == whole


def test_short_orders_are_equally_likely():
    counts = Counter(tuple(Permutation(4, key).slice(0, 4)) for key in range(4800))
    assert len(counts) == 24 and min(counts.values()) > 150 and max(counts.values()) < 250


def test_a_long_order_is_unrelated_to_position_and_to_its_neighbour():
    order = np.array(Permutation(200_000, 1).slice(0, 200_000))
    assert abs(np.corrcoef(order, np.arange(200_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


def test_the_orders_that_saved_states_depend_on_do_not_change():
    golden = json.loads((Path(__file__).parent.parent / "golden" / "orders.json").read_text())
    for length, expected in golden.items():
        assert load(source(range(int(length))).shuffle().take(12), seed=1) == expected
    for length, expected in {70000: [13305, 10781, 18218, 14943], 1000000: [522694, 247647, 509680, 113575]}.items():
        assert Permutation(length, 1).slice(0, 4) == expected


@given(st.permutations(range(30)), st.integers(0, 30))
def test_a_ledger_is_a_set_that_survives_a_dump(order, count):
    ledger = Ledger()
    for position in order[:count]:
        ledger.add(range(position, position + 1) if position % 2 else [position])
        ledger = Ledger(ledger.dump())
    assert {position for position in range(31) if position in ledger} == set(order[:count])
    assert ledger.low == min(set(range(31)) - set(order[:count]))


@given(st.permutations(range(12)))
def test_reorder_releases_in_position_order(arrivals):
    reorder = Reorder()
    assert [due for n in arrivals for due in reorder.add(3 * n, 3, n)] == [(3 * n, n) for n in range(12)]


@given(st.lists(st.one_of(st.lists(st.integers(0, 900)), st.builds(range, st.integers(0, 900), st.integers(0, 900)))))
def test_a_ledger_is_a_set_whichever_way_it_is_dumped(additions):
    ledger, expected = Ledger(), set()
    for positions in additions:
        ledger.add(positions)
        expected.update(positions)
    context = contextvars.copy_context()
    context.run(packs_dumps.set, True)
    assert pickle.loads(pickle.dumps(context.run(ledger.dump))) == ledger.dump()
    for each in (ledger, Ledger(ledger.dump()), Ledger(ledger.dump(ledger.low // 2))):
        assert list(each) == sorted(expected) and (each.count, each.high) == (
            len(expected),
            max(expected, default=-1) + 1,
        )
