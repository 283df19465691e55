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
from batchwell_service.sources.base import Need, Source
from batchwell_service.sources.files import RESCAN
from batchwell_service.sources.python.content import Content
from batchwell_service.sources.python.dataset import Dataset
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.sources.python.watch import ContentWatch
from batchwell_service.usercode.attempts import Attempt
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.importing import load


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
        options._dataset, length = content.dataset, content.dataset.length
        files = content.facts["files"]
        checksums = {f"file.{fingerprint(name)[:8]}": files[name] for name in files}
        # Names and arguments are left out, so that a checkpoint outlives edits to them.
        identity = fingerprint("python", length)
        return Scan(identity, content.arrays, content.facts | {"length": length}, checksums)

    @classmethod
    def classes_by_need(cls) -> dict[Need, type[Source]]:
        return {"sizes": MeasuredPythonSource}

    @classmethod
    def code_names(cls, options: PythonOptions) -> list[str]:
        return [options.factory, *filter(None, [options.collate])]

    def set_facts(self) -> dict[str, Any]:
        return {"list_fields": self.options.ragged}

    @functools.cached_property
    def _dataset(self) -> Dataset:
        """Made at first use, so that a gateway does not hold one."""
        dataset: Dataset = self.options._dataset or Dataset(self.options)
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

    def data_checksums(self, code: str) -> dict[str, str]:
        """Samples can be compared only under the same code, arguments and libraries."""
        samples = self.index.facts["samples"]
        libraries = Texts(self.index.arrays, f"{LOCAL}libraries")
        maker = [code, self.options.factory, self.options.portable()["args"], libraries[0]]
        name = fingerprint(maker, sorted(samples), self.index.facts["unsteady"])
        return self.index.checksums | {f"samples.{name[:8]}": fingerprint(samples)[:16]}

    def verify_content(self) -> None:
        self._watch.verify()

    def refuse_if_changed(self) -> None:
        self.verify_content()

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
    def scan(  # type: ignore[override]
        cls, options: PythonOptions, previous: Index | None, attempt: Attempt
    ) -> Scan:
        scan = super().scan(options, previous, attempt)
        # Only now, since the scan notes which libraries are loaded.
        from batchwell_service.sources.python.sizes import image_sizes

        earlier = previous["sizes"] if previous and previous.facts == scan.facts else None
        scan.arrays["sizes"] = image_sizes(options._dataset, options.image_field, earlier)
        return scan
