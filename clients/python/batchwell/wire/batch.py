"""The envelope around a batch: what the encoder takes and the decoder gives."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_BATCH_BYTES = 2 << 30
MAX_HEADER_BYTES = 64 << 20
MAX_BLOCK_BYTES = 1 << 20
TENSOR_EXTENSION = 1
TUPLE_EXTENSION = 2
CODECS = ("lz4",)
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
UINT32 = struct.Struct("<I")
BLOCK_SIZES = struct.Struct("<II")


class Normalization(NamedTuple):
    """Turns a uint8 (..., C, H, W) image into float32 (x / 255 - mean[c]) / std[c]."""

    mean: Sequence[float]
    std: Sequence[float]


class BadRow(NamedTuple):
    row: int
    name: str
    reason: str


class Packed(NamedTuple):
    """An array that is in the blocks of the lz4 codec already."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: memoryview

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Origin(NamedTuple):
    """The class that a part of a batch had in the user's code. A client may ignore it."""

    name: str  # module:class
    facts: dict[str, Any]


class DictOf(dict[Any, Any]):
    """The items of a mapping, or the fields of a dataclass."""

    def __init__(self, items: dict[Any, Any], origin: Origin) -> None:
        super().__init__(items)
        self.origin = origin


@dataclass(frozen=True)
class Tensor:
    """An array with instructions for its journey.

    A list stands for its arrays stacked, which spares a copy. `Packed` ones set the codec.
    """

    data: Array | list[Array] | list[Packed]
    codec: Literal["raw", "lz4"] = "raw"
    normalization: Normalization | None = None
    host: bool = False  # stays in main memory when its batch moves to a device
    origin: Origin | None = None


@dataclass(frozen=True)
class TupleOf:
    """Arrives as a tuple, where a tuple itself would arrive as a list."""

    values: list[Any]
    names: tuple[str, ...] = ()  # a named tuple's type name, then its fields
    origin: Origin | None = None


@dataclass(frozen=True)
class Envelope:
    rows: list[int]
    valid: list[bool]
    bad: list[BadRow]
    tree: Any  # nested dicts and lists of tensors, strings and numbers
    # As decoded: the keys and positions that lead to a part of the tree, and that part's origin.
    origins: Sequence[tuple[Sequence[Any], Origin]] = ()
