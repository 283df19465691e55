"""Remembers what each file held when a worker first read it.

A worker that starts after a file was rewritten at the same size cannot know, but this can.
"""

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed
from batchwell_service.broker.task import Manifest
from batchwell_service.pipeline import Variant


class ContentLedger:
    def __init__(self) -> None:
        self._tables: dict[str, Array] = {}

    def check(self, variant: Variant, manifest: Manifest) -> None:
        for row, table, number, digest in manifest.digests:
            known = self._tables.get(table, np.zeros(0, np.uint32))
            if number >= len(known):
                known = self._tables[table] = np.pad(known, (0, number + 1))
            if known[number] not in (0, digest):
                raise Changed(
                    f"the data differ: {variant.row_name(row)} is not what it was when first "
                    "read; give all workers the same data, then restart the gateways"
                )
            known[number] = digest
