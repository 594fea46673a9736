"""The resume test that every source and stage must pass."""

import json
from itertools import islice

from aioloader import Loader
from tests.support import PROFILE


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


def samples_in(batches):
    """For `ordered=False`, where only the samples are promised. Batches must be lists."""
    return sorted(repr(item) for batch in batches for item in (batch if isinstance(batch, list) else [batch]))


def check_resume(build, *, ordered=True, cuts=None, epochs=2, **options):
    """`build(concurrency)` gives the pipeline. Every loader below runs it at another concurrency.

    It resumes after every batch, or in the quick run after five of them.
    """
    concurrencies = iter([1, "auto", 3] * 10_000)
    same = list if ordered else samples_in

    def loader(state=None):
        made = Loader(build(next(concurrencies)), seed=7, ordered=ordered, **options)
        if state is not None:
            made.load_state_dict(state)
        return made

    with loader() as unbroken:
        states, whole, skips = [through_json(unbroken)], [], [0]
        for batch in unbroken:
            whole.append(batch)
            states.append(through_json(unbroken))
            skips.append(len(unbroken.skipped))
        at_end, all_skips = through_json(unbroken), sorted(skip.index for skip in unbroken.skipped)
        skipped = [skip.index for skip in unbroken.skipped]
        following = list(unbroken) if epochs > 1 else None

    if cuts is None:
        cuts = sorted({0, 1, len(whole) // 2, len(whole) - 1, len(whole)}) if PROFILE == "quick" else range(len(states))
    for cut in [cut % len(states) for cut in cuts]:
        with loader(states[cut]) as resumed:
            assert through_json(resumed) == states[cut]
            assert same(whole[:cut] + list(resumed)) == same(whole), f"resumed after {cut} batches"
            assert sorted(skipped[: skips[cut]] + [skip.index for skip in resumed.skipped]) == all_skips
            if following is not None and cut in (0, len(whole) // 2, len(whole)):
                assert same(list(resumed)) == same(following)

    if following is not None:
        with loader(at_end) as resumed:
            assert same(list(resumed)) == same(following), "resumed at the end of the epoch"

    chained, state, step = [], None, max(1, len(whole) // 4)
    while True:
        with loader(state) as link:
            found = list(islice(link, step))
            chained, state = chained + found, through_json(link)
        if len(found) < step:
            break
    assert same(chained) == same(whole), "resumed again and again"
    return whole
