"""A pipeline whose types and options have been checked, and whose data have not."""

import copy
import functools
import os
import sys
from os.path import abspath
from pathlib import Path, PurePosixPath
from typing import Any, Self

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import FORMAT, Index
from batchwell_service.data.index_cache import current_index
from batchwell_service.data.reader import Reader
from batchwell_service.pipeline.arguments import Arguments
from batchwell_service.pipeline.config import PipelineSpec, own_arguments
from batchwell_service.pipeline.sharing import Sharing, Slot
from batchwell_service.pipeline.sourcing import Sourcing, parse_part
from batchwell_service.recipes import RECIPES, SAMPLES, Recipe
from batchwell_service.recipes.indexed import IndexedRecipe
from batchwell_service.transforms.steps import every, parse_steps
from batchwell_service.usercode.fingerprints import Digests, code_fingerprint, files_fingerprint
from batchwell_service.usercode.importing import find_callable, load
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
        folder = spec.file.parent
        self.source = source = Sourcing.parse(entry.source, f"{spec.where}.source", folder)
        has_samples = all(hasattr(each.type_for("samples"), "__getitem__") for each in source)
        self.recipe_name, self.recipe_type, self.recipe_options = parse_part(
            entry.recipe,
            RECIPES,
            Recipe,
            f"{spec.where}.recipe",
            folder,
            SAMPLES if has_samples else None,
        )
        needs = self.recipe_type.source_needs
        if self.recipe_name == SAMPLES:
            if not has_samples:
                raise InvalidInput(
                    f"{spec.where}: this source has no samples of its own; name another recipe"
                )
            source.choose_classes("samples")
        elif entry.needs_sizes or (needs and "size" in needs.columns):
            source.choose_classes("sizes")
        if needs and "boxes" in needs.field_kinds:
            source.choose_classes("objects")
        self.scans_in_trial = any(each.type.scans_in_trial for each in source)

        source_names = source.code_names()
        for name in source_names:
            find_callable(name, folder, source.where)
        self.arguments = Arguments(source, type(self.recipe_options))
        self.source = source = source.with_arguments(spec.arguments)
        lists = self.recipe_type.transform_lists(self.recipe_options).items()
        lists = [("transforms", entry.transforms), *((f"recipe.{key}", it) for key, it in lists)]
        # The pipeline's own transforms, and then those of each view.
        self.step_lists = [parse_steps(it, key, spec.where, folder) for key, it in lists]
        step_names = [name for step in every(*self.step_lists) for name in step.code_names]
        names = [*source_names, *step_names, *(each.name for each in source), self.recipe_name]
        self.has_user_code = any(":" in each for each in names)
        self.has_user_steps = bool(step_names)
        is_users = (name for name in names if ":" in name and not packages_of([name]) <= LIBRARIES)
        named = {name: load(name) for name in is_users}
        self.packages = packages_of(named)
        self._settle(settings_of(named, self.packages, with_unused=spec.import_path is not None))
        self._code_files: Digests = {}
        self._listed_files = files_fingerprint(
            entry.depends_on, folder, spec.where, self._code_files
        )
        for each in source:
            each.code = self._code(*(part.name for part in each), *each.code_names())
        self.recipe_code = self._code(self.recipe_name)
        # Only some of a dataset's samples are compared, so its names count as well.
        self.user_parts: list[Any] = [
            spec.name if source_names else "",
            self._code(*step_names),
            self._listed_files,
        ]
        for each in source:
            if each.code_names() and isinstance(paths := each.entry.get("paths"), dict) and paths:
                self.user_parts.append({key: _last_component(path) for key, path in paths.items()})

    @classmethod
    def afresh(cls, spec_json: str) -> Self:
        """In a child process, whose modules must see the command line that its parent's saw."""
        spec = PipelineSpec.model_validate_json(spec_json)
        sys.argv[:] = [os.fsdecode(word.encode("latin-1")) for word in spec.argv]
        return cls(spec)

    def under(self, spec: PipelineSpec) -> Self:
        """The same code for a spec that has other `arguments`."""
        other = copy.copy(self)
        other.spec, other.source = spec, self.source.with_arguments(spec.arguments)
        return other

    def index_layout(self) -> str:
        """Differs where another release, or other code, would not understand its indexes."""
        parts = [*(each.type for each in self.source), self.recipe_type]
        return fingerprint(FORMAT, [(it.__name__, getattr(it, "index_version", 0)) for it in parts])

    def _settle(self, settings: dict[str, str]) -> None:
        """The first process notes what its user code sees. Its children must see the same."""
        if self.spec.import_path is not None:
            refuse_other_settings(self.spec.settings, settings)
            return
        seen = {
            "import_path": list(map(abspath, sys.path)),
            "argv": own_arguments(),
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

    def _code(self, *names: Any) -> str:
        """A fingerprint of the code behind those names that are the user's; empty if none is."""
        if not (own := [name for name in names if ":" in name]):
            return ""
        code = code_fingerprint(own, self.spec.import_path or [], self._code_files)
        return fingerprint(code, self._listed_files)

    def further_settings(self, is_portable: bool = False) -> dict[str, list[Any]]:
        """All that names the recipe's index and the choice's, if they have one."""
        key, further = self.source.settings(is_portable), {}
        if issubclass(recipe := self.recipe_type, IndexedRecipe):
            options = self.recipe_options
            own = options.portable() if is_portable else recipe.index_settings(options)
            further["recipe"] = [*key, recipe.__name__, recipe.index_version, self.recipe_code, own]
        if settings := self.spec.entry.index_settings():
            further["choice"] = [*key, settings]
        return further

    def sharing(self, cache_dir: Path) -> Sharing:
        """Opens the index store that its spec names."""
        slots, portable = [], self.further_settings(is_portable=True)
        for place, each in enumerate(self.source):
            key = fingerprint(FORMAT, place, each.settings(is_portable=True))
            is_users = ":" in each.name or each.type.scans_in_trial
            slots.append(Slot(None if is_users else key, each.settings(), each))
        for part, settings in self.further_settings().items():
            key = fingerprint(FORMAT, portable[part])
            is_users = part == "recipe" and ":" in self.recipe_name
            slots.append(Slot(None if is_users else key, settings, None))
        return Sharing(self.spec, slots, cache_dir)

    def current_indexes(self, cache_dir: Path, **for_trial: Any) -> list[Index]:
        """Those of the sources, and then the recipe's and the choice's, if they have one."""
        taken = None
        if self.spec.store:
            with self.sharing(cache_dir) as sharing:
                taken = sharing.take()
        indexes = self.source.current_indexes(cache_dir, taken, **for_trial)
        opened = functools.cache(functools.partial(self.source.open, indexes, Reader()))
        further, recipe = self.further_settings(), self.recipe_type
        if "recipe" in further:
            if recipe.source_needs:
                recipe.source_needs.check(opened(), self.recipe_name)
            scanner = functools.partial(recipe.scan, self.recipe_options, opened())
            indexes.append(current_index(further["recipe"], scanner, cache_dir))
        if "choice" in further:
            from batchwell_service.pipeline.choosing import scan_choice

            scanner = functools.partial(scan_choice, self.spec.entry, opened())
            indexes.append(current_index(further["choice"], scanner, cache_dir))
        return indexes
