"""A stand-in for CUDA that records what is asked of it. Import the fixture: `from tests.fake_cuda import cuda`.

A tensor "on a GPU" is a CPU tensor whose memory is registered here, so views of it are on that GPU too. Copies
are finished at once, but an event fires only when it is waited for. It cannot show races on a real device.
"""

import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from aioloader.tensors import device as device_module

_real = torch._C.TensorBase


def storages(tensor):
    """The blocks of memory behind a tensor of any layout."""
    if tensor.layout is torch.jagged:
        parts = [tensor._values, tensor._offsets]
    elif tensor.layout is torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = [tensor]
    return [part.untyped_storage() for part in parts]


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.fired = False

    def query(self):
        return self.fired

    def synchronize(self):
        self.fired = True


class Stream:
    def __init__(self, index):
        self.index = index
        self.waited_for = []  # events and streams

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.waited_for.append(event)

    wait_stream = wait_event


@dataclass
class Copy:
    """Of one tensor to a GPU."""

    gpu: int
    stream: Stream
    pinned: bool
    non_blocking: bool
    thread: threading.Thread


class _PerThread(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}


class FakeCuda:
    def __init__(self, count=4):
        self.count = count
        self.initialised = False
        self.driver_started = False  # by `is_available`, after which a forked child cannot use CUDA
        self.streams = []  # made by `torch.cuda.Stream`
        self.copies = []
        self.pins = []  # for each pinned block that was allocated, its size and the GPU that was current
        self.defaults = [Stream(index) for index in range(count)]
        self._thread = _PerThread()
        self._copied = threading.Condition()
        self._pinned = {}  # address: a weak reference to its storage
        self._reads = []  # for each non-blocking copy from pinned memory: its source as torch keeps it, and its bytes
        self._gpus = {}  # address: index
        self._recorded = {}  # address: streams

    def wait_for_copies(self, count):
        with self._copied:
            assert self._copied.wait_for(lambda: len(self.copies) >= count, 30), f"{len(self.copies)} copies"

    def unsafe_copies(self):
        """How many non-blocking copies would have read other bytes, had they run only now.

        torch keeps a pinned block for such a copy if it finds it: by the source's storage, or by its first address.
        """
        return sum(block is None or block.tolist() != contents for block, contents in self._reads)

    def is_recorded(self, tensor, stream):
        """Whether `record_stream` has covered all its memory."""
        return all(stream in self._recorded.get(each.data_ptr(), ()) for each in storages(tensor))

    def install(self, monkeypatch):
        monkeypatch.setattr(device_module, "_streams", {})
        for name, value in {
            "is_available": self._is_available,
            "is_initialized": lambda: self.initialised,
            "device_count": lambda: self.count,
            "current_device": lambda: self._index(None),
            "set_device": lambda device: setattr(self._thread, "gpu", self._index(device)),
            "device": self._on_device,
            "Stream": self._new_stream,
            "stream": self._on_stream,
            "current_stream": self._current_stream,
            "default_stream": lambda device=None: self.defaults[self._index(device)],
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        for name, value in {
            "to": lambda tensor, *args, **options: self._to(tensor, *args, **options),
            "cuda": lambda tensor, device=None: self._to(tensor, torch.device("cuda", self._index(device))),
            "cpu": lambda tensor: self._to(tensor, "cpu"),
            "pin_memory": lambda tensor: tensor if self._is_pinned(tensor) else self._pin(tensor.clone()),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
            "record_stream": lambda tensor, stream: self._record(tensor, stream),
            "device": property(self._device_of),
            "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        for name in ("empty", "empty_like"):
            monkeypatch.setattr(torch, name, self._factory(getattr(torch, name)))

    def _is_available(self):
        self.driver_started = True
        return True

    def _index(self, device):
        self.initialised = self.driver_started = True
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._thread.gpu if index is None else index

    @contextmanager
    def _on_device(self, device):
        before, self._thread.gpu = self._thread.gpu, self._index(device)
        try:
            yield
        finally:
            self._thread.gpu = before

    def _new_stream(self, device=None):
        self.streams.append(stream := Stream(self._index(device)))
        return stream

    def _current_stream(self, device=None):
        index = self._index(device)
        return self._thread.streams.get(index, self.defaults[index])

    @contextmanager
    def _on_stream(self, stream):
        before, self._thread.streams[stream.index] = self._current_stream(stream.index), stream
        try:
            yield
        finally:
            self._thread.streams[stream.index] = before

    def _factory(self, make):
        def fake(*args, pin_memory=False, device=None, **options):
            on_gpu = device is not None and torch.device(device).type == "cuda"
            tensor = make(*args, device="cpu" if on_gpu else device, **options)
            if on_gpu:
                self._register(tensor, self._gpus, lambda _: self._index(device))
            return self._pin(tensor) if pin_memory else tensor

        return fake

    def _register(self, tensor, table, describe):
        for storage in storages(tensor):
            if address := storage.data_ptr():
                table[address] = describe(storage)
                for each in (table, self._recorded):
                    weakref.finalize(storage, each.pop, address, None)

    def _pin(self, tensor):
        self.pins.append((sum(each.nbytes() for each in storages(tensor)), self._index(None)))
        self._register(tensor, self._pinned, weakref.ref)
        return tensor

    def _is_pinned(self, tensor):
        return self._block_of(tensor) is not None

    def _block_of(self, tensor):
        address, blocks = storages(tensor)[0].data_ptr(), [each() for each in self._pinned.copy().values()]
        return next((each for each in blocks if each and 0 <= address - each.data_ptr() < each.nbytes()), None)

    def _note_read(self, tensor):
        if tensor.layout is torch.strided and not tensor.is_nested and (block := self._block_of(tensor)):
            found = tensor.untyped_storage() is block or tensor.data_ptr() == block.data_ptr()
            kept = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block)
            self._reads.append((kept if found else None, kept.tolist()))

    def _device_of(self, tensor):
        device = _real.device.__get__(tensor)
        index = self._gpus.get(storages(tensor)[0].data_ptr()) if device.type == "cpu" else None
        return device if index is None else torch.device("cuda", index)

    def _to(self, tensor, *args, **options):
        copy = options.pop("copy", False)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if device is None or device.type != "cuda":
            return _real.to(tensor, *args, **options, copy=copy or (device is not None and tensor.is_cuda))
        index = self._index(device)
        if tensor.device == torch.device("cuda", index) and not copy:
            return tensor
        moved = tensor.clone() if dtype is None else _real.to(tensor, dtype, copy=True)
        if moved.layout is torch.jagged:  # A clone shares its offsets.
            moved = torch.nested.nested_tensor_from_jagged(moved._values, moved._offsets.clone())
        self._register(moved, self._gpus, lambda _: index)
        if non_blocking:
            self._note_read(tensor)
        with self._copied:
            stream = self._current_stream(index)
            self.copies.append(Copy(index, stream, self._is_pinned(tensor), non_blocking, threading.current_thread()))
            self._copied.notify_all()
        return moved

    def _record(self, tensor, stream):
        """As in torch, only for ordinary tensors on a GPU."""
        if not tensor.is_cuda or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError("record_stream")
        self._recorded.setdefault(tensor.untyped_storage().data_ptr(), []).append(stream)


@pytest.fixture
def cuda(monkeypatch):
    """Four stand-in GPUs, in a program that has not used CUDA yet. Close every loader before the test ends."""
    for name in ("LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)
    fake = FakeCuda()
    fake.install(monkeypatch)
    return fake
