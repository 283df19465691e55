"""An index: flat arrays in one file, mapped into memory and shared by all processes."""

import itertools
import json
import math
import mmap
import struct
import weakref
from array import array as typed_array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, Self

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint

_PREFIX = struct.Struct("<8sQ")
FORMAT = "BWINDEX2"
_MAGIC = FORMAT.encode()
_ALIGNMENT, _WRITTEN_AT_ONCE = 64, 1 << 25
LOCAL = "local."  # begins the names of arrays that differ between machines, such as mtimes
_STAMP = f"{LOCAL}stamp"


@dataclass(eq=False)
class Scan:
    """What a source learnt of its data."""

    # Made of relative names, sizes and annotations. Checkpoints hold it, so it never changes.
    identity: str
    arrays: dict[str, Array] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # JSON values, alike on all machines
    # Fingerprints of the data's bytes, by what was looked at. Checkpoints hold them too, so a
    # fingerprint that comes to be made in another way takes another name.
    checksums: dict[str, str] = field(default_factory=dict)
    # Covers all that can change a batch. It is known only for one that has been written.
    content: str = field(default="", init=False)

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    @property
    def stamp(self) -> str:
        """A fingerprint of the files' states, by which the next scan tells that it still holds."""
        return self.arrays[_STAMP].tobytes().decode() if _STAMP in self.arrays else ""

    def stamped(self, stamp: str) -> Self:
        self.arrays[_STAMP] = np.frombuffer(stamp.encode(), np.uint8)
        return self

    def whole_fingerprint(self) -> str:
        """Of one that came from an `Index`, with what differs between machines."""
        local = sorted(name for name in self.arrays if name.startswith(LOCAL))
        return fingerprint(self.content, local, *(self.arrays[name] for name in local))

    def write(self, file: IO[bytes]) -> None:
        shared = sorted(name for name in self.arrays if not name.startswith(LOCAL))
        fields = {"identity": self.identity, "facts": self.facts, "checksums": self.checksums}
        fields["content"] = self.content or fingerprint(
            fields, shared, *map(self.arrays.get, shared)
        )
        table, size = {}, 0
        for name, array in self.arrays.items():
            table[name] = (array.dtype.str, array.shape, size)
            size += _aligned(array.nbytes)
        header = json.dumps(fields | {"arrays": table}).encode()
        preamble = np.frombuffer(_PREFIX.pack(_MAGIC, len(header)) + header, np.uint8)
        for array in (preamble, *self.arrays.values()):
            _write(array, file)
            file.write(bytes(_aligned(array.nbytes) - array.nbytes))
        file.flush()


class Index(Scan):
    """A stored scan. Its file stays open, so it outlives a cleared cache, and can be inherited."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, file.close)
        self.memory = memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        magic, header_size = _PREFIX.unpack_from(memory.read(_PREFIX.size).ljust(_PREFIX.size))
        if magic != _MAGIC or header_size > len(memory):
            raise ValueError("not an index file")
        header = json.loads(memory.read(header_size))
        start = _aligned(_PREFIX.size + header_size)
        arrays = {
            name: np.frombuffer(memory, dtype, math.prod(shape), start + offset).reshape(shape)
            for name, (dtype, shape, offset) in header["arrays"].items()
        }
        super().__init__(header["identity"], arrays, header["facts"], header["checksums"])
        self.content = header["content"]

    def as_scan(self) -> Scan:
        """For one who would replace its local arrays, and no others."""
        scan = Scan(self.identity, dict(self.arrays), self.facts, self.checksums)
        scan.content = self.content
        return scan

    def is_like(self, other: Scan) -> bool:
        """Also in what differs between machines, such as the files' times."""
        return other is self or (
            fingerprint(self.identity, self.facts, self.checksums)
            == fingerprint(other.identity, json.loads(json.dumps(other.facts)), other.checksums)
            and self.arrays.keys() == other.arrays.keys()
            and all(fingerprint(it) == fingerprint(other[key]) for key, it in self.arrays.items())
        )


def _write(array: Array, file: IO[bytes]) -> None:
    """An array that is a mapped file leaves the process's memory as it is written."""
    flat, view = np.ascontiguousarray(array).reshape(-1), array.base
    for start in range(0, len(flat), _WRITTEN_AT_ONCE):
        file.write(flat[start : start + _WRITTEN_AT_ONCE].data)
        if isinstance(view, memoryview) and view.readonly and isinstance(view.obj, mmap.mmap):
            view.obj.madvise(mmap.MADV_DONTNEED)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def pack_texts(name: str, texts: Iterable[str | bytes]) -> dict[str, Array]:
    """Stores strings of any length as two flat arrays, for `Texts` to read."""
    packer = TextPacker()
    for text in texts:
        packer.add(text)
    return packer.arrays(name)


class TextPacker:
    """`pack_texts`, one string at a time, with no object kept for each."""

    def __init__(self) -> None:
        self._bytes, self._starts = bytearray(), typed_array("q", [0])

    def add(self, text: str | bytes) -> None:
        self._bytes += text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
        self._starts.append(len(self._bytes))

    def add_empty(self, count: int) -> None:
        self._starts.extend(itertools.repeat(len(self._bytes), count))

    def arrays(self, name: str) -> dict[str, Array]:
        return {
            f"{name}.bytes": np.frombuffer(self._bytes, np.uint8),
            f"{name}.starts": np.frombuffer(self._starts, np.int64),
        }

    def texts(self) -> "Texts":
        return Texts(self.arrays(""), "")


class Texts:
    def __init__(self, arrays: dict[str, Array], name: str) -> None:
        # Plain memory views, which are indexed several times faster than arrays.
        self._bytes, self._starts = arrays[f"{name}.bytes"].data, arrays[f"{name}.starts"].data

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> str:
        data = self._bytes[self._starts[number] : self._starts[number + 1]]
        return str(data, "utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        for start, end in itertools.pairwise(self._starts):
            yield str(self._bytes[start:end], "utf-8", "surrogateescape")

    def joined(self, count: int) -> Iterator[str]:
        """So many at a time, with a NUL between them."""
        starts, data = np.asarray(self._starts), np.asarray(self._bytes)
        for first in range(0, len(self), count):
            some = starts[first : first + count + 1]
            parted = np.insert(data[some[0] : some[-1]], some[1:-1] - some[0], 0)
            yield str(parted.data, "utf-8", "surrogateescape")

    def buffers(self) -> tuple[memoryview, memoryview]:
        """The int64 starts, and the bytes."""
        return self._starts, self._bytes
