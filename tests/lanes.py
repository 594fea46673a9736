"""Pipelines for the tests of lanes and workers, and a run over changing world sizes."""

import json
from collections import Counter
from itertools import islice, zip_longest

from hypothesis import strategies as st

from aioloader import Loader, mix, rng, source
from tests.support import AsyncNumbers, AsyncStream, ListedNumbers, Numbers, Stream

N = 47


def draw(sample):
    return sample + 1000 * int(rng().integers(100))


async def draw_async(sample):
    return draw(sample)


def flaky(sample):
    if sample % 5 == 2:
        raise ValueError(sample)
    return sample


def document(sample):
    return [sample] * (1 + sample % 4)


SOURCES = {
    "list": lambda: source(list(range(N))).shuffle(),
    "dataset": lambda: source(Numbers(N)).shuffle(),
    "async dataset": lambda: source(AsyncNumbers(N)),
    "getitems": lambda: source(ListedNumbers(N)).shuffle(),
    "iterable": lambda: source(Stream(N)),
    "async iterable": lambda: source(AsyncStream(N)),
    "function of a list": lambda: source(lambda epoch: list(range(epoch, N))).shuffle(),
    "function of a generator": lambda: source(lambda epoch: iter(range(epoch, N))),
    "mix": lambda: mix([source(Numbers(N)).shuffle(), source(range(100, 120)).map(draw)], [2, 1], until="last"),
    "named mix": lambda: mix(
        {"b": source(Numbers(N)).shuffle(), "a": source(range(100, 120)).map(draw)}, {"a": 1, "b": 2}, until="last"
    ),
    "measured mix": lambda: mix({"a": source(Stream(N)), "b": source(range(20))}, by=lambda n: n % 3, until="last"),
    "split": lambda: source(Numbers(2 * N)).split([0.5, 0.5])[1].shuffle(),
    "split iterable": lambda: source(Stream(2 * N)).split([0.5, 0.5])[0],
    "weighted": lambda: source(Numbers(N)).shuffle(weights=range(N)),
}
# Each takes numbers and gives numbers, so they can follow each other.
STAGES = {
    "map": lambda p: p.map(draw),
    "async map": lambda p: p.map(draw_async),
    "list map": lambda p: p.map(lambda samples: [each + sum(samples) for each in samples], batch_size=3),
    "filter": lambda p: p.filter(lambda _: rng().random() < 0.7),
    "flat_map": lambda p: p.flat_map(lambda n: [n] * (n % 3)),
    "skip": lambda p: p.map(flaky, errors="skip"),
    "window": lambda p: p.shuffle(window=4),
    "take": lambda p: p.take(6),
    "repeat": lambda p: p.repeat(2),
    "pack": lambda p: p.map(document).pack(5).map(lambda row: int(row["input_ids"].sum())),
    "pack whole": lambda p: (
        p.map(document).pack(3, whole=True, window=5, too_long="split").map(lambda row: int(row["input_ids"].sum()))
    ),
    "bucket": lambda p: p.bucket(lambda n: 1 + n % 4, 6, window=5, collate=sum),
    "batch": lambda p: p.batch(3, collate=list),
    "full batches": lambda p: p.batch(2, drop_last=True).map(lambda batch: int(batch.sum())),
}
pipelines = st.tuples(
    st.sampled_from(list(SOURCES)),
    st.lists(st.sampled_from([name for name in STAGES if name != "batch"]), max_size=3),
)


def build(name, stages, **shard):
    pipeline = SOURCES[name]().shard(**shard) if shard else SOURCES[name]()
    for stage in stages:
        pipeline = STAGES[stage](pipeline)
    return pipeline


def interleaved(sequences):
    return [item for step in zip_longest(*sequences) for item in step if item is not None]


class Run:
    """One epoch, resumed on other world sizes and workers, and checked against an unbroken one on a single rank."""

    def __init__(self, name, stages, lanes):
        self._build = lambda **shard: build(name, stages, even=None, **shard)
        self._lanes = lanes
        alone = []
        for lane in range(lanes):
            with Loader(self._build(rank=lane, world_size=lanes), seed=3, max_skipped=None) as loader:
                alone.append(list(loader))
        self.whole = interleaved(alone)
        self._promised = lanes * min(map(len, alone))  # up to the first lane's end
        self._found, self._state = [], None

    def go(self, world, steps, workers=0):
        by_rank, state = [], {}
        for rank in range(world):
            pipeline = self._build(lanes=self._lanes, rank=rank, world_size=world)
            with Loader(pipeline, seed=3, max_skipped=None, workers=workers) as loader:
                if self._state:
                    loader.load_state_dict(self._state)
                loader.set_epoch(0)
                by_rank.append(list(islice(loader, steps)))
                state |= loader.state_dict()
        self._state = json.loads(json.dumps(state))
        self._found += interleaved(by_rank)

    def finish(self, world, workers=0):
        self.go(world, None, workers)
        assert self._found[: self._promised] == self.whole[: self._promised]
        assert Counter(self._found) == Counter(self.whole)
