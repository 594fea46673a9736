import collections
import enum
import io
import json
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aioloader import FormatError, dumps, loads
from aioloader.tensors import codec
from aioloader.tensors.codec import describe_tensor
from tests.cases import slow_but
from tests.support import run_script

SUITE = Path(__file__).parents[3] / "shared/public/msgpack-test-suite/msgpack-test-suite.json"
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
ATOMS = st.none() | st.booleans() | st.integers() | st.integers(-(2**80), 2**80) | st.text() | st.binary()
KEYS = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4)
VALUES = st.recursive(
    ATOMS | st.floats() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)


class Trickle(io.RawIOBase):
    """Like a pipe: it cannot seek, and moves a few bytes at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:3]
        return len(data[:3])

    def read(self, size):
        piece = bytes(self.data[: min(size, 3)])
        del self.data[: len(piece)]
        return piece


def tagged(name, *parts):
    return msgpack.packb([msgpack.ExtType(97, name), *parts])


@given(VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(loads(dumps(value))) == repr(value)


@given(st.lists(VALUES, max_size=4), st.sampled_from([io.BytesIO, Trickle]))
def test_a_file_gives_one_value_at_a_time(values, kind):
    file = kind()
    for value in values:
        dumps(value, file=file)
    file.write(b"end")
    if file.seekable():
        file.seek(0)
    assert repr([loads(file) for _ in values]) == repr(values)
    assert file.read(3) == b"end"
    with pytest.raises(EOFError):
        loads(file)


@given(VALUES, st.data())
def test_truncated_or_trailing_data_is_an_error(value, data):
    whole = dumps(value)
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    for bad, word in [(cut, "truncated"), (io.BytesIO(cut), "truncated|no more"), (whole + b"\0", "trailing")]:
        with pytest.raises(FormatError, match=word):
            loads(bad)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [each for each in DTYPES if ".q" not in str(each)], ids=str)
def test_a_tensor_of_every_dtype_comes_back(dtype):
    pattern = (torch.arange(6 * dtype.itemsize) % (2 if dtype == torch.bool else 251)).to(torch.uint8)
    flat = pattern.view(dtype)
    back = loads(dumps(flat.view(2, 3)))
    assert (back.dtype, back.shape) == (dtype, (2, 3)) and torch.equal(back.view(-1).view(torch.uint8), pattern)
    for tensor in (flat[1], flat[:0].view(0, 3)):
        back = loads(dumps(tensor))
        assert (back.dtype, back.shape) == (dtype, tensor.shape) and dumps(back) == dumps(tensor)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12).view(3, 4).T,
        torch.arange(12, dtype=torch.bfloat16)[3::4],
        torch.arange(12)[5::20],
        torch.ones(1).expand(3, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.ones(2, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_a_view_comes_back_as_its_values(tensor):
    back = loads(dumps(tensor))
    assert torch.equal(back, tensor) and back.is_contiguous() and not back.requires_grad


@given(arrays.arrays(arrays.nested_dtypes(max_leaves=4), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_an_array_of_any_dtype_comes_back(array):
    for view in (array, array.T):
        back = loads(dumps(view))
        assert (back.dtype, back.shape, back.tobytes()) == (view.dtype, view.shape, view.tobytes())
        assert back.flags.writeable and back.flags.owndata


@pytest.mark.parametrize(
    "scalar",
    [
        *(np.float64(1.5), np.float16(2), np.bool_(True), np.uint64(2**64 - 1), np.complex64(1j)),
        *(np.str_("é"), np.str_(""), np.bytes_(b"a"), np.datetime64("2020-01-02"), np.ones((), "i1,f4")[()]),
    ],
    ids=repr,
)
def test_a_numpy_scalar_keeps_its_type(scalar):
    back = loads(dumps(scalar))
    assert type(back) is type(scalar) and back == scalar


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview])
def test_what_is_loaded_owns_its_memory(wrap):
    data = bytearray(dumps([torch.ones(3), np.ones(3)]))
    tensor, array = loads(wrap(data))
    data[:] = bytes(len(data))
    tensor += 1
    array += 1
    assert tensor.tolist() == array.tolist() == [2, 2, 2]


def test_a_jagged_tensor_comes_back_as_its_rows():
    values, offsets = torch.arange(12.0).view(6, 2), torch.tensor([0, 1, 1, 6])
    whole = torch.nested.nested_tensor_from_jagged(values, offsets)
    with_gaps = torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor([1, 0, 2]))
    part = torch.nested.nested_tensor_from_jagged(values, torch.tensor([2, 3, 5], dtype=torch.int32))
    for tensor, rows in [
        (whole, [(0, 1), (1, 1), (1, 6)]),
        (with_gaps, [(0, 1), (1, 1), (1, 3)]),
        (part, [(2, 3), (3, 5)]),
    ]:
        back = loads(dumps({"x": tensor}))["x"]
        assert back.layout is torch.jagged and [row.tolist() for row in back] == [values[a:b].tolist() for a, b in rows]
    assert dumps(whole) == (Path(__file__).parents[1] / "golden/jagged_v1.msgpack").read_bytes()
    with pytest.raises(TypeError, match="transposed"):
        dumps(whole.transpose(1, 2))


def test_a_dense_tensor_is_described_without_a_copy():
    tensor = torch.zeros(2, dtype=torch.uint8)
    raw = describe_tensor(tensor)
    tensor += 7
    assert (raw.dtype, raw.shape, bytes(raw.data)) == ("uint8", [2], b"\7\7")


def test_a_tensor_too_large_for_one_bin_is_split(monkeypatch):
    monkeypatch.setattr(codec, "_PIECE", 5)
    assert loads(dumps(torch.arange(9))).tolist() == list(range(9))


def test_subclasses_come_back_as_their_base():
    point = collections.namedtuple("point", "x y")
    number, word = enum.IntEnum("number", "one"), enum.Enum("word", {"a": "b"}, type=str)
    value = collections.OrderedDict(p=point(1, 2), n=number.one, w=word.a, s=torch.Size([3]))
    assert repr(loads(dumps(value))) == "{'p': (1, 2), 'n': 1, 'w': 'b', 's': (3,)}"


@pytest.mark.parametrize(
    ("value", "word"),
    [
        ({1}, "set"),
        (Path(), "pathlib"),
        (np.array([None]), "objects"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(1, device="meta"), "meta"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unsupported_type_is_named(value, word):
    with pytest.raises(TypeError, match=word):
        dumps({"a": [value]})


BAD = {
    "list": b"\xdd\x7f\xff\xff\xff",
    "map": b"\xdf\x7f\xff\xff\xff",
    "bin": b"\xc6\xff\xff\xff\xff",
    "lists that each claim the rest": b"\xdc\xff\xff" * 900 + bytes(70_000),
    "nesting": b"\x91" * 100_000 + b"\0",
    "nested tuples": (b"\x92" + tagged(b"tupl")[1:]) * 900 + b"\0",
    "tensor shape": tagged(b"tens", "float32", [2**30], b""),
    "overflowing shape": tagged(b"tens", "float32", [2**62, 2**62, 0], b""),
    "negative shape": tagged(b"ndar", "|u1", [-1, -1], b"a"),
    "quantized": tagged(b"tens", "qint8", [1], b"a"),
    "empty strings": tagged(b"ndar", "<U0", [2**30]),
    "objects": tagged(b"ndar", "|O8", [1], bytes(8)),
    "jagged past its values": b"\x94"
    + tagged(b"tens", "jagged")[1:]
    + dumps(torch.ones(3))
    + dumps(torch.tensor([0, 9])),
    "jagged backwards": b"\x94" + tagged(b"tens", "jagged")[1:] + dumps(torch.ones(3)) + dumps(torch.tensor([0, 4, 3])),
    "jagged lists": tagged(b"tens", "jagged", [1], [0, 1]),
    "no parts": tagged(b"tens"),
    "integer": tagged(b"bint", 5),
    "list as key": b"\x81\x90\0",
    "text": b"\xa1\xff",
    "reserved byte": b"\xc1",
}


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
@pytest.mark.parametrize("name", BAD)
def test_bad_data_is_refused_without_allocating_what_it_claims(name, wrap):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError):
            loads(wrap(BAD[name]))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_limits_can_be_moved():
    data = dumps({"a": [({(1,): 2},)]})
    assert loads(data, max_depth=5, max_bytes=len(data)) == {"a": [({(1,): 2},)]}
    with pytest.raises(FormatError, match="max_depth="):
        loads(data, max_depth=4)
    for source in (data, io.BytesIO(data)):
        with pytest.raises(FormatError, match="max_bytes="):
            loads(source, max_bytes=len(data) - 1)
    assert loads(dumps([[n] for n in range(5000)]), max_depth=2)[-1] == [4999]


def test_other_ext_values_are_left_alone():
    value = [msgpack.ExtType(97, b"other"), msgpack.ExtType(5, b"tupl")]
    assert loads(dumps(value)) == value
    assert loads(b"\xd4\xfe\1") == (-2, b"\1")


@pytest.mark.parametrize("first", slow_but(["torch, numpy", "numpy, torch", "aioloader"], "aioloader"))
def test_it_works_whatever_is_imported_first(first, tmp_path):
    data = dumps([torch.ones(1, dtype=torch.bfloat16), np.ones(1, "i2")])
    code = f"import {first}, aioloader\nvalue = aioloader.loads({data!r})\nprint(value, aioloader.dumps(value).hex())"
    done = run_script(tmp_path, code)
    assert done.stdout == f"[tensor([1.], dtype=torch.bfloat16), array([1], dtype=int16)] {data.hex()}\n", done.stderr


@pytest.mark.skipif(not SUITE.exists(), reason="the public msgpack-test-suite is absent")
def test_every_encoding_of_the_public_suite_is_read():
    def unhex(text):
        return bytes.fromhex(text.replace("-", ""))

    meanings = {
        "bignum": int,
        "binary": unhex,
        "timestamp": lambda pair: msgpack.Timestamp(*pair),
        "ext": lambda pair: msgpack.ExtType(pair[0], unhex(pair[1])),
    }
    cases = [case for group in json.loads(SUITE.read_bytes()).values() for case in group]
    assert len(cases) > 50
    for case in cases:
        kind = next(key for key in case if key != "msgpack")
        expected = meanings.get(kind, lambda same: same)(case[kind])
        for data in map(unhex, case["msgpack"]):
            file = io.BytesIO(data + b"\0")
            assert loads(data) == loads(file) == expected and file.tell() == len(data)
