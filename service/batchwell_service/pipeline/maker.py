"""The way of a row into a batch: the recipe, the transforms, and collation."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import collation, draws, kinds
from batchwell_service.data.stacking import outline, sendable, uneven_fields
from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.recipes import SAMPLES, Recipe
from batchwell_service.sources import Source
from batchwell_service.transforms.base import Setting
from batchwell_service.transforms.chain import Chain
from batchwell_service.transforms.steps import Step, Steps
from batchwell_service.usercode.attempts import Attempt, spread
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.generators import HeldGenerators
from batchwell_service.usercode.seeding import Seeder, seed_of

_TRIED_ROWS = 32


class Maker:
    def __init__(
        self,
        blueprint: Blueprint,
        source: Source,
        recipe: Recipe,
        recipes_rows: Array | None,
        step_lists: Sequence[Steps],
        augment: bool,
    ) -> None:
        """`recipes_rows` has the recipe's number of each row, if only some are chosen."""
        self._recipes_rows = recipes_rows
        self._blueprint, self._source, self._recipe = blueprint, source, recipe
        self._augment, self._row = augment, 0
        moves_rows = recipe.selection.grouping.regroup
        self._takes_group = moves_rows and "group" in inspect.signature(recipe.make).parameters
        classes = source.set_facts().get("classes", ()) if recipe.source_needs else ()
        self.chain = Chain(step_lists, Setting(recipe.field_kinds, classes), augment, self._guarded)
        # Both come from a batch's last sample, so they too depend on the task alone.
        self._seed = ""
        self._recipes_keys: set[Any] = set()

    @functools.cached_property
    def _seeder(self) -> Seeder:
        """First asked for outside a seeded sample, since it may make the dataset."""
        self._source.warm_up()
        roots = {**self._source.users_objects(), "recipe": self._recipe}
        for place, transform in self.chain.transforms.items():
            roots[place] = transform.users_objects()
        return Seeder(HeldGenerators(roots, self._blueprint.packages))

    def warm_up(self) -> None:
        if self._blueprint.has_user_code:
            _ = self._seeder  # which warms the source up
        else:
            self._source.warm_up()
        self._recipe.warm_up()
        for transform in self.chain.transforms.values():
            transform.warm_up()
        collation.warm_up_packing(self._recipe.field_kinds)

    def _for_recipe(self, rows: Any) -> Any:
        return rows if self._recipes_rows is None else self._recipes_rows[rows]

    def read_ahead(self, rows: Sequence[int]) -> None:
        if self._recipe.source_needs:  # any other recipe may not read its items
            self._source.read_ahead(
                self._recipe.selection.items[self._for_recipe(list(rows))].tolist()
            )

    def sample(self, row: int, rng: np.random.Generator, group: int | None = None) -> Any:
        return self._sample(int(self._for_recipe(row)), rng, group)

    def _sample(self, row: int, rng: np.random.Generator, group: int | None = None) -> Any:
        if not self._augment and (self.chain.transforms or self._blueprint.has_user_code):
            # Such code cannot be told to stop drawing, but it can always draw the same.
            rng = draws.sample_rng(0, 0, row)
        if not self._blueprint.has_user_code:
            return self._make(row, rng, group)
        self._seed, is_used = seed_of(rng), False

        def work() -> Any:
            nonlocal is_used
            if is_used:  # the seeder may run this again
                draws.rewind(rng)
            is_used = True
            return self._make(row, rng, group)

        return self._seeder.run(self._seed, work, rng)

    def _make(self, row: int, rng: np.random.Generator, group: int | None) -> Any:
        sample = self._recipe.make(row, rng, **({"group": group} if self._takes_group else {}))
        self._recipes_keys = set(sample) if isinstance(sample, dict) else set()
        self._row = row
        return self.chain(sample, rng, is_own=not self._blueprint.recipe_code)

    def _guarded(self, step: Step, run: Callable[[], Any], rng: np.random.Generator) -> Any:
        name = self._source.name(int(self._recipe.selection.items[self._row]))
        what = f"the transform {step.code_names[0]} on row {self._row} ({name})"
        work, is_sure = functools.partial(call, what, run), self._augment or step.options.when
        result, is_unclear = (work(), False) if is_sure else self._seeder.draws_in(work, rng)
        if is_unclear:
            raise InvalidInput(
                f"the transform {step.code_names[0]} draws random numbers under augment: false; "
                f"give {step.place} 'when: augment' to leave it out there, or 'when: always' to "
                "run it"
            )
        if result is None:
            raise InvalidInput(f"{what} returned None; make it return the sample")
        return result

    def packed(self, sample: Any) -> Any:
        return collation.packed(sample, self._recipe.field_kinds, self._recipe.list_fields)

    def batch(
        self, samples: Sequence[Any], rows: Array, valid: Array, key: tuple[int, int, int]
    ) -> Any:
        """`samples` are in the order of `collation.order_of`. `key` seeds the batch's own draws."""
        key = key if self._augment else (0, 0, int(rows[0]))
        samples = self.chain.on_batch(samples, valid, functools.partial(draws.batch_rng, *key))
        work = functools.partial(
            self._recipe.collate, samples, own := self._for_recipe(rows), valid
        )
        is_seeded = self._blueprint.has_user_code
        batch = self._seeder.run(f"batch {self._seed}", work) if is_seeded else work()
        if isinstance(batch, dict) and batch.get("index") is own:
            batch["index"] = rows
        if self._blueprint.recipe_code:
            batch = sendable(batch)
        may_gain_keys = self.chain.transforms and self._blueprint.recipe_name != SAMPLES
        if may_gain_keys and self._recipes_keys and isinstance(batch, dict):
            known, lists = self._recipes_keys, self._recipe.list_fields
            return collation.with_added(batch, samples, known, lists)
        return batch

    def uneven_fields(self, attempt: Attempt) -> list[str]:
        """Makes some samples, to learn which fields not every batch could stack."""
        items, pictures = self._recipe.selection.items, sized_freely(self._recipe).values()
        odd_rows = [row for kind in pictures for row in kind.odd_rows or ()]
        chosen = items if self._recipes_rows is None else self._recipes_rows
        rows = dict.fromkeys(
            [*map(int, self._for_recipe(spread(len(chosen), _TRIED_ROWS))), *odd_rows]
        )
        tried = (attempt(int(items[row]), self._outlines, row) for row in rows)
        made = [each for each in tried if each is not None]
        keys = {key for each in made for key in each}
        return uneven_fields(each.get(key) or outline(None, key) for each in made for key in keys)

    def _outlines(self, row: int) -> dict[str, dict[str, str]]:
        sample, recipe = self._sample(row, draws.sample_rng(0, 0, row)), self._recipe
        if self._blueprint.recipe_name == SAMPLES:
            return {"": outline(sample)}
        if not self._recipes_keys:
            return {}
        free = [*sized_freely(recipe), *sample.keys() - self._recipes_keys]
        (carried,) = collation.flattened([sample], recipe.field_kinds)
        fields = carried | {key: sample[key] for key in free}
        return {str(key): outline(value, str(key)) for key, value in fields.items()}


def sized_freely(recipe: Recipe) -> dict[str, kinds.Picture]:
    """The pictures that may keep sizes of their own."""
    fields = recipe.field_kinds.items()
    return {key: kind for key, kind in fields if isinstance(kind, kinds.Picture) and kind.sizing}
