"""Turns a partner, from a file or from a dataset's sample, into a field of its kind."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data.cache import PictureCache
from batchwell_service.data.imaging import values as decoding
from batchwell_service.data.imaging.picture import Pair, Picture
from batchwell_service.data.items import Color, Item, Photo
from batchwell_service.data.stacking import is_picture, is_torch_tensor
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.paired.options import Partner


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (BadSample, InvalidInput) as error:
        raise type(error)(f"{what}: {error}") from None


def from_file(holder: ImageSet, item: int, name: str, partner: Partner) -> Photo | Array:
    what = f"its {name!r}, {holder.name(item)}"
    with _naming(what):
        if partner.kind == "image":
            return _named_photo(holder.read_item(item)["image"], what)
        data = holder.read(item)
        with holder.item_reader.stages["decode"]:
            is_lossy = decoding.is_lossy(data)
            if is_lossy and partner.kind == "mask" and not partner.colors:
                raise InvalidInput(
                    "its format has blurred the ids; save the masks as PNG, or list 'colors', such "
                    "as [0, 255], so that each pixel takes the nearest"
                )
            return _field(decoding.decode_values(data, bool(partner.colors)), partner, is_lossy)


def _named_photo(photo: Photo, what: str) -> Photo:
    """The cache holds only the main pictures."""

    def open_it(background: Color, needed: Pair | None) -> Picture:
        with _naming(what):
            return photo.open(background, needed)

    return Photo(open_it, photo.size, PictureCache())


def from_sample(fields: Item, key: str, item: int, partner: Partner) -> Photo | Array:
    """Takes it out of the fields."""
    from batchwell_service.sources.python.images import as_item

    if key not in fields and key.isdecimal():  # the second of a pair has been given this name
        key = "label"
    value: Any = fields.pop(key, None)
    if not (is_picture(value) or is_torch_tensor(value) or isinstance(value, np.ndarray)):
        raise InvalidInput(
            f"sample {item} has no picture or array in {partner.field or key!r} (its other fields: "
            f"{', '.join(fields)}); correct 'field' in 'paired'"
        )
    with _naming(f"the {key!r} of sample {item}"):
        if partner.kind == "image":
            photo: Photo = as_item(value, item, None)["image"]
            return photo
        if is_picture(value):
            return _field(decoding.values_of(value, bool(partner.colors)), partner, False)
        array = value.numpy(force=True) if is_torch_tensor(value) else value
        if array.ndim == 3 and (len(array) == 1 or (len(array) == 3 and array.shape[2] > 3)):
            array = array.transpose(1, 2, 0)
        if array.ndim != 2 and array.shape[2:] not in ((1,), (3,)):
            raise InvalidInput(f"it has the shape {array.shape}; give it as (H, W)")
        return _field(array[..., 0] if array.shape[2:] == (1,) else array, partner, False)


def _field(values: Array, partner: Partner, is_lossy: bool) -> Array:
    if partner.colors:
        return decoding.ids_by_color(values, partner.colors, is_lossy)
    if (plane := decoding.one_channel(values)) is None:
        advice = (
            "list each id's in 'colors', or write 'colors: voc'"
            if partner.kind == "mask"
            else "use 'kind: image'"
        )
        raise InvalidInput(f"it has colours; {advice}")
    if partner.kind == "depth":
        return plane.astype(np.float32)
    ids = plane.astype(np.int32)
    if not np.can_cast(plane.dtype, np.int32) and not np.array_equal(ids, plane):
        raise InvalidInput(
            "its values are not whole numbers of 32 bits; give the ids unscaled, or use 'kind: "
            "depth'"
        )
    return ids
