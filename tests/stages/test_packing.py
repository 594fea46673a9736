"""What `pack` carries, `whole=True`, `collate_packed`, and the padding of `bucket`."""

import threading
from collections import Counter, namedtuple
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import CollateError, Loader, collate_packed, source
from tests.resume import check_resume
from tests.support import PATIENCE, load, notes


def chat(number, length):
    ids = [1000 * (number + 1) + at for at in range(length)]
    labels = [-100 if at < length // 2 else token for at, token in enumerate(ids)]
    return {"input_ids": ids, "labels": labels, "weight": [token / 2 for token in ids], "text": "x" * length}


def chats(lengths):
    return [chat(number, length) for number, length in enumerate(lengths)]


def as_lists(row):
    return {name: value.tolist() for name, value in row.items()}


def pieces_of(rows):
    found = []
    for row in map(as_lists, rows):
        for token, position, real in zip(row["input_ids"], row["position_ids"], row["attention_mask"], strict=True):
            if real:
                found += [[]] * (position == 0)
                found[-1].append(token)
    return found


@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 12), st.booleans())
def test_every_aligned_field_stays_with_its_token(lengths, length, whole):
    documents = chats(lengths)
    options = {"whole": True, "window": 5, "too_long": "split"} if whole else {}
    found = []
    for row in map(as_lists, load(source(documents).pack(length, **options))):
        assert row.keys() == {"input_ids", "position_ids", "attention_mask", "labels", "weight"}
        found += zip(row["input_ids"], row["labels"], row["weight"], strict=True)
    wanted = [each for one in documents for each in zip(one["input_ids"], one["labels"], one["weight"], strict=True)]
    assert sorted(each for each in found if each != (0, -100, 0)) == wanted


@given(st.lists(st.integers(0, 8), max_size=30), st.integers(1, 9))
def test_whole_cuts_no_document(lengths, window):
    documents = chats(lengths)
    rows = load(source(documents).pack(8, whole=True, window=window))
    assert sorted(pieces_of(rows)) == [each["input_ids"] for each in documents if each["input_ids"]]
    assert all(row["attention_mask"].any() for row in rows)


@pytest.mark.parametrize(("length", "median"), [(512, 60), (2048, 300), (4096, 100)])
def test_whole_fills_its_rows_on_a_long_tailed_mix(length, median):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, 8000).clip(1, length).astype(int)
    rows = load(source([np.ones(size, int) for size in lengths]).pack(length, whole=True))
    assert sum(int(row["attention_mask"].sum()) for row in rows) == lengths.sum() > 0.98 * length * len(rows)


def test_a_document_that_is_too_long_is_named_or_cut():
    documents = source([[1], [2, 3, 4, 5]])
    with pytest.raises(ValueError, match=r"5 tokens with its eos.*too_long=") as raised:
        load(documents.pack(4, eos=9, whole=True))
    assert "sample 1" in notes(raised.value)
    assert sorted(pieces_of(load(documents.pack(3, eos=9, whole=True, too_long="truncate")))) == [[1, 9], [2, 3, 4]]
    assert sorted(pieces_of(load(documents.pack(3, eos=9, whole=True, too_long="split")))) == [
        [1, 9],
        [2, 3, 4],
        [5, 9],
    ]


@pytest.mark.parametrize("options", [{"window": 5}, {"too_long": "split"}, {"whole": True, "too_long": "drop"}])
def test_options_that_would_do_nothing_are_refused(options):
    with pytest.raises(ValueError, match="too_long"):
        source([[1]]).pack(4, **options)


def test_eos_is_learned_only_after_a_token_that_is():
    labelled = [([1, 2], [-100, 2]), ([3, 4], [3, -100]), ([5, 6], [0, 1])]
    (row,) = load(source([{"input_ids": ids, "labels": labels} for ids, labels in labelled]).pack(9, eos=7))
    assert row["labels"].tolist() == [-100, 2, 7, 3, -100, -100, 0, 1, -100]


def test_a_tokenizers_padding_is_not_packed():
    padded = {"input_ids": torch.tensor([0, 5, 6]), "attention_mask": torch.tensor([0, 1, 1]), "labels": [0, 5, 6]}
    (row,) = map(as_lists, load(source([padded] * 2).pack(4)))
    assert row["input_ids"] == row["labels"] == [5, 6, 5, 6]


def test_fields_that_cannot_be_carried_raise_or_warn(caplog):
    with pytest.raises(ValueError, match="each of the 2 'input_ids', but it has 3"):
        load(source([{"input_ids": [1, 2], "labels": [1, 2, 3]}]).pack(4))
    load(source([{"input_ids": [1, 2], "labels": 1}] * 9).pack(4))
    assert caplog.text.count("leaves out the field 'labels'") == 1
    load(source([{"input_ids": [1] * 20, "loss_mask": [1] * 19}]).pack(4))
    assert "leaves out the field 'loss_mask'" in caplog.text
    (row,) = load(source([{"input_ids": [1, 2], "labels": [-100, 2], "kind": [1, 1]}, [3, 4]]).pack(4))
    assert row["labels"].tolist() == [-100, 2, 3, 4] and "kind" not in row
    assert "every token of the latter is learned" in caplog.text and "leaves out the field 'kind'" in caplog.text


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("too_long", ["truncate", "split"])
def test_whole_resumes_at_every_cut(ordered, too_long):
    def build(concurrency):
        documents = source(chats([3, 0, 7, 2, 2, 5, 1, 9, 4, 0, 0, 0, 0, 6, 3])).shuffle()
        rows = documents.map(dict, concurrency=concurrency).pack(6, whole=True, window=4, too_long=too_long)
        return rows.map(as_lists, concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) > 5


@pytest.mark.parametrize("count", [7, 30])
def test_an_unordered_resume_counts_the_rows_that_overtook_a_slow_one(count):
    released = threading.Event()

    def first_token(row):
        token = int(row["input_ids"][0])
        assert token or released.wait(PATIENCE)
        return token

    def loader(concurrency, **options):
        rows = source([[token] for token in range(count)]).pack(2).map(first_token, concurrency=concurrency)
        return Loader(rows, ordered=False, **options)

    with loader(2) as first:
        found, state = list(islice(first, 3)), first.state_dict()
        released.set()
    with loader(1, prefetch=0) as second, loader(1) as third:
        second.load_state_dict(state)
        found += islice(second, 1)
        third.load_state_dict(second.state_dict())
        assert sorted(found + list(third)) == list(range(0, count, 2))


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("one_row", [False, True])
def test_packed_documents_get_the_logits_and_the_loss_that_they_get_alone(family, attention, one_row):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    documents = [torch.randint(1, 50, (size,)) for size in (5, 9, 3, 12, 2, 7, 4)]
    stack = partial(collate_packed, flash_attention=one_row)
    (batch,) = load(source(documents).pack(16, whole=True).batch(8, collate=stack))
    with torch.no_grad():
        packed, alone = model(**batch), [model(each[None], labels=each[None]) for each in documents]
    tokens, logits = batch["input_ids"].flatten(), packed.logits.flatten(0, 1)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    for document, own in zip(documents, alone, strict=True):
        (start,) = [at for at in starts if torch.equal(tokens[at : at + len(document)], document)]
        torch.testing.assert_close(logits[start : start + len(document)], own.logits[0], atol=1e-3, rtol=1e-3)
    counts = torch.tensor([len(each) - 1 for each in documents])
    torch.testing.assert_close(packed.loss, (torch.stack([own.loss for own in alone]) * counts).sum() / counts.sum())


def test_collate_packed_gives_what_a_model_takes():
    rows = load(source([[1, 2, 3], [4, 5]]).pack(4, pad=9))
    batch = collate_packed(rows)
    assert batch.pop("use_cache") is False
    assert as_lists(batch) == {
        "input_ids": [[1, 2, 3, 4], [5, 9, 9, 9]],
        "position_ids": [[0, 1, 2, 0], [0, 0, 1, 2]],
        "labels": [[-100, 2, 3, -100], [-100] * 4],
    }
    flat = collate_packed(rows, flash_attention=True)
    assert flat["input_ids"].shape == (1, 8) and flat["max_length_q"] == flat["max_length_k"] == 3
    assert flat["cu_seq_lens_q"].tolist() == [0, 3, 4, 5, 8] and flat["cu_seq_lens_k"].dtype == torch.int32


def test_collate_packed_names_what_is_not_a_packed_row():
    with pytest.raises(CollateError, match=r"rows that pack\(\) makes, but got the keys \['input_ids'\]"):
        collate_packed([{"input_ids": [1]}])
    rows = load(source([[1, 2], {"input_ids": [3, 4], "kind": [0, 1]}]).pack(2))
    with pytest.raises(CollateError, match="only some of the packed rows have the field 'kind'"):
        collate_packed(rows)


def speech(count):
    return {"audio": np.ones(count, np.float32), "labels": [7] * count}


Pair = namedtuple("Pair", "audio labels")


@pytest.mark.parametrize(
    ("shape", "pad"), [(dict, "labels"), (lambda each: tuple(each.values()), 1), (lambda each: Pair(**each), "labels")]
)
def test_bucket_pads_each_field_with_its_own_value(shape, pad):
    (batch,) = load(source([1, 2]).map(speech).map(shape).bucket(lambda _: 1, 9, pad={pad: -100}))
    audio, labels, _ = batch.values() if isinstance(batch, dict) else batch
    assert (audio.tolist(), labels.tolist()) == ([[1, 0], [1, 1]], [[7, -100], [7, 7]])


def test_bucket_widens_a_type_that_cannot_hold_its_value_and_counts_positions_from_the_top():
    samples = [(([1] * size, [2] * size), np.full(size, 3, np.uint16)) for size in (1, 2)]
    (((_, inner), labels, _),) = load(source(samples).bucket(lambda _: 1, 9, pad={1: -100}))
    assert (inner.tolist(), labels.tolist()) == ([[2, 0], [2, 2]], [[3, -100], [3, 3]])


def test_bucket_tells_of_a_value_that_is_likely_wrong(caplog):
    samples = source([1, 2, 1, 2]).map(speech)
    with pytest.raises(CollateError, match=r"'label', but .*\['audio'\], \['labels'\]"):
        load(samples.bucket(lambda _: 1, 2, pad={"label": -100}))
    for pad in (0, -100):
        load(samples.bucket(lambda _: 1, 2, pad=pad))
    assert Counter("pad={'labels': -100}" in each for each in caplog.messages) == {True: 2}
    with pytest.raises(TypeError, match="pad must be a number"):
        samples.bucket(len, 2, pad={"labels": "x"})
