"""The `coco` source."""

import collections
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.storage import MISSING, Location, open_store
from batchwell_service.data.storage.disk import stamp_of
from batchwell_service.sources.base import Need, Source
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.coco.annotation_file import CocoFile, Image, plain_id, read_coco
from batchwell_service.sources.coco.categories import choose_categories
from batchwell_service.sources.coco.detections import read_detections
from batchwell_service.sources.coco.instances import gather_instances, other_splits
from batchwell_service.sources.coco.locating import Located, locate
from batchwell_service.sources.coco.people import Photos, are_numbers, gather_people, numeric_ids
from batchwell_service.sources.files import (
    FileTable,
    fate_of_missing,
    pack_files,
    require_folder,
    states_of,
)
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.objects import ObjectSource
from batchwell_service.sources.photo_sizes import measure_photos
from batchwell_service.sources.pose import Annotated, PoseOptions, PoseSource, pack_table
from batchwell_service.sources.survey import Ground, one_file, tree

_REQUESTED = f"{LOCAL}requested"


class CocoOptions(PoseOptions):
    annotations: DataPath
    images: DataPath
    masks: DataPath | None = None
    detections: DataPath | None = None
    wholebody: bool = False
    exif: Literal["auto", "upright", "stored"] = "auto"


class CocoSource(PoseSource):
    options_type = CocoOptions
    index_version = 8
    _annotate = staticmethod(gather_people)

    @classmethod
    def scan(cls, options: CocoOptions, previous: Index | None) -> Scan:
        require_folder(options.images, "images")
        if options.masks:
            require_folder(options.masks, "masks")
        for option in ("annotations", "detections"):
            if (path := getattr(options, option)) and not path.is_file():
                raise InvalidInput(f"{path} is not a file; correct the option {option!r}")
        stamp = list(map(stamp_of, cls._annotation_files(options)))
        if previous and _is_current(options, stamp, previous):
            return previous
        return _scan(options, stamp, cls._annotate)

    @classmethod
    def classes_by_need(cls) -> dict[Need, type[Source]]:
        return {"objects": CocoObjects}

    @staticmethod
    def _annotation_files(options: CocoOptions) -> list[Path]:
        return [path for path in (options.annotations, options.detections) if path]

    @classmethod
    def checksum_parts(cls, options: CocoOptions, found: Scan) -> Parts:
        """The photos alone, so that a checkpoint outlasts a change of masks."""
        return FileTable(found, "photos", options.images).parts()

    @classmethod
    def file_roots(cls, options: CocoOptions, found: Scan) -> dict[str, Location]:
        return {"photos": options.images, **({"masks": options.masks} if options.masks else {})}

    @classmethod
    def survey_grounds(cls, options: CocoOptions) -> list[Ground]:
        # With `skip_missing` the index does not say which photos it lacks.
        photos = Ground(options.images, lambda store: tree(store, IMAGE_SUFFIXES), lambda _: ())
        files = CocoSource._annotation_files(options)
        return [*map(one_file, files), *[photos] * options.skip_missing]

    def caption_lookalikes(self) -> list[str]:
        beside = lookalikes_near([self.options.annotations.parent])
        return [name for name in beside if "caption" in os.path.basename(name).lower()]


class CocoObjects(ObjectSource, CocoSource):
    """Every category's annotations, with or without keypoints."""

    _annotate = staticmethod(gather_instances)

    @staticmethod
    def _annotation_files(options: CocoOptions) -> list[Path]:
        return [options.annotations, *other_splits(options.annotations)]


def _stamp(annotations: object, photos: Located) -> str:
    return fingerprint(annotations, os.fsencode("\0".join(photos.names)), photos.states)


def _is_current(options: CocoOptions, files_stamp: object, index: Index) -> bool:
    photos = locate(options.images, Texts(index.arrays, _REQUESTED)[0].split("\0"))
    if _stamp(files_stamp, photos) != index.stamp:
        return False
    return not options.masks or FileTable(index, "masks", options.masks).is_current()


def _scan(options: CocoOptions, before_reading: object, annotate: Callable[..., Annotated]) -> Scan:
    path = options.annotations
    coco = read_coco(path, options.encoding)
    images = _in_id_order(coco.images, path)
    requested = [image.file_name.replace("\0", "\\0") for image in images]
    photos = locate(options.images, requested)
    missing = photos.states[:, 0] == MISSING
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
    names, states = [photos.names[number] for number in kept], photos.states[kept]
    sides = ((images[number].height or 0, images[number].width or 0) for number in kept)
    declared = np.fromiter(sides, np.dtype((np.float64, 2)))
    declared = np.clip(np.nan_to_num(declared), 0, 2**31 - 1).astype(np.int32)
    sizes, exif, turns = measure_photos(options.images, names, states[:, 0], declared, options.exif)
    annotated = annotate(coco, listed := Photos(items, names, sizes), options)
    scan = annotated.as_scan(names, states, image_ids, sizes)
    notices = turns + annotated.notices + _name_notices(requested, photos)
    keys = [] if are_numbers(list(items)) else [json.dumps(images[at].id) for at in kept]
    if keys:
        notices.append(
            "not every image id is a whole number, so image_id is a place, from 0, and pose "
            "batches hold the file's own ids as image_key"
        )
    if missing.any():
        fate = fate_of_missing(options.skip_missing)
        example = requested[int(missing.argmax())]
        notices.append(f"{missing.sum()} photos, such as {example!r}, are missing: they are {fate}")
        notices += filter(None, [photos.advice])

    scan.arrays |= pack_texts("image_keys", keys) | _pack_captions(coco, items, len(kept))
    scan.arrays |= pack_texts(_REQUESTED, ["\0".join(requested)])  # as one text, quick to split
    if options.masks:
        scan.arrays |= _scan_masks(options.masks, image_ids)
        scan.facts["masks"] = FileTable(scan, "masks", options.masks).parts().checksum()
    if options.detections:
        ids = {plain_id(each.id) for each in choose_categories(coco, options.category, path)}
        detections, found = read_detections(options.detections, listed, ids, options.encoding)
        scan.arrays |= pack_table("detections", detections)
        notices += found
    scan.facts |= {"exif": exif, "notices": notices}
    return scan.stamped(_stamp(before_reading, photos))


def _pack_captions(coco: CocoFile, items: Mapping[Any, int | None], count: int) -> dict[str, Array]:
    captions = collections.defaultdict(list)
    for image_id, caption in coco.annotations.captions:
        captions[items.get(plain_id(image_id))].append(caption)
    texts = (json.dumps(captions[at]) for at in range(count))
    return pack_texts("captions", texts) if captions else {}


def _name_notices(requested: list[str], photos: Located) -> list[str]:
    changed = [at for at, name in enumerate(photos.names) if name != requested[at]]
    return finding(
        [at for at in changed if photos.states[at, 0] != MISSING],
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
    states = states_of(open_store(folder), names)
    if (states[:, 0] == MISSING).all():
        raise InvalidInput(
            f"{folder} holds no mask of these photos, such as {names[0]}; correct the option "
            "'masks', or remove it to make masks from the annotations"
        )
    return pack_files("masks", names, states)
