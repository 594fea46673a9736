"""Mixes that change at a resume, weigh by a measure, or have live sources."""

import asyncio
import json
from collections import Counter
from itertools import combinations, islice
from pathlib import Path

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch.utils.data import Subset

from aioloader import Loader, StateError, mix, read, rng, source
from tests.resume import check_resume
from tests.support import Numbers, Stream, load, notes

N = 24
BASES = {"a": 100, "b": 200, "c": 300, "d": 400}


def document(number):
    return [10 * number + at for at in range(1 + number % 5)]


def flaky(tokens):
    if tokens[0] % 70 == 0:
        raise ValueError(tokens)
    return tokens


def part(name):
    numbers = {
        "a": lambda: source(Numbers(N)).shuffle(),
        "b": lambda: source(Stream(N)),
        "c": lambda: source(range(N)).shuffle(window=4),
        "d": lambda: source(range(N)),
    }[name]()
    documents = numbers.map(lambda number: document(BASES[name] + number))
    if name == "d":
        return documents.pack(7).map(tokens_of)
    return documents.map(flaky, errors="skip") if name == "a" else documents


def tokens_of(row):
    return row["input_ids"][row["attention_mask"] == 1].tolist()


def joined(lists):
    return [token for each in lists for token in each]


# Each takes lists of tokens and gives lists of the same tokens.
AFTER = {
    "window": lambda p: p.shuffle(window=5),
    "pack": lambda p: p.pack(4).map(tokens_of),
    "whole": lambda p: p.pack(4, whole=True, window=4, too_long="split").map(tokens_of),
    "bucket": lambda p: p.bucket(lambda _: 1, 2, window=5, collate=joined),
    "group": lambda p: p.group(lambda some: [range(0, len(some), 2), range(1, len(some), 2)], 5, joined),
    "keyed": lambda p: p.batch(2, key=lambda tokens: sum(tokens) % 3, collate=joined),
    "balance": lambda p: p.balance(sum, window=4),
    "flat_map": lambda p: p.flat_map(lambda tokens: [[token] for token in tokens]),
    "list map": lambda p: p.map(list, batch_size=3),
    "filter": lambda p: p.filter(bool),
    "batch": lambda p: p.batch(2, collate=joined),
    "repeat": lambda p: p.repeat(1),
}
weightings = st.dictionaries(st.sampled_from(list(BASES)), st.integers(0, 3), min_size=1).filter(
    lambda weights: any(weights.values())
)
phases = st.lists(st.tuples(weightings, st.sampled_from([1, 2, 4]), st.integers(0, 5), st.booleans()), max_size=4)


def mixed(weights, **options):
    return mix({name: part(name) for name in weights}, weights, until="last", **options)


def run_phases(phases, after, sharding, workers=0):
    found, state = [], None
    for weights, world, steps, measured in [*phases, (dict.fromkeys(BASES, 1), 2, None, False)]:
        states = {}
        for rank in range(1 if sharding is None else world):
            pipeline = mixed(weights, by=len if measured else None)
            if sharding is not None:
                pipeline = pipeline.shard(rank=rank, world_size=world, even=None, **sharding)
            for stage in after:
                pipeline = AFTER[stage](pipeline)
            with Loader(pipeline, seed=3, workers=workers, on_skip=lambda _: None) as loader:
                if state:
                    loader.load_state_dict(state)
                batches = list(islice(loader, steps))
                if steps is not None and len(batches) < steps:
                    return None  # Its epoch ended before the others had joined.
                found += joined(batches)
                states |= loader.state_dict()
        state = json.loads(json.dumps(states))
    return found


EVERY_TOKEN = joined(
    document(base + at) for name, base in BASES.items() for at in range(N) if name != "a" or (base + at) % 7
)
CHANGES = [({"a": 1, "b": 2}, 2, 2, False), ({"c": 1, "b": 1}, 1, 3, True), ({"c": 1, "b": 1}, 4, 1, True)]


def cuts_a_group(after):
    return any(
        one in ("pack", "whole", "bucket", "group", "keyed", "batch") and later in ("pack", "whole", "flat_map")
        for one, later in combinations(after, 2)
    )


def test_a_change_is_refused_where_half_a_batch_may_have_been_delivered():
    with pytest.raises(StateError, match=r"'pack' cuts up what 'joined' has put together.*map\(batch_size=\)"):
        run_phases([({"a": 1}, 1, 1, False)], ["batch", "pack"], None)


stages = st.lists(st.sampled_from(list(AFTER)), max_size=3).filter(lambda after: not cuts_a_group(after))


@pytest.mark.slow
@given(phases, stages, st.sampled_from([None, {}, {"lanes": 4}]))
@example(CHANGES, ["window", "pack", "window"], {})
@example(CHANGES, ["flat_map", "whole"], {})
@example([({"d": 1}, 4, 1, False)], ["pack"], {})
@example(CHANGES, ["pack", "bucket"], {"lanes": 4})
@example(CHANGES, ["group"], {})
@example(CHANGES, ["keyed", "balance"], {})
def test_every_token_comes_once_however_the_mix_and_the_world_change(phases, after, sharding):
    found = run_phases(phases, after, sharding)
    assume(found is not None)
    left = Counter(EVERY_TOKEN)
    left.subtract(found)
    assert {token: count for token, count in left.items() if count} == {}


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.slow
@pytest.mark.parametrize("sharding", [None, {"lanes": 4}])
def test_workers_give_the_same_batches_across_changes(sharding):
    changes = [(weights, 1, steps, measured) for weights, _, steps, measured in CHANGES[:2]]
    alone = run_phases(changes, ["window", "pack"], sharding)
    assert sorted(alone) == EVERY_TOKEN and run_phases(changes, ["window", "pack"], sharding, workers=2) == alone


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("by", [None, len])
def test_an_unchanged_mix_resumes_at_every_cut(ordered, by):
    def build(concurrency):
        parts = {name: source(range(base, base + 7)).shuffle().map(document) for name, base in BASES.items()}
        rows = mix(parts, {"a": 1, "b": 2, "c": 3, "d": 1}, until="last", by=by).shuffle(window=4).pack(7)
        return rows.map(tokens_of, concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) > 5


def drawing(weights):
    parts = {name: source(range(50)).shuffle().map(lambda n, name=name: (name, n, rng().random())) for name in weights}
    return mix(parts, weights, until="last")


def test_a_source_keeps_its_order_and_its_draws_beside_any_others():
    found = []
    state = None
    for weights in ({"b": 1, "c": 1}, {"a": 1, "c": 1}, {"b": 5, "a": 1}):
        with Loader(drawing(weights)) as loader:
            if state:
                loader.load_state_dict(state)
            found += islice(loader, 30)
            state = loader.state_dict()
    own = [each for each in found if each[0] == "b"]
    assert len(own) > 30 and own == load(drawing({"b": 1}))[: len(own)]


def test_one_line_says_what_has_changed(caplog):
    def resumed(weights, state):
        with Loader(drawing(weights)) as loader:
            loader.load_state_dict(state)
            return list(islice(loader, 5)), loader.state_dict()

    with Loader(drawing({"a": 1, "b": 1})) as loader:
        state, following = loader.state_dict(), list(islice(loader, 5))
    assert resumed({"a": 2, "b": 2}, state)[0] == following and caplog.messages == []
    assert resumed({"b": 1, "a": 1}, state)[0] == following and "another order" in caplog.messages[0]
    _, state = resumed({"a": 3, "c": 1}, state)
    resumed({"a": 3, "b": 1}, state)
    _, changed, back = caplog.messages
    assert "'b' is removed; the weight of 'a' goes from 0.5 to 0.75; 'c' is new, with weight 0.25" in changed
    assert "'b' is back where it stopped" in back


class Rows(Numbers):
    def __init__(self, path):
        super().__init__(5)
        self._path = path


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("kind", ["list", "dataset", "subset", "files"])
def test_two_sources_of_equal_length_cannot_be_swapped(tmp_path, named, kind):
    for name in "xy":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.jsonl").write_text("1\n2\n")
    one = {
        "list": lambda name: source([name] * 5),
        "dataset": lambda name: source(Rows(name)),
        "subset": lambda name: source(Subset(Numbers(200), range(ord(name), ord(name) + 5))),
        "files": lambda name: read(tmp_path / name),
    }[kind]

    def loader(first, second):
        return Loader(mix({"a": one(first), "b": one(second)} if named else [one(first), one(second)]))

    state = loader("x", "y").state_dict()
    loader("x", "y").load_state_dict(state)
    with pytest.raises(StateError, match="Swap them back"):
        loader("y", "x").load_state_dict(state)


def test_a_source_that_has_changed_is_named():
    state = Loader(mix({"a": source(range(5)), "b": source(range(6))})).state_dict()
    with pytest.raises(StateError, match=r"source 'b' has a source of 6 samples there.*new name"):
        Loader(mix({"b": source(range(7))})).load_state_dict(state)


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("workers", [0, 2])
def test_by_len_weighs_by_tokens_and_stats_show_it(workers):
    parts = {"long": source([{"input_ids": [1] * 20}] * 10).repeat(), "short": source([[2] * 2] * 1000).repeat()}
    pipeline = mix(parts, {"long": 1, "short": 3}, by=len).shard(lanes=2).pack(40).take(20)
    with Loader(pipeline, workers=workers) as loader:
        tokens = Counter(joined(map(tokens_of, loader)))
        long, short = loader.stats().sources
        assert "source 'long': 2" in str(loader.stats())
    assert tokens == {1: 400, 2: 1200}
    assert (long.name, short.passes) == ("long", 1) and long.passes >= 2 and long.count >= 20
    assert long.share == pytest.approx(0.25, abs=0.03) and short.share == pytest.approx(1 - long.share)


@pytest.mark.parametrize(("by", "message"), [(len, "tokenize before the mix"), (lambda _: -1, "0 or more")])
def test_a_measure_that_makes_no_sense_names_the_sample(by, message):
    with pytest.raises(TypeError, match=message) as raised:
        load(mix({"a": source([{"text": "x"}])}, by=by))
    assert "sample 0 of the mix's pipeline 'a'" in notes(raised.value)


def test_a_source_of_empty_documents_does_not_take_every_turn():
    assert [1] in load(mix({"a": source([[]]).repeat(), "b": source([[1]]).repeat()}, by=len).take(3))


def test_weights_and_pipelines_must_have_the_same_names():
    with pytest.raises(ValueError, match=r"weights are for \['b'\], but the pipelines are \['a'\]"):
        mix({"a": source([1])}, {"b": 1})
    with pytest.raises(TypeError, match="need pipelines by name"):
        mix([source([1])], {"a": 1})


@pytest.mark.parametrize("named", [True, False])
async def test_an_idle_live_source_holds_up_no_other(named):
    quiet, busy = asyncio.Queue(), asyncio.Queue()
    parts = {"quiet": source(quiet), "busy": source(busy)}
    async with Loader(mix(parts if named else parts.values(), [100, 1])) as loader:
        samples = aiter(loader)
        for queue, numbers in ((busy, range(50)), (quiet, range(50, 55)), (busy, range(55, 60))):
            for number in numbers:
                queue.put_nowait(number)
            assert [await anext(samples) for _ in numbers] == list(numbers)
        quiet.put_nowait("kept")
        assert await anext(aiter(loader)) == "kept"


async def test_live_sources_that_have_something_keep_to_their_weights():
    queues = [asyncio.Queue(), asyncio.Queue()]
    for at, queue in enumerate(queues):
        for _ in range(2000):
            queue.put_nowait(at)
    async with Loader(mix(map(source, queues), [3, 1]).take(1000)) as loader:
        assert 200 < sum([sample async for sample in loader]) < 300


def golden_pipeline(weights, rank, world):
    documents = mixed(weights, by=len).shard(rank=rank, world_size=world, even=None)
    return documents.shuffle(window=3).pack(6).map(tokens_of)


def test_a_stored_state_of_a_named_mix_opens():
    golden = json.loads((Path(__file__).parents[1] / "golden/state_named_mix.json").read_text())
    with Loader(golden_pipeline(dict.fromkeys(BASES, 1), 0, 1), seed=5, on_skip=lambda _: None) as loader:
        loader.load_state_dict(golden["state"])
        assert list(loader) == golden["rest"]
    assert sorted(golden["before"] + joined(golden["rest"])) == EVERY_TOKEN
