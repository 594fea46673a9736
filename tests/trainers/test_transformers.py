"""`aioloader.transformers.Trainer`, and the manual's recipe for Accelerate."""

import json
import sys
from functools import partial

import pytest

from aioloader import Loader, StateError, collate, mix, source
from tests.test_manual import BLOCK, ROOT
from tests.trainers.launch import on_two_ranks

pytestmark = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="gloo is set up for Linux's loopback")


@pytest.fixture
def scenes(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would outlive the test.
    from tests.trainers import transformers_scenes

    return transformers_scenes


@pytest.mark.parametrize("sized", [True, False])
def test_every_checkpoint_resumes_to_the_same_weights(scenes, tmp_path, caplog, sized):
    assert scenes.wrong_resumes(tmp_path, sized) == []
    assert [record for record in caplog.records if record.name == "aioloader"] == []


def test_a_resume_does_not_read_the_delivered_samples_again(scenes, tmp_path):
    before, after = [], []
    scenes.weights_after(scenes.make_trainer(tmp_path, True, before, max_steps=2))
    scenes.weights_after(scenes.make_trainer(tmp_path, True, after, max_steps=3), True)
    assert len(after) == 2 and {*before, *after} == set(range(10))


@pytest.mark.parametrize(("steps", "accumulation"), [(1, 3), (1, 1), (3, 5)])
def test_a_resume_whose_steps_mean_another_place_is_refused(scenes, tmp_path, steps, accumulation):
    scenes.weights_after(scenes.make_trainer(tmp_path, True, max_steps=steps))
    with pytest.raises(StateError, match=r"gradient_accumulation_steps as they were.*ignore_data_skip=True"):
        scenes.weights_after(scenes.make_trainer(tmp_path, True, gradient_accumulation_steps=accumulation), True)


def test_a_run_that_began_its_data_anew_resumes_exactly(scenes, tmp_path):
    scenes.weights_after(scenes.make_trainer(tmp_path, True, max_steps=1))
    whole = scenes.weights_after(scenes.make_trainer(tmp_path, True, ignore_data_skip=True), True)
    for step in (2, 3, 4, 5):
        trainer = scenes.make_trainer(tmp_path / "again", True, save_strategy="no")
        assert scenes.weights_after(trainer, str(tmp_path / f"checkpoint-{step}")).equal(whole), step


def test_a_state_file_without_the_count_of_steps_resumes(scenes, tmp_path):
    whole, path = (
        scenes.weights_after(scenes.make_trainer(tmp_path, True)),
        tmp_path / "checkpoint-4/aioloader_state.json",
    )
    path.write_text(json.dumps({"aioloader_rank_0": json.loads(path.read_text())["aioloader_rank_0"]}))
    assert scenes.weights_after(scenes.make_trainer(tmp_path, True, save_strategy="no"), str(path.parent)).equal(whole)


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("hook", ["on_step_begin", "on_substep_end", "on_optimizer_step"])
def test_a_just_in_time_checkpoint_resumes_to_the_same_weights(scenes, tmp_path, hook, sized):
    assert scenes.preemption(tmp_path, hook, sized) == [5, True]


@pytest.mark.parametrize("sized", [True, False])
def test_a_callback_that_saves_in_mid_step_loses_no_batch(scenes, tmp_path, sized):
    assert scenes.preemption(tmp_path, "on_substep_end", sized, just_in_time=False)[0] == 7


def test_a_weighted_mix_resumes_within_and_between_epochs(scenes, tmp_path):
    assert scenes.wrong_weights(tmp_path, scenes.weighted_mix) == []


@pytest.mark.parametrize(("hook", "late"), [("on_step_end", 0), ("on_step_begin", 1)])
def test_a_callback_sets_the_weights_of_the_next_step(scenes, tmp_path, hook, late):
    steps, wrong = scenes.resumes_that_differ(tmp_path, partial(scenes.under_curriculum, hook=hook, max_steps=4))
    assert wrong == [] and all((firsts[0] >= 30) == max(0, step - late) % 2 for step, _, firsts in steps)


@pytest.mark.parametrize("saves", ["steps", "epoch"])
def test_epochs_of_unknown_and_unequal_length_are_whole_and_share_the_schedule(scenes, tmp_path, saves):
    arguments = {"hook": "on_epoch_end", "max_steps": -1, "num_train_epochs": 3, "save_strategy": saves}
    steps, wrong = scenes.resumes_that_differ(tmp_path, partial(scenes.under_curriculum, **arguments))
    assert wrong == []
    assert sorted(n for *_, firsts in steps for n in firsts) == sorted([*range(1, 11), *range(30, 36), *range(1, 11)])
    rates = list({step: rate for step, rate, _ in steps}.values())
    assert rates == pytest.approx([0.1 * left / 9 for left in (9, 8, 7, 6, 5, 3, 2, 1)])


@pytest.mark.parametrize(("epochs", "lefts"), [(2, [4, 3, 2, 1, 1, 1]), (1.5, [3, 2, 1])])
def test_an_epoch_that_is_longer_than_the_counted_one_is_whole_and_a_fraction_is_not(scenes, tmp_path, epochs, lefts):
    def make(folder, **arguments):
        trainer = scenes.make_trainer(folder, False, max_steps=-1, num_train_epochs=epochs, **arguments)
        trainer.train_dataset = Loader(scenes.packed(source(lambda epoch: iter(range(1, 9 + 8 * epoch)))))
        return trainer

    steps, wrong = scenes.resumes_that_differ(tmp_path, make)
    assert wrong == [] and [rate for _, rate, _ in steps[::2]] == pytest.approx([0.1 * n / lefts[0] for n in lefts])


def test_weights_that_change_the_length_that_was_planned_by_raise(scenes, tmp_path):
    samples = mix({"low": source(range(8)), "high": source(range(30, 34))}, {"low": 1, "high": 0}, until="last")
    trainer = scenes.make_trainer(tmp_path, True)
    trainer.train_dataset = Loader(samples.map(scenes.document).batch(2))
    trainer.add_callback(scenes.Curriculum(trainer.train_dataset, "on_step_end"))
    with pytest.raises(ValueError, match="length from 4 to 2"):
        scenes.weights_after(trainer)


def test_an_endless_loader_needs_max_steps(scenes, tmp_path):
    endless = source(range(9)).repeat().filter(bool)
    for samples in (endless, mix([endless, endless], [1, 2]), source(iter(range(9)))):
        trainer = scenes.make_trainer(tmp_path, False, max_steps=-1)
        trainer.train_dataset = Loader(samples.map(scenes.document).batch(2))
        with pytest.raises(ValueError, match="pass max_steps"):
            scenes.weights_after(trainer)


@pytest.fixture
def sft(scenes):
    trl, tokenizers = pytest.importorskip("trl"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}, "0"))
    tokenizer = scenes.transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="49")

    class Mine(scenes.Trainer, trl.SFTTrainer):
        pass

    def make(folder, data=None, held_out=None, **arguments):
        arguments = {"num_train_epochs": 2, "save_steps": 1, "gradient_accumulation_steps": 2} | arguments
        config = trl.SFTConfig(folder, use_cpu=True, bf16=False, disable_tqdm=True, learning_rate=0.1, **arguments)
        data = data or Loader(scenes.packed(source(range(1, 11)).shuffle()))
        return Mine(scenes.make_model(), config, None, data, held_out, processing_class=tokenizer)

    return make


def test_trl_trains_for_whole_epochs_of_a_packed_loader_and_resumes_exactly(scenes, sft, tmp_path):
    steps, wrong = scenes.resumes_that_differ(tmp_path, sft)
    assert wrong == [] and sorted(n for *_, firsts in steps for n in firsts) == sorted([*range(1, 11)] * 2)


@pytest.mark.parametrize("skips", [False, True])
def test_trl_evaluates_loaders_as_transformers_does(scenes, sft, tmp_path, skips):
    padded = source(range(1, 6)).map(scenes.document).bucket(lambda each: len(each["input_ids"]), 8)
    with Loader(padded) as training, Loader(padded) as held_out:
        arguments = {"eval_strategy": "steps", "eval_steps": 99, "dataset_kwargs": {"skip_prepare_dataset": skips}}
        trainer, plain = sft(tmp_path, training, held_out, **arguments), scenes.make_trainer(tmp_path, True)
        loss = plain.evaluate(held_out)["eval_loss"]
        assert trainer.evaluate({"a": held_out})["eval_a_loss"] == pytest.approx(loss, rel=1e-4)
        trainer.train()
        assert [each["eval_loss"] < loss for each in trainer.state.log_history if "eval_loss" in each] == [True]


def test_trl_prepares_its_own_datasets_and_no_loader(sft, tmp_path):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": [[1, 2, 3]]})
    assert sft(tmp_path, rows, max_length=2).train_dataset[0]["input_ids"] == [1, 2]
    with pytest.raises(ValueError, match="cannot apply completion_only_loss to a Loader"):
        sft(tmp_path, completion_only_loss=True)


@pytest.mark.parametrize("shard", [{}, {"lanes": 3}], ids=str)
def test_predictions_are_in_the_order_of_the_data(scenes, tmp_path, shard):
    scenes.write_data(tmp_path)
    assert scenes.out_of_order(tmp_path, **shard) == []


def test_rows_that_are_not_samples_are_refused_where_their_order_would_change(scenes, tmp_path):
    def twice(samples):
        return collate([sample for sample in samples for _ in range(2)])

    def doubled(numbers):
        return numbers.map(scenes.numbered).batch(2, collate=twice)

    assert scenes.echoed(tmp_path, doubled(source(range(3)).shard())) == [0, 0, 1, 1, 2, 2]
    with pytest.raises(ValueError, match=r"one row for each of its samples.*flat_map"):
        scenes.echoed(tmp_path, doubled(source(range(8)).shard(lanes=2)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_evaluation_loss_is_the_mean_over_learned_tokens(scenes, tmp_path, family):
    assert scenes.losses_over_the_right_one(tmp_path, family) == pytest.approx([1] * 5, rel=1e-4)


HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_model_that_would_mix_packed_documents_is_stopped(scenes, tmp_path, family):
    """Where transformers has no kernel that keeps them apart, it raises by itself."""
    trainer, transformers = scenes.make_trainer(tmp_path, False), scenes.transformers
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, num_hidden_layers=2, **sizes, **HYBRIDS[family])
    with trainer.train_dataset as loader:
        trainer = scenes.Trainer(transformers.AutoModelForCausalLM.from_config(config), trainer.args, None, loader)
        for run in (lambda: trainer.evaluate(loader), trainer.train):
            with pytest.raises(ValueError, match=r"keep packed \w+ apart"):
                run()


def test_a_checkpoint_of_another_trainer_is_refused(scenes, tmp_path):
    scenes.weights_after(scenes.make_trainer(tmp_path, True, max_steps=1))
    (tmp_path / "checkpoint-1/aioloader_state.json").unlink()
    with pytest.raises(StateError, match="ignore_data_skip=True"):
        scenes.make_trainer(tmp_path, True).train(True)
    scenes.weights_after(trainer := scenes.make_trainer(tmp_path, True, max_steps=2, ignore_data_skip=True), True)
    assert trainer.state.global_step == 2


def test_the_training_loader_is_not_evaluated_in_mid_epoch(scenes, tmp_path):
    trainer = scenes.make_trainer(tmp_path, True)
    trainer.eval_dataset, trainer.args.eval_on_start = trainer.train_dataset, True
    with pytest.raises(ValueError, match="make a second one"):
        scenes.weights_after(trainer)


def test_evaluation_counts_each_sample_once(scenes, tmp_path):
    assert scenes.evaluation(tmp_path, 5, True) == ([0, 1, 2, 3, 4], pytest.approx(0, abs=1e-5))


@linux
@pytest.mark.timeout(300)
def test_two_ranks(scenes, tmp_path):
    scenes.write_data(tmp_path)
    on_two_ranks("-m", scenes.__name__, tmp_path, cwd=ROOT)
    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["resumes"] == [[], []] and report["preempted"] == [5, True]
        assert report["other data"] == report["out of order"] == [[], []]
        assert report["own predictions"] == [*range(10), *range(20, 30)]
        assert report["losses"] == pytest.approx([1] * 10, rel=1e-4)
        assert ".shard() after" in report["refusals"][0] and "shard(group=)" in report["refusals"][1]
        assert report["one model"] == [0, 1, 2] and report["curriculum"] == []
        assert report["evaluations"] == [[list(range(count)), pytest.approx(0, abs=1e-5)] for count in (5, 1, 5, 5, 5)]


@linux
def test_the_recipe_for_accelerate_on_two_ranks(scenes, tmp_path):
    first, *_, recipe = BLOCK.findall((ROOT / "docs/training.md").read_text("utf-8"))
    (tmp_path / "recipe.py").write_text(f"{first}\n{recipe}\nassert torch.distributed.get_world_size() == 2")
    on_two_ranks("recipe.py", cwd=tmp_path)
    assert len(json.loads((tmp_path / "broken/loader.json").read_text())) == 2
