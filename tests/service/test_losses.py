"""What a job cannot deliver exactly is an error."""

import pytest

from aioloader import Loader, LoaderError, StateError, connect, source
from aioloader.service.protocol import frame
from tests.service.test_service import dial, greet, serving
from tests.service.test_tokens import frames_from
from tests.support import eventually, load

TEN = source(range(10))


def test_an_unfinished_epoch_that_is_no_longer_kept_is_not_taken_for_an_empty_one():
    with serving(TEN) as server, Loader(connect(server.address, job="j")) as hasty:
        assert [next(iter(hasty)) for _ in range(5)] == [0] * 5
        with pytest.raises(LoaderError, match="left epoch 0 unfinished"):
            load(connect(server.address, job="j"))


def member_with_a_batch(server, **start):
    start = frame("start", seed=0, epoch=0, received=0, credit=1, done=[], **start)
    greet(peer := dial(server), frame("hello", nonce=b"", client="doomed", job="j"), start)
    assert "batch" in (each.kind for each in frames_from(peer))
    return peer


def test_batches_that_die_with_a_client_after_the_others_have_ended_are_an_error():
    with (
        serving(TEN, limits={"stragglers": 0.05, "reconnect": 0}, insecure=True) as server,
        Loader(connect(server.address, job="j")) as survivor,
    ):
        with member_with_a_batch(server):
            assert list(survivor) == list(range(1, 10))
        with pytest.raises(LoaderError, match="died with 1 batches of epoch 0"):
            eventually(lambda: list(survivor) != list(range(10)))


def test_what_dies_in_a_clients_own_stages_is_an_error():
    with serving(TEN, limits={"reconnect": 0}, insecure=True) as server:
        member_with_a_batch(server, early=True).close()
        with pytest.raises(LoaderError, match="what its own stages held is lost"):
            load(connect(server.address, job="j"))


def test_a_state_from_a_job_resumes_only_where_the_job_still_is():
    def resumed(server):
        with Loader(connect(server.address, job="j")) as loader:
            loader.load_state_dict(state)
            return list(loader)

    with serving(TEN) as server, serving(TEN) as restarted:
        with Loader(connect(server.address, job="j")) as loader:
            batches = iter(loader)
            assert next(batches) == 0
            state = loader.state_dict()
        assert resumed(server) == list(range(1, 10))
        with pytest.raises(StateError, match="set_epoch"):
            resumed(restarted)
        assert load(connect(restarted.address, job="j")) == list(range(10))
