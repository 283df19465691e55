"""What a pose recipe needs of a source."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from batchwell._wire.batch import Array
from batchwell_service.sources.base import Source


class People(NamedTuple):
    """Every annotation, by item and then in the file's order."""

    starts: Array  # item i has the annotations starts[i] to starts[i + 1]
    keypoints: Array  # (N, K, 3) float32: x, y, visibility; all 0 where unlabelled
    labelled: Array  # how many keypoints each has
    boxes: Array  # (N, 4): x, y, width, height
    areas: Array
    is_crowd: Array
    ids: Array


class PoseSource(Source):
    """Its items are photos."""

    people: People
    image_ids: Array
    joints: list[str]

    @abstractmethod
    def image(self, item: int) -> Array:
        """BGR pixels, turned the way that the annotations mean."""

    @abstractmethod
    def photo_sizes(self) -> Array:
        """(N, 2) heights and widths, as `image` returns them. Both are 0 where unknown."""

    @abstractmethod
    def region(self, people: Sequence[int], shape: tuple[int, int]) -> Array:
        """A uint8 (height, width) mask, 1 where any of these annotations lies."""

    @property
    def has_ignore_masks(self) -> bool:
        return False

    def ignore_mask(self, item: int, shape: tuple[int, int]) -> Array | None:
        """A ready-made uint8 mask, 1 = ignore. None if nothing in the photo is ignored."""
        return None
