"""The `mixup_cutmix` transform, as timm's Mixup in its default mode: one draw for a batch."""

import math
import random
from typing import Any, NamedTuple

import cv2
import numpy as np
import pydantic

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.items import NoLabel
from batchwell_service.transforms.base import BatchTransform, Sample, Setting, TransformOptions
from batchwell_service.transforms.moving import Followers


class MixupCutmixOptions(TransformOptions):
    mixup_alpha: float = overridable(0.8, ge=0, le=1000)
    cutmix_alpha: float = overridable(1.0, ge=0, le=1000)
    switch_probability: float = overridable(0.5, ge=0, le=1)
    label_smoothing: float = overridable(0.1, ge=0, le=1)
    classes: int | None = pydantic.Field(None, ge=2, le=1_000_000)


class Mix(NamedTuple):
    share: float = 1  # of a row's own picture
    centre: tuple[float, float] | None = None  # of CutMix's box, in shares of the height and width


class MixupCutmix(BatchTransform):
    options_type = MixupCutmixOptions

    def __init__(self, options: MixupCutmixOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        picture, self._followers = setting.field_kinds.get("image"), Followers(setting)
        if "views" in setting.field_kinds:
            raise InvalidInput("it needs one picture a sample, and cannot mix views; remove one")
        if not isinstance(picture, kinds.Picture) or (picture.sizing and not picture.sizing[0]):
            raise InvalidInput(
                "it needs one picture a sample, all of one size; give 'image' a 'size'"
            )
        if bound := [*self._followers.made, *self._followers.carried]:
            raise InvalidInput(f"it mixes pictures and labels, and cannot mix {', '.join(bound)}")
        self._classes = options.classes or len(setting.classes)
        self._axis = picture.layout.index("h")
        if not self._classes:
            raise InvalidInput("the source names no classes; set 'classes' to their number")

    def draw(self, rng: np.random.Generator) -> Mix:
        options = self.options
        if not (draws.chance(rng, options.p) and (options.mixup_alpha or options.cutmix_alpha)):
            return Mix()
        is_cut = not options.mixup_alpha or draws.chance(rng, options.switch_probability)
        is_cut = is_cut and options.cutmix_alpha > 0
        alpha = options.cutmix_alpha if is_cut else options.mixup_alpha
        share = random.Random(draws.seed(rng)).betavariate(alpha, alpha)
        return Mix(share, (rng.random(), rng.random()) if is_cut else None)

    def apply(self, sample: list[tuple[Sample, bool]], drawn: Mix) -> list[Sample]:
        """The valid rows pair off from both ends. Any other is its own partner."""
        samples, partners = [each for each, _ in sample], np.arange(len(sample))
        valid = np.flatnonzero([is_valid for _, is_valid in sample])
        partners[valid] = valid[::-1]
        images = [np.asarray(each["image"]) for each in samples]
        size: Any = images[0].shape[self._axis : self._axis + 2]
        self._followers.refuse_unknown(samples[0], size)
        share, box = _box(drawn, size) if drawn.centre else (drawn.share, None)
        mixed = [
            own if other == at or share == 1 else self._mixed(own, images[other], share, box)
            for at, (own, other) in enumerate(zip(images, partners, strict=True))
        ]
        labels, smoothing = np.array(list(map(self._label, samples))), self.options.label_smoothing
        soft = np.full((len(samples), self._classes), smoothing / self._classes, np.float32)
        for chosen, weight in ((labels, share), (labels[partners], 1 - share)):
            soft[np.arange(len(samples)), chosen] += weight * (1 - smoothing)
        rows = zip(samples, mixed, soft, strict=True)
        return [each | {"image": image, "soft_label": line} for each, image, line in rows]

    def _mixed(self, own: Array, other: Array, share: float, box: Any) -> Array:
        if box:
            place = (*[slice(None)] * self._axis, *box)
            (result := own.copy())[place] = other[place]
            return result
        result = np.empty(own.shape, np.uint8)
        for a, b, into in (
            zip(own, other, result, strict=True) if self._axis else [(own, other, result)]
        ):
            cv2.addWeighted(a, share, b, 1 - share, 0, into)
        return result

    def _label(self, sample: Sample) -> int:
        fields = sample.get("fields", {})
        label = sample.get("label", fields.get("label"))
        label = None if isinstance(label, NoLabel) else label
        number = np.asarray(label)
        if number.ndim or number.dtype.kind not in "iu" or not 0 <= number < self._classes:
            raise InvalidInput(
                f"mixup_cutmix needs a label from 0 to {self._classes - 1}, and "
                f"{fields.get('path', 'a sample')} has {label!r:.60}; mend that, or 'classes'"
            )
        return int(number)


def _box(mix: Mix, size: tuple[int, int]) -> tuple[float, tuple[slice, ...]]:
    """The picture's edge may cut the box, so the share is measured again."""
    spans = []
    for side, place in zip(size, mix.centre or (), strict=True):
        length, centre = int(side * math.sqrt(1 - mix.share)), int(side * place)
        spans.append(slice(max(centre - length // 2, 0), min(centre + (length + 1) // 2, side)))
    area = math.prod(span.stop - span.start for span in spans)
    return 1 - area / math.prod(size), tuple(spans)
