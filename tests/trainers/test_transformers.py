"""`aioloader.transformers.Trainer`, and the manual's recipe for Accelerate."""

import json
import sys

import pytest

from aioloader import StateError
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


def test_a_checkpoint_that_does_not_fit_is_reported(scenes, tmp_path, caplog):
    scenes.weights_after(scenes.make_trainer(tmp_path, True, max_steps=1))
    scenes.weights_after(scenes.make_trainer(tmp_path, True, gradient_accumulation_steps=3, save_strategy="no"), True)
    assert "after 2 batches of its epoch, but from its count of steps Trainer expects 3" in caplog.text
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
    on_two_ranks("-m", scenes.__name__, tmp_path, cwd=ROOT)
    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["resumes"] == [[], []]
        assert report["evaluations"] == [[list(range(count)), pytest.approx(0, abs=1e-5)] for count in (5, 1, 5)]


@linux
def test_the_recipe_for_accelerate_on_two_ranks(scenes, tmp_path):
    first, *_, recipe = BLOCK.findall((ROOT / "docs/trainers.md").read_text("utf-8"))
    (tmp_path / "recipe.py").write_text(f"{first}\n{recipe}\nassert torch.distributed.get_world_size() == 2")
    on_two_ranks("recipe.py", cwd=tmp_path)
    assert len(json.loads((tmp_path / "broken/loader.json").read_text())) == 2
