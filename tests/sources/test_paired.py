import json

import cv2
import numpy as np
import pytest
from PIL import Image

from batchwell.wire.errors import InvalidInput
from batchwell_service.preview.panels import pictures
from tests.harness.image_sets import encoded, jpeg, pattern, png, tar_bytes, write_files, write_lmdb
from tests.harness.tables import Served, hugging_face, write_table

MASK = {"mask": {"path": "masks", "kind": "mask"}}
WHOLE = {"type": "image"}
RECIPES = [
    {"type": "image", "size": 16, "crop": "random", "hflip": True},
    {"type": "image", "size": [16, 24], "crop": "random_resized", "hflip": True},
    {"type": "image", "size": 16, "resize": False, "crop": "random", "hflip": True},
    {"type": "buckets", "buckets": [[16, 16], [16, 24]], "hflip": True},
]


def ids(seed, height=32, width=48):
    """Squares of 8 pixels."""
    return (
        np.random.default_rng(seed)
        .integers(0, 20, (height // 8, width // 8), np.uint8)
        .repeat(8, 0)
        .repeat(8, 1)
    )


def saved(array, kind="PNG", **settings):
    return encoded(Image.fromarray(array), kind, **settings)


def photo(seed):
    """Its grey level is ten times its mask's id."""
    return saved(ids(seed) * 10)


def folder(root, files, paired=MASK, recipe=WHOLE, path="images", **entry):
    write_files(root, files)
    return Served(root, {"type": "folder", "path": path, "paired": paired}, recipe, **entry)


def write_source(root, kind, project):
    photos, masks = (
        {f"{n}": make(n) for n in range(3)} for make in (photo, lambda n: saved(ids(n)))
    )
    backwards = dict(reversed(masks.items()))
    if kind in ("folder", "table by name", "table of paths"):
        write_files(root, {f"images/x/{n}.png": data for n, data in photos.items()})
        write_files(
            root,
            {f"masks/x/{n}.tif": saved(ids(int(n)), "TIFF") for n in masks}
            | {"masks/x/!.png": png()},
        )
        write_files(root, {"a.csv": "file,seg\n" + "".join(f"x/{n}.png,x/{n}\n" for n in photos)})
        if kind == "folder":
            return {"type": "folder", "path": "images", "paired": MASK}
        partner = MASK["mask"] | ({"field": "seg"} if kind == "table of paths" else {})
        return {"type": "table", "path": "a.csv", "images": "images", "paired": {"mask": partner}}
    if kind == "beside":
        write_files(
            root,
            {f"set/{n}.png": photos[n] for n in photos}
            | {f"set/{n}_ids.png": masks[n] for n in masks},
        )
        return {
            "type": "folder",
            "path": "set",
            "paired": {"mask": {"pattern": "*_ids", "kind": "mask"}},
        }
    if kind == "field":
        rows = (
            json.dumps({"file_name": f"{n}.png", "mask": f"other/{2 - int(n)}.png"}) + "\n"
            for n in photos
        )
        files = {f"{n}.png": photos[n] for n in photos} | {
            f"other/{2 - int(n)}.png": masks[n] for n in masks
        }
        write_files(root / "set/x", files | {"metadata.jsonl": "".join(rows)})
        return {"type": "folder", "path": "set", "paired": {"mask": {"kind": "mask"}}}
    if kind == "tar":
        for n in photos:  # every shard has the same names
            write_files(
                root, {f"shards/{n}.tar": tar_bytes({"a.seg.png": masks[n], "a.png": photos[n]})}
            )
        return {
            "type": "tar",
            "path": "shards",
            "paired": {"mask": {"pattern": "*.seg.png", "kind": "mask"}},
        }
    if kind == "lmdb":
        root.mkdir()
        write_lmdb(root / "a.lmdb", photos)
        write_lmdb(root / "b.lmdb", backwards)
        return {
            "type": "lmdb",
            "path": "a.lmdb",
            "paired": {"mask": {"path": "b.lmdb", "kind": "mask"}},
        }
    if kind == "python":
        project.write(
            "pairs.py",
            "from PIL import Image\nfrom tests.sources.test_paired import ids\n"
            "def make(): return [(Image.fromarray(ids(n) * 10), ids(n)[None]) for n in range(3)]",
        )
        return {
            "type": "python",
            "factory": "pairs:make",
            "paired": {"mask": {"field": 1, "kind": "mask"}},
        }
    rows = hugging_face([*photos.values()], annotation=hugging_face([*masks.values()])["image"])
    write_table(root / f"a.{kind}", rows, rows=2)
    return {
        "type": "table",
        "path": f"a.{kind}",
        "paired": {"mask": {"field": "annotation", "kind": "mask"}},
    }


def assert_follows(image, mask):
    """But for pixels that the filter has blended at an edge."""
    is_inner = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3))) == 0
    is_inner[[0, -1]] = is_inner[:, [0, -1]] = False
    assert is_inner.any() and np.abs(image[0][is_inner] - 10 * mask[is_inner]).max() <= 2


@pytest.mark.parametrize(
    "kind",
    [
        "folder",
        "beside",
        "field",
        "tar",
        "lmdb",
        "table by name",
        "table of paths",
        "parquet",
        "arrow",
        "python",
    ],
)
def test_a_mask_follows_its_picture_from_every_source(project, kind):
    source = write_source(project.folder, kind, project)
    for recipe in RECIPES[::3] if kind != "folder" else RECIPES:
        served = Served(project.folder, source, recipe)
        batches = served.batches(epochs=2, normalize=False)
        assert [len(batch["mask"]) for batch in batches] == [
            3,
            3,
        ] and "left out" not in served.notices
        for batch in batches:
            assert batch["valid"].all() and batch["mask"].dtype == np.int64
            for image, mask in zip(batch["image"], batch["mask"], strict=True):
                assert_follows(image, mask)


def with_palette(array):
    image = Image.fromarray(array)
    image.putpalette(np.random.default_rng(0).permutation(768).astype(np.uint8).tobytes())
    return image


COLORS = np.array([[n, 255 - n, 7 * n] for n in range(20)], np.uint8)


@pytest.mark.parametrize(
    ("data", "partner", "expected"),
    [
        (encoded(with_palette(ids(0)), transparency=0), {}, ids(0)),
        (encoded(with_palette(ids(0)), "GIF", optimize=False), {}, ids(0)),
        (saved(ids(0).astype(np.uint16) * 3000), {}, ids(0).astype(int) * 3000),
        (saved(ids(0).astype(np.int32) - 5, "TIFF"), {}, ids(0).astype(int) - 5),
        (saved(ids(0).astype(np.uint16) * 3000, "TIFF"), {}, ids(0).astype(int) * 3000),
        (saved(np.rot90(ids(0)).astype(np.uint16), "TIFF", orientation=6), {}, ids(0)),
        (saved(ids(0).astype(np.uint16) * 3000, "PPM"), {}, ids(0).astype(int) * 3000),
        (saved(ids(0) * np.float32(1.5), "PPM"), {"kind": "depth"}, ids(0) * np.float32(1.5)),
        (
            saved(np.uint8([[128, 0, 0], [224, 224, 192]])[ids(0) % 2]),
            {"colors": "voc"},
            np.array([1, 255])[ids(0) % 2],
        ),
        (saved(ids(0) > 9), {}, ids(0) > 9),
        (saved(np.dstack([ids(0)] * 3)), {}, ids(0)),
        (saved(np.dstack([ids(0) * 0] * 3 + [ids(0)])), {}, ids(0)),
        (saved(np.rot90(ids(0)), orientation=6), {}, ids(0)),
        (saved(COLORS[ids(0)]), {"colors": COLORS.tolist()}, ids(0)),
        (saved((ids(0) > 9) * np.uint8(255)), {"colors": {0: "#000000", 7: 255}}, (ids(0) > 9) * 7),
        (saved((ids(0) > 9) * np.uint8(255), "JPEG"), {"colors": [0, 255]}, ids(0) > 9),
        (saved(ids(0).astype(np.uint16) * 3000), {"kind": "depth"}, ids(0) * np.float32(3000)),
        (saved(ids(0) * np.float32(-1e6), "TIFF"), {"kind": "depth"}, ids(0) * np.float32(-1e6)),
    ],
    ids=lambda value: "x",
)
def test_masks_keep_their_ids_and_depth_its_values(tmp_path, data, partner, expected):
    files, colour = (
        {"images/a.png": png(), "masks/a.png": data},
        [{"type": "color_jitter", "brightness": 0.9}],
    )
    (found,) = folder(tmp_path, files, {"it": MASK["mask"] | partner}, transforms=colour).batch()[
        "it"
    ]
    assert np.array_equal(found, expected)
    assert found.dtype == (np.float32 if partner.get("kind") else np.int64)


@pytest.mark.parametrize(
    ("masks", "partner", "message"),
    [
        (
            {"a.png": png()},
            {},
            "1 of 2 pictures have no 'mask', such as 'b.png', whose partner would be 'b'",
        ),
        ({"gt_a.png": png()}, {}, "2 of 2 pictures .* while there is 'gt_a.png'"),
        ({"a.png": png(), "a.bmp": png(), "b.png": png()}, {}, "'a.png' fits 'a.bmp' and 'a.png'"),
        (
            {"a.png": png(), "b.png": png()},
            {},
            "its 'mask', a.png: it has colours; list each id's in 'colors'",
        ),
        ({"a.jpg": jpeg(), "b.png": png()}, {}, "blurred the ids"),
        ({}, {"path": "gone"}, "paired.mask: .*gone does not exist"),
        ({}, {"kind": "masks"}, "paired.mask: kind is 'masks'"),
        ({}, {"pattern": "gt"}, "as many stars"),
        ({}, {"path": None}, "no picture has the field 'mask'"),
    ],
)
def test_a_partner_that_is_missing_ambiguous_or_unreadable_is_named(
    tmp_path, masks, partner, message
):
    files = {"images/a.png": png(), "images/b.png": png()} | {
        f"masks/{n}": data for n, data in masks.items()
    }
    with pytest.raises(InvalidInput, match=message):
        folder(tmp_path, files, {"mask": MASK["mask"] | partner}).batch()


def test_two_pictures_do_not_share_a_partner_and_missing_ones_may_be_left_out(tmp_path):
    files = {"images/a.png": png(), "images/b.png": png(), "masks/b.png": saved(ids(0))}
    served = folder(tmp_path, files, {"mask": MASK["mask"] | {"skip_missing": True}})
    assert served.batch()["path"] == ["b.png"] and "'a.png'" in served.notices
    with pytest.raises(InvalidInput, match=r"'b\.jpg' and 'b\.png' both fit 'b\.png'"):
        folder(tmp_path, {"images/b.jpg": jpeg()})


def test_partners_inside_the_pictures_folder_are_no_rows(tmp_path):
    files = {"set/a.png": png(), "set/edges/a.png": png(1), "set/edges/unused.png": png()}
    served = folder(tmp_path, files, {"edges": {"path": "set/edges", "kind": "image"}}, path="set")
    assert served.batch()["path"] == ["a.png"]


def test_a_split_takes_no_partner_from_outside_its_folder(tmp_path):
    names = ("images/val/a", "images/val/b", "images/train/b", "masks/val/a", "masks/b")
    write_files(tmp_path, {f"{name}.png": saved(ids(0)) for name in names})
    source = {"type": "folder", "path": "images", "paired": MASK}
    with pytest.raises(InvalidInput, match="1 of 2 pictures have no 'mask', such as 'b"):
        Served(tmp_path, source | {"split": "val"})
    assert Served(tmp_path, source | {"split": "train"}).batch()["valid"] == [True]


def test_pictures_that_are_all_each_others_partners_are_refused(tmp_path):
    files = {"set/a.jpg": jpeg(), "set/a.png": saved(ids(0))}
    with pytest.raises(InvalidInput, match="every picture is another's partner"):
        folder(tmp_path, files, {"mask": {"path": "set", "kind": "mask"}}, path="set")


@pytest.mark.parametrize(("size", "moves"), [(64, []), (32, [{"type": "affine", "scale": 0.5}])])
def test_padding_never_becomes_the_object_of_a_black_and_white_mask(tmp_path, size, moves):
    white = np.full((32, 48), 255, np.uint8)
    files = {"masks/a.png": saved(white * 0), "masks/b.png": saved(white)}
    files |= {"images/a.png": photo(0), "images/b.png": photo(1)}

    def ids_of(size, moves, **partner):
        paired, recipe = {"mask": MASK["mask"] | partner}, RECIPES[2] | {"size": size}
        masks = folder(tmp_path, files, paired, recipe, transforms=moves).batch()["mask"]
        return [np.unique(mask).tolist() for mask in masks]

    assert ids_of(32, [{"type": "vflip"}]) == [[0], [255]]
    with pytest.raises(InvalidInput, match="padding of 255 would count as the object"):
        ids_of(size, moves)
    assert ids_of(size, moves, ignore_id=-1) == [[-1, 0], [-1, 255]]
    assert ids_of(size, moves, colors=[0, 255]) == [[0, 255], [1, 255]]


def test_another_shape_is_a_bad_sample_by_name(tmp_path):
    files = {f"images/{n}.png": photo(n) for n in range(3)} | {
        f"masks/{n}.png": saved(ids(n)) for n in range(2)
    }
    served = folder(tmp_path, files | {"masks/2.png": saved(ids(2, 64, 48))}, recipe=RECIPES[0])
    assert "'2.png': 32x48 and 64x48" in served.notices
    assert served.batch()["valid"] == [True, True, False]


MOVES = [
    [],
    [{"type": "vflip"}, {"type": "rotate90", "turns": 2}],
    [{"type": "affine", "translate": [0.5, 0.5]}],
]


@pytest.mark.parametrize("moves", MOVES, ids=["still", "turned", "shifted"])
@pytest.mark.parametrize("is_main_small", [True, False])
def test_a_partner_at_a_multiple_of_the_size_gets_the_very_patch(tmp_path, is_main_small, moves):
    small = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    files = {"lq/a.png": saved(small), "gt/a.png": saved(small.repeat(4, 0).repeat(4, 1))}
    main, other = ("lq", "gt") if is_main_small else ("gt", "lq")
    recipe = RECIPES[2] | {"size": 8 if is_main_small else 32}
    moves = [] if moves == MOVES[2] and not is_main_small else moves  # a shift by part of a pixel
    served = folder(
        tmp_path, files, {"other": {"path": other, "kind": "image"}}, recipe, main, transforms=moves
    )
    batches = served.batches(epochs=8, normalize=False)
    for batch in batches:
        lq, gt = (batch["image"], batch["other"])[:: 1 if is_main_small else -1]
        assert gt.shape == (1, 3, 32, 32) and np.array_equal(lq.repeat(4, 2).repeat(4, 3), gt)
    assert len({batch["image"].tobytes() for batch in batches}) > 4
    assert served.pipeline.meta(served.pipeline.default)["shapes"]["other"] == list(
        batch["other"].shape[1:]
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("main", ["lq", "gt"])
def test_it_matches_under_every_resize_too(tmp_path, recipe, main):
    large = pattern(204, 132)
    files = {"gt/a.png": encoded(large), "lq/a.png": encoded(large.reduce(4))}
    partner = {"other": {"path": "gt" if main == "lq" else "lq", "kind": "image"}}
    recipe = recipe | ({"size": 64} if "size" in recipe and main == "gt" else {})
    recipe = recipe | ({"buckets": [[96, 96]]} if "buckets" in recipe and main == "gt" else {})
    for batch in folder(tmp_path, files, partner, recipe, main).batches(epochs=6, normalize=False):
        lq, gt = sorted((batch["image"][0], batch["other"][0]), key=np.size)
        reduced = gt.reshape(3, lq.shape[1], 4, lq.shape[2], 4).mean(axis=(2, 4))
        assert np.abs(reduced - lq).mean() < 1.5


def test_a_size_that_splits_a_smaller_partners_pixels_is_refused(tmp_path):
    files = {"images/a.png": png(0, 48, 32), "masks/a.png": saved(ids(0, 8, 16)[:, :12])}
    with pytest.raises(InvalidInput, match="must be multiples of 4"):
        folder(tmp_path, files, recipe={"type": "image", "size": 18})


@pytest.mark.parametrize("moves", MOVES, ids=["still", "turned", "shifted"])
def test_padding_gets_the_ignore_id_and_the_transform_leads_back(tmp_path, moves):
    files = {"images/a.png": photo(0), "masks/a.png": saved(ids(0))}
    recipe = RECIPES[2] | {"size": 40, "with_transform": True}
    served = folder(
        tmp_path, files, {"mask": MASK["mask"] | {"ignore_id": -100}}, recipe, transforms=moves
    )
    for batch in served.batches(epochs=4, normalize=False):
        (image,), (mask,), (matrix,) = batch["image"], batch["mask"], batch["transform"]
        expected = cv2.warpAffine(
            ids(0).astype(np.float32), matrix, (40, 40), flags=cv2.INTER_NEAREST, borderValue=-100
        )
        is_shown = mask != -100
        assert np.array_equal(mask[is_shown], expected[is_shown]) and (~is_shown).sum() >= 8 * 40
        assert np.array_equal(image[0][is_shown], 10 * mask[is_shown])
        assert moves or np.array_equal(mask, expected)


def test_paired_sources_mix_split_and_are_drawn(tmp_path):
    files = {f"images/{n}.png": photo(n) for n in range(8)} | {
        f"masks/{n}.png": saved(ids(n)) for n in range(8)
    }
    write_files(tmp_path, files | {f"large/{n}.png": png(n, 96, 64) for n in range(8)})
    paired = MASK | {
        "large": {"path": "large", "kind": "image"},
        "depth": {"path": "masks", "kind": "depth"},
    }
    source = {"type": "folder", "path": "images", "paired": paired}
    served = Served(
        tmp_path, {"type": "mix", "sources": [source] * 2}, RECIPES[0], splits={"a": 0.5, "b": 0.5}
    )
    (batch,) = served.batches(split="a", normalize=False)
    assert set(batch["source"]) == {0, 1} and np.array_equal(batch["mask"], batch["depth"])
    assert_follows(batch["image"][-1], batch["mask"][-1])
    panels = pictures(batch, served.pipeline.meta(served.pipeline.default))[0]
    assert list(panels)[1:] == ["large", "mask", "depth"]
    with pytest.raises(InvalidInput, match="all sources of the mix need it"):
        Served(tmp_path, {"type": "mix", "sources": [source, {"type": "folder", "path": "images"}]})


def test_real_pairs(tmp_path, data):
    def served(kind, path, partner, recipe=WHOLE, **options):
        partner = partner | {"path": str(data / partner["path"])}
        return Served(
            tmp_path,
            {"type": kind, "path": str(data / path), "paired": {"it": partner}, **options},
            recipe,
        )

    voc = {"path": "pairs/voc_dataset1/SegmentationClass", "kind": "mask", "skip_missing": True}
    cities = {
        "path": "pairs/cityscapes/gtFine",
        "kind": "mask",
        "match": "*_leftImg8bit",
        "pattern": "*_gtFine_instanceIds",
    }
    odd = "pairs/non_standard_dataset/segmentation"
    batch = served("folder", "pairs/voc_dataset1/JPEGImages", voc | {"colors": "voc"}).batch()
    assert batch["path"] == ["2007_000001.jpg"] and set(batch["it"][0].flat) == {2}
    batch = served("folder", "pairs/cityscapes/imgsFine/leftImg8bit", cities, split="train").batch()
    assert batch["it"][0].tolist() == [[3, 3, 24001, 3, 3]]
    colors = list(json.loads((data / odd / "dataset_meta.json").read_text())["segmentation_colors"])
    prefixed = {
        "path": f"{odd}/masks",
        "kind": "mask",
        "match": "image_*",
        "pattern": "gt_*",
        "colors": colors,
    }
    assert served("folder", f"{odd}/images", prefixed).batch()["valid"] == [True, True]
    recipe = RECIPES[2] | {"size": 32, "with_transform": True, "hflip": False}
    batch = served(
        "lmdb", "lmdb/basicsr/lq.lmdb", {"path": "lmdb/basicsr/gt.lmdb", "kind": "image"}, recipe
    ).batch(normalize=False)
    for name, patch, matrix in zip(batch["path"], batch["it"], batch["transform"], strict=True):
        left, top = (-4 * matrix[:, 2]).astype(int)
        whole = np.asarray(Image.open(data / f"lmdb/basicsr/gt/{name}.png"))
        assert np.array_equal(patch.transpose(1, 2, 0), whole[top : top + 128, left : left + 128])
