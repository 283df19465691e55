"""Fingerprints. Checkpoints hold them, so the way that values are hashed must never change."""

import json
from typing import Any

import numpy as np
import xxhash

from batchwell_service.base.lazy_arrays import LazyArray, pieces

# SplitMix64's, for shuffles and checksums.
GOLDEN_RATIO = 0x9E3779B97F4A7C15
SHIFTS, MULTIPLIERS = (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def fingerprint(*parts: Any) -> str:
    """Hashes arrays, bytes and JSON values."""
    digest = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, LazyArray):
            digest.update((len(part) * part.dtype.itemsize).to_bytes(8, "little"))
            for piece in pieces(part):
                digest.update(np.ascontiguousarray(piece, "<i8").data)
            continue
        if isinstance(part, np.ndarray):
            flat = np.ascontiguousarray(part, part.dtype.newbyteorder("<")).reshape(-1)
            data: bytes | memoryview = flat.view(np.uint8).data
        else:
            data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()
