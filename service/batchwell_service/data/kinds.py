"""The kinds of field that items, samples and batches hold.

A kind says how a field follows a geometry, how it is collated, and how a preview draws it.
"""

import msgspec


class Kind(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    """On its own, it stands for a field that is judged by its values."""

    shape: tuple[int | None, ...] | None = None  # of one sample, where a recipe knows it
    is_sparse: bool = False  # mostly long runs of one value, so it travels compressed
    on_request: bool = False  # an item's field that only the recipes that need it take


class Text(Kind, frozen=True):
    pass


class Number(Kind, frozen=True):
    pass


class Record(Kind, frozen=True):
    """Any JSON value. It may have gaps, so even numbers arrive as a list."""


class Array(Kind, frozen=True, kw_only=True):
    dtype: str | None = None


class Picture(Kind, frozen=True, kw_only=True):
    """In an item a `Photo`, and in a sample uint8 pixels."""

    zoom: float = 1  # its sides over the main picture's: a whole number, or one over that
    channel_order: str = "rgb"
    layout: str = "chw"
    mean: tuple[float, ...] = ()  # with `std`, what the trainer's side normalises by
    std: tuple[float, ...] = ()
    # If pictures may keep sizes of their own: the options that decide those sizes.
    sizing: tuple[object, ...] | None = None
    # Rows whose sizes differ. It is empty if that is unknown, and None if there are none.
    odd_rows: tuple[int, ...] | None = None


class Views(Kind, frozen=True, kw_only=True):
    """A list of pictures: `counts[i]` of each `entries[i]`."""

    entries: tuple[Picture, ...]
    counts: tuple[int, ...]

    def entry_numbers(self) -> list[int]:
        return [entry for entry, count in enumerate(self.counts) for _ in range(count)]

    def pictures(self) -> list[Picture]:
        return [self.entries[entry] for entry in self.entry_numbers()]


class Mask(Kind, frozen=True, kw_only=True):
    """(H, W) ids, one for each pixel of the picture."""

    zoom: float = 1  # as a `Picture` has it
    fill: int = 0  # beyond the picture's edge
    is_fill_an_object: bool = False  # then padding is refused
    dtype: str | None = None  # in the batch, if not its own


class Depth(Mask, frozen=True):
    """(H, W) values, which must not be blended across an edge."""


class Boxes(Kind, frozen=True):
    """(N, 4): x1, y1, x2, y2, from the picture's top left corner."""


class Keypoints(Kind, frozen=True, kw_only=True):
    """(..., K, 3): x and y of a pixel's centre, and a visibility that is 0 where unlabelled."""

    mirror: tuple[int, ...] | None = None  # what each joint becomes in a flip


class ObjectBoxes(Boxes, frozen=True, kw_only=True):
    """An object leaves the sample, with all its fields, if a crop cuts its box down to a sliver."""

    least_side: float = 0  # in pixels
    least_share: float = 0  # of the box's area


class ObjectMasks(Kind, frozen=True):
    """(N, H, W) uint8: for each box, 1 on its object. An item may hold an `Outline` for each."""


class ObjectValues(Kind, frozen=True):
    """(N, ...): something for each box, such as its label."""


class Tokens(Kind, frozen=True, kw_only=True):
    """A batch has the longest first, pads the others, and gains `lengths`."""

    pad_id: int = 0


class Target(Kind, frozen=True, kw_only=True):
    """Cells that lie over the picture: cell i at the pixel step * i + offset."""

    step: tuple[float, float] = (1, 1)  # along x and y
    offset: float = 0


class Heatmaps(Target, frozen=True, kw_only=True):
    has_background: bool = False  # as the last one


class Vectors(Target, frozen=True):
    """(2 N, H, W): x and y in turns."""


class Profiles(Target, frozen=True, kw_only=True):
    """(K, bins): heat along one axis."""

    axis: str = "x"


class Weights(Target, frozen=True, kw_only=True):
    """Of a loss, so they are 0 in rows that are not valid."""

    scale: tuple[float, ...] | None = None  # along the last axis


class Fields(Kind, frozen=True, kw_only=True):
    """A dict of the source's fields, which become the batch's own."""

    kinds: dict[str, Kind] = {}
    other: Kind = Kind()
