"""A resumed `fit` gives the batches of an unbroken one."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.trainers.launch import on_two_ranks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture
def scenes():
    pytest.importorskip("lightning")
    from tests.trainers import lightning_scenes

    return lightning_scenes


KINDS = ["loader", "unsized loader", "dataloader", "dataloader with workers", "unsized dataloader"]
RELOADS = [{"reload_dataloaders_every_n_epochs": every} for every in (1, 2)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_checkpoint_resumes_exactly(scenes, tmp_path, kind):
    assert scenes.wrong_resumes(tmp_path, kind) == {}


@pytest.mark.parametrize("kind", ["loader", "unsized loader", "dataloader"])
@pytest.mark.parametrize(
    "options",
    [{"limit_train_batches": 2}, {"val_check_interval": 2}, {"limit_val_batches": 0}, {"estimates": True}, *RELOADS],
    ids=lambda options: next(iter(options)),
)
def test_it_does_so_with_the_trainers_other_options(scenes, tmp_path, kind, options):
    if options.get("estimates") and kind == "unsized loader":
        options = {**options, "max_steps": 100}
    assert scenes.wrong_resumes(tmp_path, kind, **options) == {}


@pytest.mark.parametrize("kind", ["loader", "unsized loader", "dataloader"])
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_a_run_that_max_steps_stopped_goes_on(scenes, tmp_path, kind, steps):
    whole, _ = scenes.fit(kind, limit_val_batches=0)
    first, trainer = scenes.fit(kind, max_steps=steps, limit_val_batches=0)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert first + scenes.fit(kind, tmp_path / "last.ckpt", limit_val_batches=0)[0] == whole


@pytest.mark.parametrize("kind", ["loader", "unsized loader"])
def test_without_the_callback_a_loader_resumes_exactly_or_warns(scenes, tmp_path, caplog, kind):
    whole, _ = scenes.fit(kind, folder=tmp_path, callback=False, limit_val_batches=0)
    warned = {}
    for path in sorted(tmp_path.glob("*.ckpt")):
        caplog.clear()
        rest, _ = scenes.fit(kind, path, callback=False, limit_val_batches=0)
        warned[path.stem] = "ResumeLoader" in caplog.text
        assert warned[path.stem] or rest == whole[int(path.stem.split("-")[0]) :]
    assert any(warned.values()) and (kind == "unsized loader" or not all(warned.values()))


def test_reloaded_loaders_go_on_to_new_orders(scenes):
    assert scenes.fit("loader", **RELOADS[0])[0] == scenes.fit("loader")[0]


def test_a_checkpoint_from_between_two_optimizer_steps_warns(scenes, tmp_path, caplog):
    scenes.fit("loader", folder=tmp_path, accumulate_grad_batches=2)
    for batches, warns in ((2, False), (3, False), (1, True)):
        scenes.fit("loader", tmp_path / f"{batches}-batch.ckpt", accumulate_grad_batches=2)
        assert ("has not saved the gradients" in caplog.text) == warns


def test_a_state_that_was_loaded_before_fit_is_kept(scenes, monkeypatch):
    with scenes.make_loader("loader") as first:
        batches = iter(first)
        next(batches)
        (second := scenes.make_loader("loader")).load_state_dict(first.state_dict())
        monkeypatch.setattr(scenes, "make_loader", lambda _: second)
        assert scenes.fit("loader", max_steps=1)[0][0][3] == next(batches).tolist()


def test_a_stored_checkpoint_opens(scenes, tmp_path):
    golden = json.loads((ROOT / "tests/golden/resume_loader_v1.json").read_text())
    whole, _ = scenes.fit("loader", folder=tmp_path, limit_val_batches=0)
    checkpoint = torch.load(path := tmp_path / "4-batch.ckpt")
    torch.save(checkpoint | {"aioloader": golden}, path)
    assert scenes.fit("loader", path, limit_val_batches=0)[0] == whole[4:]


@pytest.mark.skipif(sys.platform != "linux", reason="gloo is set up for Linux's loopback")
@pytest.mark.timeout(300)
def test_two_ranks(scenes, tmp_path):
    errors = on_two_ranks("-m", scenes.__name__, tmp_path, cwd=ROOT)
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {kind: {} for kind in scenes.ON_TWO_RANKS}
    assert "2 ranks train on a pipeline without shard()" in errors
    assert "Lightning kept only rank 0's state" in errors
