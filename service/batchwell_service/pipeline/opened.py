"""A pipeline whose data have been opened, with the fingerprints that name it."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from batchwell import __version__
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import kinds
from batchwell_service.data.index import Index
from batchwell_service.data.reader import Reader
from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.pipeline.maker import Maker, sized_freely
from batchwell_service.pipeline.trial import run_trial
from batchwell_service.recipes import SAMPLES, Recipe, RecipeOptions
from batchwell_service.sources import Source
from batchwell_service.transforms.steps import Steps, every, overridden

OUTPUT_VERSION = 4  # raise it when shared code, such as the decoder, changes a batch's bytes
_ONLY_FOR_WORKERS = ("is_sparse", "on_request", "sizing", "odd_rows")


class Variant:
    """A pipeline's recipe under one set of overrides."""

    def __init__(
        self, pipeline: "Pipeline", options: RecipeOptions, step_lists: Sequence[Steps]
    ) -> None:
        blueprint = pipeline.blueprint
        self.source = pipeline.source
        self.recipe: Recipe = blueprint.recipe_type(options, self.source, *pipeline.indexes[1:])
        self.kinds: dict[str, kinds.Kind] = {}  # of a batch
        for key, kind in self.recipe.field_kinds.items():
            self.kinds |= kind.kinds if isinstance(kind, kinds.Fields) else {key: kind}
        self.recipe.list_fields = self._list_fields(pipeline)
        self.maker = Maker(blueprint, self.source, self.recipe, step_lists, options.augment)
        self.selection = self.recipe.selection
        if not len(self.selection.items):
            raise InvalidInput("the recipe selects no rows; check the source's paths and filters")
        self.options = options.portable()
        self.transforms, *of_views = ([step.described() for step in it] for it in step_lists)
        for number, described in enumerate(of_views):
            self.options["views"][number]["transforms"] = described
        # Spelt one way, so that jobs that mean the same share their tasks.
        changed = options.differences(blueprint.recipe_options)
        pairs = zip(every(*step_lists), every(*blueprint.step_lists), strict=True)
        steps = {ours.place: ours.options.differences(theirs.options) for ours, theirs in pairs}
        if steps := {place: values for place, values in steps.items() if values}:
            changed["transforms"] = steps
        self.overrides = json.dumps(changed, sort_keys=True)

        items, groups = self.selection.items, self.selection.groups
        self.plan_fingerprint = fingerprint(
            self.source.index.identity,
            np.asarray(items, np.int64),
            None if groups is None else np.asarray(groups, np.int64),
            self.selection.signature,
        )
        self.output_fingerprint = fingerprint(
            self.plan_fingerprint,
            [index.content for index in pipeline.indexes],
            [blueprint.source_name, blueprint.recipe_name],
            [blueprint.source_options.portable(), self.options],
            [blueprint.source_code, blueprint.recipe_code, blueprint.user_parts],
            [blueprint.loaded_code, blueprint.spec.findings and blueprint.spec.findings.lists],
            self.transforms,
            [each.signature for each in self.maker.chain.transforms.values()],
            [OUTPUT_VERSION, blueprint.recipe_type.output_version],
        )

    def _list_fields(self, pipeline: "Pipeline") -> frozenset[str]:
        """The fields that are a list in every batch."""
        blueprint, findings = pipeline.blueprint, pipeline.spec.findings
        lists = set(findings.lists if findings else ())
        tried = sized_freely(getattr(pipeline, "default", self).recipe)
        for key, kind in sized_freely(self.recipe).items():
            if not (findings and kind.sizing == tried[key].sizing):  # no trial saw these sizes
                lists = lists - {key} if kind.odd_rows is None else lists | {key}
        counted = kinds.Boxes | kinds.Keypoints
        lists.update(k for k, v in self.kinds.items() if isinstance(v, counted) and not v.shape)
        lists.update(name for step in every(*blueprint.step_lists) for name in step.options.ragged)
        return frozenset(lists).union(blueprint.source_type.list_fields(blueprint.source_options))

    def __len__(self) -> int:
        return len(self.selection.items)

    def row_name(self, row: int) -> str:
        return self.source.name(int(self.selection.items[row]))


class Pipeline:
    @classmethod
    def open(cls, blueprint: Blueprint, cache_dir: Path) -> Self:
        """Scans what has changed, and tries the user's code."""
        try:
            scans_in_trial = blueprint.source_type.scans_in_trial
            indexes = [] if scans_in_trial else blueprint.current_indexes(cache_dir)
            if scans_in_trial or blueprint.has_user_steps or blueprint.recipe_name == SAMPLES:
                indexes, findings = run_trial(blueprint.spec, indexes, cache_dir)
                blueprint.spec = blueprint.spec.model_copy(update={"findings": findings})
            return cls(blueprint, indexes, cache_dir)
        except (InvalidInput, OSError) as error:
            raise InvalidInput(f"pipeline {blueprint.spec.name!r}: {error}") from error

    def __init__(
        self,
        blueprint: Blueprint,
        indexes: list[Index],
        cache_dir: Path | None = None,
        reader: Reader | None = None,
    ) -> None:
        """`indexes` begins with the source's. Worker processes inherit them, and never scan."""
        self.indexes, self.cache_dir = indexes, cache_dir
        self.blueprint, self.spec, self.name = blueprint, blueprint.spec, blueprint.spec.name
        self.source: Source = blueprint.source_type(blueprint.source_options, indexes[0])
        self.source.item_reader = self.reader = reader or Reader()
        if needs := blueprint.recipe_type.source_needs:
            needs.check(self.source, blueprint.recipe_name)
        self.can_cache = bool(self.source.is_cacheable and needs and "image" in needs.field_kinds)
        self.checksums = self.source.checksums(
            fingerprint(blueprint.source_code, blueprint.loaded_code)
        )
        self.default = Variant(self, blueprint.recipe_options, blueprint.step_lists)
        # Workers of another release, or with other data or options, read another queue. The name
        # counts too, since not every byte of a large set does.
        self.queue = fingerprint(self.default.output_fingerprint, __version__, self.name)
        self._variant = functools.lru_cache(16)(self._make_variant)

    def variant(self, overrides: Mapping[str, Any]) -> Variant:
        return self._variant(json.dumps(overrides, sort_keys=True)) if overrides else self.default

    def _make_variant(self, overrides: str) -> Variant:
        where, blueprint, values = (
            f"options for {self.name!r}",
            self.blueprint,
            json.loads(overrides),
        )
        step_lists = overridden(blueprint.step_lists, values.pop("transforms", {}), where)
        return Variant(self, blueprint.recipe_options.overridden(values, where), step_lists)

    def notices(self) -> list[str]:
        notices = [*self.source.notices(), *self.default.recipe.notices()]
        if self.spec.entry.cache and not self.can_cache:
            notices.append("cache has no effect: it holds only what built-in parts decode")
        return notices

    def meta(self, variant: Variant) -> dict[str, Any]:
        shapes: Any = {key: list(kind.shape) for key, kind in variant.kinds.items() if kind.shape}
        if isinstance(views := variant.kinds.get("views"), kinds.Views):
            shapes["views"] = [list(each.shape or ()) for each in views.pictures()]
        described = {
            key: {name: value for name, value in kind.items() if name not in _ONLY_FOR_WORKERS}
            for key, kind in json.loads(msgspec.json.encode(variant.kinds)).items()
        }
        return {
            "pipeline": self.name,
            "source": self.blueprint.source_name,
            "recipe": self.blueprint.recipe_name,
            "options": variant.options,
            **({"transforms": variant.transforms} if variant.transforms else {}),
            "left_out": variant.selection.left_out,
            **({"shapes": shapes} if shapes else {}),
            **({"kinds": described} if described else {}),
            **variant.recipe.meta(),
        }
