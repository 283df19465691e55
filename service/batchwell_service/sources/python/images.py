"""Finds the image in a user's sample, for the recipes that work on images."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from PIL import Image

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.imaging.decode import to_rgb
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.items import CAPTION_FIELDS, Captions, Color, Item, Photo, apart_from
from batchwell_service.data.stacking import is_torch_tensor

_USUAL_KEYS = ("image", "images", "img", "pixel_values", "jpg", "png")
_CHANNELS = (1, 3, 4)


def as_item(sample: Any, item: int, image_field: int | str | None) -> Item:
    image, fields = split_sample(sample, image_field)
    photo = Photo(lambda background, _: _picture(image, item, background), size_of(image))
    return {"image": photo, "path": f"sample {item}", **apart_from(fields, ["image"])}


def with_caption(item: Item, field: str | None) -> Item:
    """A dataset may give it another name, or give several."""
    if field and field not in item:
        raise InvalidInput(
            f"a sample has no field {field!r}; for 'caption_field', {suggest(field, item)}"
        )
    for key in [field] if field else (*CAPTION_FIELDS, "captions", "txt", "label"):
        value = item.get(key)
        if isinstance(value, str) and key != "label":
            return item | {"caption": value}
        if (
            isinstance(value, list | tuple)
            and value
            and all(isinstance(each, str) for each in value)
        ):
            return item | {"caption": Captions.of(value)}
    return item


def _picture(image: Any, item: int, background: Color) -> Picture:
    if not isinstance(image, Image.Image):
        pixels = _eight_bits(_channels_last(image), item)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return Picture.of(cv2.cvtColor(np.asarray(to_rgb(image, background, None)), cv2.COLOR_RGB2BGR))


def split_sample(sample: Any, field: int | str | None) -> tuple[Any, dict[str, Any]]:
    """The image, and the other fields by name."""
    if _is_image(sample):
        return sample, {}
    parts: dict[Any, Any] = {}
    if isinstance(sample, Mapping) or hasattr(sample, "_asdict"):
        parts = dict(sample if isinstance(sample, Mapping) else sample._asdict())
    elif isinstance(sample, list | tuple):
        parts = dict(enumerate(sample))
    images = [key for key, value in parts.items() if _is_image(value)]
    if field is None:
        usual = [key for key in (*_USUAL_KEYS, 0) if key in images]
        field = usual[0] if usual else images[0] if len(images) == 1 else None
    if field not in images:
        raise InvalidInput(
            f"cannot tell which is the image in a {type(sample).__name__} with the fields "
            f"{list(parts)}; set 'image_field' to one that holds a PIL image, array or tensor"
        )
    image = parts.pop(field)
    if isinstance(sample, list | tuple) and len(parts) == 1 and not hasattr(sample, "_asdict"):
        (other,) = parts.values()  # torchvision's (image, target)
        return image, {"caption" if isinstance(other, str) else "label": other}
    return image, {str(key): value for key, value in parts.items()}


def size_of(image: Any) -> tuple[int, int]:
    if isinstance(image, Image.Image):
        return image.height, image.width
    height, width = _channels_last(image).shape[:2]
    return height, width


def _is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray) or is_torch_tensor(value):
        shape = value.shape
        return len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {*_CHANNELS}))
    return isinstance(value, Image.Image)


def _channels_last(image: Any) -> Array:
    is_tensor = is_torch_tensor(image)
    array: Array = image.numpy(force=True) if is_tensor else image
    if array.ndim == 2:
        return array[..., None]
    # Where both ends could be channels, each library's habit decides.
    is_first = array.shape[0] in _CHANNELS and (is_tensor or array.shape[2] not in _CHANNELS)
    return array.transpose(1, 2, 0) if is_first else array


def _eight_bits(array: Array, item: int) -> Array:
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    # Bicubic resizing overshoots a little; normalising overshoots by far.
    if array.dtype.kind != "f" or not (low >= -0.25 and high <= 1.25):
        raise InvalidInput(
            f"the image of sample {item} is {array.dtype} from {low:g} to {high:g}; return uint8 "
            "or floats from 0 to 1, and normalise with the recipe's 'mean' and 'std'"
        )
    return np.asarray(np.clip(array.astype(np.float32) * 255 + 0.5, 0, 255), np.uint8)
