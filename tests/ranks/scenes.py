"""Run by each of three ranks of a real process group. Each scene's result goes into a JSON file."""

import json
import random
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

from aioloader import DataLoader, Loader, LoaderError, mix, rng, source
from tests.support import Stream

RANK, PORT, FOLDER = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
SCENES = []
scene = SCENES.append


def uneven(data=range(60), **options):
    """Ranks 0, 1 and 2 keep 20, 10 and 5 samples."""
    kept = source(data).shard(**{"even": "pad"} | options).filter(lambda n: n // 3 % 2 ** (n % 3) == 0)
    return kept.map(lambda n: [n, rng().random()]).batch(2, collate=list)


def train(batches, group=None):
    """With a collective in each step, which would hang if the ranks differed."""
    found = []
    for batch in batches:
        dist.all_reduce(torch.ones(1), group=group)
        found.append(batch)
    return found


def evened(pipeline, group=None, **options):
    with Loader(pipeline, **options) as loader:
        batches, stats = train(loader, group), loader.stats()
        assert len(train(loader, group)) == len(batches)
        return {"batches": batches, "padded": stats.padded_batches, "dropped": stats.dropped_batches}


@scene
def evening():
    return {
        f"{even} {prefetch}": evened(uneven(even=even), prefetch=prefetch)
        for even in ("pad", "drop")
        for prefetch in (0, 4)
    }


@scene
def nothing_of_its_own():
    def pipeline(even):
        return source(Stream(9)).shard(even=even).map(lambda n: n // (n % 3 > 0), errors="skip")

    with Loader(pipeline("pad")) as padding, Loader(pipeline("drop")) as dropping:
        return [train(padding), padding.stats().skips, padding.stats().padded, train(dropping)]


@scene
def live():
    with Loader(source(iter(range(7))).shard(even="pad")) as loader:
        return train(loader)


@scene
def subgroup():
    group = dist.new_group([0, 2])
    if RANK != 1:
        with Loader(source(Stream(5)).shard(group=group, even="pad")) as loader:
            return [train(loader, group), list(loader.state_dict(all_ranks=True))]


@scene
def mesh():
    return list(
        Loader(source(range(6)).shard(group=init_device_mesh("cpu", (3, 1), mesh_dim_names=("dp", "tp"))["dp"]))
    )


@scene
def resumed_at_every_step():
    with Loader(uneven()) as unbroken:
        whole, states = [], []
        for batch in unbroken:
            whole.append(batch)
            states.append(unbroken.state_dict())
    rests = []
    for state in states:
        with Loader(uneven()) as loader:
            loader.load_state_dict(state)
            rests.append(train(loader))
    return [rest == whole[at + 1 :] for at, rest in enumerate(rests)]


@scene
def checkpointers():
    with Loader(uneven()) as first, Loader(uneven()) as second, Loader(uneven()) as third:
        batches = iter(first)
        train(islice(batches, 4))
        dcp.save({"data": first}, checkpoint_id=FOLDER / "dcp")
        everyone = first.state_dict(all_ranks=True)
        if RANK == 0:
            torch.save(everyone, FOLDER / "all.pt")
        rest = train(batches)
        dcp.load({"data": second}, checkpoint_id=FOLDER / "dcp")
        third.load_state_dict(torch.load(FOLDER / "all.pt", weights_only=True))
        return [
            len(rest),
            train(second) == rest,
            train(third) == rest,
            list(DataLoader([1]).state_dict(all_ranks=True)),
        ]


@scene
def from_five_ranks():
    def pipeline(**options):
        return source(range(200)).shuffle(window=12).shard(**options).batch(4, collate=list)

    state, before = {}, []
    for rank in range(5):
        with Loader(pipeline(rank=rank, world_size=5)) as old:
            before += islice(old, 4)
            state |= old.state_dict()
    with Loader(pipeline()) as loader:
        loader.load_state_dict(state)
        return [before, train(loader)]


@scene
def own_data():
    def loader():
        return Loader(source(range(10 * RANK, 10 * RANK + 4 + RANK)).shard(rank=0, world_size=1))

    with loader() as first, loader() as second:
        seen = list(islice(first, RANK + 1))
        second.load_state_dict(first.state_dict(all_ranks=True))
        return seen + list(second)


def failure(action):
    try:
        action()
    except LoaderError as error:
        return str(error)


@scene
def silent_and_leaving_peers():
    with Loader(uneven(timeout=0.5), seed=1) as silent, Loader(uneven(), seed=2, prefetch=0) as leaving:
        found = [failure(lambda: list(silent)), failure(lambda: silent.state_dict(all_ranks=True))] if RANK == 2 else []
        dist.barrier()
        return [*found, failure(lambda: list(islice(leaving, 2 if RANK == 0 else None)))]


@scene
def alone_without_evening():
    return [len(list(Loader(uneven(even=None)))), len(list(Loader(source(range(7)).shard().batch(2))))] if RANK else []


def in_turn(pipeline, epoch=0, **options):
    """What each rank gets, or its error, if rank 0 begins first."""
    with Loader(pipeline, **options) as loader:
        loader.set_epoch(epoch)
        batches = iter(loader) if RANK == 0 else None
        first = [next(batches)] if batches else []
        dist.barrier()
        try:
            return len(first + list(batches or loader))
        except LoaderError as error:
            return str(error)


@scene
def differences():
    numbers = list(range(60))
    own_order = random.Random(RANK).sample(numbers, 60)
    return {
        "seed": in_turn(source(numbers).shuffle().shard(), seed=RANK),
        "seed, agreed end": in_turn(source(numbers).shuffle().shard().filter(bool), seed=RANK),
        "epoch": in_turn(source(numbers).shuffle().shard().map(abs), epoch=RANK),
        "harmless seed": in_turn(source(numbers).shard(), seed=RANK),
        "length": in_turn(source(range(60 + 3 * RANK)).shard().map(abs)),
        "list": in_turn(source(own_order).shard().map(int)),
        "function": in_turn(source(lambda epoch: own_order).shard(even=None)),
        "iterable": in_turn(source(lambda epoch: iter(own_order)).shard(even=None).batch(10)),
    }


def reweighted(changes, *, first=None, **shard):
    """An epoch in which each of `changes` sets the weight of 'b' after that step, and the rest of it once resumed."""
    parts = {"a": source(range(50)), "b": source(range(100, 131))}
    pipeline = mix(parts, first or {"a": 1, "b": 1}, until="last").shuffle().shard(**shard).batch(3, collate=list)
    with Loader(pipeline) as loader, Loader(pipeline) as resumed:
        found = []
        for batch in loader:
            found.append(batch)
            if len(found) in changes:
                loader.set_weights({"a": 1, "b": changes[len(found)]})
                resumed.load_state_dict(loader.state_dict())
        return found, list(resumed)


@scene
def set_weights():
    return {
        "auto": reweighted({2: 0, 4: 5}),
        "same sources": reweighted({2: 3, 4: 5}),
        "lanes": reweighted({2: 0, 4: 5}, lanes=6),
        "drop": reweighted({2: 0, 4: 5}, even="drop"),
        "joins": reweighted({2: 1}, first={"a": 1, "b": 0}),
        "leaves": reweighted({1: 0}),
    }


@scene
def other_weights():
    with Loader(mix({"a": source(range(9)), "b": source(range(9))}).shuffle().shard().filter(bool)) as loader:
        loader.set_weights({"a": 1, "b": RANK})
        return failure(lambda: list(loader))


@scene
def rank_0_exits_with_the_store():
    with Loader(uneven(range(600))) as loader:
        return len(list(loader))


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{PORT}", rank=RANK, world_size=3)
    results = {}
    for each in SCENES:
        dist.barrier()
        results[each.__name__] = each()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
