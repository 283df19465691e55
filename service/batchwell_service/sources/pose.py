"""What all pose sources share."""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.text import Encoding
from batchwell_service.data import kinds
from batchwell_service.data.imaging.decode import (
    Decoded,
    decode_image,
    open_plain_jpeg,
    warm_up_decoding,
)
from batchwell_service.data.imaging.picture import Pair, Picture
from batchwell_service.data.index import Index, Scan, Texts, pack_texts
from batchwell_service.data.items import Captions, Color, Item
from batchwell_service.data.poses.people import Detections, People, Poses
from batchwell_service.data.poses.skeleton import Name, Skeleton, SkeletonOptions
from batchwell_service.data.storage import MISSING
from batchwell_service.sources.base import Source, field_columns
from batchwell_service.sources.files import FileTable, pack_files


class PoseOptions(SkeletonOptions):
    category: Name | None = None
    skip_missing: bool = False
    encoding: Encoding = "utf-8"


class Annotated(NamedTuple):
    """What a scan has made of a set's annotations."""

    people: People
    segmentations: Iterable[bytes] | None
    facts: dict[str, Any]
    notices: list[str]
    targets: Array  # what names these annotations in a checkpoint

    def as_scan(self, names: list[str], states: Array, image_ids: Array, sizes: Array) -> Scan:
        """Takes the photos that they belong to."""
        arrays = {"image_ids": image_ids, "photo_sizes": sizes}
        arrays |= pack_table("people", self.people) | pack_files("photos", names, states)
        if self.segmentations is not None:
            arrays |= pack_texts("segmentations", self.segmentations)
        identity = fingerprint(names, states[:, 0], image_ids, self.people.starts, self.targets)
        return Scan(identity, arrays, self.facts)


def pack_table(name: str, table: People | Detections) -> dict[str, Array]:
    return {f"{name}.{field}": array for field, array in table._asdict().items()}


class PoseSource(Source):
    """Its items are the files of its table `photos`. Its options have `exif`."""

    is_cacheable = True
    field_kinds = {  # noqa: RUF012
        "image": kinds.Picture(),
        "path": kinds.Text(),
        "caption": kinds.Text(),
        "image_id": kinds.Number(),
        "keypoints": kinds.Keypoints(on_request=True),
        "ignore_mask": kinds.Mask(on_request=True),
    }

    def __init__(self, options: Any, index: Index) -> None:
        super().__init__(options, index)

        def table(name: str, kind: Any) -> Any:
            is_there = f"{name}.ids" in index.arrays
            return kind(*(index[f"{name}.{each}"] for each in kind._fields)) if is_there else None

        def texts(name: str) -> Texts | None:
            return Texts(index.arrays, name) if f"{name}.bytes" in index.arrays else None

        self.poses = Poses(
            table("people", People),
            table("detections", Detections),
            Skeleton(*index.facts["skeleton"]),
            index.facts["objections"],
            index["image_ids"],
            texts("image_keys"),
            texts("segmentations"),
            index.facts.get("category_keys", ()),
        )
        self.index_columns = {"size": index["photo_sizes"], "poses": self.poses}
        self._files = self.file_tables(options, index)
        self._photos = self._files["photos"]
        self._captions = texts("captions")

    def __len__(self) -> int:
        return len(self.poses.image_ids)

    def name(self, item: int) -> str:
        return self._photos.names[item]

    def notices(self) -> list[str]:
        return list(self.index.facts["notices"])

    def picture_names(self) -> Texts:
        return self._photos.names

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        return super().lazy_columns() | field_columns(self._fields, len(self))

    def annotation_counts(self, items: Array) -> dict[str, int]:
        people, names = self.poses.people, self.index.facts["categories"]
        is_chosen = np.repeat(np.isin(np.arange(len(self)), items), np.diff(people.starts))
        ids, counts = np.unique(people.category_ids[is_chosen], return_counts=True)
        return {
            names[str(each)]: int(n)
            for each, n in zip(ids, counts, strict=True)
            if str(each) in names
        }

    def _fields(self, item: int) -> Item:
        fields = {"path": self.name(item), "image_id": int(self.poses.image_ids[item])}
        return fields | (
            {"caption": Captions.of(json.loads(self._captions[item]))} if self._captions else {}
        )

    def read_item(self, item: int) -> Item:
        reader, people = self.item_reader, self.poses.people
        read = functools.partial(self._photos.read, reader)
        return {
            "image": reader.photo(item, self._size_of(item), read, self._decode),
            **self._fields(item),
            "keypoints": people.keypoints[people.starts[item] : people.starts[item + 1]],
            "ignore_mask": self._ignore_mask(item),
        }

    def _ignore_mask(self, item: int) -> Callable[[Pair], Array] | None:
        """If the photo has a ready-made one, what reads it for the photo's shape: 1 = ignore."""
        if not (masks := self._files.get("masks")) or masks.sizes[item] == MISSING:
            return None
        return functools.partial(self._read_mask, masks, item)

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

    def _decode(self, item: int, data: bytes, background: Color, needed: Pair | None) -> Picture:
        """Turned the way that the annotations mean, and never reduced."""
        picture, declared = open_plain_jpeg(data), self._size_of(item)
        if picture and (picture.shape == declared or not all(declared)):
            return picture
        return Picture.of(self._turned(decode_image(data, background), declared))

    def item_version(self, item: int, is_cached: bool) -> bytes:
        tables = self._files.values()
        return b", ".join([each.version(self.item_reader, item, is_cached) for each in tables])

    def warm_up(self) -> None:
        warm_up_decoding()

    def _turned(self, decoded: Decoded, declared: tuple[int, ...]) -> Array:
        exif = self.options.exif
        stored = decoded.pixels.shape[:2]
        upright = stored[::-1] if decoded.orientation >= 5 else stored
        if all(declared) and declared not in (stored, upright):
            raise BadSample(
                f"the photo is {upright[1]}x{upright[0]}, but the annotations are for "
                f"{declared[1]}x{declared[0]}"
            )
        is_told_by_size = exif == "auto" and all(declared) and upright != stored
        if declared == stored if is_told_by_size else self.index.facts["exif"] == "stored":
            return decoded.pixels
        return decoded.upright()
