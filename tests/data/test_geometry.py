"""Every kind of field must land where the picture does."""

import numpy as np
import pytest

from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.geometry import ResizedCrop, Warp
from batchwell_service.data.imaging import warp
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.imaging.resize import Window
from batchwell_service.data.items import Photo, View

SHAPE, BOX = (60, 81), np.array([[30, 20, 50, 36]])
MASK = np.zeros(SHAPE, np.uint16)
MASK[20:36, 30:50] = 300
PHOTO = Photo.of(np.dstack([(MASK > 0) * np.uint8(255)] * 3))
CENTRE = [39.5, 27.5]
TURNED = np.c_[warp.scaled_rotation(1.5, 90), [-10, 100]]
GEOMETRIES = {
    "crop": lambda flip: ResizedCrop(
        SHAPE, Window((120, 162), (9, 31), (80, 96)), "bilinear", flip
    ),
    "shrunk": lambda flip: ResizedCrop(SHAPE, Window((30, 40), (0, 5), (30, 30)), "bicubic", flip),
    "box": lambda flip: ResizedCrop(
        SHAPE, Window((64, 64), (0, 0), (64, 64)), "bilinear", flip, box=((10, 24), (32, 32))
    ),
    "warp": lambda flip: Warp(
        warp.mirrored(TURNED, 70) if flip else TURNED, (70, 70), (0, 0, 0), flip
    ),
}


def centre_of(weights):
    rows, columns = np.indices(weights.shape)
    return [np.average(each, weights=weights) for each in (columns, rows)]


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_masks_boxes_keypoints_and_partners_follow_the_picture(name, is_flipped):
    geometry, view = GEOMETRIES[name](is_flipped), View(PHOTO)
    planes = geometry.picture(view)
    centre = centre_of(planes[0])
    assert np.array_equal(geometry.follow("other", PHOTO, kinds.Picture(), view), planes)

    mask = geometry.follow("mask", MASK, kinds.Mask(), view)
    assert mask.dtype == np.uint16 and set(np.unique(mask)) == {0, 300}
    assert centre_of(mask) == pytest.approx(centre, abs=0.51)

    (box,) = geometry.follow("boxes", BOX, kinds.Boxes(), view)
    assert (box[:2] + box[2:]) / 2 - 0.5 == pytest.approx(centre, abs=0.1)
    assert np.prod(box[2:] - box[:2]) == pytest.approx(planes[0].sum() / 255, rel=0.05)

    points = [[*CENTRE, 2], [9, 9, 0]]
    moved = geometry.follow("joints", points, kinds.Keypoints(mirror=(1, 0)), view)
    labelled, unlabelled = moved[::-1] if is_flipped else moved
    assert labelled == pytest.approx([*centre, 2], abs=0.1) and not unlabelled.any()


def test_a_partner_follows_a_box_that_was_drawn_on_a_reduced_picture():
    halved = Photo(lambda *_: Picture.of(np.zeros((30, 41, 3), np.uint8)), SHAPE)
    leader = View(halved, needed=(8, 8))
    assert leader.opened.reduction == 2
    window, box = Window((8, 8), (0, 0), (8, 8)), ((0, 42), (60, 40))  # one past the last column
    other = ResizedCrop(SHAPE, window, "bilinear", box=box).follow(
        "it", PHOTO, kinds.Picture(), leader
    )
    assert other.shape == (3, 8, 8) and other[0, 3, 0] > 200 and not other[0, :, 3:].any()


def test_beyond_the_picture_a_mask_is_filled_and_boxes_are_cut():
    geometry = Warp(np.array([[1.0, 0, 40], [0, 1, 0]]), (60, 80), (0, 0, 0))
    assert (geometry.mask(MASK, 255)[:, :40] == 255).all()
    assert geometry.boxes(BOX).tolist() == [[70, 20, 80, 36]]
    assert geometry.boxes(np.zeros((0, 4))).shape == (0, 4)


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (MASK[1:], kinds.Mask(), r"'it' has the shape \(59, 81\)"),
        (None, kinds.Depth(), r"'it' has the shape \(\)"),
        (np.ones((4, 5)), kinds.Boxes(), r"give boxes as \(N, 4\)"),
        (np.ones((2, 2)), kinds.Keypoints(mirror=(1, 0)), "give keypoints as"),
        (np.ones((2, 3)), kinds.Keypoints(), "needs a 'mirror'"),
        (np.ones((2, 3)), kinds.Keypoints(mirror=(0,)), "needs a 'mirror'"),
        (MASK, kinds.Picture(), "is a ndarray; give Photo.of"),
    ],
)
def test_what_cannot_follow_is_refused(value, kind, message):
    with pytest.raises(BadSample if isinstance(kind, kinds.Mask) else InvalidInput, match=message):
        GEOMETRIES["crop"](True).follow("it", value, kind, View(PHOTO))


@pytest.mark.parametrize("side", [32, 256, 512])
def test_with_nearest_a_mask_takes_the_pictures_own_pixels(side):
    columns = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    window, view = (
        Window((side, side), (0, 0), (side, side)),
        View(Photo.of(np.dstack([columns] * 3))),
    )
    geometry = ResizedCrop((256, 256), window, "nearest")
    assert np.array_equal(geometry.mask(columns, 0), geometry.picture(view)[0])
