"""What a source or a recipe of your own may import. The service's other modules may change."""

from collections.abc import Collection, Sequence
from typing import Any

from batchwell.wire.batch import Normalization, Tensor
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath, Options, overridable
from batchwell_service.data import collation, draws
from batchwell_service.data.index import Index, Scan, Texts, pack_texts
from batchwell_service.recipes import Recipe, RecipeOptions, Selection
from batchwell_service.sources import Source
from batchwell_service.sources.images import Images

__all__ = [
    "DataPath",
    "Images",
    "Index",
    "Normalization",
    "Options",
    "Recipe",
    "RecipeOptions",
    "Scan",
    "Selection",
    "Source",
    "Tensor",
    "Texts",
    "collate",
    "draws",
    "fingerprint",
    "overridable",
    "pack_texts",
]


def collate(samples: Sequence[Any], ragged: Collection[str] = ()) -> Any:
    """Stacks each field into a numpy array. One that cannot be, or is in `ragged`, is a list."""
    return collation.collate(samples, ragged)
