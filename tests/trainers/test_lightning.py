"""A resumed `fit` gives the batches of an unbroken one."""

import json
import pickle
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aioloader import DataLoader, Loader, StateError, connect, mix, source
from tests.support import examples, run_python
from tests.trainers.launch import on_two_ranks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture
def scenes(monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would outlive the test.
    from tests.trainers import lightning_scenes

    return lightning_scenes


KINDS = ["loader", "unsized loader", "dataloader", "dataloader with workers", "unsized dataloader"]
RELOADS = [{"reload_dataloaders_every_n_epochs": every} for every in (1, 2)]


@pytest.mark.parametrize("kind", [*KINDS, "noisy", "overstated", "mix"])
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


@pytest.mark.parametrize("until", ["auto", "last"], ids=["read ahead", "sized"])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}], ids=str)
def test_weights_that_a_hook_sets_are_in_the_checkpoint(scenes, tmp_path, until, hook, options):
    def turn(self, *_):
        few = (self.global_step if hook == "on_train_batch_start" else self.current_epoch) % 2
        self.trainer.train_dataloader.set_weights({"a": 1 + 4 * few, "b": 5 - 4 * few})

    def loader():
        return Loader(mix({"a": source(range(4)), "b": source(range(10, 14))}, {"a": 1, "b": 1}, until=until).batch(2))

    whole, _ = scenes.fit(
        loader, folder=tmp_path, model=(model := type("Turning", (scenes.Model,), {hook: turn})), **options
    )
    for path in tmp_path.glob("*.ckpt"):
        rest, done = scenes.fit(loader, path, model=model, **options)[0], int(path.stem.split("-")[0])
        assert whole[len(whole) - len(rest) :] == rest and len(whole) - len(rest) in (done, done - bool(options)), path


def test_passing_the_callback_adds_no_second_one(scenes, tmp_path):
    own = scenes.ResumeLoader()
    assert scenes.wrong_resumes(tmp_path, "unsized loader", callbacks=[own]) == {}
    _, trainer = scenes.fit("loader", callbacks=[own])
    assert trainer.callbacks == [own]


def test_a_trainer_can_be_sent_to_a_spawned_rank(scenes):
    assert list(map(type, pickle.loads(pickle.dumps(scenes.make_trainer())).callbacks)) == [scenes.ResumeLoader]


@pytest.mark.parametrize("kind", ["sized", "filtered", "dataloader", "iterable"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_step_that_takes_the_iterator_resumes_exactly(scenes, tmp_path, kind, count):
    loaders = partial(scenes.combined, [(kind, 8)], "min_size")
    assert scenes.wrong_resumes(tmp_path, loaders, model=scenes.fetching(count)) == {}


MODES = ["min_size", "max_size", "max_size_cycle"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "parts",
    [[("filtered", 4), ("filtered", 8)], [("dataloader", 8), ("dataloader", 6)], [("mix", 8), ("iterable", 4)]],
    ids=lambda parts: parts[0][0],
)
def test_combined_loaders_resume_exactly(scenes, tmp_path, parts, mode):
    assert scenes.wrong_resumes(tmp_path, partial(scenes.combined, parts, mode)) == {}


@settings(max_examples=examples(8), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_loaders_resume_exactly_under_any_step(scenes, tmp_path_factory, data):
    part = st.tuples(st.sampled_from(list(scenes.PARTS)), st.sampled_from([8, 10, 12]))
    loaders = partial(
        scenes.combined, data.draw(st.lists(part, min_size=1, max_size=3)), data.draw(st.sampled_from(MODES))
    )
    model = data.draw(st.sampled_from([scenes.Model, scenes.fetching(1), scenes.fetching(2)]))
    options = data.draw(st.sampled_from([{}, {"limit_val_batches": 0}, {"limit_train_batches": 4}, *RELOADS]))
    assert scenes.wrong_resumes(tmp_path_factory.mktemp("run"), loaders, model=model, **options) == {}


def test_several_training_loaders_resume_together(scenes, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Joining(scenes.Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(torch.cat(batch), batch_idx)

    @contextmanager
    def loaders():
        with Loader(source(range(4)).shuffle().batch(2)) as short:
            yield [scenes.make_loader("dataloader"), short, StatefulDataLoader(range(8), 2)]

    options = {"model": Joining, "limit_val_batches": 0}
    whole, _ = scenes.fit(loaders, folder=tmp_path, **options)
    for step in (5, 6, 7):
        assert scenes.fit(loaders, tmp_path / f"{step}-batch.ckpt", **options)[0][: 8 - step] == whole[step:8]


@pytest.mark.parametrize("kind", ["loader", "mix"])
def test_reloaded_loaders_go_on_as_one_that_is_kept(scenes, kind):
    assert scenes.fit(kind, **RELOADS[0])[0] == scenes.fit(kind)[0]


@pytest.mark.parametrize("options", [{}, RELOADS[0]], ids=["kept", "reloaded"])
def test_persistent_workers_resume_exactly(scenes, tmp_path, options):
    loader = partial(DataLoader, range(6), 2, shuffle=True, num_workers=1, persistent_workers=True)
    assert scenes.wrong_resumes(tmp_path, loader, limit_val_batches=0, **options) == {}


def weights(trainer):
    return [each.tolist() for each in trainer.lightning_module.parameters()]


@pytest.mark.parametrize("kind", ["loader", "unsized loader", "dataloader", "noisy"])
def test_batches_whose_gradients_were_not_saved_are_read_again(scenes, tmp_path, kind):
    options = {"accumulate_grad_batches": 2, "limit_val_batches": 0}
    whole, unbroken = scenes.fit(kind, folder=tmp_path, **options)
    for done, stepped in enumerate([0, 2, 3, 3, 5, 6, 6, 8], 1):
        # Before the first step there is nothing to restore, so the program's own seed decides.
        rest, trainer = scenes.fit(kind, tmp_path / f"{done}-batch.ckpt", seed=stepped, **options)
        assert rest == whole[stepped:] and weights(trainer) == weights(unbroken), done


@pytest.mark.parametrize("kind", ["loader", "unsized loader", "dataloader"])
@pytest.mark.parametrize("step", [1, 3, 5])
def test_a_checkpoint_from_a_step_that_failed_gives_that_batch_again(scenes, tmp_path, kind, step):
    class Failing(scenes.Model):
        def on_before_backward(self, loss):
            if self.global_step == step:
                self.trainer.save_checkpoint(tmp_path / "failed.ckpt")

    whole, unbroken = scenes.fit(kind, model=Failing, limit_val_batches=0)
    rest, trainer = scenes.fit(kind, tmp_path / "failed.ckpt", limit_val_batches=0)
    assert rest == whole[step:] and weights(trainer) == weights(unbroken)


@pytest.mark.parametrize(
    ("kind", "other"),
    [("loader", lambda: Loader(source(range(6)).shuffle().batch(3))), ("dataloader", lambda: DataLoader(range(6), 3))],
)
def test_another_loader_can_take_over_only_between_epochs(scenes, tmp_path, kind, other):
    def samples(checkpoint, **options):
        events, _ = scenes.fit(other, tmp_path / checkpoint, limit_val_batches=0, **options)
        return [sorted(n for event in events if event[0] == epoch for n in event[3]) for epoch in range(3)]

    scenes.fit(kind, folder=tmp_path, limit_val_batches=0)
    with pytest.raises(StateError, match=r"another pipeline.*restart_epoch=True"):
        samples("4-batch.ckpt")
    later = [[], list(range(6)), list(range(6))]
    assert samples("3-epoch.ckpt") == samples("3-batch.ckpt") == samples("4-batch.ckpt", **scenes.restarting()) == later


def test_a_checkpoint_of_torchs_loader_opens_between_epochs_or_restarts_its_epoch(scenes, tmp_path):
    whole, _ = scenes.fit("torch", folder=tmp_path)
    counts = [event[:3] for event in whole[4:]]
    assert [event[:3] for event in scenes.fit("dataloader", tmp_path / "4-epoch.ckpt")[0]] == counts
    with pytest.raises(StateError, match=r"another kind of loader.*restart_epoch=True"):
        scenes.fit("dataloader", tmp_path / "5-batch.ckpt")
    again, _ = scenes.fit("dataloader", tmp_path / "5-batch.ckpt", **scenes.restarting())
    assert [event[:2] for event in again] == [event[:2] for event in whole[4:]] and again[0][2] == 4


def test_an_order_that_does_not_repeat_names_the_restart(scenes, tmp_path):
    scenes.fit(lambda: DataLoader(range(6), 2, sampler=[0, 1, 2, 3, 4, 5]), folder=tmp_path)
    with pytest.raises(StateError, match=r"did not repeat.*restart_epoch=True"):
        scenes.fit(lambda: DataLoader(range(6), 2, sampler=[5, 4, 3, 2, 1, 0]), tmp_path / "1-batch.ckpt")


@pytest.mark.parametrize("version", [None, "2.4.0", "3.0.0rc1"])
def test_torchs_loader_is_left_as_it_is_without_the_callback(scenes, tmp_path, monkeypatch, version):
    def run(folder):
        whole, _ = scenes.fit("torch", folder=folder)
        rests = [scenes.fit("torch", path)[0] for path in sorted(folder.glob("[45]-*.ckpt"))]
        return whole, rests, torch.get_rng_state().tolist(), list(torch.load(folder / "5-batch.ckpt"))

    if version:
        monkeypatch.setattr(scenes.ResumeLoader, "_lightning_version", version)
    found = run(tmp_path / "with")
    monkeypatch.setattr("lightning.fabric.utilities.registry.entry_points", lambda group: [])
    assert scenes.make_trainer().callbacks == [] and found == run(tmp_path / "without")


def test_an_unsupported_lightning_trains_and_refuses_to_resume(scenes, tmp_path, monkeypatch):
    whole, _ = scenes.fit("loader")
    monkeypatch.setattr(scenes.ResumeLoader, "_lightning_version", "2.4.0")
    assert scenes.fit("loader", folder=tmp_path)[0] == whole
    with pytest.raises(StateError, match=r"Lightning 2\.4\.0"):
        scenes.fit("loader", tmp_path / "1-batch.ckpt")


def test_the_package_pytorch_lightning_resumes_exactly_too(scenes, tmp_path):
    code = f"""if True:
        import pathlib, sys, types
        import pytorch_lightning
        sys.modules["lightning"] = pytorch_lightning.pytorch = pytorch_lightning
        sys.modules["aioloader.lightning"] = types.SimpleNamespace(ResumeLoader=None)
        sys.path.insert(0, {str(ROOT)!r})
        from tests.trainers.lightning_scenes import wrong_resumes
        print(wrong_resumes(pathlib.Path({str(tmp_path)!r}), "unsized loader"))
    """
    done = run_python("-c", code)
    assert done.stdout == "{}\n", done.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["loader", "dataloader"])
def test_a_fit_after_the_tuner_has_whole_epochs(scenes, tmp_path, kind):
    class Tuned(scenes.Model):
        def on_train_start(self):
            self.events.clear()

    finder = scenes.lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)
    events, _ = scenes.fit(kind, model=Tuned, callbacks=[finder], limit_val_batches=0, default_root_dir=tmp_path)
    assert [sorted(n for event in events if event[0] == epoch for n in event[3]) for epoch in range(3)] == [
        list(range(6))
    ] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"even": "drop"}])
def test_a_loader_is_told_when_it_evaluates_unless_even_was_chosen(scenes, options):
    model, trainer = scenes.Watcher(False), scenes.make_trainer(max_epochs=1, num_sanity_val_steps=1)
    with scenes.make_loader("loader") as training, Loader(source(range(2)).shard(**options).batch(2)) as loader:
        model.loader = loader
        trainer.fit(model, training, loader)
        trainer.test(model, loader, verbose=False), trainer.predict(model, loader)
        assert dict(model.events) == {"train": False} | dict.fromkeys(["sanity", "val", "test", "predict"], not options)
        assert len(loader) == 1 and not loader._evaluates


def test_a_state_that_was_loaded_before_fit_is_kept(scenes, monkeypatch):
    with scenes.make_loader("loader") as first:
        batches = iter(first)
        next(batches)
        (second := scenes.make_loader("loader")).load_state_dict(first.state_dict())
        monkeypatch.setattr(scenes, "make_loader", lambda _: second)
        assert scenes.fit("loader", max_steps=1)[0][0][3] == next(batches).tolist()


def test_clients_of_one_job_need_no_shard():
    from aioloader.trainers.sharding import check_divided

    with Loader(connect("127.0.0.1:1", job="run")) as shared, Loader(connect("127.0.0.1:1")) as alone:
        check_divided(shared, 2)
        with pytest.raises(ValueError, match="job="):
            check_divided(alone, 2)


def test_released_checkpoints_resume_exactly_where_they_hold_enough(scenes, tmp_path):
    outcomes = scenes.released_checkpoints(tmp_path)
    assert len(outcomes) == 25 and {name: outcome for name, outcome in outcomes.items() if outcome != "exact"} == {
        "unsized loader, 5-batch": "restarts",
        "unsized dataloader, 5-batch": "restarts",
        "loader, 5-batch, accumulate_grad_batches": "restarts",
        "loader, 5-batch, callback, accumulate_grad_batches": "restarts",
    }


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_entry_opens(scenes, tmp_path, version):
    golden = json.loads((ROOT / f"tests/golden/resume_loader_v{version}.json").read_text())
    whole, _ = scenes.fit("loader", folder=tmp_path, limit_val_batches=0)
    checkpoint = torch.load(path := tmp_path / "4-batch.ckpt")
    torch.save(checkpoint | {"aioloader": golden}, path)
    assert scenes.fit("loader", path, limit_val_batches=0)[0] == whole[4:]


@pytest.mark.skipif(sys.platform != "linux", reason="gloo is set up for Linux's loopback")
@pytest.mark.timeout(300)
def test_two_ranks(scenes, tmp_path):
    on_two_ranks("-m", scenes.__name__, tmp_path, cwd=ROOT)
    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["wrong"] == {kind: {} for kind in scenes.ON_TWO_RANKS}
        assert report["released"].pop("loader, 5-batch") == "restarts"
        assert list(report["released"].values()) == ["exact"] * 4
        assert ".shard() after" in report["unsharded"] and "shard(rank=0, world_size=1)" in report["unsharded"]
        assert report["own samples"] == list(range(100 * rank, 100 * rank + 6))
        for (validated, predicted, total), left_out in zip(report["evaluated"], [(), (1, 3, 5)], strict=True):
            kept = [n for n in range(11) if n not in left_out]
            assert validated == predicted == [n for n in kept if n % 2 == rank]
            assert total == sum(kept)


LAUNCHED = """
import os, sys
import lightning
from aioloader import Loader, source
from aioloader.executors import limits
from tests.trainers.lightning_scenes import QUIET, Model

class Asking(Model):
    def on_train_end(self):
        os.write(1, b"%d cores, %d workers\\n" % (limits.cores(), loader._meters.workers.asked))

os.cpu_count, os.sched_getaffinity, limits.cpu_quota = lambda: 4, lambda _: range(4), lambda: 4
if __name__ == "__main__":
    loader = Loader(source(range(8)).shard().batch(2), workers="auto")  # before rank 0 knows of the other
    trainer = lightning.Trainer(devices=2, strategy=sys.argv[1], max_steps=1, enable_checkpointing=False, **QUIET)
    trainer.fit(Asking(False), loader)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo is set up for Linux's loopback")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_the_ranks_that_lightning_launches_share_the_cores(scenes, tmp_path, monkeypatch, strategy):
    (tmp_path / "launched.py").write_text(LAUNCHED)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = run_python(tmp_path / "launched.py", strategy)
    assert done.stdout.count("2 cores, 1 workers\n") == 2, done.stdout + done.stderr
