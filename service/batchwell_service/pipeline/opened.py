"""A pipeline whose data have been opened, with the fingerprints that name it."""

import concurrent.futures
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from batchwell import __version__
from batchwell.wire.errors import InvalidInput, Unavailable
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.lazy_arrays import as_int64
from batchwell_service.data import kinds
from batchwell_service.data.index import Index
from batchwell_service.data.reader import Reader
from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.pipeline.choice import Choice, ChoiceOptions
from batchwell_service.pipeline.maker import Maker, sized_freely
from batchwell_service.pipeline.siblings import Siblings
from batchwell_service.pipeline.trial import run_trial
from batchwell_service.recipes import SAMPLES, Recipe, RecipeOptions
from batchwell_service.sources import Source
from batchwell_service.transforms.steps import Steps, every, overridden
from batchwell_service.usercode.edits import refuse_edited

if TYPE_CHECKING:
    from batchwell_service.pipeline.census import Census

SPLIT = "$split"  # its key among a task's overrides, which no option can have
SIBLING = "$sibling"  # likewise, of the arguments that were set and of what they gave
_SECONDS_TO_OPEN = 0.5  # after which a request is told to ask again, and holds no thread
OUTPUT_VERSION = 4  # raise it when shared code, such as the decoder, changes a batch's bytes
_ONLY_FOR_WORKERS = ("is_sparse", "on_request", "sizing", "odd_rows", "is_fill_an_object")


class Variant:
    """A pipeline's recipe under one set of overrides, with the rows of one split or of all."""

    def __init__(
        self,
        pipeline: "Pipeline",
        options: RecipeOptions,
        step_lists: Sequence[Steps],
        split: str = "",
    ) -> None:
        blueprint = pipeline.blueprint
        self.source, self.split = pipeline.source, split
        self.recipe: Recipe = blueprint.recipe_type(options, self.source, *pipeline.recipe_indexes)
        self.kinds: dict[str, kinds.Kind] = {}  # of a batch
        for key, kind in self.recipe.field_kinds.items():
            self.kinds |= kind.kinds if isinstance(kind, kinds.Fields) else {key: kind}
        self.recipe.list_fields = self._list_fields(pipeline)
        self.selection = self.recipe.selection
        if not len(self.selection.items):
            raise InvalidInput("the recipe selects no rows; check the source's paths and filters")
        self.recipes_rows, left_out = pipeline.choice.rows(self.selection.items, split)
        if self.recipes_rows is not None:
            self.selection = self.selection.taking(self.recipes_rows).noting(left_out)
        self.recipe.restrict_to(self.selection.items)
        self.sampling = pipeline.choice.sampling(self.selection.items, options.augment, split)
        self.maker = Maker(
            blueprint, self.source, self.recipe, self.recipes_rows, step_lists, options.augment
        )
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
        if pipeline.spec.arguments:
            changed[SIBLING] = {"arguments": pipeline.spec.arguments, "content": pipeline.content}
        self.overrides = json.dumps(changed | ({SPLIT: split} if split else {}), sort_keys=True)

        items, groups = self.selection.items, self.selection.groups
        self.plan_fingerprint = fingerprint(
            self.source.index.identity,
            as_int64(items),
            None if groups is None else np.asarray(groups, np.int64),
            self.selection.signature,
            *([pipeline.choice.signature(self.sampling)] if self.sampling else []),
        )
        self.output_fingerprint = fingerprint(
            self.plan_fingerprint,
            [index.content for index in pipeline.indexes],
            [[each.name, each.options.portable()] for each in blueprint.source],
            [blueprint.recipe_name, self.options],
            [blueprint.source.code, blueprint.recipe_code, blueprint.user_parts],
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
        return frozenset(lists).union(self.source.set_facts().get("list_fields", ()))

    def __len__(self) -> int:
        return len(self.selection.items)

    def row_name(self, row: int) -> str:
        return self.source.name(int(self.selection.items[row]))

    def report(self, batch_size: int, world_size: int) -> list[str]:
        rows = np.arange(len(self)) if self.recipes_rows is None else self.recipes_rows
        return self.recipe.report(batch_size, world_size, rows)


class Pipeline:
    @classmethod
    def open(
        cls,
        blueprint: Blueprint,
        cache_dir: Path,
        has_workers: bool = True,
        origin: "Pipeline | None" = None,
        indexes: list[Index] | None = None,
    ) -> Self:
        """Scans what has changed, unless there are `indexes`, and tries the user's code."""
        try:
            has_users_samples = blueprint.recipe_name == SAMPLES and blueprint.has_user_code
            scans_in_trial = blueprint.scans_in_trial
            indexes = [] if scans_in_trial else indexes or blueprint.current_indexes(cache_dir)
            if scans_in_trial or blueprint.has_user_steps or has_users_samples:
                indexes, findings = run_trial(blueprint.spec, indexes, cache_dir)
                blueprint.spec = blueprint.spec.model_copy(update={"findings": findings})
            pipeline = cls(blueprint, indexes, cache_dir, origin=origin)
            if pipeline.source.set_facts().get("strays"):
                pipeline.census.refuse_strays(pipeline.default.selection.items)
            if has_workers:
                pipeline.source.prepare_reading()
            return pipeline
        except (InvalidInput, OSError) as error:
            raise InvalidInput(f"pipeline {blueprint.spec.name!r}: {error}") from error

    def __init__(
        self,
        blueprint: Blueprint,
        indexes: list[Index],
        cache_dir: Path | None = None,
        reader: Reader | None = None,
        origin: "Pipeline | None" = None,
    ) -> None:
        """`indexes` are the blueprint's. Worker processes inherit them, and never scan.

        With an `origin` it is a sibling: that pipeline under arguments that a trainer has set.
        """
        self.origin, self.siblings = origin or self, Siblings(self._open_sibling)
        self.indexes, self.cache_dir = indexes, cache_dir
        self.blueprint, self.spec, self.name = blueprint, blueprint.spec, blueprint.spec.name
        self.reader = reader or Reader()
        self.source: Source = blueprint.source.open(indexes, self.reader)
        self.recipe_indexes, entry = indexes[len(list(blueprint.source)) :], self.spec.entry
        self.choice = Choice(
            entry, self.source, self.recipe_indexes.pop() if entry.index_settings() else None
        )
        if needs := blueprint.recipe_type.source_needs:
            needs.check(self.source, blueprint.recipe_name)
        self.can_cache = bool(self.source.is_cacheable and needs and "image" in needs.field_kinds)
        self.checksums = self.source.data_checksums(
            fingerprint(blueprint.source.code, blueprint.loaded_code)
        )
        self.default = Variant(self, blueprint.recipe_options, blueprint.step_lists)
        # Workers of another release, or with other data or options, read another queue. The name
        # counts too, since not every byte of a large set does.
        own = self.default.output_fingerprint
        if entry.splits or entry.epoch_size:  # which may show only under a loader's own options
            own = fingerprint(own, entry.split_names, entry.epoch_size)
        own_queue = fingerprint(own, __version__, self.name)
        self.queue: str = origin.queue if origin else own_queue
        self.version: str = origin.version if origin else own[:12]
        self._variant = functools.lru_cache(16)(self._make_variant)

    @functools.cached_property
    def census(self) -> "Census":
        from batchwell_service.pipeline.census import Census  # which needs Arrow

        return Census(self.source)

    @functools.cached_property
    def content(self) -> str:
        """Tells a sibling from the others, and from another machine's with other data."""
        findings = self.spec.findings
        return fingerprint(
            json.dumps(self.spec.arguments, sort_keys=True),
            [index.content for index in self.indexes],
            [self.blueprint.loaded_code, findings and findings.lists],
        )

    def is_like(self, other: "Pipeline") -> bool:
        """Also in what no batch depends on, such as its paths and its files' times."""
        return (
            (self.queue, self.spec.entry) == (other.queue, other.spec.entry)
            and self.blueprint.code_files() == other.blueprint.code_files()
            and all(map(Index.is_like, self.indexes, other.indexes))
        )

    def under(
        self, options: Mapping[str, Any], seconds: float | None = _SECONDS_TO_OPEN
    ) -> "tuple[Pipeline, dict[str, Any]]":
        """Itself or the sibling that a loader's options ask for, and the rest of the options."""
        arguments, rest = self.blueprint.arguments.divide(options, f"options for {self.name!r}")
        if not arguments:
            return self, rest
        if not concurrent.futures.wait([opening := self.siblings.opening(arguments)], seconds)[0]:
            raise Unavailable(f"the dataset of {self.name!r} is being made for {arguments}")
        return opening.result(), rest

    def _open_sibling(self, arguments: Mapping[str, Any]) -> "Pipeline":
        assert self.cache_dir, "a worker process is handed its siblings"
        spec = self.spec.model_copy(update={"arguments": arguments, "findings": None})
        refuse_edited(self.blueprint.code_files())
        try:
            sibling = Pipeline.open(self.blueprint.under(spec), self.cache_dir, origin=self)
        except InvalidInput as error:
            raise InvalidInput(f"with the options {arguments}, {error}") from error
        refuse_edited(self.blueprint.code_files())
        return sibling

    def variant_for(self, options: Mapping[str, Any], split: str) -> Variant:
        """What a loader gets that asks for these, once `under` has taken its share."""
        self.choice.check_split(split, self.name)
        for key in options.keys() & {SPLIT, SIBLING}:
            raise InvalidInput(f"options for {self.name!r}: unknown key {key!r}")
        return self.variant({**options, SPLIT: split} if split else options)

    def variant(self, overrides: Mapping[str, Any]) -> Variant:
        overrides = {key: value for key, value in overrides.items() if key != SIBLING}
        return self._variant(json.dumps(overrides, sort_keys=True)) if overrides else self.default

    def _make_variant(self, overrides: str) -> Variant:
        where, blueprint = f"options for {self.name!r}", self.blueprint
        values = json.loads(overrides)
        step_lists = overridden(blueprint.step_lists, values.pop("transforms", {}), where)
        split = values.pop(SPLIT, "")
        recipes_keys = type(blueprint.recipe_options).model_fields.keys()
        for key in values.keys() & ChoiceOptions.model_fields.keys() - recipes_keys:
            raise InvalidInput(
                f"{where}: a trainer cannot set {key!r}; set it in the pipelines file"
            )
        return Variant(self, blueprint.recipe_options.overridden(values, where), step_lists, split)

    def notices(self) -> list[str]:
        notices = [*self.source.notices(), *self.default.recipe.notices()]
        notices += self.caption_notices()
        if self.spec.entry.cache and not self.can_cache:
            notices.append("cache has no effect: it holds only what built-in parts decode")
        return notices

    def caption_notices(self) -> list[str]:
        items = self.default.selection.items
        files = self.source.caption_lookalikes() if self.default.recipe.needs_captions else []
        if not files or self.census.empty_captions(items) not in (None, len(items)):
            return []
        return [
            f"no picture has a caption, but {', '.join(files[:3])} may hold them; put each in a "
            ".txt file beside its picture or in a metadata file, or use a source of type table"
        ]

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
            "source": self.blueprint.source.name,
            "recipe": self.blueprint.recipe_name,
            "options": variant.options | self.blueprint.arguments.defaults | self.spec.arguments,
            **({"transforms": variant.transforms} if variant.transforms else {}),
            **({"split": variant.split} if variant.split else {}),
            **({"splits": splits} if (splits := self.spec.entry.splits) else {}),
            "left_out": variant.selection.left_out,
            **({"shapes": shapes} if shapes else {}),
            **({"kinds": described} if described else {}),
            **variant.recipe.meta(),
        }
