import threading
import time

import numpy as np
import pytest
import torch

import batchwell
from batchwell import _devices
from batchwell.torch import DataLoader, PipelineLoader
from tests.harness.batches import digests, undisturbed
from tests.harness.captions import precomp_entry, some_captions, write_precomp
from tests.harness.processes import wait_until
from tests.harness.toy import write_pipelines
from tests.trainers import lazy_gpu

KEYS = ("image", "noise", "index")
LARGE = {"size": 1 << 20}  # so that the decoder recycles its buffers


@pytest.fixture
def gpu(monkeypatch):
    _devices._side_stream.cache_clear()
    yield lazy_gpu.LazyGpu(monkeypatch)
    _devices._side_stream.cache_clear()


@pytest.fixture(scope="module")
def expected(toys):
    batches = undisturbed(toys.file, "toy", 4, epochs=2, options=LARGE)
    return digests([batch[key] for key in KEYS] for batch in batches)


def what_the_steps_read(toys, gpu, pace, prefetch=0):
    """A quick GPU runs each step at once; a slow one only when all have been queued.

    One that is busy is as slow with its steps, but quick with its copies.
    """
    read, steps = [], lazy_gpu.Stream()
    arguments = {"device": "cuda", "columns": KEYS, "options": LARGE, "prefetch": prefetch}
    with DataLoader(toys.grpc, "toy", 4, **arguments) as loader, gpu.stream(steps):
        for _ in range(2):
            for batch in loader:
                read.append([tensor.read_later() for tensor in batch])
                if pace == "quick":
                    steps.synchronize()
                if pace == "busy":
                    _devices._side_stream(0).synchronize()
    steps.synchronize()
    return digests(read)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("pace", ["quick", "slow", "busy"])
def test_steps_read_whole_batches_however_late_the_gpu_is(toys, gpu, expected, pace, prefetch):
    assert what_the_steps_read(toys, gpu, pace, prefetch) == expected
    assert all(copy.overlaps for copy in gpu.copies)
    assert {copy.dtype.name for copy in gpu.copies if len(copy.shape) == 4} == {"uint8"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # arithmetic on overwritten memory
@pytest.mark.parametrize(
    ("owner", "safeguard", "pace"),
    [
        (lazy_gpu.LazyGpu, "note_copy", "slow"),
        (lazy_gpu.Stream, "wait_event", "quick"),
        (lazy_gpu.GpuTensor, "record_stream", "busy"),
    ],
)
def test_the_stand_in_notices_each_missing_safeguard(
    toys, gpu, expected, monkeypatch, owner, safeguard, pace
):
    monkeypatch.setattr(owner, safeguard, lambda *_: None)
    assert what_the_steps_read(toys, gpu, pace) != expected


@pytest.mark.parametrize(
    "arguments", [{"device": "cuda"}, {"device": "mps"}, {"device": "cpu"}, {"pin_memory": True}]
)
def test_only_the_trainers_thread_calls_torch(toys, gpu, arguments):
    calls, staged = [], []

    def watch(frame, event, function):
        file = frame.f_code.co_filename
        owner = type(getattr(function, "__self__", None)).__module__
        if event == "c_call" and "torch" in f"{owner} {function.__module__}":
            calls.append(function)
        if event == "call" and (file == lazy_gpu.__file__ or file.startswith(torch.__path__[0])):
            calls.append(frame.f_code.co_name)
        if event == "call" and frame.f_code is _devices._Parcel.pin_into.__code__:
            staged.append(True)

    threading.setprofile(watch)
    try:
        with DataLoader(toys.grpc, "toy", 4, prefetch=0, **arguments) as loader:
            assert len(list(loader)) == 6
    finally:
        threading.setprofile(None)
    assert not calls
    assert bool(staged) == (arguments.get("device") in ("cuda", None))  # off the trainer's time


def test_the_next_batch_crosses_during_the_step(toys, gpu):
    with DataLoader(toys.grpc, "toy", 4, device="cuda", columns=("index",)) as loader:
        batches = iter(loader)
        next(batches)
        (feed,) = loader._session._feeds
        wait_until(lambda: len(feed._ready) == 2)
        next(batches)
        assert len(gpu.copies) == 3


def test_peek_waits_for_its_copy_too(toys, gpu):
    with DataLoader(toys.grpc, "toy", 4, device="cuda", with_info=True) as loader:
        batch, info = loader.peek()
        rows = batch["index"].read_later()
        gpu.default_stream.synchronize()
    assert np.array_equal(rows, info.index)


def test_close_waits_for_the_batch_that_follows_a_peek(toys, monkeypatch):
    finish, began, ended = _devices.TensorFinisher.__call__, [], []

    def finish_slowly(*arguments):
        began.append(True)
        time.sleep(0.3)
        ended.append(True)
        return finish(*arguments)

    def present_late(loader, delivery):
        wait_until(lambda: len(began) > 1)

    monkeypatch.setattr(_devices.TensorFinisher, "__call__", finish_slowly)
    monkeypatch.setattr(PipelineLoader, "_present", present_late)
    with DataLoader(toys.grpc, "toy", 4, device="cpu") as loader:
        loader.peek()
    assert began == ended


def test_what_stays_in_main_memory_is_pinned_on_request(toys, gpu, tmp_path):
    for device in (None, "cpu"):
        with DataLoader(toys.grpc, "toy", 4, pin_memory=True, device=device) as loader:
            image = loader.peek()["image"]
        assert gpu.is_pinned(image) and image.dtype == torch.float32 and not gpu.copies
    write_precomp(tmp_path, some_captions(4), 4)
    file = write_pipelines(tmp_path, it=precomp_entry())
    with DataLoader(file, "it", 4, device="cuda", workers=1) as loader:
        batch = loader.peek()
    assert batch["tokens"].is_cuda and batch["lengths"].device.type == "cpu"


def test_batches_on_the_cpu_stay_intact_while_they_are_held(toys, expected):
    with DataLoader(toys.grpc, "toy", 4, device="cpu", columns=KEYS, options=LARGE) as loader:
        held = [*loader, *loader]
    assert digests([tensor.numpy() for tensor in batch] for batch in held) == expected


def test_a_missing_gpu_is_named(toys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with (
        pytest.raises(batchwell.Error, match="finds no CUDA device"),
        DataLoader(toys.grpc, "toy", 4, device="cuda") as loader,
    ):
        loader.peek()
