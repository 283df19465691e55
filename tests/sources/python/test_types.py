"""What a dataset's classes become on their way through the wire."""

import collections
import dataclasses
import pickle
import sys

import numpy as np
import pytest
import torch

from batchwell import Error, Loader
from batchwell._origins import Origins
from batchwell.torch import DataLoader
from batchwell.wire.batch import Origin
from tests.client.dataset.sets import assert_same
from tests.harness.vision import import_torchvision

MINE = """
    import collections, dataclasses, torch
    from tests.harness.vision import import_torchvision
    import_torchvision()
    from torchvision import tv_tensors

    Pair = collections.namedtuple("Pair", "latent name")

    @dataclasses.dataclass(frozen=True)
    class Batch:
        pairs: Pair
        targets: tuple

    class Data:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            boxes = [[0, 1, 2, 3]] * (index + 1)
            target = collections.OrderedDict(
                image=tv_tensors.Image(torch.full((3, 6, 8), index / 3, dtype=torch.bfloat16)),
                boxes=tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=(6, 8)),
                mask=tv_tensors.Mask(torch.ones(6, 8, dtype=torch.bool)),
            )
            return {"pair": Pair(torch.tensor([index / 3]).bfloat16(), "text"), "target": target}

    def collate(samples):
        pairs = torch.utils.data.default_collate([each["pair"] for each in samples])
        return Batch(pairs, tuple(each["target"] for each in samples))
"""


def test_a_collate_functions_batch_has_its_classes_through_a_gateway(project, fleet, preload):
    preload("torch")
    import_torchvision()
    project.write("mine.py", MINE)
    gateway = fleet.gateway(project.file({"collate": "mine:collate"}), workers=1)
    with DataLoader(gateway.grpc, "it", 2, shuffle=False) as loader:
        stranger = pickle.loads(pickle.dumps(loader.peek()))
        assert dataclasses.is_dataclass(stranger) and "mine" not in sys.modules
        sys.path.insert(0, str(project.folder))
        import mine

        expected = list(torch.utils.data.DataLoader(mine.Data(), 2, collate_fn=mine.collate))
        assert_same(list(loader), expected)
        assert_same(stranger.targets, expected[0].targets)
    with Loader(gateway.grpc, "it", 2, shuffle=False) as loader:
        arrays = loader.peek()
    assert np.array_equal(arrays["pairs"].latent, expected[0].pairs.latent.float())
    assert type(arrays["targets"][0]) is dict


def test_the_default_collation_keeps_what_torchs_keeps_and_the_boxes_of_a_list(project, preload):
    preload("torch")
    project.write("mine.py", MINE)
    columns = ("target", "pair")
    with DataLoader(project.file(), "it", 2, shuffle=False, workers=1, columns=columns) as loader:
        target, pair = loader.peek()
    samples = [sys.modules["mine"].Data()[index] for index in range(2)]
    boxes = [each["target"].pop("boxes") for each in samples]
    assert_same(target.pop("boxes"), boxes)
    expected = torch.utils.data.default_collate(samples)
    assert_same([target, pair], [expected["target"], expected["pair"]])


def _restored(value, name, path=()):
    return Origins.of([(path, Origin(name, {}))], None).restore(value)


def test_a_name_on_the_wire_imports_nothing_and_calls_no_constructor(project):
    project.write("mine.py", "raise SystemExit")
    sys.path.insert(0, str(project.folder))
    assert vars(_restored({"a": 1}, "mine:Thing")) == {"a": 1}
    assert not isinstance(_restored({"a": 1}, "collections:Counter"), collections.Counter)
    with pytest.raises(Error, match="cannot be given its class"):
        _restored({"a": 1}, "mine:Thing", ["b"])
