"""What a pose recipe needs of a source, and what all pose sources share."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.decode import (
    Decoded,
    decode_image,
    open_plain_jpeg,
    warm_up_decoding,
)
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.index import Index
from batchwell_service.data.poses.skeleton import Skeleton
from batchwell_service.sources.base import Source
from batchwell_service.sources.files import FileTable

_WHITE = (255, 255, 255)


class People(NamedTuple):
    """Every annotation, by item and then in the file's order."""

    starts: Array  # item i has the annotations starts[i] to starts[i + 1]
    keypoints: Array  # (N, K, 3) float32: x, y, visibility; all 0 where unlabelled
    labelled: Array  # how many keypoints each has
    boxes: Array  # (N, 4): x, y, width, height
    areas: Array
    is_crowd: Array
    ids: Array
    category_ids: Array
    owners: Array  # each one's own number; for a box drawn apart from its keypoints, theirs


class Detections(NamedTuple):
    """A detector's boxes, by item and then in the file's order."""

    items: Array
    boxes: Array
    scores: Array
    ids: Array  # places in the detector's file, from 0
    category_ids: Array


def pack_table(name: str, table: People | Detections) -> dict[str, Array]:
    return {f"{name}.{field}": array for field, array in table._asdict().items()}


class PoseSource(Source):
    """Its items are photos. Its options have `exif`."""

    def __init__(self, options: Any, index: Index, photo_folder: Path) -> None:
        super().__init__(options, index)
        self.people = People(*(index[f"people.{name}"] for name in People._fields))
        self.detections = None
        if "detections.items" in index.arrays:
            self.detections = Detections(*(index[f"detections.{n}"] for n in Detections._fields))
        self.image_ids, self.skeleton = index["image_ids"], Skeleton(*index.facts["skeleton"])
        self.joints = self.skeleton.joints
        self._photos = FileTable(index, "photos", photo_folder)

    def __len__(self) -> int:
        return len(self.image_ids)

    def name(self, item: int) -> str:
        return self._photos.names[item]

    def notices(self) -> list[str]:
        return list(self.index.facts["notices"])

    def objections(self) -> list[str]:
        """Why its annotations should not be trained on, though its photos can be served."""
        return list(self.index.facts["objections"])

    def id_columns(self, items: Array) -> dict[str, Any]:
        """What names these photos in a batch."""
        return {"image_id": self.image_ids[items]}

    def photo_sizes(self) -> Array:
        """(N, 2) heights and widths, as `image` returns them. Both are 0 where unknown."""
        return self.index["photo_sizes"]

    def image(self, item: int) -> Array:
        """BGR pixels, turned the way that the annotations mean."""
        return self.picture(item).whole()

    def picture(self, item: int, background: tuple[int, int, int] = _WHITE) -> Picture:
        data, declared = self._photos.read(item), tuple(self.photo_sizes()[item].tolist())
        picture = open_plain_jpeg(data)
        if picture and (picture.shape == declared or not all(declared)):
            return picture
        return Picture.of(self._turned(decode_image(data, background), declared))

    def version(self, item: int, is_cached: bool) -> bytes:
        return self._photos.version(item, is_cached)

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

    @abstractmethod
    def region(self, people: Sequence[int], shape: tuple[int, int]) -> Array:
        """A uint8 (height, width) mask, 1 where any of these annotations lies."""

    def has_ignore_mask(self, item: int) -> bool:
        return False

    def ignore_mask(self, item: int, shape: tuple[int, int]) -> Array | None:
        """A ready-made uint8 mask, 1 = ignore, if the photo has one."""
        return None
