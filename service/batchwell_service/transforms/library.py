"""The `library` transform: an object of torchvision or albumentations. Neither is a dependency."""

import sys
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.geometry import zoom_of
from batchwell_service.transforms.base import CodeOptions, Sample, Setting
from batchwell_service.transforms.canvas import Canvas, PictureTransform
from batchwell_service.transforms.moving import Followers, with_corner_flipped
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.importing import load
from batchwell_service.usercode.seeding import Seeder

_PROBE = "probe of Batchwell's"  # a mask that shows whether the picture was moved
_SHOWS_MOVES = 251  # a prime, so that no shift or flip of the probe gives the same
_POLICIES = ("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide")  # of torchvision


class LibraryOptions(CodeOptions):
    factory: str


def _takes_masks(made: Any) -> bool:
    is_policy = any(each.__name__ in _POLICIES for each in type(made).__mro__)
    inner = getattr(made, "transforms", ())
    steps = inner if isinstance(inner, Iterable) else [inner]
    return not is_policy and all(map(_takes_masks, steps))


class Library(PictureTransform):
    options_type = LibraryOptions

    @classmethod
    def code_names(cls, options: LibraryOptions) -> list[str]:
        return [options.factory]

    def __init__(self, options: LibraryOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        self._followers, self._made = Followers(setting), None
        carried = self._followers.carried
        # No library knows which joints change places in a flip, or moves two sizes alike.
        fit = {key: kind for key, kind in carried.items() if zoom_of(kind) == 1}
        self._handed = {k: v for k, v in fit.items() if not isinstance(v, kinds.Keypoints)}
        self._staying = [*self._followers.made, *sorted(carried.keys() - self._handed.keys())]
        self._staying += ["transform"] if self._followers.has_matrix else []

    def users_objects(self) -> Any:
        """Made at first use, since seeding would disturb the generators of a trainer."""
        if self._made is None:
            name = self.options.factory
            made = Seeder().run("factory", lambda: call(name, load(name), **self.options.args))
            packages = {each.__module__.partition(".")[0] for each in type(made).__mro__}
            self._is_albumentations = "albumentations" in packages
            v2 = sys.modules.get("torchvision.transforms.v2")
            if not (self._is_albumentations or (v2 and isinstance(made, v2.Transform))):
                raise InvalidInput(
                    f"{name} gives a {type(made).__name__}; name a transform of albumentations "
                    "or of torchvision.transforms.v2, or wrap it in a function"
                )
            self._made = self._composed(made) if self._is_albumentations else made
        return self._made

    def warm_up(self) -> None:
        self.users_objects()

    def change(self, sample: Sample, drawn: None) -> Sample:
        canvas = sample["image"]
        fields, size = sample.get("fields", {}), canvas.size
        given, all_kinds = {"image": canvas.planes()}, {"image": self.kind, **self._handed}
        # Only where it is needed, since torchvision's RandAugment and its like refuse any mask.
        objection = self._objection_to_moves(sample, size)
        if objection or (self._followers.has_corner and _takes_masks(self.users_objects())):
            probe = np.resize(np.arange(_SHOWS_MOVES, dtype=np.uint8), size)
            given[_PROBE], all_kinds[_PROBE] = probe.copy(), kinds.Mask()
        for key, kind in self._handed.items():
            value = fields[key]
            given[key] = Canvas(value, kind).planes() if isinstance(kind, kinds.Picture) else value
        self.users_objects()
        run = self._by_albumentations if self._is_albumentations else self._by_torchvision
        results = run(given, all_kinds)
        if (moved := results.pop(_PROBE, None)) is not None and not np.array_equal(moved, probe):
            if objection:
                raise objection
            for down, across in ((1, -1), (-1, 1), (-1, -1)):
                if np.array_equal(moved, probe[::down, ::across]):
                    sample = with_corner_flipped(sample, size, (down < 0, across < 0))
                    break
        for key in (key for key in results if isinstance(all_kinds[key], kinds.Picture)):
            planes = Canvas(results[key], kinds.Picture()).planes()  # which refuses floats
            canvas.replace(np.array(planes, order="C"))
            results[key] = canvas.finished()
        sample = sample | {"image": results.pop("image")}
        return sample | {"fields": fields | results} if results else sample

    def _objection_to_moves(self, sample: Sample, size: tuple[int, int]) -> InvalidInput | None:
        if self._staying:
            return InvalidInput(
                f"{self.options.factory} moves the picture, and {', '.join(self._staying)} "
                "could not follow; use the recipe's own options to turn, shift and flip"
            )
        try:
            self._followers.refuse_unknown(sample, size)
        except InvalidInput as error:
            return error
        return None

    def _by_torchvision(self, given: Sample, all_kinds: Any) -> Sample:
        import torch
        from torchvision import tv_tensors

        size = given["image"].shape[1:]

        def wrapped(value: Array, kind: kinds.Kind) -> Any:
            tensor = torch.from_numpy(np.array(value, order="C"))
            if isinstance(kind, kinds.Boxes):
                return tv_tensors.BoundingBoxes(tensor, format="XYXY", canvas_size=size)
            return (tv_tensors.Mask if isinstance(kind, kinds.Mask) else tv_tensors.Image)(tensor)

        results = self.users_objects()({key: wrapped(given[key], all_kinds[key]) for key in given})
        return {key: np.asarray(value) for key, value in results.items()}

    def _composed(self, made: Any) -> Any:
        """Under a Compose that knows the fields."""
        import albumentations

        kind_names = {kinds.Picture: "image", kinds.Boxes: "bboxes"}
        targets = {key: kind_names.get(type(kind), "mask") for key, kind in self._handed.items()}
        is_composed = type(made) is albumentations.Compose
        steps, chance = (made.transforms, made.p) if is_composed else ([made], 1)
        boxes = albumentations.BboxParams("pascal_voc") if "bboxes" in targets.values() else None
        targets[_PROBE] = "mask"
        return albumentations.Compose(steps, boxes, additional_targets=targets, p=chance)

    def _by_albumentations(self, given: Sample, all_kinds: Any) -> Sample:
        """It drops the boxes that have no area, so each carries its place."""
        inputs = dict(given)
        for key, kind in all_kinds.items():
            if isinstance(kind, kinds.Picture):
                inputs[key] = cv2.merge(list(given[key]))
            elif isinstance(kind, kinds.Boxes):
                boxes = np.c_[given[key], np.arange(len(given[key]))].astype(np.float32)
                inputs |= {key: boxes[(boxes[:, 2:4] > boxes[:, :2]).all(axis=1)]}
                inputs.setdefault("bboxes", np.zeros((0, 5), np.float32))
        outputs, results = self.users_objects()(**inputs), {}
        for key, kind in all_kinds.items():
            results[key] = value = np.asarray(outputs[key])
            if isinstance(kind, kinds.Picture) and isinstance(outputs[key], np.ndarray):
                results[key] = np.atleast_3d(value).transpose(2, 0, 1)
            elif isinstance(kind, kinds.Boxes):
                results[key], value = np.zeros_like(given[key]), value.reshape(-1, 5)
                results[key][value[:, 4].astype(int)] = value[:, :4]
        return results
