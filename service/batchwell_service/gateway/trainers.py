"""What a gateway measures of one trainer, across the streams that it opens one after another."""

import time

from batchwell.wire.messages import Report, Request, StepHeader
from batchwell_service.broker.task import Manifest
from batchwell_service.gateway.meter import Meter
from batchwell_service.gateway.verdict import cause_of_waiting

_MAX_NAME_CHARACTERS = 100


class Trainer:
    """A stream is "starving" while its next batch has yet to be made."""

    def __init__(self, number: int, request: Request, pipeline: Meter, is_alone: bool) -> None:
        self.number, self.name = number, ""
        self.request = request
        self.epoch, self.position = request.epoch, request.position
        self.meter = Meter()
        self.streams = 0
        self.last_closed = time.monotonic()
        self._pipeline, self._is_alone = pipeline, is_alone
        self._last_report = self.meter.mark(), pipeline.mark()

    def stream_opened(self, request: Request) -> None:
        self.request = request
        self.streams += 1

    def stream_closed(self) -> None:
        self.streams -= 1
        self.last_closed = time.monotonic()

    def count_starving(self, seconds: float, is_cramped: bool) -> None:
        self.meter.totals["starving"] += seconds
        self.meter.totals["cramped"] += seconds * is_cramped
        self._pipeline.totals["starving"] += seconds

    def count_sent(
        self, header: StepHeader, samples: int, manifest: Manifest, fetching: float
    ) -> None:
        self.epoch, self.position = header.epoch, header.end
        for totals in (self.meter.totals, self._pipeline.totals):
            totals["batches"] += 1
            totals["samples"] += samples
            totals["bytes"] += manifest.size
            totals["bad_samples"] += manifest.bad_samples
            totals["fetching"] += fetching
        if self.meter.totals["batches"] == 1:  # start-up says nothing of the pace
            self.meter.restart_window()
            if self._is_alone:
                self._pipeline.restart_window()
            self._last_report = self.meter.mark(), self._pipeline.mark()

    def count_report(self, report: Report) -> None:
        """Blames the wait at once, on what the gateway saw in the same seconds."""
        own_mark, pipeline_mark = self._last_report
        self._last_report = self.meter.mark(), self._pipeline.mark()
        cause = cause_of_waiting(self.meter.since(own_mark), self._pipeline.since(pipeline_mark))
        self.name = report.name[:_MAX_NAME_CHARACTERS]
        waited = min(report.wait_seconds, report.seconds)
        for totals in (self.meter.totals, self._pipeline.totals):
            totals["reported"] += report.seconds
            totals["waited"] += waited
            totals[f"waited_for_{cause}"] += waited
            totals["receiving"] += report.receive_seconds
            totals["taken_batches"] += report.batches
            totals["taken_samples"] += report.samples
