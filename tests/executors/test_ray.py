"""`on="ray"`, on a real local Ray."""

import importlib.util
import pickle
import sys
from collections import Counter
from pathlib import Path

import pytest

import aioloader
from aioloader.executors.ray.cluster import MOST_ACTORS, emptiest, share_of
from aioloader.executors.ray.monitor import ActorMonitor
from tests.support import run_python

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed: it has no wheels for the newest or free-threaded Pythons")
    folder = tmp_path_factory.mktemp("ray")
    done = run_python("-m", "tests.executors.ray_scenes", folder, cwd=ROOT, timeout=500)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "results").read_bytes())


@pytest.mark.slow
def test_two_stages_on_a_cluster_with_no_free_cpu_give_the_order_epochs_and_draws_of_processes(scenes):
    scene = scenes["ordinary"]
    assert scene["found"] == scene["expected"]
    assert [{sample[1] for sample in epoch} for epoch in scene["found"]] == [{0}, {1}]


@pytest.mark.slow
def test_a_state_resumes_on_actors(scenes):
    assert scenes["ordinary"]["resumed"] == scenes["ordinary"]["expected"][0][7:]


@pytest.mark.slow
def test_results_can_be_written_after_their_actors_are_gone(scenes):
    written = scenes["ordinary"]["written"]
    assert len(written) == 24 and all(array == tensor == {n + 1} for n, array, tensor in written)


@pytest.mark.slow
def test_setup_is_entered_and_left_in_the_actor(scenes):
    assert scenes["ordinary"]["setup"] == ["resource", True, True]


@pytest.mark.slow
def test_auto_is_an_actor_for_each_cpu(scenes):
    assert scenes["ordinary"]["count"] == 2 + 1


@pytest.mark.slow
def test_closing_or_dropping_leaves_no_actor(scenes):
    assert scenes["ordinary"]["closed"] and scenes["killed"]["dropped"]


@pytest.mark.slow
def test_ray_is_started_once_and_outlives_the_loader_that_started_it(scenes):
    assert scenes["inits"] == 1


@pytest.mark.slow
def test_an_error_keeps_its_type_and_traceback(scenes):
    text = scenes["faults"]["skips"][100]["text"]
    assert scenes["faults"]["own type"]
    assert "risky" in text and "100" in text and 'raise Mine("no good")' in text


@pytest.mark.slow
def test_a_result_that_cannot_be_sent_fails_alone(scenes):
    assert "cannot be sent back" in scenes["faults"]["skips"][150]["text"]


@pytest.mark.slow
def test_a_call_that_holds_the_gil_times_out_with_its_stack_and_its_actor_is_replaced(scenes):
    error = scenes["faults"]["skips"][200]
    assert (error["type"], error["sample"]) == ("SampleTimeout", 200)
    assert "sigwait" in error["stack"]
    assert scenes["faults"]["living"] == 1


@pytest.mark.slow
def test_a_crash_names_its_sample_and_stack(scenes):
    error = scenes["faults"]["skips"][300]
    assert (error["type"], error["sample"]) == ("WorkerDied", 300)
    assert "os.abort()" in error["stack"]


def test_a_routine_look_leaves_a_crashs_stack_for_the_last_one(tmp_path):
    (tmp_path / "status").write_bytes(bytes(64))
    (tmp_path / "dumps").write_text("last words")
    monitor = ActorMonitor()
    monitor.watch(0, str(tmp_path / "status"), str(tmp_path / "dumps"))
    seen = [monitor.look(0, 1, None, None)[1] for _ in range(2)]
    monitor.forget(0)
    assert seen == ["last words"] * 2


@pytest.mark.slow
def test_bystanders_are_redone_with_the_same_draws(scenes):
    assert set(scenes["faults"]["skips"]) == {100, 150, 200, 300}
    assert scenes["faults"]["found"] == scenes["faults"]["expected"]


@pytest.mark.slow
def test_an_actor_killed_in_mid_epoch_costs_one_retry_and_an_idle_one_nothing(scenes):
    assert scenes["killed"]["found"] == scenes["killed"]["expected"]
    assert scenes["killed"]["retries"] == [1, 1]


@pytest.mark.slow
def test_a_module_that_the_nodes_lack_is_an_error_that_is_never_skipped(scenes):
    error = scenes["unimportable"]["error"]
    assert error["type"] is ModuleNotFoundError
    assert "only_here" in error["text"] and "runtime_env" in error["text"]


@pytest.mark.slow
def test_a_slow_start_says_what_it_waits_for(scenes):
    assert any("waiting for" in warning for warning in scenes["unimportable"]["warnings"])


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"aioloader\[ray\]"):
        aioloader.source([1]).map(abs, on="ray")


def test_actors_are_spread_by_cpu():
    actors = Counter()
    for _ in range(12):
        actors[emptiest({"head": 0, "small": 4, "large": 8}, actors)] += 1
    assert actors == {"small": 4, "large": 8}


@pytest.mark.parametrize(("cpus", "ranks", "share"), [(16, 1, 16), (16, 4, 4), (0, 1, 1), (9000, 2, MOST_ACTORS)])
def test_ranks_share_the_cluster(monkeypatch, cpus, ranks, share):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert share_of(cpus) == share
