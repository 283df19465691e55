"""A pipeline whose types and options have been checked, and whose data have not."""

import functools
import os
import sys
from collections.abc import Mapping
from os.path import abspath
from pathlib import Path, PurePosixPath
from typing import Any, Self

from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import Index
from batchwell_service.data.index_cache import current_index
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.recipes import RECIPES, SAMPLES, Recipe
from batchwell_service.recipes.indexed import IndexedRecipe
from batchwell_service.sources import SOURCES, Source
from batchwell_service.sources.base import scan_with_checksum
from batchwell_service.transforms.steps import every, parse_steps
from batchwell_service.usercode.fingerprints import Digests, code_fingerprint, files_fingerprint
from batchwell_service.usercode.importing import find_callable, find_class, load
from batchwell_service.usercode.settings import (
    LIBRARIES,
    packages_of,
    refuse_other_settings,
    settings_of,
)


def _last_component(path: object) -> str:
    """As it was typed, so that "." stays the same when its folder moves."""
    return PurePosixPath(str(path).replace("\\", "/")).name


class Blueprint:
    def __init__(self, spec: PipelineSpec) -> None:
        self.spec, entry = spec, spec.entry
        self.source_name, self.source_type, self.source_options = self._part(
            "source", entry.source, SOURCES, Source, None
        )
        default = SAMPLES if hasattr(self.source_type, "__getitem__") else None
        self.recipe_name, self.recipe_type, self.recipe_options = self._part(
            "recipe", entry.recipe, RECIPES, Recipe, default
        )
        if (needs := self.recipe_type.source_needs) and "size" in needs.columns:
            self.source_type = self.source_type.with_image_sizes()

        folder, source_names = spec.file.parent, self.source_type.code_names(self.source_options)
        for name in source_names:
            find_callable(name, folder, f"{spec.where}.source")
        lists = self.recipe_type.transform_lists(self.recipe_options).items()
        lists = [("transforms", entry.transforms), *((f"recipe.{key}", it) for key, it in lists)]
        # The pipeline's own transforms, and then those of each view.
        self.step_lists = [parse_steps(it, key, spec.where, folder) for key, it in lists]
        step_names = [name for step in every(*self.step_lists) for name in step.code_names]
        names = [*source_names, *step_names, self.source_name, self.recipe_name]
        self.has_user_code, self.has_user_steps = (
            any(":" in each for each in names),
            bool(step_names),
        )
        is_users = (name for name in names if ":" in name and not packages_of([name]) <= LIBRARIES)
        named = {name: load(name) for name in is_users}
        self.packages = packages_of(named)
        self._settle(settings_of(named, self.packages, with_unused=spec.import_path is not None))
        self._code_files: Digests = {}
        self._listed_files = files_fingerprint(
            entry.depends_on, folder, spec.where, self._code_files
        )
        self.source_code = self._code(self.source_name, *source_names)
        self.recipe_code = self._code(self.recipe_name)
        # Only some of a dataset's samples are compared, so its names count as well.
        self.user_parts: list[Any] = [
            spec.name if source_names else "",
            self._code(*step_names),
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

    def _part(
        self, key: str, entry: Mapping[str, Any], built_in: Any, base: type, default: str | None
    ) -> tuple[str, Any, Any]:
        """The name of a source or a recipe, its class and its options."""
        name, folder, where = entry.get("type", default), self.spec.file.parent, self.spec.where
        found = find_class(name, built_in, base, folder, f"{where}.{key}")
        values = {option: value for option, value in entry.items() if option != "type"}
        return str(name), found, found.options_type.parse(values, f"{where}.{key}", folder)

    def _code(self, *names: Any) -> str:
        """A fingerprint of the code behind those names that are the user's; empty if none is."""
        if not (own := [name for name in names if ":" in name]):
            return ""
        code = code_fingerprint(own, self.spec.import_path or [], self._code_files)
        return fingerprint(code, self._listed_files)

    def current_indexes(self, cache_dir: Path, **for_scan: Any) -> list[Index]:
        source, options = self.source_type, self.source_options
        key = [source.__name__, source.index_version, self.source_code]
        key.append(options.model_dump(mode="json"))
        scanner = functools.partial(scan_with_checksum, source, options, **for_scan)
        index = current_index(key, scanner, cache_dir)
        if not issubclass(recipe := self.recipe_type, IndexedRecipe):
            return [index]
        opened = source(options, index)
        if recipe.source_needs:
            recipe.source_needs.check(opened, self.recipe_name)
        key += [recipe.__name__, recipe.index_version, self.recipe_code]
        key.append(recipe.index_settings(self.recipe_options))
        scanner = functools.partial(recipe.scan, self.recipe_options, opened)
        return [index, current_index(key, scanner, cache_dir)]
