"""The `grayscale` transform: three equal channels, weighted as in torchvision."""

from typing import Any

import cv2
import numpy as np

from batchwell_service.transforms.base import Transform


class Grayscale(Transform):
    needs_picture = True

    def apply(self, sample: dict[str, Any], drawn: None) -> dict[str, Any]:
        kind: Any = self.field_kinds["image"]
        image, axis = sample["image"], kind.layout.index("c")
        code = cv2.COLOR_RGB2GRAY if kind.channel_order == "rgb" else cv2.COLOR_BGR2GRAY
        grey = cv2.cvtColor(cv2.merge(list(np.moveaxis(image, axis, 0))), code)
        return sample | {"image": np.stack([grey] * 3, axis)}
