"""Compresses the padded images and sparse targets of the pose recipes."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def with_packed(sample: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    from batchwell_service.data.imaging.runs import pack_runs

    return sample | {key: pack_runs(sample[key]) for key in keys}


def warm_up_packing() -> None:
    with_packed({"dot": np.zeros(1, np.uint8)}, ["dot"])
