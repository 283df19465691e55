"""A picture whose size is known, and whose pixels may be decoded only once a part is asked for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

WHITE = (255, 255, 255)
Pair = tuple[int, int]  # height and width, or top and left
Box = tuple[int, int, int, int]  # top, left, bottom, right; it may reach beyond the picture


class Picture(NamedTuple):
    shape: tuple[int, int]
    # The whole picture's (H, W, 3) BGR array, in which only the box is sure to be filled.
    # It is not to be written to. Raises BadSample.
    part: Callable[[Box], Array]

    @classmethod
    def of(cls, pixels: Array) -> "Picture":
        """The kernels take the layout on trust, and a user's source may have made the array."""
        kind, shape = getattr(pixels, "dtype", type(pixels).__name__), np.shape(pixels)
        if kind != np.uint8 or shape[2:] != (3,) or 0 in shape:
            raise InvalidInput(
                "a source's pictures must be uint8 pixels of shape (height, width, 3), "
                f"not {kind} of shape {shape}"
            )
        return cls((pixels.shape[0], pixels.shape[1]), lambda box: pixels)

    def whole(self) -> Array:
        return self.part((0, 0, *self.shape))

    def cropped(self, corner: tuple[int, int], shape: tuple[int, int]) -> "Picture":
        (top, left), (height, width) = corner, shape

        def part(box: Box) -> Array:
            moved = top + box[0], left + box[1], top + box[2], left + box[3]
            return self.part(moved)[top : top + height, left : left + width]

        return Picture(shape, part)


class Opened(NamedTuple):
    picture: Picture
    size: Pair  # the file's
    reduction: int = 1  # how many of the file's pixels lie along the side of one of these


def reduction_for(size: Sequence[int], needed: tuple[int, int] | None) -> int:
    """Nearer to the output's size, the decoder's cruder filter would show."""
    room = min(size[0] / max(needed[0], 1), size[1] / max(needed[1], 1)) if needed else 0
    return 8 if room >= 16 else 4 if room >= 8 else 2 if room >= 4 else 1
