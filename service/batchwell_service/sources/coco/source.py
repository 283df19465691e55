"""The `coco` source."""

import collections
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath
from batchwell_service.base.text import Encoding
from batchwell_service.data.imaging.decode import decode_image
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.poses.skeleton import Name, SkeletonOptions
from batchwell_service.data.storage.locations import Location
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.coco.annotation_file import CocoFile, Image, plain_id, read_coco
from batchwell_service.sources.coco.categories import choose_categories, read_skeleton
from batchwell_service.sources.coco.detections import read_detections
from batchwell_service.sources.coco.instances import gather_instances, other_splits
from batchwell_service.sources.coco.locating import Located, locate
from batchwell_service.sources.coco.objections import find_objections
from batchwell_service.sources.coco.people import (
    Annotated,
    Photos,
    are_numbers,
    gather_people,
    numeric_ids,
)
from batchwell_service.sources.files import (
    MISSING,
    FileTable,
    pack_files,
    require_folder,
    stat_files,
)
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.objects import ObjectSource
from batchwell_service.sources.photo_sizes import measure_photos
from batchwell_service.sources.pose import PoseSource, pack_table
from batchwell_service.sources.survey import Ground, one_file, tree

_REQUESTED, _STAMP = f"{LOCAL}requested", f"{LOCAL}stamp"


class CocoOptions(SkeletonOptions):
    annotations: DataPath
    images: DataPath
    masks: DataPath | None = None
    detections: DataPath | None = None
    category: Name | None = None
    wholebody: bool = False
    exif: Literal["auto", "upright", "stored"] = "auto"
    skip_missing: bool = False
    encoding: Encoding = "utf-8"


class CocoSource(PoseSource):
    options_type = CocoOptions
    index_version = 8

    @classmethod
    def scan(cls, options: CocoOptions, previous: Index | None) -> Scan | Index:
        require_folder(options.images, "images")
        if options.masks:
            require_folder(options.masks, "masks")
        for option in ("annotations", "detections"):
            if (path := getattr(options, option)) and not path.is_file():
                raise InvalidInput(f"{path} is not a file; correct the option {option!r}")
        stamp = _file_stamp(cls._files(options))
        if previous and _is_current(options, stamp, previous):
            return previous
        return _scan(options, stamp, cls._annotate)

    @classmethod
    def with_objects(cls) -> type[PoseSource]:
        return CocoObjects

    @staticmethod
    def _files(options: CocoOptions) -> list[Path]:
        return [path for path in (options.annotations, options.detections) if path]

    @staticmethod
    def _annotate(options: CocoOptions, coco: CocoFile, photos: Photos) -> Annotated:
        path = options.annotations
        categories = choose_categories(coco, options.category, path)
        ids = {plain_id(category.id) for category in categories}
        skeleton = read_skeleton(coco, categories, options, options.wholebody, path)
        gathered = gather_people(
            coco.annotations, photos, ids, len(skeleton.joints), options.wholebody, path
        )
        facts = {
            "skeleton": skeleton,
            "objections": find_objections(coco, ids, options.category, path),
            "categories": {str(plain_id(each.id)): str(each.name) for each in coco.categories},
            "category_keys": [] if are_numbers(list(ids)) else sorted(ids, key=str),
        }
        return Annotated(gathered, ids, facts, gathered.people.keypoints)

    @classmethod
    def parts(cls, options: CocoOptions, found: Scan | Index) -> Parts:
        """The photos alone, so that a checkpoint outlasts a change of masks."""
        return FileTable(found, "photos", options.images).parts()

    @classmethod
    def settle(cls, options: CocoOptions, stored: Scan, cache_dir: Path) -> dict[str, Location]:
        return {"photos": options.images, **({"masks": options.masks} if options.masks else {})}

    @classmethod
    def grounds(cls, options: CocoOptions) -> list[Ground]:
        # With `skip_missing` the index does not say which photos it lacks.
        photos = Ground(options.images, lambda store: tree(store, IMAGE_SUFFIXES), lambda _: ())
        return [*map(one_file, CocoSource._files(options)), *[photos] * options.skip_missing]

    def __init__(self, options: CocoOptions, index: Index) -> None:
        super().__init__(options, index, options.images)
        self._masks = FileTable(index, "masks", options.masks) if options.masks else None

    def refuse_if_changed(self) -> None:
        super().refuse_if_changed()
        if self._masks:
            self._masks.refuse_if_changed()

    def caption_lookalikes(self) -> list[str]:
        beside = lookalikes_near([self.options.annotations.parent])
        return [name for name in beside if "caption" in os.path.basename(name).lower()]

    def item_version(self, item: int, is_cached: bool) -> bytes:
        mask = self._masks.version(self.item_reader, item, is_cached) if self._masks else b""
        return super().item_version(item, is_cached) + b", " + mask

    def _ignore_mask(self, item: int) -> Callable[[Pair], Array] | None:
        if self._masks is None or self._masks.sizes[item] == MISSING:
            return None
        return functools.partial(self._read_mask, self._masks, item)

    def _read_mask(self, masks: FileTable, item: int, shape: Pair) -> Array:
        try:
            data = masks.read(self.item_reader, item)
            with self.item_reader.stages["decode"]:
                mask = decode_image(data, background=(0, 0, 0)).pixels
            if mask.shape[:2] != shape:
                raise BadSample("its size is not the photo's")
        except BadSample as error:
            raise BadSample(f"its mask {masks.names[item]}: {error}") from None
        return ((mask[..., 0] | mask[..., 1] | mask[..., 2]) > 0).view(np.uint8)


class CocoObjects(ObjectSource, CocoSource):
    """Every category's annotations, with or without keypoints."""

    @staticmethod
    def _files(options: CocoOptions) -> list[Path]:
        return [options.annotations, *other_splits(options.annotations)]

    @staticmethod
    def _annotate(options: CocoOptions, coco: CocoFile, photos: Photos) -> Annotated:
        for option in (each for each in ("masks", "detections") if getattr(options, each)):
            raise InvalidInput(f"the source's {option!r} serves only pose recipes; remove it")
        return gather_instances(coco, photos, options)


def _file_stamp(files: list[Path]) -> list[int]:
    statuses = [path.stat() for path in files]
    return [n for each in statuses for n in (each.st_size, each.st_mtime_ns, each.st_ctime_ns)]


def _stamp(annotations: list[int], photos: Located) -> Array:
    digest = fingerprint(
        annotations, os.fsencode("\0".join(photos.names)), photos.sizes, photos.mtimes
    )
    return np.frombuffer(digest.encode(), np.uint8)


def _is_current(options: CocoOptions, files_stamp: list[int], index: Index) -> bool:
    photos = locate(options.images, Texts(index.arrays, _REQUESTED)[0].split("\0"))
    if not np.array_equal(_stamp(files_stamp, photos), index[_STAMP]):
        return False
    return not options.masks or FileTable(index, "masks", options.masks).is_current()


def _scan(
    options: CocoOptions,
    before_reading: list[int],
    annotate: Callable[[CocoOptions, CocoFile, Photos], Annotated],
) -> Scan:
    path = options.annotations
    coco = read_coco(path, options.encoding)
    images = _in_id_order(coco.images, path)
    requested = [image.file_name.replace("\0", "\\0") for image in images]
    photos = locate(options.images, requested)
    missing = photos.sizes == MISSING
    if missing.all():
        advice = photos.advice or "correct the option 'images'"
        raise InvalidInput(
            f"{options.images} holds none of the {len(images)} photos in {path.name}, such as "
            f"{requested[0]!r}; {advice}"
        )
    kept = np.flatnonzero(~missing if options.skip_missing else np.ones_like(missing))
    items = dict.fromkeys(plain_id(image.id) for image in images)
    image_ids = numeric_ids(list(items))[kept]
    items.update((plain_id(images[number].id), item) for item, number in enumerate(kept))
    names, sizes = [photos.names[number] for number in kept], photos.sizes[kept]
    sides = ((images[number].height or 0, images[number].width or 0) for number in kept)
    declared = np.fromiter(sides, np.dtype((np.float64, 2)))
    declared_sizes = np.clip(np.nan_to_num(declared), 0, 2**31 - 1).astype(np.int32)
    photo_sizes, exif, turns = measure_photos(
        options.images, names, sizes, declared_sizes, options.exif
    )
    listed = Photos(items, names, photo_sizes)

    (people, segmentations, found), category_ids, facts, targets = annotate(options, coco, listed)
    notices = turns + found + _name_notices(requested, photos)
    keys = [] if are_numbers(list(items)) else [json.dumps(images[at].id) for at in kept]
    if keys:
        notices.append(
            "not every image id is a whole number, so image_id is a place, from 0, and pose "
            "batches hold the file's own ids as image_key"
        )
    if missing.any():
        fate = "left out" if options.skip_missing else "bad samples; set skip_missing: true to omit"
        example = requested[int(missing.argmax())]
        notices.append(f"{missing.sum()} photos, such as {example!r}, are missing: they are {fate}")
        notices += filter(None, [photos.advice])

    arrays = {
        "image_ids": image_ids,
        "photo_sizes": photo_sizes,
        **pack_table("people", people),
        **pack_files("photos", names, sizes, photos.mtimes[kept]),
        **pack_texts("segmentations", segmentations),
        **pack_texts("image_keys", keys),
        **_pack_captions(coco, items, len(kept)),
        **pack_texts(_REQUESTED, ["\0".join(requested)]),  # as one text, quick to split
        **(_scan_masks(options.masks, image_ids) if options.masks else {}),
        _STAMP: _stamp(before_reading, photos),
    }
    if options.detections:
        detections, found = read_detections(
            options.detections, listed, category_ids, options.encoding
        )
        arrays |= pack_table("detections", detections)
        notices += found
    identity = fingerprint(names, sizes, image_ids, people.starts, targets)
    scan = Scan(identity, arrays, facts | {"exif": exif, "notices": notices})
    if options.masks:
        scan.facts["masks"] = FileTable(scan, "masks", options.masks).parts().checksum()
    return scan


def _pack_captions(coco: CocoFile, items: Mapping[Any, int | None], count: int) -> dict[str, Array]:
    captions = collections.defaultdict(list)
    for image_id, caption in coco.annotations.captions:
        captions[items.get(plain_id(image_id))].append(caption)
    return (
        pack_texts("captions", (json.dumps(captions[at]) for at in range(count)))
        if captions
        else {}
    )


def _name_notices(requested: list[str], photos: Located) -> list[str]:
    changed = [at for at, name in enumerate(photos.names) if name != requested[at]]
    return finding(
        [at for at in changed if photos.sizes[at] != MISSING],
        "photos are found under another path than the file gives",
        lambda at: f"{photos.names[at]!r} for {requested[at]!r}",
    )


def _in_id_order(images: list[Image], path: Path) -> list[Image]:
    if not images:
        raise InvalidInput(f"{path} lists no images; correct the option 'annotations'")
    by_id: dict[object, Image] = {}
    for image in images:
        first = by_id.setdefault(plain_id(image.id), image)
        if first.file_name != image.file_name:
            raise InvalidInput(
                f"{path} gives the id {image.id} to both {first.file_name!r} and "
                f"{image.file_name!r}; give each image its own id"
            )
    is_sortable = all(isinstance(key, int) for key in by_id)
    return [by_id[key] for key in (sorted(by_id) if is_sortable else by_id)]  # type: ignore[type-var]


def _scan_masks(folder: Path, image_ids: Array) -> dict[str, Array]:
    names = [f"{image_id:012d}.png" for image_id in image_ids]
    sizes, mtimes = stat_files(folder, names)
    if (sizes == MISSING).all():
        raise InvalidInput(
            f"{folder} holds no mask of these photos, such as {names[0]}; correct the option "
            "'masks', or remove it to make masks from the annotations"
        )
    return pack_files("masks", names, sizes, mtimes)
