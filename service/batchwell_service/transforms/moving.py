"""What the geometric transforms share: every field follows the picture, or they are refused."""

from collections.abc import Callable
from typing import Any, Literal

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.followers import refuse_what_cannot_follow
from batchwell_service.data.geometry import FOLLOWING, Warp, zoomed_matrix
from batchwell_service.data.imaging.resize import covering
from batchwell_service.data.items import Color
from batchwell_service.data.objects import keeps_objects, moved_objects
from batchwell_service.transforms.base import Sample, Setting
from batchwell_service.transforms.canvas import Canvas, PictureTransform

Filter = Literal["nearest", "bilinear", "bicubic"]
_FLAGS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}


class Followers:
    """The fields of a recipe's samples that describe places in the picture."""

    def __init__(self, setting: Setting) -> None:
        self._own = setting.field_kinds
        holder = self._own.get("fields")
        self._holder = holder if isinstance(holder, kinds.Fields) else kinds.Fields()
        self.carried = {k: v for k, v in self._holder.kinds.items() if isinstance(v, FOLLOWING)}
        self.has_matrix = "transform" in self._own  # from the photo to the sample
        self.has_corner = "crop_top_left" in self._own
        # What the recipe has made to fit its own geometry.
        self.made = [
            key
            for key, kind in self._own.items()
            if key != "image" and isinstance(kind, (*FOLLOWING, kinds.ObjectMasks, kinds.Target))
        ]

    def refuse_unknown(self, sample: Sample, size: tuple[int, int]) -> None:
        """Those of no kind: a dataset's, and those that an earlier transform has added."""
        unknown = {key: sample[key] for key in sample if key not in self._own}
        refuse_what_cannot_follow(unknown, size, (), "a transform's sample")
        if not isinstance(self._holder.other, kinds.Record):
            refuse_what_cannot_follow(
                sample.get("fields", {}), size, self._holder.kinds, "a sample"
            )


class MovingTransform(PictureTransform):
    is_mirror = False
    advice = "use the recipe's own options to turn, shift and flip"

    def __init__(self, options: Any, setting: Setting) -> None:
        super().__init__(options, setting)
        self._followers = Followers(setting)
        self._has_objects = keeps_objects(setting.field_kinds)
        if self._followers.made and not self._has_objects and getattr(options, "geometric", True):
            raise InvalidInput(
                f"it moves the picture, and the recipe's {', '.join(self._followers.made)} were "
                f"made for the picture as it was; {self.advice}"
            )
        moving = setting.field_kinds if self._has_objects else self._followers.carried
        for key, kind in moving.items():
            if self.is_mirror and isinstance(kind, kinds.Keypoints) and not kind.mirror:
                raise InvalidInput(f"it flips the picture, so {key!r} needs a 'mirror'")

    def moved(self, sample: Sample, matrix: Array, move: Callable[[Canvas], None]) -> Sample:
        """`move` does to a picture what `matrix` does to the centres of its pixels."""
        self._followers.refuse_unknown(sample, size := sample["image"].size)
        move(sample["image"])
        if self._followers.has_corner:
            sample = with_corner_flipped(sample, size, np.diag(matrix)[::-1] == -1)
        if self._followers.has_matrix:
            sample = sample | {"transform": matrix @ np.vstack([sample["transform"], (0, 0, 1)])}
        geometry = Warp(matrix, size, (0, 0, 0), self.is_mirror)
        if self._has_objects:
            sample = sample | moved_objects(sample, self.setting.field_kinds, geometry, size)
        if not self._followers.carried:
            return sample
        fields = dict(sample["fields"])
        for key, kind in self._followers.carried.items():
            if isinstance(kind, kinds.Picture):
                move(canvas := Canvas(fields[key], kind))
                fields[key] = canvas.finished()
            else:
                fields[key] = geometry.moved(fields[key], kind)
        return sample | {"fields": fields}

    def warped(self, sample: Sample, matrix: Array, how: Filter, fill: Color, fades: int) -> Sample:
        flags, height = _FLAGS[how] | cv2.WARP_INVERSE_MAP, sample["image"].size[0]

        def move(canvas: Canvas) -> None:
            from batchwell_service.transforms.kernels.planes import fill_outside

            zoom = canvas.size[0] / height
            inverse = cv2.invertAffineTransform(
                matrix if zoom == 1 else zoomed_matrix(matrix, zoom)
            )

            def warp(plane: Array, into: Array) -> None:
                cv2.warpAffine(plane, inverse, plane.shape[::-1], into, flags, cv2.BORDER_REPLICATE)

            if how == "bicubic" and not fades:
                _cubic(canvas, inverse, fill)
                return
            canvas.filter(warp)
            fill_outside(canvas.planes(), inverse, np.array(fill), fades * (how != "nearest"))

        return self.moved(sample, matrix, move)

    def warm_up(self) -> None:
        from batchwell_service.transforms.kernels.planes import fill_outside

        fill_outside(dot := np.zeros((3, 1, 1), np.uint8), np.eye(2, 3), np.zeros(3, int), 0)
        for inverse in (np.eye(2, 3), -np.eye(2, 3)):
            _cubic(Canvas(dot, kinds.Picture()), inverse, (0, 0, 0))


def with_corner_flipped(sample: Sample, size: tuple[int, int], is_flipped: Any) -> Sample:
    """`crop_top_left` counts from the corner after any flip. `is_flipped` is down, then across."""
    corner = sample["crop_top_left"]
    spare = np.subtract(covering(sample["original_size"], size), size)
    return sample | {"crop_top_left": tuple(np.where(is_flipped, spare - corner, corner))}


def _cubic(canvas: Canvas, inverse: Array, fill: Color) -> None:
    """A shear or a shift along one axis needs 4 taps, not 16, and the same for a whole line."""
    from batchwell_service.transforms.kernels.cubic import slide_rows, warped

    a, b, c, d, e, f = inverse.ravel().tolist()
    levels = iter(fill)
    if (a, d, e, f) == (1, 0, 1, 0):
        canvas.filter(lambda plane, into: slide_rows(plane, c, b, next(levels), into))
    elif (a, b, c, e) == (1, 0, 0, 1):
        turned = np.empty(canvas.size[::-1], np.uint8)

        def slide(plane: Array, into: Array) -> None:
            slide_rows(cv2.transpose(plane), f, d, next(levels), turned)
            cv2.transpose(turned, into)

        canvas.filter(slide)
    else:
        canvas.replace(warped(canvas.planes(), inverse, fill))


def about(centre: Any, linear: Any, shift: Any = (0, 0)) -> Array:
    """The matrix that applies a 2x2 one around a point, and then shifts."""
    ((a, b), (c, d)), (x, y) = linear, centre
    rows = (a, b, x + shift[0] - (a * x + b * y)), (c, d, y + shift[1] - (c * x + d * y))
    return np.array(rows, np.float64)


def middle_of(size: tuple[int, int]) -> tuple[float, float]:
    return (size[1] - 1) / 2, (size[0] - 1) / 2
