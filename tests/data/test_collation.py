"""Samples arrive as torch's default collation would give them."""

import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from batchwell.wire.batch import Envelope, Normalization, Tensor, TupleOf
from batchwell.wire.decode import map_leaves
from batchwell.wire.errors import InvalidInput, WireError
from batchwell_service import extend
from batchwell_service.data.stacking import outline, sendable, stack, uneven_fields
from tests.harness.batches import through_the_wire

Pair = collections.namedtuple("Pair", "left right")


def received(tree):
    return through_the_wire(Envelope([], [], [], tree))


def as_tried(samples):
    return stack(samples, (), uneven_fields(map(outline, samples)))


def described(tree):
    """Tells apart every container, dtype and value."""
    if isinstance(tree, dict):
        return {key: described(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree).__name__, getattr(tree, "_fields", ()), [described(v) for v in tree]
    if isinstance(tree, torch.Tensor | np.ndarray):
        array = np.asarray(tree.detach()) if isinstance(tree, torch.Tensor) else tree
        return array.dtype.name, array.shape, array.tolist()
    return tree


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "sample",
    [
        lambda n: n,
        lambda n: f"text {n}",
        lambda n: (torch.full((2, 3), n), n / 2, n > 0, f"name {n}", b"raw"),
        lambda n: {"a": np.full((40, 40), n, np.float32).T, 7: {"b": [n, "x"], "c": "y"}},
        lambda n: [np.float32(n), np.uint8(n), np.bool_(n), np.array(n), torch.tensor(n / 2)],
        lambda n: Pair(torch.ones(2, requires_grad=True) * n, Pair("a", (n, n))),
        lambda n: collections.OrderedDict(
            empty=np.zeros((0, 4)), none=[], half=torch.ones(1).half()
        ),
    ],
)
def test_the_structure_is_torchs(sample, count):
    samples = [sample(number) for number in range(count)]
    assert described(received(as_tried(samples))) == described(default_collate(samples))


def test_what_cannot_be_stacked_is_a_list_with_an_entry_for_each_sample():
    samples = [
        {"boxes": torch.ones(n, 4), "tags": ["a"] * n, "note": None if n == 1 else "x", "d": {n: 0}}
        for n in (1, 2)
    ]
    batch = received(as_tried(samples))
    assert [boxes.shape for boxes in batch.pop("boxes")] == [(1, 4), (2, 4)]
    assert batch == {"tags": [["a"], ["a", "a"]], "note": [None, "x"], "d": [{1: 0}, {2: 0}]}


@pytest.mark.parametrize(
    "odd", [np.ones((3, 4)), None, [1, 2], {"a": 1}, "text"], ids=lambda odd: type(odd).__name__
)
def test_a_field_that_was_expected_to_stack_is_refused_where_it_does_not(odd):
    samples = [{"a": {"boxes": np.ones((2, 4))}}, {"a": {"boxes": odd}}]
    with pytest.raises(InvalidInput, match=r"'a\.boxes' has values .*\(2, 4\).*'ragged'"):
        stack(samples, (), [])
    assert len(stack(samples, (), ["a.boxes"])["a"]["boxes"]) == 2


def test_a_field_named_ragged_is_a_list_even_when_it_could_be_stacked():
    samples = [(0, {"boxes": np.ones((2, 4)), "ids": [1, 2, 3]})] * 2
    target = received(stack(samples, ["1.boxes", "1.ids"]))[1]
    assert [boxes.shape for boxes in target["boxes"]] == [(2, 4)] * 2
    assert target["ids"] == [[1, 2, 3]] * 2
    with pytest.raises(InvalidInput, match="'ragged' names 'boxes'"):
        stack(samples, ["boxes"])


def test_pictures_become_arrays_and_paths_text():
    sample = Image.new("RGB", (4, 2), (1, 2, 3)), Image.new("P", (4, 2), 7), Path("a/b")
    photos, masks, paths = received(stack([sample] * 3))
    assert (photos.shape, photos[0, 0, 0].tolist()) == ((3, 2, 4, 3), [1, 2, 3])
    assert (masks.shape, masks[0, 0, 0], paths) == ((3, 2, 4), 7, ("a/b",) * 3)


@pytest.mark.parametrize(
    "value",
    [object(), {1}, 2**70, torch.ones(1).to_sparse(), np.zeros(1, "M8[s]"), {(1,): 1}],
)
def test_what_cannot_travel_is_refused_by_its_field(value):
    with pytest.raises(InvalidInput, match=r"the field 'a\.0' is .* cannot be sent"):
        stack([{"a": [value]}])


def test_tuples_cross_the_wire_and_pickle():
    tree = received(sendable({"plain": (1, ()), "named": Pair([2], (3,))}))
    for each in (tree, pickle.loads(pickle.dumps(tree)), map_leaves(tree, lambda leaf: leaf)):
        assert each == {"plain": (1, ()), "named": ([2], (3,))}
        assert each["named"].right == (3,)


@pytest.mark.parametrize("names", [("a()", "x"), ("A", "x", "y"), ("A", "x" * 20_000)])
def test_a_malformed_named_tuple_is_a_wire_error(names):
    with pytest.raises(WireError):
        received(TupleOf([1], names))


def test_an_image_that_a_transform_made_float_is_not_sent_to_be_normalised():
    image = Tensor([np.zeros((3, 2, 2))], normalization=Normalization((0,) * 3, (1,) * 3))
    with pytest.raises(InvalidInput, match="keep them uint8"):
        received(image)


def test_a_one_bit_mask_holds_zeros_and_ones():
    mask = Image.new("1", (2, 1))
    mask.putpixel((1, 0), 255)
    for sample in (mask, np.asarray(mask)):
        masks = received(stack([sample]))
        assert (masks.dtype, masks.tobytes()) == (bool, b"\0\1")


@pytest.mark.parametrize("size", [2, 10_000])
def test_the_exported_collate_always_stacks(size):
    stacked = extend.collate([{"x": np.ones(size)}] * 3)["x"]
    assert (type(stacked), stacked.shape) == (np.ndarray, (3, size))
