"""What a gateway measures of one trainer, across the streams that it opens one after another."""

import time

from batchwell.wire.messages import REPORT_SECONDS, Report, Request, StepHeader
from batchwell_service.broker.task import Manifest
from batchwell_service.gateway.meter import WINDOW_SECONDS, Meter
from batchwell_service.gateway.verdict import Cause, Demand, Verdict, busy_share, cause_of_waiting

_MAX_NAME_CHARACTERS = 100
_GRACE_SECONDS, _LONGEST_GAP = REPORT_SECONDS + 0.5, 15.0
_MISSED_REPORTS, _RESTING_SECONDS = 4, 60.0
_DROPPED_SECONDS = 300.0  # for which one is listed whose stream was ended while it was suspended
_FAULT_SECONDS = 2.0  # a stream names a fault that lasts more often than this
_LEAST_STREAMING_SECONDS = 0.5


class Trainer:
    """A stream is "starving" while its next batch has yet to be made.

    Behind a load balancer its streams come and go, so shares are of the time spent "streaming".
    """

    def __init__(self, request: Request, pipeline: Meter, is_alone: bool) -> None:
        self.number, self.name = 0, ""
        self.request = request
        self.epoch, self.position = request.epoch, request.position
        self.meter = Meter()
        self.streams = 0
        self._pipeline, self._is_alone = pipeline, is_alone
        self._last_blamed = self.meter.mark(), pipeline.mark()
        self._cause: Cause | None = None
        self._busy_share = 0.0
        self._seen_at = self._active_at = self._sent_at = time.monotonic()
        self._reported_at = self._fault_at = -float("inf")
        self._longest_gap = self._resting = 0.0
        self._fault = Verdict("fault", "")
        self._was_dropped = False
        self._report_seconds = REPORT_SECONDS

    @property
    def absent_seconds(self) -> float:
        return 0.0 if self.streams else time.monotonic() - self._seen_at

    @property
    def has_left(self) -> bool:
        """One that has come back before, as from another gateway, is given time to do so again."""
        grace = _GRACE_SECONDS + 2 * min(self._longest_gap, _LONGEST_GAP)
        return self.absent_seconds > (_DROPPED_SECONDS if self._was_dropped else grace)

    def demand(self) -> Demand:
        has_begun = bool(self.meter.totals["batches"])
        return Demand(self.meter.recent(), has_begun, self._hold_up(), self._fault.reason)

    def tick(self) -> None:
        """Reports move the window themselves, so that it holds one even where they are rare."""
        if self.streams:
            self._see()
        if self._is_suspended():  # this time says nothing of what it waits for
            self._last_blamed = self.meter.mark(), self._pipeline.mark()
        if time.monotonic() - self._reported_at > 4 * WINDOW_SECONDS:
            self.meter.tick()

    def stream_opened(self, request: Request) -> None:
        self._active_at = self._see()
        self.request = request
        self.streams += 1

    def stream_closed(self, by_gateway: bool) -> None:
        is_suspended = self._is_suspended()
        self._see()
        self._was_dropped = by_gateway and is_suspended
        self.streams -= 1

    def note_fault(self, fault: Verdict) -> None:
        """It takes the blame from the last batch that was sent until the next."""
        self._fault, self._fault_at = fault, time.monotonic()

    def count_starving(self, seconds: float, is_cramped: bool, is_overtaken: bool) -> None:
        """A batch is overtaken if the last one that was asked for is done before it."""
        self._active_at = time.monotonic()
        self.meter.totals["starving"] += seconds
        self.meter.totals["cramped"] += seconds * is_cramped
        self.meter.totals["overtaken"] += seconds * (is_overtaken and not is_cramped)
        self._pipeline.totals["starving"] += seconds

    def count_sent(
        self, header: StepHeader, samples: int, manifest: Manifest, fetching: float
    ) -> None:
        now = self._see()
        if self._fault_at > self._sent_at:
            self.meter.totals["faulty"] += now - self._sent_at
        self._sent_at = self._active_at = now
        self.epoch, self.position = header.epoch, header.end
        self._report_seconds = max(header.quiet, REPORT_SECONDS)
        for totals in (self.meter.totals, self._pipeline.totals):
            totals["batches"] += 1
            totals["samples"] += samples
            totals["bytes"] += manifest.size
            totals["bad_samples"] += manifest.bad_samples
            totals["fetching"] += fetching
        if self.meter.totals["batches"] == 1 and not self.meter.totals["reported"]:
            self.meter.restart_window()  # start-up says nothing of the pace
            if self._is_alone:
                self._pipeline.restart_window()
            self._last_blamed = self.meter.mark(), self._pipeline.mark()

    def count_report(self, report: Report, uptime: float) -> None:
        """Blames the wait at once, on what the gateway saw in the same seconds."""
        self._reported_at = self._active_at = self._see()
        self.name = report.name[:_MAX_NAME_CHARACTERS]
        waited = min(report.wait_seconds, report.seconds)
        self._resting = 0.0 if report.batches or waited else self._resting + report.seconds
        seen = self.meter.since(self._last_blamed[0])
        faulty = waited if self._fault_at > self._sent_at else min(waited, seen["faulty"])
        if report.seconds > uptime and not self.meter.totals["reported"]:
            faulty, self._fault = waited, Verdict("recovering", "the gateway was restarted")
            if not self.meter.totals["batches"]:
                self.note_fault(self._fault)
        if seen["streaming"] >= _LEAST_STREAMING_SECONDS:
            pipeline = self._pipeline.since(self._last_blamed[1])
            self._cause = cause_of_waiting(seen, pipeline, waited / report.seconds)
            self._busy_share = busy_share(pipeline)
            self._last_blamed = self.meter.mark(), self._pipeline.mark()
        if waited > faulty and not self._cause:  # it waited at another gateway
            return
        for totals in (self.meter.totals, self._pipeline.totals):
            totals["reported"] += report.seconds
            totals["waited"] += waited
            totals["waited_for_fault"] += faulty
            totals[f"waited_for_{self._cause or 'fault'}"] += waited - faulty
            totals["waited_while_busy"] += waited * self._busy_share
            totals["receiving"] += report.receive_seconds
            totals["taken_batches"] += report.batches
            totals["taken_samples"] += report.samples
        self.meter.tick()

    def _hold_up(self) -> Verdict | None:
        now = time.monotonic()
        if self._fault_at > max(self._sent_at, now - _FAULT_SECONDS):
            return self._fault
        if self._is_suspended():
            return Verdict(
                "paused",
                f"the trainer has neither read nor reported for {now - self._active_at:.0f} s. "
                "It is suspended, in a debugger, or cut off",
            )
        if self._resting > _RESTING_SECONDS:
            return Verdict("paused", f"the trainer has taken no batch for {self._resting:.0f} s")
        return None

    def _is_suspended(self) -> bool:
        is_expected = (self.streams or self._was_dropped) and self.meter.totals["reported"]
        silence = time.monotonic() - self._active_at
        return bool(is_expected) and silence > _MISSED_REPORTS * self._report_seconds

    def _see(self) -> float:
        now, self._was_dropped = time.monotonic(), False
        if self.streams:
            self.meter.totals["streaming"] += now - self._seen_at
        else:
            self._longest_gap = max(self._longest_gap, now - self._seen_at)
        self._seen_at = now
        return now
