"""What `pack` carries, `whole=True`, `collate_packed`, and the padding of `bucket`."""

import threading
from collections import namedtuple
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


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("labels", [1, 2, 3]), ("labels", 1), ("loss_mask", [1]), ("assistant_masks", [1]), ("attention_mask", [1])],
        *[("token_type_ids", [0]), ("pixel_values", [np.ones(4), np.ones(5)])],
        *[("vision", {"pixels": np.ones(4)}), ("position_ids", torch.zeros(3, 2, dtype=torch.int64))],
    ],
)
def test_numbers_that_are_not_per_token_are_refused(name, value, whole):
    with pytest.raises(ValueError, match=f"'{name}'.* each of the 2 'input_ids'.*remove it") as raised:
        load(source([{"input_ids": [1, 2], name: value}]).pack(4, whole=whole))
    assert "sample 0" in notes(raised.value)


@pytest.mark.parametrize("value", [torch.ones(3, 4), torch.ones(2, 4), [np.ones(4)], [[1, 2, 2]]])
def test_a_document_with_an_image_is_never_cut(value):
    documents = source([{"input_ids": [1, 2], "pixel_values": value}])
    with pytest.raises(ValueError, match=r"'pixel_values'.*whole=True"):
        load(documents.pack(4))
    for too_long in ("truncate", "split"):
        assert load(documents.pack(2, whole=True, too_long=too_long))[0]["pixel_values"].shape == np.shape(value)
        with pytest.raises(ValueError, match="'pixel_values' cannot be cut") as raised:
            load(documents.pack(1, whole=True, too_long=too_long))
        assert "sample 0" in notes(raised.value)


def pictured(name, number, length, images):
    """Each image is filled with its document's token."""
    kinds = [partial(torch.tensor, dtype=torch.float32), np.float32, lambda each: list(np.float32(each))]
    found = {name: kinds[number % 3](np.full((images, 2), number + 1))} if images or number % 2 else {}
    return {"input_ids": [number + 1] * length, **found}


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), max_size=9), st.booleans(), st.sampled_from([None, 99])
)
def test_images_are_joined_in_the_order_of_their_documents_whatever_their_number(sizes, one_row, eos):
    documents = [pictured("pixel_values", number, *size) for number, size in enumerate(sizes)]
    rows = source(documents).pack(5, whole=True, window=4, eos=eos, pad=0)
    with Loader(rows.batch(2, collate=partial(collate_packed, flash_attention=one_row))) as loader:
        for batch in loader:
            order = [origin.index for origin in loader.origins()]
            assert [token - 1 for token in batch["input_ids"][batch["position_ids"] == 0].tolist() if token] == order
            wanted = [[at + 1] * 2 for at in order for _ in range(sizes[at][1])]
            assert batch["pixel_values"].tolist() == wanted if wanted else "pixel_values" not in batch


def test_an_array_that_fits_the_tokens_of_one_document_by_chance_is_not_taken_for_per_token():
    documents = [pictured("patches", number, *size) for number, size in enumerate([(3, 3), (2, 1), (1, 0)])]
    (row,) = load(source(documents).pack(10, eos=9, whole=True))
    assert row["patches"][:, 0].tolist() == [1, 1, 1, 2]
    with pytest.raises(ValueError, match="'weight' has an entry for each token in sample 0, but not in sample 1"):
        load(source([{"input_ids": [1, 2], "weight": [1.0] * size} for size in (2, 3)]).pack(2, whole=True))


def test_images_of_unequal_shapes_are_named():
    documents = source([{"input_ids": [1, 2], "pixel_values": torch.ones(1, size)} for size in (3, 4)])
    with pytest.raises(ValueError, match=r"'pixel_values' has the shapes \[\(3,\), \(4,\)\]") as raised:
        load(documents.pack(4, whole=True))
    assert "'pack', on sample 0" in notes(raised.value)
    with pytest.raises(CollateError, match="'pixel_values' has the shapes"):
        load(documents.pack(2, whole=True).batch(2, collate=collate_packed))


@pytest.mark.slow
def test_rows_with_images_resume_and_are_the_same_with_workers():
    def build(concurrency):
        documents = source(range(14)).shuffle().map(lambda n: pictured("pixel_values", n, n % 3 + 1, n % 4))
        return documents.pack(5, whole=True, window=4).map(as_lists, concurrency=concurrency)

    assert check_resume(build) == load(build("auto"), seed=7, workers=2)


def test_text_and_single_numbers_are_left_out():
    others = {"id": torch.tensor(3), "words": ["a"], "chat": [{"role": "user"}], "meta": {"years": [1]}, "tags": []}
    (row,) = load(source([{"input_ids": [1, 2], **others}]).pack(4))
    assert row.keys() == {"input_ids", "position_ids", "attention_mask"}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", ["labels", "loss_mask", "completion_mask"])
def test_a_field_that_only_some_documents_have_is_refused(name, whole):
    documents = source([{"input_ids": [1, 2], name: [0, 1]}, [3, 4]])
    with pytest.raises(ValueError, match=f"only some documents have the field '{name}'"):
        load(documents.pack(4, whole=whole))
    with pytest.raises(CollateError, match=f"only some of the packed rows have the field '{name}'"):
        load(documents.pack(2, whole=whole).batch(2, collate=collate_packed))


def test_an_empty_document_lacks_no_field():
    (row,) = map(as_lists, load(source(chats([0, 2])).pack(4, eos=9)))
    assert row["labels"] == [-100, -100, 2001, 9] and row["weight"] == [0, 1000, 1000.5, 1000.5]


@pytest.mark.parametrize(
    ("fields", "labels"),
    [
        ({"assistant_masks": [0, 0, 1, 1]}, [-100, -100, 3, 4, 9]),
        ({"completion_mask": torch.tensor([False, True, True, False])}, [-100, 2, 3, -100, -100]),
        ({"assistant_masks": [0, 1, 0, 1], "completion_mask": [0, 0, 1, 1]}, [-100, -100, -100, 4, 9]),
        ({"assistant_masks": [0, 0, 1, 1], "labels": [1, 2, -100, 4]}, [-100, -100, -100, 4, 9]),
    ],
)
def test_masks_decide_the_labels(fields, labels):
    documents = source([{"input_ids": [1, 2, 3, 4], **fields}] * 2)
    (batch,) = load(documents.pack(11, eos=9).batch(1, collate=collate_packed))
    assert batch["labels"].tolist() == [[*labels, *labels, -100]]


def test_given_positions_are_kept_and_still_bound_the_documents():
    documents = [{"input_ids": [5, 6], "position_ids": [2, 3]}, {"input_ids": [7], "position_ids": [2]}, [8]]
    (row,) = load(source(documents).pack(8, eos=9))
    assert row["position_ids"].tolist() == [2, 3, 4, 2, 3, 0, 1, 0]
    batch = collate_packed([row], flash_attention=True)
    assert batch["labels"].tolist() == [[-100, 6, 9, -100, 9, -100, 9, -100]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5, 7, 8]
    with pytest.raises(ValueError, match="take the two for one"):
        load(source([[1, 2], documents[0]]).pack(4))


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


_TEXT = {"vocab_size": 60, "hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.5}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}


def assert_logits_as_alone(model, documents, loader, prepare=dict):
    seen = []
    for batch in map(prepare, loader):
        logits, firsts = model(**batch).logits.flatten(0, 1), batch["cu_seq_lens_q"].tolist()
        starts = [at for at in firsts[:-1] if batch["input_ids"].flatten()[at]]
        for start, origin in zip(starts, loader.origins(), strict=True):
            own = {name: value for name, value in documents[origin.index].items() if name != "rope"}
            own |= {name: own[name][None] for name in own if name.endswith("_ids")}
            alone = model(**own).logits[0]
            torch.testing.assert_close(logits[start : start + len(alone)], alone, atol=1e-3, rtol=1e-3)
            seen.append(origin.index)
    assert sorted(seen) == list(range(len(documents)))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "one_row"), [(1, False), (3, False), (3, True)])
@torch.no_grad()
def test_documents_with_and_without_images_get_the_logits_that_they_get_alone(rows, one_row):
    transformers = pytest.importorskip("transformers")
    vision = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **vision),
        text_config=transformers.LlamaConfig(**_TEXT),
        image_token_index=50,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for weight in model.model.multi_modal_projector.parameters():  # So that another image gives other logits.
        weight.normal_()
    documents = []
    for words, images in [(5, 1), (3, 2), (16, 0), (2, 0), (4, 1), (1, 3), (7, 0), (2, 1)]:
        tokens = torch.cat([torch.tensor([1] + [50] * 4 * images), torch.randint(1, 50, (words - 1,))])
        documents.append({"input_ids": tokens, **({"pixel_values": torch.randn(images, 3, 8, 8)} if images else {})})
    stack = partial(collate_packed, flash_attention=one_row)
    with Loader(source(documents).pack(16, whole=True).batch(rows, collate=stack)) as loader:
        assert_logits_as_alone(model, documents, loader)


@pytest.mark.slow
@torch.no_grad()
def test_a_model_with_positions_on_three_axes_takes_them_as_the_manual_says(tmp_path):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 24, "num_heads": 2, "patch_size": 2},
        text_config={**_TEXT, "rope_parameters": rope},
        image_token_id=50,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    documents = []
    for words, height in [(6, 2), (3, 4), (5, 0), (9, 6), (2, 0)]:  # The first has as many patches as tokens.
        tokens = torch.cat([torch.tensor([1] + [50] * height), torch.randint(1, 50, (words - 1,))])
        kinds, grid = (tokens == 50).int(), torch.tensor([[1, height, 4]])
        image = {"pixel_values": torch.randn(4 * height, 24), "image_grid_thw": grid} if height else {}
        axes = model.model.get_rope_index(tokens[None], mm_token_type_ids=kinds[None], image_grid_thw=grid)[0]
        documents.append({"input_ids": tokens, "mm_token_type_ids": kinds, "rope": axes[:, 0].T, **image})

    def with_axes(batch):
        batch["position_ids"] = torch.cat([batch["position_ids"][None], batch.pop("rope").permute(2, 0, 1)])
        return batch

    with Loader(source(documents).pack(16, whole=True).batch(2, collate=collate_packed)) as loader:
        assert_logits_as_alone(model, documents, loader, with_axes)
        with pytest.raises(AssertionError, match="not close"):
            assert_logits_as_alone(model, documents, loader)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, disable_tqdm=True, use_cpu=True)
        with pytest.raises(ValueError, match="'qwen2_vl' needs 'position_ids' on three axes"):
            pytest.importorskip("aioloader.transformers").Trainer(model, arguments, train_dataset=loader).train()


def test_collate_packed_gives_what_a_model_takes():
    rows = load(source([[1, 2, 3], [4, 5]]).pack(4, pad=9))
    batch = collate_packed(rows)
    assert batch.pop("use_cache") is False and batch.pop("max_length_q") == batch.pop("max_length_k") == 3
    assert as_lists(batch) == {
        "input_ids": [[1, 2, 3, 4], [5, 9, 9, 9]],
        "position_ids": [[0, 1, 2, 0], [0, 0, 1, 2]],
        "labels": [[-100, 2, 3, -100], [-100] * 4],
        "seq_idx": [[0, 0, 0, 1], [0, 1, 1, 1]],
        "cu_seq_lens_q": [0, 3, 4, 5, 8],
        "cu_seq_lens_k": [0, 3, 4, 5, 8],
    }
    flat = collate_packed(rows, flash_attention=True)
    assert flat["input_ids"].shape == (1, 8) and flat["max_length_q"] == flat["max_length_k"] == 3
    assert flat["cu_seq_lens_q"].tolist() == [0, 3, 4, 5, 8] and flat["cu_seq_lens_k"].dtype == torch.int32
    assert flat["seq_idx"].tolist() == [[0, 0, 0, 1, 2, 3, 3, 3]] and flat["seq_idx"].dtype == torch.int32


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


@pytest.mark.parametrize(
    ("pad", "token", "label"),
    [(0, 0, -100), (9, 9, -100), (-1, -1, -1), ({"input_ids": 9}, 9, -100), ({"labels": 0}, 0, 0)],
)
def test_bucket_pads_labels_with_what_a_loss_ignores_and_masks_with_0(pad, token, label):
    samples = [{"input_ids": [5] * n, "labels": np.full(n, 5, np.uint16), "attention_mask": [1] * n} for n in (1, 2)]
    (batch,) = load(source(samples).bucket(lambda _: 1, 9, pad=pad))
    assert [batch[name][0].tolist() for name in samples[0]] == [[5, token], [5, label], [1, 0]]


def test_bucket_applies_a_mask_to_the_labels():
    sample = {"labels": [1, 2, 3], "completion_mask": [0, 1, 1]}
    assert load(source([sample]).bucket(lambda _: 1, 9))[0]["labels"].tolist() == [[-100, 2, 3]]


def test_bucket_refuses_a_wrong_pad():
    samples = source([1, 2, 1, 2]).map(speech)
    with pytest.raises(CollateError, match=r"'label', but .*\['audio'\], \['labels'\]"):
        load(samples.bucket(lambda _: 1, 2, pad={"label": -100}))
    with pytest.raises(TypeError, match="pad must be a number"):
        samples.bucket(len, 2, pad={"labels": "x"})
