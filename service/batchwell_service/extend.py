"""What a source, a recipe or a transform of your own may import. Other modules may change."""

from collections.abc import Collection, Sequence
from typing import Any

from batchwell.wire.batch import Normalization, Tensor
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath, Options, overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.index import Index, Scan, Texts, pack_texts
from batchwell_service.data.items import Photo
from batchwell_service.data.selection import Selection
from batchwell_service.data.stacking import stack
from batchwell_service.recipes import Recipe, RecipeOptions
from batchwell_service.sources import Source
from batchwell_service.sources.images import Images
from batchwell_service.transforms import Transform, TransformOptions

__all__ = [
    "DataPath",
    "Images",
    "Index",
    "Normalization",
    "Options",
    "Photo",
    "Recipe",
    "RecipeOptions",
    "Scan",
    "Selection",
    "Source",
    "Tensor",
    "Texts",
    "Transform",
    "TransformOptions",
    "collate",
    "draws",
    "fingerprint",
    "kinds",
    "overridable",
    "pack_texts",
]


def collate(samples: Sequence[Any], ragged: Collection[str] = ()) -> Any:
    """Stacks each field into a numpy array. One that cannot be, or is in `ragged`, is a list."""
    return stack(samples, ragged)
