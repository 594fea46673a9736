"""The bound on read-ahead."""

from hypothesis import given
from hypothesis import strategies as st

from aioloader.engine.context import Budget


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 80))))
def test_it_holds_the_sum_of_the_latest_reports_and_knows_their_peak(reports):
    peaks, latest, sums = [0], {}, [0]
    budget = Budget(100, peaks.append)
    for holder, nbytes in reports:
        budget.report(holder, nbytes)
        latest[holder] = nbytes
        sums.append(sum(latest.values()))
        assert (budget.used, budget.room, peaks[-1]) == (sums[-1], max(0, 100 - sums[-1]), max(sums))


def test_a_waiter_is_woken_once_and_only_by_bytes_given_back():
    budget, woken = Budget(10, id), []
    budget.report("a", 10)
    budget.when_freed(lambda: woken.append(budget.used))
    for nbytes in (10, 12, 4, 0):
        budget.report("a", nbytes)
    assert woken == [4]
