"""What every recipe offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.options import Options, overridable
from batchwell_service.data.plan import Grouping


class RecipeOptions(Options):
    augment: bool = overridable(True)


@dataclass(frozen=True)
class Selection:
    """A recipe's rows."""

    items: Array  # for each row, the source's item
    groups: Array | None = None  # for each row, a number from 0; a batch holds one group
    left_out: dict[str, int] = field(default_factory=dict)  # reason -> count
    signature: str = ""  # names whatever else decides the steps, for the plan's fingerprint
    grouping: Grouping = field(default_factory=Grouping)


class Recipe(ABC):
    """Selects rows, turns a row and a random generator into a sample, and collates samples.

    The constructor sets `selection`, which must not depend on `augment`. It runs in every
    process and for every set of overrides, so it works on whole arrays.
    """

    options_type: ClassVar[type[RecipeOptions]] = RecipeOptions
    output_version: ClassVar[int] = 1  # raise it when the same task would give other bytes
    needs_image_sizes: ClassVar[bool] = False  # a source may have to scan further for them
    can_cache = False  # whether it uses the pipeline's `cache`
    lists: frozenset[str] = frozenset()  # the fields that are a list in every batch
    selection: Selection

    @abstractmethod
    def __init__(self, options: Any, source: Any) -> None: ...

    @abstractmethod
    def make(self, row: int, rng: np.random.Generator) -> Any:
        """One sample. All randomness comes from `rng`, through the `draws` module."""

    def prefetch(self, rows: Sequence[int]) -> None:  # noqa: B027
        """Says which rows are about to be made, so that slow reads can overlap."""

    def make_in_group(self, row: int, rng: np.random.Generator, group: int) -> Any:
        """What workers call. Only a recipe whose rows can move between groups overrides it."""
        return self.make(row, rng)

    def pack_for_wire(self, sample: Any) -> Any:
        """What `collate` gets. Compressing is cheapest now, with the sample in the CPU's cache."""
        return sample

    def order(self, samples: Sequence[Any]) -> Sequence[int]:
        """The samples' places, in the order in which the batch holds them."""
        return range(len(samples))

    @abstractmethod
    def collate(self, samples: Sequence[Any], rows: Array, valid: Array) -> Any:
        """Nested dicts and lists of arrays, Tensors, strings and numbers."""

    def free_fields(self, sample: Any) -> dict[str, Any]:
        """A sample's fields whose shapes are up to the data or to the user's code."""
        return {}

    def telling_rows(self) -> list[int]:
        """Rows that a trial should make, since it could miss that their shapes differ."""
        return []

    def choose_lists(self, uneven: frozenset[str] | None, tried: Any) -> frozenset[str]:
        """From the fields that a trial, if one ran, found `uneven` under the options `tried`."""
        return uneven or frozenset()

    def meta(self) -> dict[str, Any]:
        """JSON values that size a model."""
        return {}

    def notices(self) -> list[str]:
        """What the user should know about this selection."""
        return []

    def report(self, batch_size: int, world_size: int) -> list[str]:
        """Further lines for `batchwell check`, such as a table."""
        return []

    def warm_up(self) -> None:  # noqa: B027
        """Does slow one-time work, such as compiling, before a worker takes its first task."""

    @staticmethod
    def picture(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
        """Titled BGR panels that show one sample of an unnormalised batch."""
        return {}
