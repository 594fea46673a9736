"""Programs of earlier releases. golden/release has what 8ce0c0a gave for them, and states of formats 3 and 4.

Only the code that introduced a format may write its states: `recorded` makes them, and they are never made again.
"""

import base64
import json
import lzma
import random
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import aioloader
from aioloader import DataLoader, Loader, files, mix, read, rng, source

GOLDEN = Path(__file__).parent / "golden" / "release"
FILES = GOLDEN / "files"
COUNT = 22
SEED = 7


# Samples. Each function that draws adds its own digits, so a batch shows which stage's draws have changed.


def draw(sample):
    return f"{sample}.{rng().integers(100)}"


def draw_globally(sample):
    return f"{sample}.{torch.randint(10, ()).item()}{np.random.randint(10)}{random.randrange(10)}"


async def draw_async(sample):
    return draw(sample)


def draw_each(samples):
    return list(map(draw, samples))


def draw_for_record(record):
    return draw(aioloader.decode(record)["cls"] if "__key__" in record else record["n"])


def mostly(_):
    return rng().random() < 0.7


def copies(sample):
    return [draw(sample) for _ in range(rng().integers(3))]


def tokens(number):
    return [number] * int(rng().integers(1, 5))


def fail_sometimes(sample):
    if rng().random() < 0.25:
        raise OSError("unlucky")
    return sample


def fail_every_other_call():
    tries = Counter()

    def flaky(sample):
        tries[sample] += 1
        drawn = draw(sample)
        if tries[sample] % 2 and sample % 3 == 0:
            raise OSError("try again")
        return drawn

    return flaky


class Dataset(data.Dataset):
    def __init__(self, make=draw):
        self.make = make

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.make(index)


class BatchedDataset(Dataset):
    def __getitems__(self, indices):
        return [self.make(100 + index) for index in indices]


class AsyncDataset(Dataset):
    async def __getitem__(self, index):
        return self.make(index)


class Iterable(data.IterableDataset):
    def __init__(self, make=int):
        self.make = make

    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.make, range(worker.id, COUNT, worker.num_workers) if worker else range(COUNT))


class AsyncIterable:
    async def __aiter__(self):
        for number in range(COUNT):
            yield number


class StatefulIterable(data.IterableDataset):
    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < COUNT:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


def frame():
    import pandas

    return pandas.DataFrame({"n": range(COUNT)})


def stored(extension):
    return [FILES / f"{number}.{extension}" for number in range(2)]


def records(extension, **options):
    return read(stored(extension), **options)


def numbers(first=0):
    return source(range(first, first + COUNT))


def short(first):
    return source(range(first, first + 8))


def mixed(**until):
    parts = [short(100).map(draw), source(Dataset()).filter(mostly).map(draw), source(Iterable()).map(draw)]
    return mix(parts, [1, 2, 1], **until)


def nested(**until):
    inner = mix([short(100).shuffle().map(draw), short(200).map(draw).map(draw)], until="last").map(draw)
    return mix({inner: 2, mix([records("jsonl").map(draw_for_record), short(300).map(draw)], **until): 1}, **until)


FORMATS = ["tar", "jsonl", "csv", "tsv", "parquet", "msgpack"]

# Each of these is followed by `.map(draw).batch(4)`.
SAMPLES = {
    "list": lambda: source(list(range(COUNT))),
    "list, shuffled": lambda: numbers().shuffle(),
    "dataset": lambda: source(Dataset()).shuffle(),
    "dataset with __getitems__": lambda: source(BatchedDataset()).shuffle(),
    "async dataset": lambda: source(AsyncDataset()).shuffle(),
    "DataFrame": lambda: source(frame()).shuffle().map(draw_for_record),
    "iterable": lambda: source(Iterable()),
    "async iterable": lambda: source(AsyncIterable()),
    "stateful iterable": lambda: source(StatefulIterable()),
    "stateful iterable, window": lambda: source(StatefulIterable()).shuffle(window=5),
    "function giving a list": lambda: source(lambda epoch: range(epoch, COUNT)).shuffle(),
    "function giving a dataset": lambda: source(lambda epoch: Dataset()).shuffle(),
    "function giving an iterator": lambda: source(lambda epoch: iter(range(epoch, COUNT))),
    "files": lambda: files([path for each in FORMATS for path in stored(each)]).shuffle().map(lambda p: Path(p).name),
    "fetch": lambda: files([path for each in FORMATS for path in stored(each)]).shuffle().fetch().map(len),
    **{f"read {each}": lambda each=each: records(each).map(draw_for_record) for each in [*FORMATS, "jsonl.gz"]},
    **{f"read {each}, shuffled": lambda each=each: records(each).shuffle().map(draw_for_record) for each in FORMATS},
    **{
        f"read {each}, indexed": lambda each=each: records(each, indexed=True).shuffle().map(draw_for_record)
        for each in FORMATS
    },
    "read, window": lambda: records("tar").shuffle(window=5).map(draw_for_record),
    "read, skips": lambda: records("csv", types={"n": lambda n: 60 // (int(n) % 6)}, errors="skip").map(
        draw_for_record
    ),
    "mix": mixed,
    "mix, window": lambda: mixed().shuffle(window=5),
    "mix until the last": lambda: mix([short(100).repeat(2).map(draw), short(200)], [3, 1], until="last").shuffle(),
    "nested mix": nested,
    "nested mix, repeated": lambda: nested().take(9).repeat(2),
    "maps": lambda: numbers().map(draw).map(draw_async).map(draw, concurrency=3),
    "map with batch_size": lambda: numbers().shuffle().map(draw_each, batch_size=3),
    "map in processes": lambda: numbers().shuffle().map(lambda n: draw(draw_globally(n)), on="process", concurrency=2),
    "filter": lambda: numbers().shuffle().filter(mostly),
    "flat_map": lambda: numbers().shuffle().flat_map(copies),
    "flat_map, window, flat_map": lambda: source(Iterable()).flat_map(copies).shuffle(window=5).flat_map(copies),
    "window": lambda: source(Iterable()).map(draw).shuffle(window=5),
    "two windows": lambda: numbers().shuffle(window=5).map(draw).shuffle(window=7),
    "take": lambda: numbers().shuffle().map(draw).take(15),
    "repeat": lambda: short(0).shuffle().map(draw).repeat(3),
    "repeat for ever": lambda: source(Iterable()).take(5).map(draw).repeat().take(18),
    "skips": lambda: numbers().shuffle().map(fail_sometimes, errors="skip"),
    "skips of a dataset": lambda: source(Dataset(fail_sometimes), errors="skip").shuffle(),
    "retries": lambda: numbers().map(fail_every_other_call(), retries=1),
    "shard, padded": lambda: numbers().shuffle().shard(rank=2, world_size=3).repeat(2),
    "shard, dropped": lambda: source(Dataset()).shuffle().shard(rank=0, world_size=3, even="drop").repeat(2),
}

BATCHES = {
    "no batch": lambda: short(0).shuffle().map(draw),
    "batch, drop_last": lambda: numbers().shuffle().batch(4, drop_last=True),
    "batch, collate": lambda: numbers().shuffle().batch(4, collate=lambda batch: draw(sum(batch))).map(draw),
    "batch of batches": lambda: numbers().shuffle().batch(2, collate=list).map(draw_each).batch(2, collate=list),
    "batch of parquet": lambda: records("parquet").shuffle().batch(4),
    "batch of csv": lambda: records("csv", columns=["n"], types={"n": int}).batch(4),
    "bucket": lambda: numbers().shuffle().map(tokens).bucket(len, 12, window=9, pad=-1),
    "bucket, collate": lambda: numbers().map(tokens).bucket(len, 12, window=9, collate=len).map(draw),
    "pack": lambda: short(1).shuffle().map(tokens).pack(6, eos=0),
    "pack, then draws": lambda: numbers().map(tokens).pack(5).map(lambda row: draw(int(row["input_ids"][0]))).batch(3),
    "mix of batches": lambda: mix([short(0).map(draw).batch(2), short(100).batch(3)], until="last"),
}

# Each of these is sharded over two ranks, and resumed by two and by three.
SHARDED = {
    "dataset": lambda shard: shard(source(Dataset()).shuffle()),
    "iterable": lambda shard: shard(source(Iterable())).shuffle(window=3),
    "stateful iterable": lambda shard: shard(source(StatefulIterable())),
    "tar": lambda shard: shard(records("tar").shuffle()).map(draw_for_record),
    "jsonl": lambda shard: shard(records("jsonl")).map(draw_for_record),
    "parquet": lambda shard: shard(records("parquet").shuffle()).map(draw_for_record),
    "indexed": lambda shard: shard(records("msgpack", indexed=True).shuffle()).map(draw_for_record),
    "mix": lambda shard: mix([shard(numbers().shuffle()).map(draw), shard(short(100)).map(draw)], until="last"),
}

DROP_IN = {
    "in order": lambda: DataLoader(Dataset(int), 4),
    "shuffled": lambda: DataLoader(Dataset(draw_globally), 4, shuffle=True),
    "generator": lambda: DataLoader(Dataset(int), 4, True, drop_last=True, generator=torch.Generator().manual_seed(1)),
    "no batches": lambda: DataLoader(range(8), None, shuffle=True),
    "sampler": lambda: DataLoader(Dataset(int), 2, sampler=data.DistributedSampler(Dataset(), 2, 1)),
    "batch_sampler": lambda: DataLoader(
        Dataset(int), batch_sampler=data.BatchSampler(data.WeightedRandomSampler(range(COUNT), 18), 4, False)
    ),
    "__getitems__": lambda: DataLoader(BatchedDataset(int), 4, shuffle=True),
    "async dataset": lambda: DataLoader(AsyncDataset(int), 4, shuffle=True),
    "iterable": lambda: DataLoader(Iterable(), 4),
    "async iterable": lambda: DataLoader(AsyncIterable(), 4),
    "stateful iterable": lambda: DataLoader(StatefulIterable(), 4),
    "skips": lambda: DataLoader(Dataset(lambda n: n + 0 // (n % 6)), 4, shuffle=True, errors="skip"),
    "sample_timeout": lambda: DataLoader(Dataset(int), 4, shuffle=True, sample_timeout=60),
    "workers": lambda: DataLoader(Dataset(draw_globally), 4, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(Dataset(draw_globally), 4, True, num_workers=2, persistent_workers=True),
    "iterable in workers": lambda: DataLoader(Iterable(draw_globally), 4, num_workers=2),
    "stateful iterable in a worker": lambda: DataLoader(StatefulIterable(), 4, num_workers=1),
}


def loader_of(make):
    return Loader(make(), seed=SEED, max_skipped=None, on_skip=lambda skip: None)


def seed_globally(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def drop_in(make):
    seed_globally(SEED)
    return make()


LOADERS = {
    **{name: partial(loader_of, lambda make=make: make().map(draw).batch(4)) for name, make in SAMPLES.items()},
    **{name: partial(loader_of, make) for name, make in BATCHES.items()},
    **{f"DataLoader, {name}": partial(drop_in, make) for name, make in DROP_IN.items()},
}


def named(weights=None):
    return mix({"a": numbers().shuffle(), "b": records("jsonl").map(draw_for_record), "c": short(100)}, weights)


def windows(samples):
    return samples.batch(4, collate=list).flat_map(lambda rows: [rows[:2], rows[2:]])


def arrays(epoch):
    return (np.array([number]) for number in range(COUNT))


WEIGHTS = {"a": 3, "b": 2, "c": 1}
TOKENS = FILES.parent.parent / "megatron.bin"

# What came after 8ce0c0a, and what has another default since 559f3ad. Each is followed by `.map(draw).batch(2)`.
LATER = {
    "mix without weights": lambda: mix([short(100), numbers()]),
    "mix, repeated": lambda: mix([short(100), numbers()], [2, 1]).repeat(2),
    "mix, repeated for ever": lambda: mix([short(100), numbers()], [2, 1]).repeat().take(40),
    "named mix": named,
    "named mix, weights": lambda: named(WEIGHTS).shuffle(window=5),
    "named mix, by": lambda: mix({"a": numbers().map(tokens), "b": short(100).map(tokens)}, {"a": 2, "b": 1}, by=len),
    "mix of shuffled files": lambda: mix([records("csv").map(draw_for_record), numbers()], [2, 1]).shuffle(),
    "read, files": lambda: records("jsonl").shuffle(files=2).map(draw_for_record),
    "late window": lambda: windows(numbers()).shuffle(window=3),
    "late window of files": lambda: windows(records("tar").map(draw_for_record)).shuffle(window=3),
    "late window of a mix": lambda: windows(mix([short(100), numbers()], until="last")).shuffle(window=3),
    "late shuffle": lambda: windows(numbers()).shuffle(),
    "split": lambda: numbers().split([0.8, 0.2])[0].shuffle(),
    "split of files": lambda: records("jsonl").split([0.8, 0.2])[0].map(draw_for_record),
    "split of arrays": lambda: source(arrays).split([0.8, 0.2])[0],
    "weights": lambda: numbers().shuffle(weights=range(COUNT)),
    "whole documents": lambda: numbers().map(tokens).pack(6, whole=True).map(lambda row: row["input_ids"].tolist()),
    "tokens": lambda: aioloader.tokens(TOKENS, 1).shuffle().map(lambda row: int(row["input_ids"][0])),
    "lanes": lambda: numbers().shuffle().shard(lanes=4),
    "lanes of files": lambda: records("jsonl").shuffle().shard(lanes=2).map(draw_for_record),
    "lanes of an iterable": lambda: source(Iterable()).shard(lanes=3),
    "lanes, one of them empty": lambda: mix([source([100]).repeat(), numbers()], [1, 3]).shard(lanes=2),
}

# Each of these has three ranks, and `shard` as it was by default.
PADDED = {
    "in order": lambda shard: shard(numbers()),
    "shuffled": lambda shard: shard(source(Dataset()).shuffle()),
    "filtered": lambda shard: shard(numbers()).filter(lambda n: n % 7),
    "lanes": lambda shard: shard(numbers().shuffle(), lanes=3),
    "files": lambda shard: shard(records("jsonl").shuffle()).map(draw_for_record),
    "mix": lambda shard: shard(mix([numbers(), numbers(100)], [1, 1])),
}


def in_pairs(make):
    return partial(loader_of, lambda: make().map(draw).batch(2))


def on_three_ranks(make, **options):
    def shard(rank, pipeline, **more):
        return pipeline.shard(rank=rank, world_size=3, **options, **more)

    return [in_pairs(partial(make, partial(shard, rank))) for rank in range(3)]


# The loader of each rank, for every state that 559f3ad has saved.
SAVED = {
    **{name: [make] for name, make in LOADERS.items()},
    **{name: [in_pairs(make)] for name, make in LATER.items()},
    **{f"three ranks, {name}": on_three_ranks(make) for name, make in PADDED.items()},
}


# Running them


def shown(batch):
    if isinstance(batch, torch.Tensor | np.ndarray):
        return f"{batch.dtype}{batch.tolist()}"
    if isinstance(batch, dict):
        return " ".join(f"{key}={shown(value)}" for key, value in batch.items())
    return f"[{' '.join(map(shown, batch))}]" if isinstance(batch, list | tuple) else str(batch)


def epoch_of(loader):
    return [shown(batch) for batch in loader]


def two_epochs(make, state=None):
    """The batches of each, and who was skipped in the second."""
    with make() as loader:
        if state is not None:
            seed_globally(SEED + 1)  # The state alone must bring the draws back.
            loader.load_state_dict(state)
        epochs = [epoch_of(loader), epoch_of(loader)]
        return [*epochs, [skip.index for skip in loader.skipped]]


def state_after(make, batches):
    with make() as loader:
        iterator = iter(loader)
        for _ in range(batches):
            next(iterator)
        return loader.state_dict()


def rank_of(name, rank, world_size):
    def shard(pipeline):
        return pipeline.shard(rank=rank, world_size=world_size, even=None)

    return partial(loader_of, lambda: SHARDED[name](shard).map(draw).batch(3))


def world_of(name, world_size, state=None):
    return [two_epochs(rank_of(name, rank, world_size), state)[:2] for rank in range(world_size)]


# The golden files. A DataLoader's state holds whole generators, so the states are inflated and compressed together.


def inflated(state):
    return {key: [value[:2], zlib.decompress(base64.b64decode(value[2:])).decode()] for key, value in state.items()}


def deflated(state):
    return {
        key: start + base64.b64encode(zlib.compress(text.encode())).decode() for key, (start, text) in state.items()
    }


def read_compressed(name):
    return json.loads(lzma.decompress((GOLDEN / f"{name}.json.xz").read_bytes()))


def recorded(makers, batches):
    """The state of these ranks after so many batches, and the rest of each one's epoch."""
    state, rests = {}, []
    for make in makers:
        state |= state_after(make, batches)
    for make in makers:
        rests.append(two_epochs(make, state)[0])
    assert all(rests), "the state must be from the middle of an epoch"
    return {"state": inflated(state), "rests": rests}
