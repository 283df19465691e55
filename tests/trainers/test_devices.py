import time

import numpy as np
import pytest
import torch

import batchwell
from batchwell import Loader, _devices
from batchwell.torch import DataLoader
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
    """A quick GPU runs each step at once; a slow one only when all have been queued."""
    read, steps = [], lazy_gpu.Stream()
    arguments = {"device": "cuda", "columns": KEYS, "options": LARGE, "prefetch": prefetch}
    with DataLoader(toys.grpc, "toy", 4, **arguments) as loader, gpu.stream(steps):
        for _ in range(2):
            for batch in loader:
                read.append([tensor.read_later() for tensor in batch])
                if pace == "quick":
                    steps.synchronize()
    steps.synchronize()
    return digests(read)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("pace", ["quick", "slow"])
def test_steps_read_whole_batches_however_late_the_gpu_is(toys, gpu, expected, pace, prefetch):
    assert what_the_steps_read(toys, gpu, pace, prefetch) == expected
    assert all(copy.overlaps for copy in gpu.copies)
    assert {copy.dtype.name for copy in gpu.copies if len(copy.shape) == 4} == {"uint8"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # arithmetic on overwritten memory
@pytest.mark.parametrize(
    ("owner", "safeguard", "pace"),
    [
        (lazy_gpu.Event, "synchronize", "slow"),
        (lazy_gpu.Stream, "wait_event", "quick"),
        (lazy_gpu.GpuTensor, "record_stream", "slow"),
    ],
)
def test_the_stand_in_notices_each_missing_safeguard(
    toys, gpu, expected, monkeypatch, owner, safeguard, pace
):
    monkeypatch.setattr(owner, safeguard, lambda *_: None)
    assert what_the_steps_read(toys, gpu, pace) != expected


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
    monkeypatch.setattr(DataLoader, "_present", present_late)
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("late", ["steps", "copies"])
def test_on_a_real_gpu(toys, late):
    steps, read = torch.cuda.Stream(), []
    delayed = steps if late == "steps" else _devices._side_stream(torch.cuda.current_device())
    with (
        DataLoader(toys.grpc, "toy", 2, device="cuda", columns=KEYS, options=LARGE) as loader,
        torch.cuda.stream(steps),
    ):
        for batch in loader:
            with torch.cuda.stream(delayed):
                torch.cuda._sleep(200_000_000)  # cycles
            read.append([tensor.clone() for tensor in batch])
    torch.cuda.synchronize()
    with Loader(toys.grpc, "toy", 2, columns=KEYS, options=LARGE) as plain:
        for tensors, arrays in zip(read, plain, strict=True):
            for tensor, array in zip(tensors, arrays, strict=True):
                assert tensor.is_cuda
                torch.testing.assert_close(tensor.cpu(), torch.from_numpy(array))
