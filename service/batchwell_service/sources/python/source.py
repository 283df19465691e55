"""The python source."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import kinds
from batchwell_service.data.index import LOCAL, Index, Scan, Texts
from batchwell_service.data.items import Item
from batchwell_service.data.stacking import sendable, stack
from batchwell_service.sources.base import Source
from batchwell_service.sources.files import RESCAN
from batchwell_service.sources.python.content import Content
from batchwell_service.sources.python.dataset import Dataset
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.sources.python.watch import ContentWatch
from batchwell_service.usercode.attempts import Attempt
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.importing import load

_scanned: dict[
    str, Dataset
] = {}  # by its options; kept for the trial's source, so that the factory runs once


class PythonSource(Source):
    options_type = PythonOptions
    options: PythonOptions
    scans_in_trial = True
    index_version = 2

    @classmethod
    def scan(  # type: ignore[override]
        cls, options: PythonOptions, previous: Index | None, attempt: Attempt
    ) -> Scan:
        content = Content(options, attempt)
        _scanned[options.model_dump_json()] = content.dataset
        length = content.dataset.length
        # Names and arguments are left out, so that a checkpoint outlives edits to them.
        return Scan(
            fingerprint("python", length),
            content.arrays | cls._more_arrays(content, options, previous),
            content.facts | {"length": length},
            {
                f"file.{fingerprint(name)[:8]}": sum_
                for name, sum_ in content.facts["files"].items()
            },
        )

    @classmethod
    def _more_arrays(
        cls, content: Content, options: PythonOptions, previous: Index | None
    ) -> dict[str, Array]:
        return {}

    @classmethod
    def with_image_sizes(cls) -> type[Source]:
        return MeasuredPythonSource

    @classmethod
    def code_names(cls, options: PythonOptions) -> list[str]:
        return [options.factory, *filter(None, [options.collate])]

    @classmethod
    def list_fields(cls, options: PythonOptions) -> Sequence[str]:
        return options.ragged

    @functools.cached_property
    def _dataset(self) -> Dataset:
        """Made at first use, so that a gateway does not hold one."""
        scanned = _scanned.get(self.options.model_dump_json())
        dataset = Dataset(self.options) if scanned is None else scanned
        if dataset.length != len(self):
            raise Changed(
                f"{dataset.name} now has {dataset.length} samples, and had {len(self)} at the "
                f"start; {RESCAN}"
            )
        return dataset

    @functools.cached_property
    def _watch(self) -> ContentWatch:
        return ContentWatch(self._dataset, self.index)

    def __len__(self) -> int:
        return int(self.index.facts["length"])

    def __getitem__(self, item: int) -> Any:
        return self._dataset.decoded(item)

    def name(self, item: int) -> str:
        return f"sample {item}"

    def warm_up(self) -> None:
        _ = self._dataset

    def checksums(self, code: str) -> dict[str, str]:
        """Samples can be compared only under the same code, arguments and libraries."""
        samples, libraries = (
            self.index.facts["samples"],
            Texts(self.index.arrays, f"{LOCAL}libraries"),
        )
        maker = [code, self.options.factory, self.options.portable()["args"], libraries[0]]
        name = fingerprint(maker, sorted(samples), self.index.facts["unsteady"])
        return self.index.checksums | {f"samples.{name[:8]}": fingerprint(samples)[:16]}

    def verify(self) -> None:
        self._watch.verify()

    def refuse_if_changed(self) -> None:
        self.verify()

    def users_objects(self) -> dict[str, Any]:
        name = self.options.collate
        return {"dataset": self._dataset.users, "collate": name and load(name)}

    def notices(self) -> list[str]:
        if not (fields := self.index.facts["unsteady"]):
            return []
        what = f"the fields {fields[:5]} of its samples" if any(fields) else "its samples"
        return [
            f"{self.options.factory} does not repeat itself: {what} differ between two reads "
            "under one seed, so they will differ between runs too"
        ]

    def collate(self, samples: Sequence[Any], rows: Array, lists: Collection[str]) -> Any:
        if not (name := self.options.collate):
            return stack(samples, self.options.ragged, lists)
        return sendable(call(f"{name} on the samples {rows.tolist()}", load(name), list(samples)))

    @functools.cached_property
    def field_kinds(self) -> dict[str, kinds.Kind]:
        if self.options.collate:
            raise InvalidInput("this recipe collates by itself; remove 'collate'")
        return dict.fromkeys(self.options.unrelated, kinds.Kind()) | {"image": kinds.Picture()}

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        return {"size": self.index.arrays.get("sizes")}

    def read_item(self, item: int) -> Item:
        from batchwell_service.sources.python.images import as_item

        return as_item(self[item], item, self.options.image_field)


class MeasuredPythonSource(PythonSource):
    """For buckets: its index holds the size of each image, and its items have captions."""

    def read_item(self, item: int) -> Item:
        from batchwell_service.sources.python.images import with_caption

        return with_caption(super().read_item(item), self.options.caption_field)

    @classmethod
    def _more_arrays(
        cls, content: Content, options: PythonOptions, previous: Index | None
    ) -> dict[str, Array]:
        from batchwell_service.sources.python.sizes import image_sizes

        is_same = previous and all(
            previous.facts[key] == content.facts[key] for key in content.facts
        )
        earlier = previous["sizes"] if previous and is_same else None
        return {"sizes": image_sizes(content.dataset, options.image_field, earlier)}
