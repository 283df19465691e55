"""What every recipe offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Mean, Options, Std, overridable
from batchwell_service.data import collation, kinds
from batchwell_service.data.selection import Selection
from batchwell_service.sources.base import Source


class RecipeOptions(Options):
    augment: bool = overridable(True)


class PictureOptions(RecipeOptions):
    channel_order: Literal["rgb", "bgr"] = overridable("rgb")
    mean: Mean = overridable(0.0)
    std: Std = overridable(1.0)

    def picture(self, size: tuple[int | None, int | None], **more: Any) -> kinds.Picture:
        """The kind of a sample's planes."""
        order, shape = self.channel_order, (3, *size)
        return kinds.Picture(shape=shape, channel_order=order, mean=self.mean, std=self.std, **more)


class Needs(NamedTuple):
    """What a recipe reads of a source's items and columns."""

    field_kinds: Mapping[str, type[kinds.Kind]]
    columns: Sequence[str]
    advice: str  # goes on from "the recipe needs"

    def check(self, source: Source, recipe: str) -> None:
        theirs = source.field_kinds
        for key in (key for key in theirs if not isinstance(theirs[key], kinds.Kind)):
            raise InvalidInput(f"field_kinds has {theirs[key]} for {key!r}; write it like Mask()")
        lacks = [
            f"{kind.__name__} {key!r} in its field_kinds"
            for key, kind in self.field_kinds.items()
            if not isinstance(theirs.get(key), kind)
        ]
        columns = (name for name in self.columns if source.index_columns.get(name) is None)
        if lacks := lacks + [f"{name!r} in its index_columns" for name in columns]:
            raise InvalidInput(
                f"the {recipe} recipe needs {self.advice} (this one has no {lacks[0]})"
            )


class Recipe(ABC):
    """Turns a row and a random generator into a sample.

    The constructor sets `selection`, which must not depend on `augment`, and `field_kinds`. It
    runs in every process and for every set of overrides, so it works on whole arrays.
    """

    options_type: ClassVar[type[RecipeOptions]] = RecipeOptions
    output_version: ClassVar[int] = 1  # raise it when the same task would give other bytes
    source_needs: ClassVar[Needs | None] = None
    needs_captions: ClassVar[bool] = False
    selection: Selection
    field_kinds: Mapping[str, kinds.Kind] = {}  # of a sample, in the batch's order
    joins_rows = ""  # the option by which a sample shows other rows too, if it is on
    list_fields: frozenset[str] = frozenset()  # those that the pipeline has found to be uneven

    @classmethod
    def transform_lists(cls, options: Any) -> Mapping[str, Any]:
        """For each entry of its `views`, that one's transforms, by their place in the options."""
        return {}

    @abstractmethod
    def __init__(self, options: Any, source: Any) -> None: ...

    @abstractmethod
    def make(self, row: int, rng: np.random.Generator) -> Any:
        """One sample. All randomness comes from `rng`, through the `draws` module.

        If the selection moves rows between groups, it may also take the batch's `group`.
        """

    def collate(self, samples: Sequence[Any], rows: Array, valid: Array) -> Any:
        """Nested dicts and lists of arrays, Tensors, strings and numbers."""
        if not self.field_kinds:
            raise InvalidInput(f"{type(self).__name__} lacks a method; add collate")
        batch = collation.collate(samples, self.field_kinds, valid, self.list_fields)
        return batch | self.row_columns(rows) | {"index": rows, "valid": valid}

    def restrict_to(self, items: Array) -> None:  # noqa: B027
        """These are the items of the loader's rows. A sample may show no others."""

    def row_columns(self, rows: Array) -> dict[str, Any]:
        """The batch's fields that come straight from columns."""
        return {}

    def meta(self) -> dict[str, Any]:
        """JSON values that size a model."""
        return {}

    def notices(self) -> list[str]:
        """What the user should know about this selection."""
        return []

    def report(self, batch_size: int, world_size: int, rows: Array) -> list[str]:
        """Further lines about these rows for `batchwell check`, such as a table."""
        return []

    def warm_up(self) -> None:  # noqa: B027
        """Does slow one-time work, such as compiling, before a worker takes its first task."""
