"""The `detection` recipe."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data import draws, kinds
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.items import Item, Photo, View
from batchwell_service.data.objects import moved_objects
from batchwell_service.data.poses.regions import Outline
from batchwell_service.data.selection import Selection
from batchwell_service.recipes.base import Needs, Recipe
from batchwell_service.recipes.detection import layout
from batchwell_service.recipes.detection.classes import LEFT_OUT, Classes
from batchwell_service.recipes.detection.options import DetectionOptions
from batchwell_service.recipes.pose import id_columns
from batchwell_service.sources.base import Source

_PARTNERS_TRIED = 4


class _Tile(NamedTuple):
    """One photo's share of a sample. Its objects count from its own corner."""

    place: layout.Place
    planes: Array
    objects: dict[str, Array]

    @property
    def region(self) -> tuple[slice, slice]:
        (top, left), (height, width) = self.place.corner, self.place.crop.size
        return slice(top, top + height), slice(left, left + width)


class DetectionRecipe(Recipe):
    options_type = DetectionOptions
    source_needs = Needs(
        {"image": kinds.Picture, "boxes": kinds.Boxes, "labels": kinds.ObjectValues},
        (),
        "boxes with labels; use a source of type coco or yolo",
    )

    def __init__(self, options: DetectionOptions, source: Source) -> None:
        self._options, self._source, self._facts = options, source, source.set_facts()
        self._poses: Any = source.index_columns.get("poses")
        self._of_mix = source.index_columns.get("source")
        self._classes = Classes(self._facts, options.classes, self._of_mix is not None)
        self.selection = Selection.of(len(source))
        self.restrict_to(self.selection.items)
        self.joins_rows = "mosaic" if options.mosaic and options.augment else ""
        if options.mosaic and min(options.size) < 2:
            raise InvalidInput("a mosaic needs a size of 2 or more; raise it")
        # Validation is scored on every object, however small.
        sides, share = (options.min_box_size, options.min_visibility) if options.augment else (0, 0)
        self.field_kinds = {
            "image": options.picture(options.size, is_sparse=True),  # by its padding
            "boxes": kinds.ObjectBoxes(least_side=sides, least_share=share),
            **dict.fromkeys(("labels", "annotation_ids", "iscrowd"), kinds.ObjectValues()),
            **self._requested_kinds(),
            "transform": kinds.Array(shape=(2, 3), dtype="float32"),
            "original_size": kinds.Array(shape=(2,), dtype="int64"),
            "path": kinds.Text(),
        }
        mirror = getattr(self.field_kinds.get("keypoints"), "mirror", True)
        self._may_flip = options.hflip and bool(mirror)

    def _requested_kinds(self) -> dict[str, kinds.Kind]:
        found, objections = dict[str, Any](), dict(self._facts.get("objections", {}))
        for why in self._poses.objections if self._poses else ():
            objections.setdefault("keypoints", why)
        if "boxes" in objections and not self._options.masks:
            raise InvalidInput(
                f"{objections['boxes']}; give the recipe masks: true to get each as a mask, with "
                "the upright box around it"
            )
        for key, kind in (("masks", kinds.ObjectMasks), ("keypoints", kinds.Keypoints)):
            if not getattr(self._options, key):
                continue
            if key in objections or not isinstance(self._source.field_kinds.get(key), kind):
                why = objections.get(key, f"the source has no {kind.__name__} {key!r}")
                raise InvalidInput(f"the recipe cannot have {key}: true, since {why}")
            found[key] = kind()
        if "keypoints" in found:
            own: Any = (
                self._poses.skeleton if self._poses else self._source.field_kinds["keypoints"]
            )
            found["keypoints"] = kinds.Keypoints(mirror=own.mirror and tuple(own.mirror))
        return found

    def restrict_to(self, items: Array) -> None:
        self._partners = items

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        options, number = self._options, int(self.selection.items[row])
        areas = [layout.Area((0, 0), options.size)]
        if options.augment and draws.chance(rng, options.mosaic):
            areas = layout.quarters(options.size, rng)
            areas.insert(0, areas.pop(draws.integer(rng, 0, 3)))
        tiles = [own := self._tile(number, areas[0], rng)]
        tiles += [self._partner(number, area, rng) for area in areas[1:]]
        transform = own.place.crop.matrix
        transform[:, 2] += own.place.corner[::-1]
        return {
            "image": self._image(tiles),
            **{key: self._joined(key, tiles) for key in own.objects},
            "transform": transform,
            "original_size": own.place.crop.original,
            "path": self._source.name(number),
        }

    def _partner(self, number: int, area: layout.Area, rng: np.random.Generator) -> _Tile:
        """In a mix it is of the row's own source, so that the weights hold."""
        first, end = 0, len(self._partners)
        if self._of_mix is not None:
            sides: Any = ("left", "right")
            items = [np.searchsorted(self._of_mix, self._of_mix[number], side) for side in sides]
            first, end = np.searchsorted(self._partners, items).tolist()
        for _ in range(_PARTNERS_TRIED if first < end else 0):
            other = int(self._partners[draws.integer(rng, first, end - 1)])
            with contextlib.suppress(BadSample):  # it is reported when its own row comes
                return self._tile(other, area, rng)
        return self._tile(number, area, rng)

    def _tile(self, number: int, area: layout.Area, rng: np.random.Generator) -> _Tile:
        options, item = self._options, self._source.read_item(number)
        view = View(item["image"], is_kept=options.augment)
        photo: Pair = view.size
        if options.augment:
            place = layout.jittered(photo, area, options, self._may_flip, rng)
        else:
            place = layout.letterboxed(photo, options)
        planes = place.crop.picture(view)
        objects = moved_objects(self._objects(item), self.field_kinds, place.crop, photo)
        return _Tile(place, planes, objects)

    def _objects(self, item: Item) -> Item:
        labels = self._classes.labels(item["labels"])
        ids, crowds = item.get("annotation_ids"), item.get("iscrowd")
        boxes = np.reshape(item["boxes"], (-1, 4))
        if len(boxes) == len(labels):  # a box without area leaves, before its mask is drawn
            boxes = boxes * (labels != LEFT_OUT)[:, None]
        return item | {
            "boxes": boxes,
            "labels": labels,
            "annotation_ids": np.asarray(range(len(labels)) if ids is None else ids, np.int64),
            "iscrowd": np.zeros(len(labels), bool) if crowds is None else np.asarray(crowds, bool),
        }

    def _image(self, tiles: list[_Tile]) -> Array:
        options, image = self._options, tiles[0].planes
        if tiles[0].place.crop.size != options.size:
            image = np.empty((3, *options.size), np.uint8)
            for plane, level in zip(image, options.padding[::-1], strict=True):
                plane.fill(level)
            for tile in tiles:
                image[:, *tile.region] = tile.planes
        return image if options.channel_order == "bgr" else image[::-1]

    def _joined(self, key: str, tiles: list[_Tile]) -> Array:
        """One field of all their objects, from the sample's corner."""
        if key == "masks":
            count = sum(len(tile.objects[key]) for tile in tiles)
            masks, first = np.zeros((count, *self._options.size), np.uint8), 0
            for tile in tiles:
                own = tile.objects[key]
                masks[first : first + len(own), *tile.region] = own
                first += len(own)
            return masks
        for tile in tiles:
            values, shift = tile.objects[key], np.array(tile.place.corner[::-1], np.float32)
            if key == "boxes":
                values += np.tile(shift, 2)
            elif key == "keypoints":
                values[..., :2] += shift * (values[..., 2:] > 0)
        return np.concatenate([tile.objects[key] for tile in tiles])

    def row_columns(self, rows: Array) -> dict[str, Any]:
        return id_columns(self._source, self.selection.items[rows])

    def meta(self) -> dict[str, Any]:
        meta = {"classes": self._classes.names, "category_ids": self._classes.category_ids}
        has_skeleton = self._options.keypoints and self._poses
        return meta | ({"skeleton": self._poses.skeleton.described()} if has_skeleton else {})

    def notices(self) -> list[str]:
        notices = self._classes.notices(self._source.annotation_counts(self.selection.items))
        notices += self._facts.get("mask_notices", []) if self._options.masks else []
        return notices + (self._poses.skeleton.notices if "skeleton" in self.meta() else [])

    def warm_up(self) -> None:
        dot, options = View(Photo.of(np.zeros((1, 1, 3), np.uint8))), self._options
        layout.letterboxed(dot.size, options.model_copy(update={"size": (2, 2)})).crop.picture(dot)
        if options.masks:
            Outline("[]", np.ones(4)).drawn((2, 2), np.eye(2, 3), (2, 2))
