"""The `coco` source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from batchwell._errors import BadSample, InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.hashing import fingerprint
from batchwell_service.imaging.decode import decode_image
from batchwell_service.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.options import DataPath, Options
from batchwell_service.sources.coco.annotation_file import Image, plain_id, read_coco_file
from batchwell_service.sources.coco.locating import Located, locate
from batchwell_service.sources.coco.people import gather_people, numeric_ids
from batchwell_service.sources.coco.regions import rasterize
from batchwell_service.sources.files import (
    MISSING,
    FileTable,
    pack_files,
    require_folder,
    stat_files,
)
from batchwell_service.sources.pose import People, PoseSource

_REQUESTED, _STAMP = f"{LOCAL}requested", f"{LOCAL}stamp"


class CocoOptions(Options):
    annotations: DataPath
    images: DataPath
    masks: DataPath | None = None
    category: str | None = None
    exif: Literal["auto", "upright", "stored"] = "auto"
    skip_missing: bool = False


class CocoSource(PoseSource):
    options_type = CocoOptions

    @classmethod
    def scan(cls, options: CocoOptions, previous: Index | None) -> Scan | Index:
        require_folder(options.images, "images")
        if options.masks:
            require_folder(options.masks, "masks")
        if not options.annotations.is_file():
            raise InvalidInput(
                f"{options.annotations} is not a file; correct the option 'annotations'"
            )
        if previous and _is_current(options, previous):
            return previous
        return _scan(options)

    def __init__(self, options: CocoOptions, index: Index) -> None:
        super().__init__(options, index)
        self.people = People(*(index[f"people.{name}"] for name in People._fields))
        self.image_ids, self.joints = index["image_ids"], index.facts["joints"]
        self._photos = FileTable(index, "photos", options.images)
        self._masks = FileTable(index, "masks", options.masks) if options.masks else None
        self._segmentations = Texts(index.arrays, "segmentations")

    def __len__(self) -> int:
        return len(self.image_ids)

    def name(self, item: int) -> str:
        return self._photos.names[item]

    def notices(self) -> list[str]:
        return list(self.index.facts["notices"])

    def image(self, item: int) -> Array:
        decoded = decode_image(self._photos.read(item))
        declared, exif = tuple(self.index["declared_sizes"][item]), self.options.exif
        stored = decoded.pixels.shape[:2]
        upright = stored[::-1] if decoded.orientation >= 5 else stored
        if all(declared) and declared not in (stored, upright):
            raise BadSample(
                f"the photo is {upright[1]}x{upright[0]}, but the annotations are for "
                f"{declared[1]}x{declared[0]}"
            )
        if exif == "stored" or (exif == "auto" and upright != declared == stored):
            return decoded.pixels
        return decoded.upright()

    def photo_sizes(self) -> Array:
        return self.index["declared_sizes"]

    def region(self, people: Sequence[int], shape: tuple[int, int]) -> Array:
        outlines = ((self._segmentations[each], self.people.boxes[each]) for each in people)
        return rasterize(outlines, shape)

    @property
    def has_ignore_masks(self) -> bool:
        return self._masks is not None

    def ignore_mask(self, item: int, shape: tuple[int, int]) -> Array | None:
        if self._masks is None or self._masks.sizes[item] == MISSING:
            return None
        try:
            mask = decode_image(self._masks.read(item), background=(0, 0, 0)).pixels
            if mask.shape[:2] != shape:
                raise BadSample("its size is not the photo's")
        except BadSample as error:
            raise BadSample(f"its mask {self._masks.names[item]}: {error}") from None
        return ((mask[..., 0] | mask[..., 1] | mask[..., 2]) > 0).view(np.uint8)


def _file_stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _stamp(annotations: list[int], photos: Located) -> Array:
    digest = fingerprint(annotations, photos.names, photos.sizes, photos.mtimes)
    return np.frombuffer(digest.encode(), np.uint8)


def _is_current(options: CocoOptions, index: Index) -> bool:
    photos = locate(options.images, Texts(index.arrays, _REQUESTED).all())
    if not np.array_equal(_stamp(_file_stamp(options.annotations), photos), index[_STAMP]):
        return False
    return not options.masks or FileTable(index, "masks", options.masks).is_current()


def _scan(options: CocoOptions) -> Scan:
    path, before_reading = options.annotations, _file_stamp(options.annotations)
    coco = read_coco_file(path)
    images = _in_id_order(coco.images, path)
    requested = [image.file_name for image in images]
    photos = locate(options.images, requested)
    missing = photos.sizes == MISSING
    if missing.all():
        raise InvalidInput(
            f"{options.images} holds none of the {len(images)} photos in {path.name}, such as "
            f"{requested[0]!r}; correct the option 'images'"
        )
    kept = np.flatnonzero(~missing if options.skip_missing else np.ones_like(missing))
    items = dict.fromkeys(plain_id(image.id) for image in images)
    image_ids = numeric_ids(list(items))[kept]
    items.update((plain_id(images[number].id), item) for item, number in enumerate(kept))
    people, joints, segmentations, notices = gather_people(coco, items, options.category, path)
    if missing.any():
        fate = "left out" if options.skip_missing else "bad samples; set skip_missing: true to omit"
        example = requested[int(missing.argmax())]
        notices.append(f"{missing.sum()} photos, such as {example!r}, are missing: they are {fate}")

    names, sizes = [photos.names[number] for number in kept], photos.sizes[kept]
    declared = [(images[number].height or 0, images[number].width or 0) for number in kept]
    arrays = {
        "image_ids": image_ids,
        "declared_sizes": np.clip(declared, 0, 2**31 - 1).astype(np.int32),
        **{f"people.{name}": array for name, array in people._asdict().items()},
        **pack_files("photos", names, sizes, photos.mtimes[kept]),
        **pack_texts("segmentations", segmentations),
        **pack_texts(_REQUESTED, requested),
        **(_scan_masks(options.masks, image_ids) if options.masks else {}),
        _STAMP: _stamp(before_reading, photos),
    }
    identity = fingerprint(names, sizes, image_ids, people.starts, people.keypoints)
    return Scan(identity, arrays, {"joints": joints, "notices": notices})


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
    are_numbers = all(isinstance(key, int) for key in by_id)
    return [by_id[key] for key in (sorted(by_id) if are_numbers else by_id)]  # type: ignore[type-var]


def _scan_masks(folder: Path, image_ids: Array) -> dict[str, Array]:
    names = [f"{image_id:012d}.png" for image_id in image_ids]
    sizes, mtimes = stat_files(folder, names)
    if (sizes == MISSING).all():  # it would silently train crowds as background
        raise InvalidInput(
            f"{folder} holds no mask of these photos, such as {names[0]}; correct the option "
            "'masks', or remove it to make masks from the annotations"
        )
    return pack_files("masks", names, sizes, mtimes)
