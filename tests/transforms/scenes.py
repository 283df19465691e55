"""A source whose every field marks one bright box, and the check that they still do."""

import numpy as np

from batchwell_service import extend as bw

SOURCE = {"source": {"type": f"{__name__}:Scenes"}}
RECIPE = {"size": 64, "hflip": True}


class Scenes(bw.Source):
    class options_type(bw.Options):
        with_joints: bool = True

    @classmethod
    def scan(cls, options, previous):
        return bw.Scan("scenes")

    def __init__(self, options, index):
        super().__init__(options, index)
        self.index_columns = {"size": [(64, 64)] * len(self)}
        self.field_kinds = dict.fromkeys(["image", "other"], bw.kinds.Picture())
        self.field_kinds |= {"mask": bw.kinds.Mask(), "boxes": bw.kinds.Boxes()}
        if options.with_joints:
            self.field_kinds["joints"] = bw.kinds.Keypoints(mirror=(1, 0))

    def __len__(self):
        return 24

    def name(self, item):
        return str(item)

    def read_item(self, item):
        mask = np.zeros((64, 64), np.uint8)
        mask[20:30, 26:42] = 1
        photo, joints = bw.Photo.of(np.dstack([255 * mask] * 3)), [[[33.5, 24.5, 2], [0, 0, 0]]]
        fields = {"image": photo, "other": photo, "mask": mask, "joints": joints}
        fields["boxes"] = [[0, 0, 0, 0], [26, 20, 42, 30]]
        return {key: fields[key] for key in self.field_kinds}


def assert_together(batch):
    """Returns the places of the box."""
    places = set()
    for at, (mask, other) in enumerate(zip(batch["mask"], batch["other"], strict=True)):
        assert np.mean(mask != (other[0] > 127)) < 0.005
        centre = np.argwhere(mask).mean(axis=0)[::-1]
        box = batch["boxes"][at][1]
        np.testing.assert_allclose((box[:2] + box[2:]) / 2 - 0.5, centre, atol=0.7)
        if "joints" in batch:
            np.testing.assert_allclose(batch["joints"][at][0].sum(axis=0), [*centre, 2], atol=0.7)
        places.add(tuple(centre.round()))
    return places
