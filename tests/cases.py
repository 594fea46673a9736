"""Choosing which cases of a costly test run in `make test`."""

import pytest


def slow_but(cases, *quick):
    """The parameters for `cases`, of which all are slow but those that begin with one of `quick`."""
    rows = [case if type(case) is tuple else (case,) for case in cases]
    assert set(quick) <= {row[0] for row in rows}
    return [pytest.param(*row, marks=() if row[0] in quick else pytest.mark.slow) for row in rows]
