"""An item is a dict of named fields. Its pictures stay unread until their pixels are needed."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.cache import PictureCache
from batchwell_service.data.imaging.picture import WHITE, Opened, Pair, Picture, reduction_for

Item = dict[str, Any]
Color = tuple[int, int, int]  # R, G, B
CAPTION_FIELDS = ("caption", "text", "prompt")  # the usual names, by preference


class NoLabel(int):
    """The 0 that stands for the label of an item which has none."""


class Captions(tuple[str, ...]):
    """An item's captions, of which a sample gets one."""

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> "Captions | str":
        kept = [stripped for text in texts if text and (stripped := text.strip())]
        return cls(kept) if len(kept) > 1 else "".join(kept)


class Photo(NamedTuple):
    # Takes the colour under transparent pixels, and the size to which the whole picture will be
    # resized, if any. A much larger JPEG may then come back reduced.
    open: Callable[[Color, Pair | None], Picture]
    size: Pair = (0, 0)  # upright; 0 where the index does not know it
    cache: PictureCache = PictureCache()
    item: int = 0  # under which the cache holds it

    @classmethod
    def of(cls, pixels: Array) -> "Photo":
        """From uint8 (H, W, 3) BGR pixels."""
        picture = Picture.of(pixels)
        return cls(lambda background, needed: picture, picture.shape)


class View:
    """A photo over one background, decoded no finer than the size `needed` calls for.

    The cache gets the decoded picture if it `is_kept`, and otherwise what a geometry makes of it.
    """

    def __init__(
        self,
        photo: object,
        background: Color = WHITE,
        needed: Pair | None = None,
        is_kept: bool = True,
    ) -> None:
        if not isinstance(photo, Photo):
            found = type(photo).__name__
            raise InvalidInput(f"an item's picture is a {found}; give Photo.of(bgr_pixels)")
        self.photo, self.background, self.needed, self.is_kept = photo, background, needed, is_kept
        self._opened: Opened | None = None

    @property
    def size(self) -> Pair:
        """The file's. It stays unread if the cache may have what is wanted of it."""
        may_be_spared = self.photo.cache.is_on and not self.is_kept and all(self.photo.size)
        return self.photo.size if may_be_spared else self.opened.size

    @property
    def opened(self) -> Opened:
        self._opened = self._opened or self._open()
        return self._opened

    def whole(self) -> Array:
        """The BGR pixels, which are not decoded a second time after this."""
        pixels = self.opened.picture.whole()
        self._opened = self.opened._replace(picture=Picture.of(pixels))
        return pixels

    def _open(self) -> Opened:
        (open_it, size, cache, item), needed = self.photo, self.needed
        if self.is_kept and cache.is_on:
            what = (self.background, reduction_for(size, needed))
            picture = cache.picture(item, what, lambda: open_it(self.background, needed))
        else:
            picture = open_it(self.background, needed)
        for reduction in (1, 2, 4, 8) if needed else ():
            if (-(-size[0] // reduction), -(-size[1] // reduction)) == picture.shape:
                return Opened(picture, size, reduction)
        return Opened(picture, picture.shape)


def apart_from(fields: Item, taken: Iterable[str]) -> Item:
    """The same fields, with a prefix on each whose name is taken."""
    for key in [key for key in taken if key in fields]:
        fields, name = dict(fields), key
        while name in fields:
            name = f"source_{name}"
        fields[name] = fields.pop(key)
    return fields
