"""Says what sets a trainer's pace, and what to do about it. docs/monitoring.md has the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from batchwell_service.gateway.meter import Period

# The most pressing first.
Bound = Literal[
    "fault",
    "workers",
    "delivery",
    "recovering",
    "trainer_or_delivery",
    "trainer",
    "starting",
    "paused",
    "idle",
]
BOUNDS: tuple[Bound, ...] = get_args(Bound)
Cause = Literal["workers", "budget", "delivery"]

_NEGLIGIBLE_WAIT = 0.05
_OFTEN, _MOSTLY, _NEARLY_ALWAYS = 0.25, 0.75, 0.85
_SECONDS_TO_AWAIT_A_REPORT = 5.0
_LEAST_STEP_SECONDS = 0.001  # a loop with a shorter step would take any number of batches
_TITLES = {
    "fault": "Held up by a fault",
    "workers": "Bound by the workers",
    "delivery": "Bound by delivery",
    "trainer_or_delivery": "Bound by the trainer or by delivery",
    "trainer": "Bound by the trainer",
}


@dataclass(frozen=True)
class Verdict:
    bound: Bound
    reason: str
    more_workers: int | None = None  # 0 if more would not help, None if the number is unknown

    def described(self) -> dict[str, object]:
        text = f"{_TITLES.get(self.bound, self.bound.title())}: {self.reason.rstrip('.')}."
        return {"bound": self.bound, "text": text, "more_workers": self.more_workers}


IDLE = Verdict("idle", "no trainer is reading from this gateway")


@dataclass(frozen=True)
class Supply:
    """A pipeline's side of things."""

    recent: Period
    work: Period  # the recent one, unless no batch was finished in it
    processes: int
    outage: str | None
    slow_worker: str | None
    neighbour: str | None
    gateway_cpu: float


@dataclass(frozen=True)
class Demand:
    """A trainer's side."""

    recent: Period
    has_begun: bool
    hold_up: Verdict | None  # a fault or a pause that lasts, and makes the figures meaningless
    last_fault: str

    @property
    def wait_share(self) -> float | None:
        return self.recent.share("waited", "reported") if self.recent["reported"] else None

    @property
    def is_paused(self) -> bool:
        return self.hold_up is not None and self.hold_up.bound == "paused"

    @property
    def samples_per_second(self) -> float:
        recent = self.recent
        if self.is_paused:
            return 0.0
        if recent["reported"]:  # what is sent may sit in buffers for seconds
            return recent["taken_samples"] / recent["reported"]
        return recent.rate("samples")


def busy_share(pipeline: Period) -> float:
    return pipeline.share("seen_busy", "seen_processes")


def cause_of_waiting(trainer: Period, pipeline: Period, wait_share: float = 1.0) -> Cause:
    """Starving alone proves little: a stream also starves while it fills the buffers on the way."""
    if trainer.share("overtaken", "streaming") > wait_share / 2:
        return "workers"
    starving = trainer.share("starving", "streaming")
    if starving < _OFTEN:
        return "delivery"
    if busy_share(pipeline) >= _MOSTLY:
        return "workers"
    if trainer.share("cramped", "starving") > 0.5:
        return "budget"
    return "workers" if starving >= _NEARLY_ALWAYS else "delivery"


def judge(supply: Supply, demands: Sequence[Demand]) -> Verdict:
    """Goes by the trainer that fares worst, since a job's ranks wait for each other."""
    if not demands:
        return IDLE
    if supply.outage:
        return Verdict("delivery", supply.outage)
    bounds = [(_bound(supply, demand), demand) for demand in demands]
    bound, worst = min(bounds, key=lambda pair: (BOUNDS.index(pair[0]), -(pair[1].wait_share or 0)))
    if worst.hold_up:
        return worst.hold_up
    who = "the trainer" if len(demands) == 1 else f"the worst off of {len(demands)} trainers"
    waits = f"{who} waits {worst.wait_share or 0:.0%} of its time"
    if paused := sum(demand.is_paused for demand in demands):
        waits += f", and {paused} of them {'are' if paused > 1 else 'is'} paused"
    if bound == "workers":
        return _on_workers(supply, [each for it, each in bounds if it == "workers"], worst, waits)
    reasons = {
        "delivery": f"{waits}. {_on_delivery(supply, worst.recent)}",
        "recovering": f"{waits}, because of trouble that has passed: {worst.last_fault}",
        "trainer": f"{waits}. Data is not what holds it back. {supply.slow_worker or ''}".strip(),
        "trainer_or_delivery": "the workers keep up. To tell which, the gateway needs the "
        "trainer's reports, and none have come",
        "starting": "the first batches have yet to be measured",
    }
    return Verdict(bound, reasons[bound])


def _bound(supply: Supply, demand: Demand) -> Bound:
    recent = demand.recent
    if demand.hold_up:
        return demand.hold_up.bound
    if demand.wait_share is not None:
        if demand.wait_share < _NEGLIGIBLE_WAIT:
            return "trainer"
        if recent.share("waited_for_fault", "reported") >= _NEGLIGIBLE_WAIT / 2:
            return "recovering"
        return "workers" if recent.share("waited_for_workers", "waited") >= 0.5 else "delivery"
    if recent.seconds < _SECONDS_TO_AWAIT_A_REPORT:
        return "starting"
    if cause_of_waiting(recent, supply.recent) == "workers":
        return "workers"
    return "trainer_or_delivery" if demand.has_begun else "starting"


def _more_workers(supply: Supply, starved: Sequence[Demand]) -> int | None:
    """A trainer that never waited would take its samples in its own time alone."""
    work, unmet = supply.work, 0.0
    for demand in starved:
        recent = demand.recent
        own_seconds = recent["reported"] - recent["waited"]
        if not recent["taken_samples"]:
            return None
        if own_seconds < max(recent["taken_batches"], 1) * _LEAST_STEP_SECONDS:
            return None
        unmet += recent["taken_samples"] / own_seconds - demand.samples_per_second
    # Jobs that share batches are sent more samples than are made.
    cost = work["working"] / max(work["made_samples"], work["samples"])
    return max(math.ceil(unmet * cost), 1)


def _on_workers(supply: Supply, starved: Sequence[Demand], worst: Demand, waits: str) -> Verdict:
    # Workers that were idle while nobody waited, as during validation, may still be too few.
    work, busy = supply.work, worst.recent.share("waited_while_busy", "waited")
    if worst.wait_share is None:
        waits = f"a stream waits for them {worst.recent.share('starving'):.0%} of its time"
        busy = busy_share(supply.recent)
    opening = " ".join(filter(None, (f"{waits}.", supply.slow_worker, supply.neighbour)))
    if not work["working"]:
        return Verdict("workers", f"{opening} They have not finished a batch yet")
    has_idle = busy < 0.5
    more = 0 if has_idle else _more_workers(supply, starved)
    if more is None:
        rate = work["made_samples"] / work["working"]
        advice = f"Each further process with a core of its own adds {rate:,.0f} samples/s"
    elif more:
        advice = (
            f"Add about {more} worker process{'es' if more > 1 else ''} to the "
            f"{supply.processes} at work, each with a core of its own"
        )
    else:
        advice = (
            f"More workers would not help, as these are only {busy:.0%} busy: look for slow "
            "samples, or raise batch_size"
        )
    reading = work.share("read", "working")
    storage = ", so faster storage would help" if reading >= 0.5 else ""
    reason = f"{opening} {advice}. Reading takes {reading:.0%} of their time{storage}"
    return Verdict("workers", reason, more)


def _on_delivery(supply: Supply, trainer: Period) -> str:
    if trainer.share("waited_for_budget", "waited") > 0.5:
        return "Workers stand idle because the gateway may hold too few batches; raise --budget."
    if trainer.share("receiving", "reported") >= _MOSTLY:
        cause = "the trainer's thread that decodes them has a full core; try normalize=False"
    elif supply.gateway_cpu >= _MOSTLY:
        cause = "the gateway has a full core; raise --gateways, or add a machine"
    elif trainer.share("fetching", "streaming") > 0.5:
        cause = "fetching them from the broker is slow; check Redis and the network to it"
    else:
        speed = trainer["bytes"] / (trainer["streaming"] or trainer.seconds)
        cause = (
            f"they reach the trainer at {speed / 1e6:,.1f} MB/s; check the network, and that "
            "the trainer's machine has a core to spare"
        )
    return f"Batches are made in time, but {cause}."
