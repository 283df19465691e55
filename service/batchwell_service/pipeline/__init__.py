"""A source and a recipe, opened, with the fingerprints that name them."""

import functools
import json
import os
import sys
from collections.abc import Mapping
from os.path import abspath
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np

from batchwell import __version__
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import Index
from batchwell_service.data.index_cache import current_index
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.pipeline.maker import UserCodeRecipe
from batchwell_service.pipeline.trial import run_trial
from batchwell_service.recipes import RECIPES, SAMPLES, Recipe, RecipeOptions
from batchwell_service.recipes.indexed import IndexedRecipe
from batchwell_service.sources import SOURCES, Source
from batchwell_service.sources.base import scan_with_checksum
from batchwell_service.transforms.function import bind_transform
from batchwell_service.usercode.fingerprints import Digests, code_fingerprint, files_fingerprint
from batchwell_service.usercode.importing import find_callable, find_class, load
from batchwell_service.usercode.settings import packages_of, refuse_other_settings, settings_of

OUTPUT_VERSION = 2  # raise it when shared code, such as the decoder, changes a batch's bytes


def _last_component(path: object) -> str:
    """As it was typed, so that "." stays the same when its folder moves."""
    return PurePosixPath(str(path).replace("\\", "/")).name


class Blueprint:
    """A pipeline whose types and options have been checked, and whose data have not."""

    def __init__(self, spec: PipelineSpec) -> None:
        self.spec, entry = spec, spec.entry
        self.source_name = entry.source.get("type")
        self.source_type, self.source_options = self._part("source", self.source_name)
        has_samples = hasattr(self.source_type, "__getitem__")
        self.recipe_name = entry.recipe.get("type", SAMPLES if has_samples else None)
        self.recipe_type, self.recipe_options = self._part("recipe", self.recipe_name)
        if self.recipe_type.needs_image_sizes:
            self.source_type = self.source_type.with_image_sizes()

        folder, source_names = spec.file.parent, self.source_type.code_names(self.source_options)
        named = {name: find_callable(name, folder, f"{spec.where}.source") for name in source_names}
        self.transforms = [
            bind_transform(each, folder, f"{spec.where}.transforms") for each in entry.transforms
        ]
        named |= {each.entry.function: each.function for each in self.transforms}
        types = (str(self.source_name), str(self.recipe_name))
        named |= {name: load(name) for name in types if ":" in name}
        self._packages = packages_of(named)
        self._settle(settings_of(named, self._packages))
        self._code_files: Digests = {}
        self._listed_files = files_fingerprint(
            entry.depends_on, folder, spec.where, self._code_files
        )
        self.source_code = self._code(self.source_name, *source_names)
        self.recipe_code = self._code(self.recipe_name)
        # Only some of a dataset's samples are compared, so its names count as well.
        self.user_parts: list[Any] = [
            spec.name if source_names else "",
            self._code(*(each.function for each in entry.transforms)),
            [each.model_dump(mode="json") for each in entry.transforms],
            self._listed_files,
        ]
        if source_names and isinstance(paths := entry.source.get("paths"), dict) and paths:
            self.user_parts.append({key: _last_component(path) for key, path in paths.items()})

    @classmethod
    def afresh(cls, spec_json: str) -> Self:
        """In a child process, whose modules must see the command line that its parent's saw."""
        spec = PipelineSpec.model_validate_json(spec_json)
        sys.argv[:] = [os.fsdecode(word.encode("latin-1")) for word in spec.argv]
        return cls(spec)

    def _settle(self, settings: dict[str, str]) -> None:
        """The first process notes what its user code sees. Its children must see the same."""
        if self.spec.import_path is not None:
            refuse_other_settings(self.spec.settings, settings)
            return
        seen = {
            "import_path": list(map(abspath, sys.path)),
            "argv": [os.fsencode(word).decode("latin-1") for word in sys.argv],
            "settings": settings,
        }
        self.spec = self.spec.model_copy(update=seen)

    @property
    def loaded_code(self) -> str:
        """A fingerprint of the user's modules that the trial loaded, such as through importlib."""
        modules = self.spec.findings.modules if self.spec.findings else {}
        return fingerprint({name: digest for name, (_, digest) in modules.items()})

    def code_files(self) -> Digests:
        found = self.spec.findings.modules.values() if self.spec.findings else ()
        return dict(found) | self._code_files

    def _part(self, kind: str, name: object) -> tuple[Any, Any]:
        values = {k: v for k, v in getattr(self.spec.entry, kind).items() if k != "type"}
        built_in, base = (SOURCES, Source) if kind == "source" else (RECIPES, Recipe)
        folder, where = self.spec.file.parent, f"{self.spec.where}.{kind}"
        found = find_class(name, built_in, base, folder, where)
        return found, found.options_type.parse(values, where, folder)

    def _code(self, *names: Any) -> str:
        """A fingerprint of the code behind those names that are the user's; empty if none is."""
        if not (own := [name for name in names if ":" in name]):
            return ""
        code = code_fingerprint(own, self.spec.import_path or [], self._code_files)
        return fingerprint(code, self._listed_files)

    def open(self, cache_dir: Path) -> "Pipeline":
        try:
            scans_in_trial = self.source_type.scans_in_trial
            indexes = [] if scans_in_trial else self.current_indexes(cache_dir)
            if scans_in_trial or self.transforms or self.recipe_name == SAMPLES:
                indexes = self._after_trial(indexes, cache_dir)
            return Pipeline(self, indexes, cache_dir)
        except (InvalidInput, OSError) as error:
            raise InvalidInput(f"pipeline {self.spec.name!r}: {error}") from error

    def _after_trial(self, indexes: list[Index], cache_dir: Path) -> list[Index]:
        indexes, findings = run_trial(self.spec, indexes, cache_dir)
        self.spec = self.spec.model_copy(update={"findings": findings})
        return indexes

    def current_indexes(self, cache_dir: Path, **for_scan: Any) -> list[Index]:
        source, options = self.source_type, self.source_options
        key = [source.__name__, source.index_version, self.source_code]
        key.append(options.model_dump(mode="json"))
        scanner = functools.partial(scan_with_checksum, source, options, **for_scan)
        index = current_index(key, scanner, cache_dir)
        if not issubclass(recipe := self.recipe_type, IndexedRecipe):
            return [index]
        key += [recipe.__name__, recipe.index_version, self.recipe_code]
        key.append(recipe.index_settings(self.recipe_options))
        scanner = functools.partial(recipe.scan, self.recipe_options, source(options, index))
        return [index, current_index(key, scanner, cache_dir)]

    def make_recipe(self, options: RecipeOptions, source: Source, indexes: list[Index]) -> Recipe:
        recipe: Recipe = self.recipe_type(options, source, *indexes[1:])
        uneven = frozenset(self.spec.findings.lists) if self.spec.findings else None
        declared = [name for each in self.spec.entry.transforms for name in each.ragged]
        declared += self.source_options.ragged if self.source_type.scans_in_trial else ()
        recipe.lists = recipe.choose_lists(uneven, self.recipe_options).union(declared)
        if not (self.source_code or self.recipe_code or self.transforms):
            return recipe
        return UserCodeRecipe(
            recipe, source, self.transforms, options.augment, bool(self.recipe_code), self._packages
        )


class Variant:
    """A pipeline's recipe under one set of overrides."""

    def __init__(self, pipeline: "Pipeline", options: RecipeOptions) -> None:
        blueprint = pipeline.blueprint
        self.source = pipeline.source
        self.recipe = blueprint.make_recipe(options, pipeline.source, pipeline.indexes)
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
            [index.content for index in pipeline.indexes],
            [blueprint.source_name, blueprint.recipe_name],
            [blueprint.source_options.portable(), self.options],
            [blueprint.source_code, blueprint.recipe_code, blueprint.user_parts],
            [blueprint.loaded_code, blueprint.spec.findings and blueprint.spec.findings.lists],
            [OUTPUT_VERSION, blueprint.recipe_type.output_version],
        )

    def __len__(self) -> int:
        return len(self.selection.items)

    def row_name(self, row: int) -> str:
        return self.source.name(int(self.selection.items[row]))


class Pipeline:
    def __init__(
        self, blueprint: Blueprint, indexes: list[Index], cache_dir: Path | None = None
    ) -> None:
        """`indexes` begins with the source's. Worker processes inherit them, and never scan."""
        self.indexes, self.cache_dir = indexes, cache_dir
        self.blueprint, self.spec, self.name = blueprint, blueprint.spec, blueprint.spec.name
        self.source: Source = blueprint.source_type(blueprint.source_options, indexes[0])
        self.checksums = self.source.checksums(
            fingerprint(blueprint.source_code, blueprint.loaded_code)
        )
        self.default = Variant(self, blueprint.recipe_options)
        # Workers of another release, or with other data or options, read another queue. The name
        # counts too, since not every byte of a large set does.
        self.queue = fingerprint(self.default.output_fingerprint, __version__, self.name)
        self._variant = functools.lru_cache(16)(self._make_variant)

    def variant(self, overrides: Mapping[str, Any]) -> Variant:
        return self._variant(json.dumps(overrides, sort_keys=True)) if overrides else self.default

    def _make_variant(self, overrides: str) -> Variant:
        where = f"options for {self.name!r}"
        return Variant(self, self.blueprint.recipe_options.overridden(json.loads(overrides), where))

    def notices(self) -> list[str]:
        notices = [*self.source.notices(), *self.default.recipe.notices()]
        if self.spec.entry.cache and not self.default.recipe.can_cache:
            notices.append("cache has no effect: it holds only what built-in parts decode")
        return notices

    def warm_up(self) -> None:
        if not isinstance(self.default.recipe, UserCodeRecipe):  # which sees to its source itself
            self.source.warm_up()
        self.default.recipe.warm_up()

    def meta(self, variant: Variant) -> dict[str, Any]:
        return {
            "pipeline": self.name,
            "source": self.blueprint.source_name,
            "recipe": self.blueprint.recipe_name,
            "options": variant.options,
            "left_out": variant.selection.left_out,
            **variant.recipe.meta(),
        }
