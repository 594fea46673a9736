"""Resuming again and again with `ordered=False`, while some samples of each run never finish."""

import asyncio
from itertools import islice

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aioloader import Loader, mix, read, source
from tests.resume import through_json
from tests.shards import number, write_shards
from tests.support import Stream, examples
from tests.test_resume import Counting

COUNT = 900  # more than a file's reader takes at a time
KINDS = ["list", "iterable", "stateful", "jsonl", "parquet", "tar", "shuffled files", "mix"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def records(kind):
        return read((folder := tmp_path_factory.mktemp(kind)) / write_shards(folder, kind, [500, 100, 300]))

    files = {kind: records(kind) for kind in ("jsonl", "parquet", "tar")}
    return {
        "list": lambda: source(range(COUNT)).shuffle(),
        "iterable": lambda: source(Stream(COUNT)),
        "stateful": lambda: source(Counting(COUNT)),
        **{kind: lambda each=each: each for kind, each in files.items()},
        "shuffled files": lambda: files["jsonl"].shuffle(window=1),
        "mix": lambda: mix([files["jsonl"]]),
    }


leg = st.tuples(st.sets(st.integers(0, 40), max_size=3), st.sampled_from([1, 2, 30, 150]), st.sampled_from([0, 4]))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=examples(8))
@example([({0, 1, 30}, 150, 4), (set(), 1, 0)], {})
@example([({0, 1, 30}, 150, 4), (set(), 1, 0)], {"rank": 0, "world_size": 1})
@given(st.lists(leg, min_size=1, max_size=2), st.sampled_from([{}, {"rank": 0, "world_size": 1}, {"lanes": 1}]))
def test_each_sample_comes_once(sources, kind, legs, shard):
    seen, state = [], None
    for stragglers, batches, prefetch in [*legs, ((), None, 4)]:
        calls = iter(range(COUNT))

        async def call(sample, calls=calls, stragglers=stragglers):
            if next(calls) in stragglers:
                await asyncio.Event().wait()
            return sample if type(sample) is int else number(sample)

        samples = sources[kind]().shard(**shard) if shard else sources[kind]()
        pipeline = samples.map(call, concurrency=8).batch(2, collate=list)
        with Loader(pipeline, ordered=False, prefetch="auto" if stragglers else prefetch) as loader:
            if state:
                loader.load_state_dict(state)
            seen += [sample for batch in islice(loader, batches) for sample in batch]
            state = through_json(loader)
    assert sorted(seen) == list(range(COUNT))
