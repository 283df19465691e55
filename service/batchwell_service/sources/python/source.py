"""The python source."""

import functools
from collections.abc import Sequence
from typing import Any

from batchwell._errors import Changed, InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.collation import collate, sendable
from batchwell_service.hashing import fingerprint
from batchwell_service.index import Index, Scan
from batchwell_service.registry import load
from batchwell_service.sources.base import Source
from batchwell_service.sources.images import Images
from batchwell_service.sources.python.dataset import Dataset
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.user.errors import call


class PythonSource(Source):
    options_type = PythonOptions
    options: PythonOptions

    @classmethod
    def scan(cls, options: PythonOptions, previous: Index | None) -> Scan | Index:
        length = Dataset(options).length
        return previous if previous and previous.facts["length"] == length else _scan(length)

    @classmethod
    def with_image_sizes(cls) -> type[Source]:
        return MeasuredPythonSource

    @classmethod
    def code_names(cls, options: PythonOptions) -> list[str]:
        return [options.factory, *filter(None, [options.collate])]

    @functools.cached_property
    def _dataset(self) -> Dataset:
        """Made at first use, so that a gateway does not hold one."""
        dataset = Dataset(self.options)
        if dataset.length != len(self):
            raise Changed(
                f"{dataset.name} now has {dataset.length} samples, and had {len(self)} at the "
                "start; restart the gateway and the workers"
            )
        return dataset

    def __len__(self) -> int:
        return int(self.index.facts["length"])

    def __getitem__(self, item: int) -> Any:
        return self._dataset.decoded(item)

    def name(self, item: int) -> str:
        return f"sample {item}"

    def warm_up(self) -> None:
        _ = self._dataset

    def collate(self, samples: Sequence[Any], rows: Array) -> Any:
        if not (name := self.options.collate):
            return collate(samples, self.options.ragged)
        return sendable(call(f"{name} on the samples {rows.tolist()}", load(name), list(samples)))

    def as_images(self) -> Images:
        from batchwell_service.sources.python.images import SampleImages

        if self.options.collate or self.options.ragged:
            raise InvalidInput("this recipe collates by itself; remove 'collate' and 'ragged'")
        return SampleImages(self.__getitem__, self.options.image_field, self.index)


class MeasuredPythonSource(PythonSource):
    """Its index also holds the size of each sample's image."""

    @classmethod
    def scan(cls, options: PythonOptions, previous: Index | None) -> Scan:
        from batchwell_service.sources.python.sizes import image_sizes

        dataset = Dataset(options)
        sizes = image_sizes(dataset, options.image_field, previous["sizes"] if previous else None)
        return _scan(dataset.length, sizes=sizes)


def _scan(length: int, **arrays: Array) -> Scan:
    # Names and arguments are left out, so that a checkpoint outlives edits to them.
    return Scan(fingerprint("python", length), arrays, {"length": length})
