"""Finds the image in a user's sample, for the recipes that work on images."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
from PIL import Image

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.collation import is_torch_tensor
from batchwell_service.data.imaging.decode import to_rgb
from batchwell_service.data.index import Index
from batchwell_service.sources.images import Images
from batchwell_service.sources.python.followers import bound_to_picture
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.usercode.seeding import current_run

_USUAL_KEYS = ("image", "images", "img", "pixel_values", "jpg", "png")
_CHANNELS = (1, 3, 4)


class SampleImages(Images):
    def __init__(self, read: Callable[[int], Any], options: PythonOptions, index: Index) -> None:
        self._read, self._field, self._index = read, options.image_field, index
        self._unrelated = options.unrelated
        self._last: tuple[Any, tuple[Any, dict[str, Any]]] | None = None

    def sizes(self) -> Array:
        """All 0 unless the recipe said that it needs them."""
        unknown = np.broadcast_to(0, (self._index.facts["length"], 2))
        return self._index.arrays.get("sizes", unknown)

    def load(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None = None
    ) -> Array:
        image = self._parts(item)[0]
        self._refuse_another_size(item, size_of(image))
        if not isinstance(image, Image.Image):
            pixels = _eight_bits(_channels_last(image), item)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return cv2.cvtColor(np.asarray(to_rgb(image, background, None)), cv2.COLOR_RGB2BGR)

    def fields(self, item: int) -> dict[str, Any]:
        fields = self._parts(item)[1]
        for key in ("index", "valid"):
            if key in fields:
                raise InvalidInput(
                    f"sample {item} has the field {key!r}, which this recipe reserves; rename it"
                )
        return {"path": f"sample {item}", **fields}

    def refuse_what_cannot_follow(self, item: int) -> None:
        image, fields = self._parts(item)
        for key, value in fields.items():
            if path := bound_to_picture(key, value, size_of(image), self._unrelated):
                raise InvalidInput(
                    f"the field {path!r} of sample {item} looks like a mask, a second picture or "
                    "coordinates, and would not follow the image's resize, crop and flip; do "
                    "those in your dataset and remove the recipe, or, if it need not follow, add "
                    f"'unrelated: [{path}]' to the source"
                )

    def _refuse_another_size(self, item: int, size: tuple[int, int]) -> None:
        """The picture would be cropped to another picture's bucket."""
        scanned = tuple(self.sizes()[item].tolist())
        if any(scanned) and scanned != size:
            raise InvalidInput(
                f"the image of sample {item} has the height and width {size}, and had {scanned} "
                "in the scan or in sizes(); list the samples in one order everywhere (sort sets "
                "and folder listings), and keep each image's size fixed"
            )

    def _parts(self, item: int) -> tuple[Any, dict[str, Any]]:
        """One read serves both load() and fields(), so that they describe the same draw."""
        if self._last is None or self._last[0] != (item, current_run()):
            self._last = (item, current_run()), split_sample(self._read(item), self._field)
        return self._last[1]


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
