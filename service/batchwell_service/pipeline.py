"""A source and a recipe, opened, with the fingerprints that name them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchwell import __version__
from batchwell._errors import InvalidInput
from batchwell_service.config import PipelineSpec
from batchwell_service.hashing import fingerprint
from batchwell_service.index import Index
from batchwell_service.index_cache import current_index
from batchwell_service.recipes import RECIPES, Recipe, RecipeOptions
from batchwell_service.registry import find_type
from batchwell_service.sources import SOURCES, Source

OUTPUT_VERSION = 1  # raise it when shared code, such as the decoder, changes a batch's bytes


class Blueprint:
    """A pipeline whose types and options have been checked, and whose data have not."""

    def __init__(self, spec: PipelineSpec) -> None:
        self.spec = spec
        self.source_type, self.source_options, self.source_code = self._part("source")
        self.recipe_type, self.recipe_options, self.recipe_code = self._part("recipe")

    def _part(self, kind: str) -> tuple[Any, Any, str]:
        values = dict(getattr(self.spec.entry, kind))
        built_in, base = (SOURCES, Source) if kind == "source" else (RECIPES, Recipe)
        folder, where = self.spec.file.parent, f"{self.spec.where}.{kind}"
        found, code = find_type(values.pop("type", None), built_in, base, folder, where)
        return found, found.options_type.parse(values, where, folder), code

    def open(self, cache_dir: Path) -> "Pipeline":
        try:
            index = current_index(
                self.source_type, self.source_options, self.source_code, cache_dir
            )
            return Pipeline(self, [index])
        except (InvalidInput, OSError) as error:
            raise InvalidInput(f"pipeline {self.spec.name!r}: {error}") from error


class Variant:
    """A pipeline's recipe under one set of overrides."""

    def __init__(self, pipeline: "Pipeline", options: RecipeOptions) -> None:
        blueprint = pipeline.blueprint
        self.source = pipeline.source
        self.recipe: Recipe = blueprint.recipe_type(options, pipeline.source)
        self.selection = self.recipe.selection
        if not len(self.selection.items):
            raise InvalidInput("the recipe selects no rows; check the source's paths and filters")
        self.options, defaults = options.portable(), blueprint.recipe_options.portable()
        # Spelt one way, so that jobs that mean the same share their tasks.
        changed = {key: value for key, value in self.options.items() if value != defaults[key]}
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
            self.source.index.content,
            [blueprint.spec.entry.source["type"], blueprint.spec.entry.recipe["type"]],
            [blueprint.source_options.portable(), self.options],
            [blueprint.source_code, blueprint.recipe_code],
            [OUTPUT_VERSION, self.recipe.output_version],
        )

    def __len__(self) -> int:
        return len(self.selection.items)

    def row_name(self, row: int) -> str:
        return self.source.name(int(self.selection.items[row]))


class Pipeline:
    def __init__(self, blueprint: Blueprint, indexes: list[Index]) -> None:
        """`indexes` begins with the source's. Worker processes inherit them, and never scan."""
        self.indexes = indexes
        self.blueprint, self.spec, self.name = blueprint, blueprint.spec, blueprint.spec.name
        self.source: Source = blueprint.source_type(blueprint.source_options, indexes[0])
        self.default = Variant(self, blueprint.recipe_options)
        # Workers of another release, or with other data or options, read another queue.
        self.queue = fingerprint(self.default.output_fingerprint, __version__)
        self._variant = functools.lru_cache(16)(self._make_variant)

    def variant(self, overrides: Mapping[str, Any]) -> Variant:
        return self._variant(json.dumps(overrides, sort_keys=True)) if overrides else self.default

    def _make_variant(self, overrides: str) -> Variant:
        where = f"options for {self.name!r}"
        return Variant(self, self.blueprint.recipe_options.overridden(json.loads(overrides), where))

    def notices(self) -> list[str]:
        return [*self.source.notices(), *self.default.recipe.notices()]

    def meta(self, variant: Variant) -> dict[str, Any]:
        return {
            "pipeline": self.name,
            "source": self.spec.entry.source["type"],
            "recipe": self.spec.entry.recipe["type"],
            "options": variant.options,
            "left_out": variant.selection.left_out,
            **variant.recipe.meta(),
        }
