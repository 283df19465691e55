"""What a source or a recipe of your own may import. The service's other modules may change."""

from collections.abc import Collection, Sequence
from typing import Any

from batchwell._wire.batch import Normalization, Tensor
from batchwell_service import collation
from batchwell_service.hashing import fingerprint
from batchwell_service.index import Index, Scan, Texts, pack_texts
from batchwell_service.options import DataPath, Options, overridable
from batchwell_service.recipes import Recipe, RecipeOptions, Selection, draws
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
