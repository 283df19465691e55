"""Runs a pipeline's lists of transforms on a sample."""

import functools
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import draws, kinds
from batchwell_service.transforms.base import BatchTransform, Sample, Setting, Transform
from batchwell_service.transforms.canvas import Canvas
from batchwell_service.transforms.function import private_copy
from batchwell_service.transforms.steps import Step, Steps

Rng = np.random.Generator
Run = Callable[[Any, Rng], Any]
# Calls the user's code behind a step, which may draw from the generator.
Guard = Callable[[Step, Callable[[], Any], Rng], Any]


class Chain:
    def __init__(
        self, lists: Sequence[Steps], setting: Setting, augment: bool, guard: Guard
    ) -> None:
        """`lists` has the pipeline's own list, and then one for each entry of `views`."""
        self._augment, self._guard = augment, guard
        self.transforms: dict[str, Transform] = {}  # by place
        self._kinds, self._runs = setting.field_kinds, list[Run]()
        self._on_batch: Transform | None = None
        views = self._kinds.get("views")
        self._views = views if isinstance(views, kinds.Views) else None
        if self._views and any(lists[1:]):
            own = [
                self._in_turn(steps, self._of_view(setting, at))
                for at, steps in enumerate(lists[1:])
            ]
            self._runs.append(functools.partial(self._on_views, own))
        for step in self._active(lists[0]):
            if issubclass(step.type, BatchTransform):
                self._on_batch = self._built(step, setting)
            elif self._views and step.needs_picture:
                settings = (self._of_view(setting, at) for at in range(len(self._views.entries)))
                own = [self._run_of(step, each) for each in settings]
                self._runs.append(functools.partial(self._on_views, own))
            else:
                self._runs.append(self._run_of(step, setting))
        self._paints = any(each.takes_canvas for each in self.transforms.values())

    def __call__(self, sample: Any, rng: Rng, is_own: bool) -> Any:
        """A picture that `is_own` and writeable is changed in place."""
        if self._paints and self._views:
            pairs = zip(sample["views"], self._views.pictures(), strict=True)
            sample = sample | {"views": [Canvas(*pair, is_own) for pair in pairs]}
        elif self._paints and isinstance(kind := self._kinds.get("image"), kinds.Picture):
            sample = sample | {"image": Canvas(sample["image"], kind, is_own)}
        for run in self._runs:
            sample = run(sample, rng)
        return self._with_arrays(sample)

    def on_batch(self, samples: Sequence[Any], valid: Array, rng: Callable[[], Rng]) -> Any:
        if not (transform := self._on_batch):
            return samples
        return transform.apply(
            list(zip(samples, valid.tolist(), strict=True)), transform.draw(rng())
        )

    def _active(self, steps: Steps) -> list[Step]:
        return [step for step in steps if self._augment or step.options.when != "augment"]

    def _of_view(self, setting: Setting, entry: int) -> Setting:
        picture = self._views.entries[entry] if self._views else kinds.Kind()
        return setting._replace(field_kinds={"fields": self._kinds["fields"], "image": picture})

    def _built(self, step: Step, setting: Setting) -> Transform:
        inner = [self._in_turn((each,), setting) for each in step.inner]
        try:
            transform = step.type(step.options, setting._replace(inner=inner))
        except InvalidInput as error:
            raise InvalidInput(f"{step.place} ({step.name}): {error}") from None
        place = step.place
        while place in self.transforms:  # once for each entry of `views`
            place += "'"
        self.transforms[place] = transform
        return transform

    def _in_turn(self, steps: Steps, setting: Setting) -> Run:
        runs = [self._run_of(step, setting) for step in self._active(steps)]
        return lambda sample, rng: functools.reduce(lambda it, run: run(it, rng), runs, sample)

    def _run_of(self, step: Step, setting: Setting) -> Run:
        transform, chance = self._built(step, setting), step.options.p

        def run(sample: Any, rng: Rng) -> Any:
            if chance < 1 and not draws.chance(rng, chance):
                return sample
            if not transform.takes_canvas:
                sample = self._with_arrays(sample)
                sample = private_copy(sample) if step.code_names else sample
            return transform.apply(sample, transform.draw(rng))

        if not step.code_names:
            return run
        return lambda sample, rng: self._guard(step, functools.partial(run, sample, rng), rng)

    def _on_views(self, runs: Sequence[Run], sample: Sample, rng: Rng) -> Sample:
        """`runs` has one for each entry. Every view gets draws of its own."""
        views, entries = [], self._views.entry_numbers() if self._views else ()
        fields = MappingProxyType(sample["fields"])
        for view, entry in zip(sample["views"], entries, strict=True):
            result = runs[entry]({"image": view, "fields": fields}, rng)
            if len(result) != 2 or result.get("fields") is not fields:
                raise InvalidInput("a view's transforms may change only its 'image'")
            views.append(result["image"])
        return sample | {"views": views}

    def _with_arrays(self, sample: Any) -> Any:
        def array(picture: Any) -> Any:
            return picture.finished() if isinstance(picture, Canvas) else picture

        if not (self._paints and isinstance(sample, dict)):
            return sample
        if isinstance(sample.get("image"), Canvas):
            return sample | {"image": array(sample["image"])}
        has_views = self._views and "views" in sample
        return sample | {"views": list(map(array, sample["views"]))} if has_views else sample
