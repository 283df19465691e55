"""Stands in for a recipe wherever the user's code takes part in making samples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.collation import collate, outline, sendable, uneven_fields
from batchwell_service.data.draws import sample_rng
from batchwell_service.recipes import Recipe
from batchwell_service.recipes.samples import SamplesRecipe
from batchwell_service.sources import Source
from batchwell_service.transforms.function import BoundTransform, private_copy
from batchwell_service.usercode.attempts import Attempt, spread
from batchwell_service.usercode.generators import HeldGenerators
from batchwell_service.usercode.seeding import seed_of, seeded

_TRIED_ROWS = 32


class UserCodeRecipe(Recipe):
    """Seeds the generators for each sample and each batch, and runs the transforms."""

    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        transforms: Sequence[BoundTransform],
        augment: bool,
        is_users: bool,
        packages: frozenset[str],
    ) -> None:
        self.recipe, self.selection = recipe, recipe.selection
        self.can_cache = recipe.can_cache and not is_users
        self._source, self._transforms = source, transforms
        self._augment, self._is_users = augment, is_users
        self._packages = packages
        # Both come from a batch's last sample, so they too depend on the task alone.
        self._seed = ""
        self._recipes_keys: set[Any] = set()

    @functools.cached_property
    def _held(self) -> HeldGenerators:
        """First asked for outside a seeded sample, since it may make the dataset."""
        self._source.warm_up()
        functions = {f"transform {n}": each.function for n, each in enumerate(self._transforms)}
        roots = {**self._source.users_objects(), "recipe": self.recipe, **functions}
        return HeldGenerators(roots, self._packages)

    def make(self, row: int, rng: np.random.Generator) -> Any:
        return self._run(row, rng, lambda: self.recipe.make(row, rng))

    def make_in_group(self, row: int, rng: np.random.Generator, group: int) -> Any:
        return self._run(row, rng, lambda: self.recipe.make_in_group(row, rng, group))

    def _run(self, row: int, rng: np.random.Generator, make: Callable[[], Any]) -> Any:
        # The user's code cannot be told to stop drawing, but it can always draw the same.
        start = (rng if self._augment else sample_rng(0, 0, row)).bit_generator.state

        def work() -> Any:
            rng.bit_generator.state = start  # `seeded` may run this twice
            return self._transformed(make(), row, rng)

        rng.bit_generator.state = start
        self._seed = seed_of(rng)
        return seeded(self._seed, work, self._held, rng)

    def _transformed(self, sample: Any, row: int, rng: np.random.Generator) -> Any:
        self._recipes_keys = set(sample) if isinstance(sample, dict) else set()
        if not self._transforms:
            return sample
        sample = private_copy(sample)
        place = f"row {row} ({self._source.name(int(self.selection.items[row]))})"
        for transform in self._transforms:
            sample = transform.apply(sample, rng, place, self._augment)
        return sample

    def collate(self, samples: Sequence[Any], rows: Array, valid: Array) -> Any:
        work = functools.partial(self.recipe.collate, samples, rows, valid)
        batch = seeded(f"batch {self._seed}", work, self._held)
        if self._is_users:
            batch = sendable(batch)
        return self._with_added_fields(batch, samples)

    def _with_added_fields(self, batch: Any, samples: Sequence[Any]) -> Any:
        """A recipe collates the keys that it knows. Those that transforms added come along."""
        takes_any_key = isinstance(self.recipe, SamplesRecipe)
        is_added_to = self._transforms or self.recipe.lists
        if takes_any_key or not (is_added_to and self._recipes_keys and isinstance(batch, dict)):
            return batch
        ordered = [samples[place] for place in self.order(samples)]
        keys = dict.fromkeys(key for each in ordered if isinstance(each, dict) for key in each)
        added = [key for key in keys if key not in self._recipes_keys]
        for key in ("index", "valid"):
            if key in added and key in batch:
                raise InvalidInput(
                    f"a transform adds the key {key!r}, which is reserved; rename it"
                )
        lists = self.recipe.lists
        added += sorted(key for key in lists - {*batch, *added} if "." not in key)  # none has it
        columns = [{key: _field(each, key) for key in added} for each in ordered]
        return batch | collate(columns, (), lists)

    def uneven_fields(self, attempt: Attempt) -> list[str]:
        """Makes some samples, to learn which fields not every batch could stack."""
        items = self.selection.items
        rows = dict.fromkeys([*spread(len(items), _TRIED_ROWS), *self.recipe.telling_rows()])
        tried = (attempt(int(items[row]), self._outlines, row) for row in rows)
        made = [each for each in tried if each is not None]
        keys = {key for each in made for key in each}
        return uneven_fields(each.get(key) or outline(None, key) for each in made for key in keys)

    def _outlines(self, row: int) -> dict[str, dict[str, str]]:
        sample = self.make(row, sample_rng(0, 0, row))
        if isinstance(self.recipe, SamplesRecipe):
            return {"": outline(sample)}
        if not self._recipes_keys:
            return {}
        added = {key: sample[key] for key in sample.keys() - self._recipes_keys}
        fields = self.recipe.free_fields(sample) | added
        return {str(key): outline(value, str(key)) for key, value in fields.items()}

    def order(self, samples: Sequence[Any]) -> Sequence[int]:
        return self.recipe.order(samples)

    def prefetch(self, rows: Sequence[int]) -> None:
        self.recipe.prefetch(rows)

    def meta(self) -> dict[str, Any]:
        return self.recipe.meta()

    def notices(self) -> list[str]:
        return self.recipe.notices()

    def report(self, batch_size: int, world_size: int) -> list[str]:
        return self.recipe.report(batch_size, world_size)

    def warm_up(self) -> None:
        _ = self._held
        self.recipe.warm_up()


def _field(sample: dict[Any, Any], key: Any) -> Any:
    """A transform may replace the label of only some samples. The others keep their own."""
    own = sample.get("fields")
    return sample.get(key, own.get(key) if isinstance(own, dict) else None)
