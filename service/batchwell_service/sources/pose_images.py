"""A pose source's photos, for the image recipes."""

from typing import Any

from batchwell.wire.batch import Array
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.sources.images import Images
from batchwell_service.sources.pose import PoseSource


class PoseImages(Images):
    def __init__(self, source: PoseSource) -> None:
        self._source = source

    def sizes(self) -> Array:
        return self._source.photo_sizes()

    def load(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None = None
    ) -> Array:
        """Turned the way that the annotations mean, just as for the pose recipes."""
        return self.open_picture(item, background, needed).whole()

    def open_picture(
        self, item: int, background: tuple[int, int, int], needed: tuple[int, int] | None
    ) -> Picture:
        return self._source.picture(item, background)

    def fields(self, item: int) -> dict[str, Any]:
        return {"path": self._source.name(item), "image_id": int(self._source.image_ids[item])}
