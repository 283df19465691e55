"""Stands in for CUDA on the CPU, as late with its work and as early with reuse as CUDA may be.

A stream runs nothing until something waits for it, and memory is overwritten once it is free.
"""

import collections
import contextlib
import threading
import weakref

import numpy as np
import torch

_lock = threading.RLock()  # finalizers run on any thread


def _overwrite(memory):
    memory.reshape(-1).view(np.uint8).fill(0xAB)


class Stream:
    def __init__(self, device=None):
        self._work, self.queued, self._begun = collections.deque(), 0, 0

    def enqueue(self, work):
        with _lock:
            self._work.append(work)
            self.queued += 1

    def run_to(self, count):
        with _lock:
            while self._begun < count:
                self._begun += 1
                self._work.popleft()()

    def synchronize(self):
        self.run_to(self.queued)

    def wait_event(self, event):
        stream, count = event.mark
        self.enqueue(lambda: stream.run_to(count))


class Event:
    def __init__(self):
        self.mark = None

    def record(self, stream):
        self.mark = stream, stream.queued


class GpuTensor:
    is_cuda = True
    device = torch.device("cuda:0")

    def __init__(self, gpu, shape, dtype):
        self._gpu, self.memory = gpu, np.empty(shape, dtype)
        _overwrite(self.memory)
        # Once it is dropped, its memory is reused after the work queued on the last of these.
        self._streams = [gpu.current_stream()]
        weakref.finalize(self, self._free, self._streams, self.memory).atexit = False

    @staticmethod
    def _free(streams, memory):
        streams[-1].enqueue(lambda: _overwrite(memory))

    def record_stream(self, stream):
        self._streams.append(stream)

    def float(self):
        return GpuTensor(self._gpu, self.memory.shape, np.float32).fill_from(self.memory)

    def fill_from(self, source):
        return self._kernel(np.copyto, self.memory, source)

    def mul_(self, other):
        return self._kernel(np.multiply, self.memory, other.memory, self.memory)

    def add_(self, other):
        return self._kernel(np.add, self.memory, other.memory, self.memory)

    def read_later(self):
        """As a training step does: returns an array that the current stream will fill."""
        result = np.empty_like(self.memory)
        self._kernel(np.copyto, result, self.memory)
        return result

    def _kernel(self, function, *arrays):
        self._gpu.current_stream().enqueue(lambda: function(*arrays))
        return self


Copy = collections.namedtuple("Copy", "dtype shape overlaps")
_Pinned = collections.namedtuple("_Pinned", "memory storage streams")


class LazyGpu:
    def __init__(self, monkeypatch):
        self.default_stream, self.copies = Stream(), []
        self._thread, self._pinned = threading.local(), {}
        self._empty = torch.empty
        for name, value in {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device": lambda index: contextlib.nullcontext(),
            "current_stream": self.current_stream,
            "stream": self.stream,
            "Stream": Stream,
            "Event": Event,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "empty", self._allocate)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **more: self._copy(*args, **more))

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def is_pinned(self, tensor):
        return tensor.data_ptr() in self._pinned

    def _allocate(self, *shape, pin_memory=False, **more):
        if not pin_memory:
            return self._empty(*shape, **more)
        memory = np.empty(shape, np.uint8)
        owner = memory.view()  # lives as long as the tensor's storage
        tensor = torch.from_numpy(owner)
        self._pinned[tensor.data_ptr()] = _Pinned(memory, tensor.untyped_storage()._cdata, [])
        weakref.finalize(owner, self._free, tensor.data_ptr()).atexit = False
        return tensor

    def _free(self, address):
        """torch reuses pinned memory after the copies that it knows of."""
        memory, _, streams = self._pinned.pop(address)
        streams[-1].enqueue(lambda: _overwrite(memory)) if streams else _overwrite(memory)

    def note_copy(self, tensor, pinned):
        if tensor.untyped_storage()._cdata == pinned.storage:
            pinned.streams.append(self.current_stream())

    def _copy(self, tensor, device, non_blocking=False):
        source = tensor.numpy()
        if pinned := self._pinned.get(tensor.data_ptr()):
            source = pinned.memory[: source.nbytes].view(source.dtype).reshape(source.shape)
            self.note_copy(tensor, pinned)
        result = GpuTensor(self, source.shape, source.dtype).fill_from(source)
        stream, is_async = self.current_stream(), non_blocking and self.is_pinned(tensor)
        if not is_async:
            stream.synchronize()
        overlaps = is_async and stream is not self.default_stream
        self.copies.append(Copy(source.dtype, source.shape, overlaps))
        return result
