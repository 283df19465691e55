"""Holds a worker process's dataset to the content that the scan found."""

import time

from batchwell.wire.errors import Changed, Error, Unavailable
from batchwell_service.data.index import LOCAL, Index, Texts
from batchwell_service.data.storage.disk import stamp_of
from batchwell_service.sources.files import RESCAN
from batchwell_service.sources.python.content import file_checksum
from batchwell_service.sources.python.dataset import Dataset

_SECONDS_FOR_SAMPLES = 2.0
_READS_OF_A_SAMPLE = 4


class ContentWatch:
    def __init__(self, dataset: Dataset, index: Index) -> None:
        self._dataset, self._facts = dataset, index.facts
        self._watched = list(Texts(index.arrays, f"{LOCAL}watched"))
        self._checked = list(Texts(index.arrays, f"{LOCAL}checked"))
        self._stamps: list[tuple[int, int, int]] | None = None

    def verify(self) -> None:
        """Looks at the content the first time, and whenever one of its files was touched."""
        if (stamps := list(map(stamp_of, self._watched))) == self._stamps:
            return
        try:
            self._verify_files()
            self._verify_samples()
        except OSError as error:
            raise Unavailable(f"a worker cannot read {self._dataset.name}: {error}") from None
        self._stamps = stamps

    def _verify_files(self) -> None:
        for path, (_, checksum) in zip(
            self._checked, sorted(self._facts["files"].items()), strict=True
        ):
            # A file that is gone is either held in memory, or fails its samples.
            if any(stamp_of(path)) and file_checksum(path) != checksum:
                raise self._changed(path)

    def _verify_samples(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_SAMPLES
        for item, scanned in self._facts["samples"].items():
            if fields := self._other_fields(int(item), scanned):
                field = f"the field {min(fields)!r} of " if min(fields) else ""
                raise self._changed(f"{field}sample {item}")
            if time.monotonic() > deadline:
                return

    def _other_fields(self, item: int, scanned: dict[str, str]) -> set[str]:
        """Those that are another, and the same, at every read. Chance is no change."""
        others: dict[str, str | None] | None = None
        for _ in range(_READS_OF_A_SAMPLE):
            try:
                now = self._dataset.digests(item)
            except Error:  # it will be reported when its turn comes
                return set()
            differing = {key: now.get(key) for key in scanned if now.get(key) != scanned[key]}
            others = differing if others is None else dict(others.items() & differing.items())
            if not others:
                break
        return set(others or ())

    def _changed(self, what: str) -> Changed:
        return Changed(
            f"the data of {self._dataset.name} have changed: {what} is not what it was at the "
            f"start; {RESCAN}, or, if "
            "the dataset draws its order when it is first read, draw that in its constructor"
        )
