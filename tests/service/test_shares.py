"""Clients that share batches, the length of what is served, and the metrics of stages and clients."""

import re
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
import torch

from aioloader import Loader, LoaderError, connect, dumps, mix, read, source
from aioloader.service.protocol import frame
from tests.resume import check_resume
from tests.service.pipelines import numbered, sample
from tests.service.test_service import cutting_proxy, dial, greet, ids, serving
from tests.service.test_tokens import frames_from
from tests.support import PATIENCE, Numbers, eventually, load, settled, until_error

FEW = "300KiB"  # about six batches of `numbered`
NO_GATHERING = {"gather": 0}


def counted():
    calls = []
    return source(range(120)).shuffle().map(lambda n: calls.append(n) or sample(n)).batch(4), calls


def epochs(pipeline, number=2, **options):
    with Loader(pipeline, **options) as loader:
        return [dumps(list(loader)) for _ in range(number)]


def sharing(server, **options):
    return Loader(connect(server.address, share="s"), **{"prefetch": 0} | options)


def test_clients_that_come_one_after_another_find_their_batches_made():
    pipeline, calls = counted()
    with serving(pipeline) as server:
        found = [epochs(connect(server.address, share="s"), seed=3) for _ in range(3)]
        assert len(calls) == 240
        assert epochs(connect(server.address, share="other"), seed=3) == found[0] and len(calls) == 480
    assert found == [epochs(pipeline, seed=3)] * 3


@pytest.mark.slow
def test_with_little_memory_the_first_waits_for_the_others_to_start_and_each_batch_is_made_once():
    pipeline, calls = counted()
    with serving(pipeline, {"gather": 2}, memory=FEW) as server, ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(epochs, connect(server.address, share="s"), 3)]
        assert eventually(lambda: len(calls) > 28)
        runs += [pool.submit(epochs, connect(server.address, share="s"), 3) for _ in range(2)]
        found = [run.result() for run in runs]
    assert len(calls) == 360 and found == [epochs(pipeline, 3)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("how", ["reads", "leaves", "dies", "stays away"])
def test_the_quickest_waits_once_memory_is_full_and_until_the_slowest(how, caplog):
    limits, found = NO_GATHERING | {"stragglers": 0.5 if how == "stays away" else 1000}, []
    with (
        serving(limits=limits, memory=FEW, insecure=True) as server,
        ThreadPoolExecutor(1) as pool,
        sharing(server) as slow,
        sharing(server) as quick,
        dial(server) as peer,
    ):
        if how == "dies":
            start = frame("start", seed=0, epoch=0, received=0, credit=0, done=[])
            greet(peer, frame("hello", nonce=b"", client="doomed", share="s"), start)
            assert "started" in (each.kind for each in frames_from(peer))
        else:
            first = next(batches := iter(slow))
        run = pool.submit(lambda: [found.append(batch) for batch in quick])
        assert eventually(lambda: len(found) >= 6)
        if how != "stays away":
            assert settled(lambda: len(found), 0.05) <= 8
        {"leaves": slow.close, "dies": peer.close}.get(how, lambda: None)()
        if how == "stays away":
            run.result(PATIENCE)
        if how in ("reads", "stays away"):
            assert dumps([first, *batches]) == dumps(load(numbered))
        run.result(PATIENCE)
    assert dumps(found) == dumps(load(numbered)) and ("goes on without" in caplog.text) == (how == "stays away")


LANES = source(range(400)).shuffle().shard(rank=1, world_size=2, lanes=4).map(sample).batch(4)


@pytest.mark.parametrize(
    ("pipeline", "workers"),
    [(LANES, 0), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(numbered, 0), (numbered, 2), (LANES, 2)])],
)
def test_a_late_client_makes_what_it_has_missed_and_then_shares_again(pipeline, workers):
    expected = epochs(pipeline)
    with (
        serving(pipeline, NO_GATHERING, memory=FEW, workers=workers, metrics_port=0) as server,
        ThreadPoolExecutor(1) as pool,
        sharing(server) as early,
        sharing(server) as late,
    ):
        length = len(list(early))
        head = list(islice(batches := iter(early), 12))
        late.set_epoch(1)
        first = next(lates := iter(late))
        rest = pool.submit(list, batches)
        assert dumps([first, *lates]) == dumps(head + rest.result()) == expected[1]
        made = metric(server, "stage_items", 'stage="sample"')
    assert 2 * length * 4 < made < 2.7 * length * 4


@pytest.mark.parametrize("memory", [pytest.param(1, marks=pytest.mark.slow), "1MiB"])
def test_a_sharing_client_resumes_at_every_cut(memory):
    skipping = source(range(8)).shuffle(window=4).map(lambda n: n + 0 // (n % 5), errors="skip")
    with serving(skipping, NO_GATHERING | {"stragglers": 0}, memory=memory) as server:
        whole = check_resume(lambda c: connect(server.address, share="s").map(abs, concurrency=c))
    assert sorted(whole) == [1, 2, 3, 4, 6, 7]


def test_a_state_passes_between_sharing_and_not_and_origins_and_skips_are_the_same():
    def rest(share, state=None):
        with Loader(connect(server.address, share=share)) as loader:
            if state:
                loader.load_state_dict(state)
            return [(n, loader.origins(), len(loader.skipped), loader.state_dict()) for n in loader]

    with serving(source(range(9)).map(lambda n: n + 0 // (n % 4), errors="skip")) as server:
        alone = rest(None)
        assert [each[:3] for each in rest("s")] == [each[:3] for each in rest("s")] == [each[:3] for each in alone]
        for share, state in [("s", alone[2][3]), ("new", alone[2][3]), (None, rest("s")[2][3])]:
            assert [each[:2] for each in rest(share, state)] == [each[:2] for each in alone[3:]]


def test_each_seed_gets_its_own_batches_and_a_warning(caplog):
    shuffled = source(range(20)).shuffle()
    with serving(shuffled) as server, sharing(server, seed=1) as one, sharing(server, seed=2) as two:
        assert list(one) == load(shuffled, seed=1) and not caplog.text
        assert list(two) == load(shuffled, seed=2) and "different seeds" in caplog.text


@pytest.mark.slow
def test_the_ranks_of_each_job_split_the_batches_that_the_jobs_share():
    (pipeline, calls), together = counted(), threading.Barrier(4)

    def rank(job):
        with Loader(connect(server.address, job=job, share="s")) as loader:
            return [together.wait(PATIENCE) * [] + ids(loader) for _ in range(2)]

    with serving(pipeline, {"gather": 2}, memory=FEW) as server, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(rank, "aabb"))
    for one, two in (found[:2], found[2:]):
        assert [sorted(one[epoch] + two[epoch]) for epoch in range(2)] == [list(range(120))] * 2
    assert len(calls) == 240


@pytest.mark.parametrize("memory", [1, "1MiB"])
def test_a_mix_with_weights_goes_on_from_epoch_to_epoch_for_each_client(memory):
    mixed = mix([source(range(6)), source(range(100, 200))], [1, 1]).batch(2)
    with serving(mixed, NO_GATHERING, memory=memory) as server:
        assert [epochs(connect(server.address, share="s"), 3) for _ in range(2)] == [epochs(mixed, 3)] * 2


@pytest.mark.slow
def test_an_unordered_server_gives_a_late_client_each_sample_once():
    with serving(limits=NO_GATHERING, memory=FEW, ordered=False) as server, ThreadPoolExecutor(1) as pool:
        with sharing(server) as early:
            head = list(islice(batches := iter(early), 20))
            late = pool.submit(load, connect(server.address, share="s"))
            assert sorted(ids([*head, *batches])) == list(range(400))
        assert sorted(ids(late.result())) == list(range(400))


@pytest.mark.slow
def test_connections_cut_at_random_bytes_lose_and_repeat_nothing():
    with serving(memory=FEW) as server, cutting_proxy(server) as address, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(epochs, [connect(address, share="s")] * 2)) == [epochs(numbered)] * 2


def test_an_error_is_not_kept_for_a_client_that_tries_again():
    broken = {5}
    with serving(source(range(9)).map(lambda n: n // (n not in broken))) as server:
        with sharing(server) as loader:
            found, error = until_error(loader)
        assert found == [0, 1, 2, 3, 4] and type(error) is ZeroDivisionError
        broken.clear()
        assert load(connect(server.address, share="s")) == list(range(9))


def test_a_live_source_and_a_bad_name_are_refused():
    with serving(source(count())) as server, pytest.raises(ValueError, match="can be read again"):
        load(connect(server.address, share="s"))
    with pytest.raises(ValueError, match="share must be a name"):
        connect(server.address, share=True)


def test_a_share_without_clients_is_forgotten():
    pipeline, calls = counted()
    before = threading.active_count()
    with serving(pipeline, {"idle_job": 0.05}) as server:
        list(iter(sharing(server)))
        assert eventually(lambda: threading.active_count() <= before + 1)
        assert len(load(connect(server.address, share="s"))) == 30 and len(calls) == 240


def test_connect_has_the_length_of_the_served_pipeline():
    data = Numbers(10)
    with serving(source(data).batch(3), max_clients=1) as server, Loader(connect(server.address)) as loader:
        assert len(loader) == 4 and len(Loader(connect(server.address, share="s").batch(2))) == 2
        next(batches := iter(loader))
        assert len(loader) == 1 + len(list(batches)) == 4
        data.length = 20
        assert len(loader) == 7
        with pytest.raises(TypeError, match="whoever asks first"):
            len(Loader(connect(server.address, job="j")))
        data.length = -1
        with pytest.raises(LoaderError, match="cannot tell its length: ValueError"):
            len(loader)
    with serving(LANES) as server:
        assert len(Loader(connect(server.address))) == 50
    with serving(numbered.filter(bool)) as server, pytest.raises(TypeError, match="the served pipeline has none"):
        len(Loader(connect(server.address)))


def test_an_epoch_does_not_ask_for_the_length():
    class Unmeasured(Numbers):
        def __len__(self):
            askers.add(threading.current_thread().name)
            return self.length

    askers = set()
    with serving(source(Unmeasured(3))) as server, Loader(mix([connect(server.address), source([7])])) as loader:
        assert sorted(iter(loader)) == [0, 1, 2, 7]
        before = askers.copy()
        assert len(loader) == 4 and askers > before


def metric(server, name, label):
    with urllib.request.urlopen(f"{server.metrics_address}/metrics") as page:
        found = re.findall(rf"^aioloader_{name}_total\{{.*{label}.*\}} (\S+)$", page.read().decode(), re.MULTILINE)
    return sum(map(float, found))


def test_metrics_show_each_stage_and_each_clients_wait_even_after_it_has_left():
    with serving(metrics_port=0) as server:
        with sharing(server) as loader:
            list(loader)
        load(connect(server.address))
        assert metric(server, "stage_items", 'stage="sample"') == 800
        assert metric(server, "stage_busy_seconds", 'stage="batch"') > 0
        waited = pytest.approx(loader.stats().consumer_wait, rel=0.2)
        assert metric(server, "client_wait_seconds", 'share="s"') == waited
        assert metric(server, "client_wait_seconds", 'share=""') > 0


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_tables_jagged_and_unsigned_columns_are_served_and_cached(tmp_path, workers):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows, hashes = [[1], [2, 3], [], [4, 5, 6]], np.array([2**64 - 1, 1, 2**63, 0], np.uint64)
    parquet.write_table(pa.table({"items": rows, "hash": hashes}), tmp_path / "t.parquet")
    table = read(tmp_path / "t.parquet", arrays=True).batch(4)
    with serving(table, workers=workers) as server:
        batches = load(connect(server.address))
    with Loader(source([0]).map(lambda _: batches.pop()).cache(tmp_path / "kept")) as cached:
        for (batch,) in (list(cached), list(cached)):
            assert batch["items"].layout is torch.jagged and [row.tolist() for row in batch["items"]] == rows
            assert batch["hash"].dtype == torch.uint64 and batch["hash"].tolist() == hashes.tolist()


def weighted(**options):
    return mix([source(range(7)).shuffle(), source(range(100, 200)).shuffle()], [1, 1]).batch(2, **options)


def broken_off(loader, counts):
    return [[batch.tolist() for batch in islice(loader, count)] for count in counts]


@pytest.mark.parametrize("share", [None, "s"])
@pytest.mark.parametrize("prefetch", [0, 100])
def test_a_mix_with_weights_goes_on_where_a_client_broke_off(share, prefetch):
    counts = [2, 0, 1, None, 3, None]
    with (
        serving(weighted(), NO_GATHERING) as server,
        Loader(connect(server.address, share=share), prefetch=prefetch) as remote,
        Loader(weighted()) as local,
    ):
        assert broken_off(remote, counts) == broken_off(local, counts)


@pytest.mark.parametrize("share", [None, "s"])
@pytest.mark.parametrize("later", [lambda p: p, lambda p: p.take(2), lambda p: p.shuffle(window=3).take(1)])
def test_a_mix_with_weights_goes_on_for_a_client_that_resumes_between_epochs(share, later):
    with serving(weighted(drop_last=True), NO_GATHERING) as server:
        pipeline, found, state = later(connect(server.address, share=share)), [], None
        for _ in range(4):
            with Loader(pipeline) as loader:
                if state:
                    loader.load_state_dict(state)
                found += broken_off(loader, [None])
                state = loader.state_dict()
        with Loader(pipeline) as unbroken:
            assert found == broken_off(unbroken, [None] * 4)
    long = [n for epoch in found for batch in epoch for n in batch if n >= 100]
    assert all(found) and len(set(long)) == len(long)


def test_each_epoch_of_a_mix_with_weights_reports_the_skips_at_its_ends():
    short = source([0, 1, 0]).map(lambda n: 1 // n, errors="skip")
    with serving(mix([short, source(range(2, 99))], [1, 1])) as server, Loader(connect(server.address)) as loader:
        assert [(list(loader).count(1) > 0, len(loader.skipped)) for _ in range(8)] == [(True, 2)] * 8


def test_a_resume_inside_the_first_window_of_a_client_is_exact_after_skips():
    served = source(range(12)).map(lambda n: n + 0 // (n % 3), errors="skip")
    with serving(served) as server:
        check_resume(lambda _: connect(server.address).shuffle(window=5), cuts=[1, 3])


@pytest.mark.parametrize("later", [lambda p: p.sliding(2), lambda p: p.repeat(), lambda p: mix([p])])
def test_a_client_that_would_restart_a_mix_with_weights_is_refused_unless_that_is_endless(later):
    with serving(weighted(drop_last=True)) as server, pytest.raises(ValueError, match="leave out the same samples"):
        list(Loader(later(connect(server.address))))
    endless = mix([source(range(7)), source(range(9))], [1, 1]).repeat().batch(2)
    with serving(endless) as server, Loader(later(connect(server.address))) as loader:
        assert len(list(islice(loader, 20))) == 20


@pytest.mark.parametrize("share", [None, "s"])
def test_a_mix_with_weights_goes_on_for_a_job_that_leaves_its_epochs_early(share):
    mixed = mix([source(range(50)), source(range(100, 200))], [1, 1]).batch(2)
    with (
        serving(mixed, NO_GATHERING) as server,
        Loader(connect(server.address, job="j", share=share).take(2), prefetch=0) as remote,
        Loader(mixed.take(2)) as local,
    ):
        assert broken_off(remote, [None] * 3) == broken_off(local, [None] * 3)


def test_a_window_over_a_served_mix_goes_on_after_a_resume_at_the_end_of_a_take():
    served = mix([source(range(30)), source(range(100, 200))], [1, 1]).map(lambda n: n + 0 // (n % 3), errors="skip")
    with serving(served) as server:
        check_resume(lambda _: connect(server.address).shuffle(window=12).take(3), cuts=[3])
