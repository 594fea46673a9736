"""Ranks in real processes: ending together, checkpointers, and a preempted torchrun job."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from aioloader import LoaderError
from aioloader.ranks.peers import Status, awaited, verdict
from aioloader.ranks.world import Rendezvous
from bench.servers import free_ports
from tests.support import start_python

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Each scene's results, by rank."""
    folder, (port,) = tmp_path_factory.mktemp("ranks"), free_ports(1)
    options = {"cwd": ROOT, "env": os.environ | LOOPBACK, "stdout": None, "stderr": None}
    ranks = [start_python("-m", "tests.ranks.scenes", rank, port, folder, **options) for rank in range(3)]
    try:
        assert [rank.wait(timeout=150) for rank in ranks] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [each[name] for each in results] for name in results[0]}


@pytest.mark.parametrize("prefetch", [0, 4])
def test_filtered_ranks_end_together_and_count_what_that_took(scenes, prefetch):
    padded, dropped = ([rank[f"{even} {prefetch}"] for rank in scenes["evening"]] for even in ("pad", "drop"))
    assert [(len(each["batches"]), each["padded"]) for each in padded] == [(10, 0), (10, 5), (10, 7)]
    assert [(len(each["batches"]), each["dropped"]) for each in dropped] == [(3, 7), (3, 2), (3, 0)]
    assert padded[1]["batches"][5:] == padded[1]["batches"][:5]
    assert len({sample[0] for each in padded for batch in each["batches"] for sample in batch}) == 35
    assert [each["batches"] for each in dropped] == [each["batches"][:3] for each in padded]


def test_a_rank_with_nothing_of_its_own_is_padded_with_the_samples_of_others(scenes):
    assert scenes["nothing_of_its_own"] == [[[1, 4, 7], 3, 3, []], [[1, 4, 7], 0, 0, []], [[2, 5, 8], 0, 0, []]]


def test_an_iterator_pads_with_its_first_item(scenes):
    assert scenes["live"] == [[0, 3, 6], [1, 4, 1], [2, 5, 2]]


def test_a_device_mesh_is_taken_for_its_group(scenes):
    assert scenes["mesh"] == [[0, 3], [1, 4], [2, 5]]


def test_a_group_is_a_world_of_its_own(scenes):
    keys = ["aioloader_rank_0", "aioloader_rank_1"]
    assert scenes["subgroup"] == [[[0, 2, 4], keys], None, [[1, 3, 1], keys[::-1]]]


def test_a_resume_is_exact_at_every_step_of_the_padding_too(scenes):
    assert scenes["resumed_at_every_step"] == [[True] * 10] * 3


def test_distributed_and_rank_0_checkpointers(scenes):
    for *resumed, keys in scenes["checkpointers"]:
        assert resumed == [6, True, True] and sorted(keys) == [f"aioloader_rank_{rank}" for rank in range(3)]


def test_ranks_end_together_after_a_change_of_world_size(scenes):
    before, rests = scenes["from_five_ranks"][0][0], [rest for _, rest in scenes["from_five_ranks"]]
    seen, rest = ({n for batch in batches for n in batch} for batches in (before, [b for own in rests for b in own]))
    assert len({len(own) for own in rests}) == 1 and rest >= set(range(200)) - seen


def test_a_silent_or_leaving_peer_is_named(scenes):
    leaver, _, (silent, gather, left) = scenes["silent_and_leaving_peers"]
    assert "rank 0 has been silent for 0.5 s" in silent and "rank 0, 1 did not call state_dict" in gather
    assert leaver == [None] and "rank 0 left the epoch after 2 steps" in left


def test_no_rank_is_waited_for_without_evening_or_with_a_known_length(scenes):
    assert scenes["alone_without_evening"][1:] == [[5, 2], [3, 2]]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("seed", "same seed"),
        ("epoch", "set_epoch()"),
        ("length", "same pipeline"),
        ("list", "orders"),
        ("function", "order"),
        ("iterable", "order"),
    ],
)
def test_ranks_that_would_overlap_raise(scenes, case, words):
    assert [words in rank[case] for rank in scenes["differences"][1:]] == [True, True]


def test_a_rank_that_waits_for_one_with_another_seed_is_told_why_and_a_harmless_seed_passes(scenes):
    assert ["same seed" in rank["seed, agreed end"] for rank in scenes["differences"]] == [True] * 3
    assert [rank["harmless seed"] for rank in scenes["differences"]] == [20] * 3


def test_ranks_with_their_own_data_each_resume_their_own(scenes):
    assert scenes["own_data"] == [list(range(10 * rank, 10 * rank + 4 + rank)) for rank in range(3)]


def test_the_rank_that_holds_the_store_may_exit_at_once(scenes):
    assert scenes["rank_0_exits_with_the_store"] == [100] * 3


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 10)), min_size=1), st.sampled_from(["pad", "drop"]))
def test_a_verdict_on_partial_news_is_never_wrong(ranks, even):
    statuses = [Status(min(total, heard), ended=heard > total) for total, heard in ranks]
    steps, (sure, last) = (max if even == "pad" else min)(total for total, _ in ranks), verdict(statuses, even)
    assert sure == steps if last else sure <= steps and awaited(statuses, even)


def torchrun(folder, ranks, kill_at=None):
    (port,) = free_ports(1)
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", ROOT / "examples" / "preemptible_training.py", folder]
    with start_python(*command, stderr=None, env=os.environ | LOOPBACK) as job:
        printed = ""
        try:
            for line in job.stdout:
                printed += line
                if line == f"saved step {kill_at}\n":
                    return printed
            assert job.wait() == 0
            return printed
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                    process.kill()


@pytest.mark.slow
def test_a_killed_torchrun_job_reaches_the_same_weights_bit_for_bit(tmp_path):
    def ends(printed):
        return re.findall(r"finished at step (\d+) with weights (\w+)", printed)

    unbroken = ends(torchrun(tmp_path / "unbroken", 2))
    assert len(unbroken) == 2 and len(set(unbroken)) == 1
    assert not ends(torchrun(tmp_path / "broken", 2, kill_at=10))
    printed = torchrun(tmp_path / "broken", 2)
    assert ends(printed) == unbroken and "saved step 5\n" not in printed


def test_a_rank_that_gathers_alone_warns_long_before_it_gives_up(caplog):
    with pytest.raises(LoaderError, match=r"within 0\.2 s"):
        Rendezvous(HashStore(), "state", 0, 2, 0.2).gather("own", 0.01)
    assert caplog.text.count("rank 1 did not call state_dict(all_ranks=True) within 0.01 s") == 1


@pytest.mark.parametrize("case", ["auto", "same sources", "lanes", "drop", "joins", "leaves"])
def test_ranks_that_set_weights_end_together_and_resume(scenes, case):
    runs = [rank[case] for rank in scenes["set_weights"]]
    assert len({len(whole) for whole, _ in runs}) == 1 and all(whole[-len(rest) :] == rest for whole, rest in runs)
    samples = [sample for whole, _ in runs for batch in whole for sample in batch]
    if case in ("same sources", "drop"):
        assert len(samples) == len(set(samples)) > 70
    else:
        assert set(samples) >= {*range(50), *range(100, 100 if case == "leaves" else 131)}


def test_ranks_that_set_other_weights_raise(scenes):
    assert all("set_weights({'a': " in problem for problem in scenes["other_weights"])
