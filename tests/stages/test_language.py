"""`mix`, `bucket` and `pack`."""

import asyncio
from itertools import chain, count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import Loader, mix, rng, source
from tests.resume import check_resume
from tests.support import Stream, load, notes, until_error


def test_mix_draws_by_weight_and_by_seed():
    mixed = mix([source([letter] * 500).repeat() for letter in "abc"], [3, 1, 0]).take(8000)
    found = load(mixed)
    assert 5850 < found.count("a") < 6150 and "c" not in found
    assert found == load(mixed, prefetch=0) != load(mixed, seed=1)


def test_mix_ends_with_the_first_or_the_last():
    both = [source(range(5)), source(range(100, 200))]
    first, last = load(mix(both, until="first")), load(mix(both, until="last"))
    assert [n for n in first if n < 100] == list(range(5)) and first == last[: len(first)] != last
    assert [n for n in last if n >= 100] == list(range(100, 200)) and len(Loader(mix(both, until="last"))) == 105
    with pytest.raises(TypeError, match="no len"):
        len(Loader(mix(both, until="first")))


def test_the_parts_of_a_mix_have_their_own_workers_draws_orders_and_names():
    def part(sign):
        return source(range(1, 30)).map(lambda n: (sign * n, rng().random()), name=f"times {sign}")

    with Loader(mix([part(1), mix([part(-1)])], until="last").shuffle()) as loader:
        found = list(loader)
        assert [stage.name for stage in loader.stats().stages] == [
            "source",
            "times 1",
            "source",
            "times -1",
            "mix",
            "mix",
        ]
    positive, negative = [n for n, _ in found if n > 0], [-n for n, _ in found if n < 0]
    assert sorted(positive) == sorted(negative) == list(range(1, 30)) and positive != negative
    assert len({draw for _, draw in found}) == 58
    with Loader(mix([source([1]), source([1, 0])], until="last").map(lambda n: 1 / n)) as loader:
        assert "sample 1 of the mix's pipeline 1" in notes(until_error(loader)[1])


def test_live_streams_in_a_mix_go_on_and_others_start_again():
    with Loader(mix([source(count(100), live=True), source(range(3))])) as loader:
        found = list(loader) + list(loader)
    live = [n for n in found if n >= 100]
    assert [n for n in found if n < 100] == [0, 1, 2] * 2 and live == list(range(100, 100 + len(live)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one or more"),
        (([[1]],), "pipelines"),
        (([source([1])], [1, 2]), "weights"),
        (([source([1])], [0]), "zero"),
    ],
)
def test_a_bad_mix_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mix(*arguments)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("until", ["first", "last"])
def test_mix_resumes_at_every_cut(until, ordered):
    def build(concurrency):
        skipping = source(range(100, 112)).map(lambda n: n + 0 // (n % 5), errors="skip").shuffle(window=3)
        mixed = mix([source(Stream(9)), skipping, source(range(50, 53)).repeat(2)], [1, 2, 1], until=until)
        return mixed.map(lambda n: n + rng().random(), concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) > 10


@given(
    st.lists(st.lists(st.integers(1, 99), max_size=20), max_size=12), st.integers(1, 9), st.sampled_from([None, 100])
)
def test_pack_loses_no_token_and_restarts_positions(documents, length, eos):
    rows = load(source(documents).pack(length, eos=eos, pad=-1))
    ids, positions, mask = (
        [n for row in rows for n in row[key].tolist()] for key in ("input_ids", "position_ids", "attention_mask")
    )
    whole = [document + [eos] * (eos is not None) for document in documents]
    tokens = list(chain(*whole))
    filler = -len(tokens) % length
    assert ids == tokens + [-1] * filler and mask == [1] * len(tokens) + [0] * filler
    within = [at for document in whole for at in range(len(document))]
    assert positions == [min(at, place % length) for place, at in enumerate(within)] + [0] * filler


def test_pack_takes_arrays_and_tokenizer_output_and_names_anything_else():
    good = [np.array([1], np.uint16), torch.tensor([2]), {"input_ids": [3]}, (4,)]
    for bad in ("text", [0.5], [[1, 2]], {"text": "a"}):
        with Loader(source([*good, bad]).pack(2).batch(2)) as loader:
            (batch,), error = until_error(loader)
        assert batch["input_ids"].tolist() == [[1, 2], [3, 4]] and batch["input_ids"].dtype == torch.int64
        assert "token ids" in str(error) and "sample 4" in notes(error)


@pytest.mark.parametrize("ordered", [True, False])
def test_pack_resumes_at_every_cut(ordered):
    def build(concurrency):
        rows = source(range(14)).shuffle().map(lambda n: [10 * n + at for at in range(n * 5 % 13)]).pack(4)
        return rows.map(lambda row: str([row, rng().random()]), concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) == 20


@given(st.lists(st.integers(0, 20), max_size=60), st.integers(20, 70), st.integers(1, 30))
def test_bucket_keeps_to_its_budget_and_gives_each_sample_once(lengths, budget, window):
    samples = [{"n": n, "tokens": [n + 1] * length} for n, length in enumerate(lengths)]
    batches = load(source(samples).bucket(lambda sample: len(sample["tokens"]), budget, window=window, pad=-1))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(len(lengths)))
    for batch in batches:
        longest = max(batch["lengths"].tolist())
        assert batch["tokens"].numel() <= budget and batch["lengths"].tolist() == [lengths[n] for n in batch["n"]]
        assert batch["tokens"].tolist() == [[n + 1] * lengths[n] + [-1] * (longest - lengths[n]) for n in batch["n"]]


def test_bucket_wastes_little_and_shuffles_its_batches():
    clips = [(torch.ones(2, n), f"clip {n}") for n in np.random.default_rng(0).integers(10, 400, 2000).tolist()]
    batches = load(source(clips).bucket(lambda clip: clip[0].shape[1], 4000))
    assert sum(audio.sum() for audio, _, _ in batches) > 0.95 * sum(audio.numel() for audio, _, _ in batches)
    assert all(list(names) == [f"clip {n}" for n in lengths] for _, names, lengths in batches)
    longest = [audio.shape[2] for audio, _, _ in batches[:20]]
    assert longest != sorted(longest)
    ((padded, lengths),) = load(source([[1, 2], [3]]).bucket(len, 4))
    assert (padded.tolist(), lengths.tolist()) == ([[3, 0], [1, 2]], [1, 2])


@pytest.mark.parametrize("channels", [[1, 1, 1], [1, 2, 1], [3, 3, 3]])
def test_bucket_refuses_a_length_that_counts_channels(channels):
    sounds = source([{"audio": torch.ones(count, 4 + n), "text": "a"} for n, count in enumerate(channels)])
    assert load(sounds.bucket(lambda sound: sound["audio"].shape[-1], 18))[0]["lengths"].tolist() == [4, 5, 6]
    with pytest.raises(ValueError, match=r"counts channels.*return shape\[-1\]"):
        load(sounds.bucket(lambda sound: len(sound["audio"]), 16))


def test_bucket_takes_equal_lengths_that_are_not_channels():
    aligned = [{"tokens": [1, 2], "alignment": torch.ones(2, frames)} for frames in (5, 6)]
    assert load(source(aligned).bucket(lambda each: len(each["tokens"]), 16))[0]["alignment"].shape == (2, 2, 6)
    assert load(source([torch.ones(3, 5)] * 4).bucket(len, 16))[0][0].shape == (4, 3, 5)


def test_bucket_names_a_sample_that_cannot_fit():
    for length, message in ((len, "over max_tokens=3"), (lambda sample: 0.5 if sample[1:] else 1, "whole number")):
        with Loader(source(["a", "long"]).bucket(length, 3, collate=list)) as loader:
            _, error = until_error(loader)
        assert message in str(error) and "sample 1" in notes(error)


@pytest.mark.parametrize("ordered", [True, False])
def test_bucket_resumes_at_every_cut(ordered):
    async def collate(samples):
        await asyncio.sleep(0)
        return [n + rng().random() for n in samples]

    def build(concurrency):
        return (
            source(range(30))
            .shuffle()
            .map(abs, concurrency=concurrency)
            .bucket(lambda n: n % 7, 12, window=11, collate=collate)
        )

    assert len(check_resume(build, ordered=ordered)) > 8
