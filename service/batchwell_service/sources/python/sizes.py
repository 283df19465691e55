"""The sizes of a dataset's images: from its `sizes()`, or else from reading every sample once."""

import logging

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.sources.python.dataset import Dataset
from batchwell_service.sources.python.images import size_of, split_sample
from batchwell_service.usercode.errors import call

log = logging.getLogger("batchwell")
_SPOT_CHECKS = 16


def image_sizes(dataset: Dataset, field: int | str | None, earlier: Array | None) -> Array:
    """(N, 2) heights and widths. The `earlier` ones are of a dataset that looked the same."""

    def measure(items: Array) -> Array:
        return np.array([_measure(dataset, field, item) for item in items.tolist()], np.int32)

    spots = np.unique(np.linspace(0, dataset.length - 1, _SPOT_CHECKS).astype(int))
    if callable(getattr(dataset.users, "sizes", None)):
        sizes = _declared(dataset)
        _refuse_if_transposed(dataset.name, sizes[spots], measure(spots))
        return sizes
    if earlier is not None and np.array_equal(earlier[spots], measure(spots)):
        return earlier
    log.info("reading all %d samples of %s, which has no sizes()", dataset.length, dataset.name)
    return measure(np.arange(dataset.length))


def _measure(dataset: Dataset, field: int | str | None, item: int) -> tuple[int, int]:
    try:
        sample = dataset.seeder.run(f"size {item}", lambda: dataset[item])
        return size_of(split_sample(sample, field)[0])
    except BadSample:
        return 0, 0


def _declared(dataset: Dataset) -> Array:
    given = call(f"sizes() of {dataset.name}", dataset.users.sizes)
    try:
        sizes = np.array(given if hasattr(given, "shape") else list(given), np.int32)
    except (TypeError, ValueError, OverflowError):
        sizes = np.zeros(0, np.int32)
    if sizes.shape != (dataset.length, 2) or sizes.min() < 0:
        raise InvalidInput(
            f"sizes() of {dataset.name} must return {dataset.length} pairs of height and width"
        )
    return sizes


def _refuse_if_transposed(name: str, declared: Array, real: Array) -> None:
    oblong = real[:, 0] != real[:, 1]
    if oblong.any() and np.array_equal(declared[oblong], real[oblong, ::-1]):
        raise InvalidInput(f"sizes() of {name} gives the width first; return (height, width)")
