"""What a reload has made of each pipeline."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from batchwell_service.broker.notices import Outcome
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.pool import Pool

if TYPE_CHECKING:
    from batchwell_service.gateway.versions import Versions

log = logging.getLogger("batchwell")

_MOST_CHARACTERS = 4000


def outcomes_of(catalog: Catalog, pool: Pool | None, versions: "Versions | None") -> list[Outcome]:
    outcomes = []
    for name, listing in catalog.listings.items():
        newest = listing.newest
        if listing.change == "removed" and listing.rows_before is None and not listing.loading:
            continue
        change: str
        if listing.loading:
            change, detail = "scanning", listing.watch.progress if listing.watch else None
        elif listing.error:
            change, detail = "failed", listing.error
        elif newest and pool and newest.queue in pool.refusals and not pool.serves(newest.queue):
            change, detail = "failed", pool.refusals[newest.queue].message
        elif detail := versions.why_waiting(listing) if versions else None:
            change = "waiting"
        else:
            change = listing.change
        version, rows = (newest.version, len(newest.default)) if newest else (None, None)
        detail = detail and detail[:_MOST_CHARACTERS]
        outcomes.append(
            Outcome(name, change, version, rows, listing.rows_before, detail, listing.ended)
        )
    return outcomes


def log_outcomes(outcomes: Sequence[Outcome]) -> None:
    for each in outcomes:
        if each.change == "failed":
            state = f"stays at version {each.version}" if each.version else "is not served"
            log.error("%r %s: %s", each.pipeline, state, each.detail)
    log.info("reloaded: %s", ", ".join(f"{each.pipeline} {each.change}" for each in outcomes))
