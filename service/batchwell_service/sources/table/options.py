"""The `table` source's options."""

from typing import Annotated, Any

import pydantic

from batchwell_service.base.options import DataLocation
from batchwell_service.base.sizes import bytes_in
from batchwell_service.sources.annotations import CaptionOptions

_USUAL_PICTURES = (
    *("image", "img", "file_name", "image_file_name", "image_path", "image_file", "file", "path"),
    *("file_path", "img_path", "image_name", "picture", "photo", "jpg", "png", "webp"),
    *("pixel_values", "image_id", "id", "name"),
)
_USUAL_LABELS = ("label", "labels", "class", "class_name", "cls", "category", "target")


def _bytes(value: Any) -> int | None:
    if not (size := bytes_in(str(value))) and value is not None:
        raise ValueError("it should be a size, such as 50GB")
    return size


class TableOptions(CaptionOptions):
    path: DataLocation
    images: DataLocation | None = None
    image_field: str | None = None
    skip_missing: bool = False
    max_disk: Annotated[int | None, pydantic.BeforeValidator(_bytes)] = None

    @property
    def image_fields(self) -> tuple[str, ...]:
        """In order of preference, as are the next."""
        return (self.image_field,) if self.image_field else _USUAL_PICTURES

    @property
    def label_fields(self) -> tuple[str, ...]:
        return (self.label_field,) if self.label_field else _USUAL_LABELS

    @property
    def caption_fields(self) -> tuple[str, ...]:
        return super().caption_fields + (() if self.caption_field else ("captions", "txt"))
