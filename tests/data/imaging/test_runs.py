"""The run packer, against LZ4's own decoder."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell.wire.batch import Envelope, Tensor
from batchwell_service.data.imaging.runs import _pack, pack_runs
from tests.data.imaging.fences import fenced
from tests.harness.batches import through_the_wire

LENGTHS = st.integers(0, 80) | st.integers(250, 300) | st.integers(0, 5000)


def unpacked(array):
    return through_the_wire(Envelope([0], [True], [], Tensor([pack_runs(array)])))[0]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.lists(st.tuples(st.binary(max_size=4), LENGTHS), max_size=12))
def test_any_mix_of_runs_and_noise_comes_back(parts):
    data = b"".join((unit * size)[:size] or noise(size).tobytes() for unit, size in parts)
    assert unpacked(np.frombuffer(data, np.uint8)).tobytes() == data


@pytest.mark.parametrize(
    "array",
    [
        noise(3, 700, 900),
        noise(3, 40, 50)[::-1],
        noise(500, 2, 3)[::-1],
        noise(40, 50, 3).transpose(2, 0, 1),
        noise(999)[::2],
        np.zeros((0, 46, 46), np.float32),
        np.ones((19, 200, 200), np.float32),
    ],
    ids=lambda array: "x".join(map(str, array.shape)),
)
def test_any_layout_comes_back(array):
    result = unpacked(array)
    assert result.dtype == array.dtype and np.array_equal(result, array)


def test_padding_takes_next_to_no_room():
    image = np.full((3, 368, 368), 127, np.uint8)
    image[:, 50:300, 100:300] = noise(3, 250, 200)
    assert len(pack_runs(image).blocks) < 1.06 * 3 * 250 * 200


def test_no_byte_outside_the_array_or_the_room_for_its_blocks_is_touched():
    rng = np.random.default_rng(1)
    for size in [*range(1, 400), *rng.integers(400, 600_000, 30).tolist()] * 3:
        array = fenced(rng, size)
        for start in rng.integers(0, size, rng.integers(4)):
            array[start : start + rng.integers(30, 120)] = 7
        assert np.array_equal(unpacked(array), array)
        _pack(array.ctypes.data, 0, 1, size, fenced(rng, size + size // 128 + 128))
