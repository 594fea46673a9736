"""The protocol and the bookkeeping of a job, without I/O."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FetchError, LoaderError, dumps
from aioloader.service import protocol
from aioloader.service.auth import proof
from aioloader.service.jobs import Claims
from aioloader.service.protocol import PREAMBLE, Decoder, Frame, ProtocolError, frame

ARRAYS = st.builds(
    lambda length, kind: kind(torch.arange(2 * length).reshape(2, length).T),
    st.integers(0, 5),
    st.sampled_from(
        [torch.Tensor.bfloat16, torch.Tensor.bool, torch.Tensor.numpy, torch.Tensor.sum, torch.Tensor.cfloat]
    ),
)
VALUES = st.recursive(
    ARRAYS | st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def wire(values, before=()):
    frames = [Frame({"type": "batch", "value": data}, buffers) for data, buffers in map(protocol.pack, values)]
    return PREAMBLE + b"".join(piece for each in (*before, *frames) for piece in each.encode())


def decode(data, cuts=(1 << 20,), limit=1 << 16, allocated=None):
    def allocate(size):
        (buffers := [] if allocated is None else allocated).append(np.empty(size, np.uint8))
        return buffers[-1]

    decoder, found, at = Decoder(limit, allocate), [], 0
    while at < len(data):
        piece = data[at : at + min(len(decoder.space), cuts[at % len(cuts)])]
        decoder.space[: len(piece)] = piece
        found += decoder.advance(len(piece))
        at += len(piece)
    return found


def values_of(frames):
    return [protocol.unpack(each.fields["value"], each.buffers) for each in frames]


@given(st.lists(VALUES, max_size=4), st.lists(st.integers(1, 40), min_size=1), st.floats(0, 1))
def test_values_survive_any_cutting_and_a_cut_stream_gives_a_prefix(values, cuts, share):
    data = wire(values)
    assert dumps(values_of(decode(data, cuts))) == dumps(values)
    partial = values_of(decode(data[: int(share * (len(data) - 1))], cuts))
    assert dumps(partial) == dumps(values[: len(partial)]) and len(partial) < max(1, len(values))


@given(VALUES, st.integers(0), st.binary(min_size=1, max_size=6))
def test_damage_is_a_protocol_error_and_never_allocates_beyond_the_limit(value, place, junk):
    data, allocated = bytearray(wire([value])), []
    data[place % len(data) : place % len(data) + len(junk)] = junk
    with contextlib.suppress(ProtocolError):
        decode(data, allocated=allocated)
    assert sum(map(len, allocated)) <= 1 << 16


def test_a_tensor_is_sent_from_its_own_memory_and_received_into_its_final_one():
    tensor, allocated = torch.arange(100.0), []
    assert np.shares_memory(np.asarray(protocol.pack([tensor])[1][0]), tensor.numpy())
    (received,) = values_of(decode(wire([tensor]), allocated=allocated))
    assert torch.equal(received, tensor) and np.shares_memory(received.numpy(), allocated[0])


def test_version_2_is_pinned_and_another_is_named():
    golden, nonces = Path(__file__).parent.parent / "golden", (b"c" * 32, b"s" * 32)
    greeting = [
        frame("hello", nonce=nonces[0], client="a", job=None),
        frame("challenge", nonce=nonces[1]),
        frame("proof", proof=proof(b"token", "client", *nonces)),
        frame("welcome", proof=proof(b"token", "server", *nonces)),
    ]
    data = wire([{"x": torch.tensor([[1, 2]], dtype=torch.int16), "name": ("a", 1.5)}], greeting)
    assert data == (golden / "wire_v2.bin").read_bytes()
    with pytest.raises(ProtocolError, match=r"version 1 .* the same aioloader"):
        decode((golden / "wire_v1.bin").read_bytes())


class Homemade(KeyError):
    pass


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (ValueError("bad"), ValueError, "bad"),
        (FetchError("gone", "http://a", 404), FetchError, "gone"),
        (Homemade("x"), KeyError, "Homemade: "),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "no"), UnicodeError, "UnicodeDecodeError: "),
        (SystemExit(3), LoaderError, "SystemExit: 3"),
        (StopIteration(), LoaderError, "StopIteration"),
    ],
)
def test_an_error_keeps_the_nearest_type_that_is_safe_to_build(error, kind, text):
    error.add_note("a note")
    built = protocol.build_error(protocol.describe_error(error))
    assert type(built) is kind and text in str(built) and built.__notes__ == ["a note"]
    assert getattr(built, "status", None) == getattr(error, "status", None)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["give", "give", "arrive", "ack", "drop", "die"]))))
def test_no_batch_is_lost_and_only_a_death_repeats_one(events):
    claims, made, finished, orphans = Claims(), 0, [], []
    flying, received = {name: [] for name in "abc"}, {name: [] for name in "abc"}
    done = dict.fromkeys("abc", 0)
    for name in "abc":
        claims.join(name, 0)
    for name, event in events:
        if event == "give":
            batch = claims.returned.popleft() if claims.returned else (made := made + 1) - 1
            claims.give(name, len(received[name]) + len(flying[name]), batch)
            flying[name].append(batch)
        elif event == "arrive" and flying[name]:
            received[name].append(flying[name].pop(0))
        elif event == "ack":
            finished += received[name][done[name] :]
            done[name] = len(received[name])
            claims.acknowledge(name, range(done[name]))
        elif event in ("drop", "die"):
            if event == "die":
                orphans += received[name][done[name] :]
                claims.leave(name)
                received[name], done[name] = [], 0
            flying[name] = []
            claims.join(name, len(received[name]))
    held = [batch for own in claims.held.values() for batch in own.values()]
    assert sorted([*finished, *held, *claims.returned]) == list(range(made))
    seen = [*finished, *orphans, *(batch for name in "abc" for batch in received[name][done[name] :])]
    assert all(batch in orphans for batch in seen if seen.count(batch) > 1)
