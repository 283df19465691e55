"""A picture on its way through the built-in transforms.

Look-up tables wait here until pixels are needed, so that neighbouring ones take one pass.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.imaging.warp import planes as split
from batchwell_service.transforms.base import Sample, Setting, Transform

LEVELS = np.arange(256, dtype=np.float32)
_CHANNELS = np.arange(3)[:, None]


class Canvas:
    def __init__(self, image: Any, kind: kinds.Picture, is_own: bool = False) -> None:
        """`image` is as a sample holds it. Unless it `is_own`, it is never written to."""
        image, axis = np.asarray(image), kind.layout.index("c")
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[axis] != 3:
            raise InvalidInput(
                f"a transform has left the image {image.dtype} of shape {image.shape}; keep it "
                f"uint8 in the layout {kind.layout}, and normalise with the recipe's mean and std"
            )
        self._kind, self._order = kind, -1 if kind.channel_order == "bgr" else 1
        self._planes = (split(image) if axis else image)[:: self._order]
        self._is_own = bool(axis) or (
            is_own and image.flags.writeable and image[0].flags.c_contiguous
        )
        self._tables: Array | None = None  # (256,), or (3, 256) with one for each channel
        self._lines: tuple[Array, Array, Array] | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self._planes.shape[1], self._planes.shape[2]

    @property
    def has_tables(self) -> bool:
        return self._tables is not None

    def look_up(self, tables: Array) -> None:
        if self._tables is not None:
            tables = tables[self._tables] if tables.ndim == 1 else tables[_CHANNELS, self._tables]
        self._tables = tables

    def histograms(self) -> Array:
        """(3, 256) counts of the levels that the waiting tables will give."""
        counts = np.array(
            [cv2.calcHist([each], [0], None, [256], [0, 256]).ravel() for each in self._planes]
        )
        if self._tables is not None:
            tables = np.broadcast_to(self._tables, (3, 256))
            counts = np.array(
                [np.bincount(*pair, 256) for pair in zip(tables, counts, strict=True)]
            )
        return counts.astype(np.int64)

    def planes(self) -> Array:
        """(3, H, W) in the order R, G, B, for reading."""
        if (tables := self._tables) is not None:
            target = self._planes if self._is_own else np.empty(self._planes.shape, np.uint8)
            for at, plane in enumerate(self._planes):
                cv2.LUT(plane, tables[at] if tables.ndim > 1 else tables, target[at])
            self.replace(target)
        return self._planes

    def own_planes(self) -> Array:
        """The same for changing in place. Each plane is contiguous."""
        if self._tables is None and not self._is_own:
            self.replace(self._planes.copy())
        return self.planes()

    def flat(self) -> tuple[Array, Array, Array]:
        """`own_planes`, each as one line."""
        if self._lines is None or self._tables is not None:
            lines = self.own_planes().reshape(3, -1)
            self._lines = lines[0], lines[1], lines[2]
        return self._lines

    def replace(self, planes: Array) -> None:
        self._planes, self._tables, self._lines, self._is_own = planes, None, None, True

    def filter(self, into: Callable[[Array, Array], object]) -> None:
        """`into` makes a plane's new pixels from its old ones."""
        source = self.own_planes()  # so that kernels meet one kind of array
        self.replace(np.empty(source.shape, np.uint8))
        for pair in zip(source, self._planes, strict=True):
            into(*pair)

    def finished(self) -> Array:
        planes = self.planes()[:: self._order]
        return cv2.merge(list(planes)) if self._kind.layout == "hwc" else planes


class PictureTransform(Transform):
    """Changes the picture's colours, and leaves every other field as it is."""

    needs_picture = takes_canvas = True

    def __init__(self, options: Any, setting: Setting) -> None:
        super().__init__(options, setting)
        self.kind: Any = setting.field_kinds["image"]

    def apply(self, sample: Sample, drawn: Any) -> Sample:
        if not isinstance(sample["image"], Canvas):
            sample = sample | {"image": Canvas(sample["image"], self.kind)}
        return self.change(sample, drawn)

    def change(self, sample: Sample, drawn: Any) -> Sample:
        """The sample's `image` is a `Canvas`."""
        self.paint(sample["image"], drawn)
        return sample

    def paint(self, canvas: Canvas, drawn: Any) -> None:
        raise NotImplementedError

    def normalization(self) -> Array | None:
        """The recipe's mean and std as levels, (2, 3) in the order R, G, B. None if it has none."""
        if not any(self.kind.mean):
            return None
        order = -1 if self.kind.channel_order == "bgr" else 1
        return np.array(255 * np.array([self.kind.mean, self.kind.std])[:, ::order])
