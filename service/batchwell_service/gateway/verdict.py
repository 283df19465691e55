"""Says what sets a trainer's pace, and what to do about it. docs/monitoring.md has the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from batchwell_service.gateway.meter import Period

# The most pressing first.
Bound = Literal["workers", "delivery", "trainer_or_delivery", "trainer", "starting", "idle"]
BOUNDS: tuple[Bound, ...] = get_args(Bound)

_NEGLIGIBLE_WAIT = 0.05
_OFTEN, _MOSTLY, _NEARLY_ALWAYS = 0.25, 0.75, 0.85
_SECONDS_TO_AWAIT_A_REPORT = 5.0
_LEAST_STEP_SECONDS = 0.001  # a loop with a shorter step would take any number of batches


@dataclass(frozen=True)
class Verdict:
    bound: Bound
    text: str
    more_workers: int | None = None


IDLE = Verdict("idle", "Idle: no trainer is reading.")


@dataclass(frozen=True)
class Supply:
    """A pipeline's side of things."""

    recent: Period
    work: Period  # the recent one, unless no batch was finished in it
    processes: int
    samples_per_second: float  # to all its trainers
    no_workers: str | None
    outage: str | None
    gateway_cpu: float


@dataclass(frozen=True)
class Demand:
    """A trainer's side."""

    recent: Period
    has_begun: bool

    @property
    def wait_share(self) -> float | None:
        return self.recent.share("waited", "reported") if self.recent["reported"] else None

    @property
    def samples_per_second(self) -> float:
        recent = self.recent
        if recent["reported"]:  # what is sent may sit in buffers for seconds
            return recent["taken_samples"] / recent["reported"]
        return recent.rate("samples")


def busy_share(pipeline: Period) -> float:
    return pipeline.share("seen_busy", "seen_processes")


def cause_of_waiting(trainer: Period, pipeline: Period) -> Literal["workers", "budget", "delivery"]:
    """Starving alone proves little: a stream also starves while it fills the buffers on the way."""
    starving = trainer.share("starving")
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
        return Verdict("delivery", f"Bound by delivery: {supply.outage}.")
    if supply.no_workers:
        return Verdict("workers", f"Bound by the workers: {supply.no_workers}.")
    bounds = [(_bound(supply, demand), demand) for demand in demands]
    bound, worst = min(bounds, key=lambda pair: (BOUNDS.index(pair[0]), -(pair[1].wait_share or 0)))
    who = "the trainer" if len(demands) == 1 else f"the worst off of {len(demands)} trainers"
    waits = f"{who} waits {worst.wait_share or 0:.0%} of its time"
    if bound == "workers":
        if worst.wait_share is None:
            waits = f"a stream waits for them {worst.recent.share('starving'):.0%} of its time"
        starved = [demand for each, demand in bounds if each == "workers"]
        more = _more_workers(supply, starved)
        return Verdict(bound, f"Bound by the workers: {waits}. {_on_workers(supply, more)}", more)
    if bound == "delivery":
        return Verdict(bound, f"Bound by delivery: {waits}. {_on_delivery(supply, worst.recent)}")
    if bound == "trainer":
        return Verdict(bound, f"Bound by the trainer: {waits}. Data is not what holds it back.")
    if bound == "trainer_or_delivery":
        return Verdict(
            bound,
            "Bound by the trainer or by delivery: the workers keep up. To tell which, the gateway "
            "needs the trainer's reports, and none have come.",
        )
    return Verdict(bound, "Starting: the first batches have yet to be measured.")


def _bound(supply: Supply, demand: Demand) -> Bound:
    recent = demand.recent
    if demand.wait_share is not None:
        if demand.wait_share < _NEGLIGIBLE_WAIT:
            return "trainer"
        return "workers" if recent.share("waited_for_workers", "waited") >= 0.5 else "delivery"
    if recent.seconds < _SECONDS_TO_AWAIT_A_REPORT:
        return "starting"
    if cause_of_waiting(recent, supply.recent) == "workers":
        return "workers"
    return "trainer_or_delivery" if demand.has_begun else "starting"


def _more_workers(supply: Supply, starved: Sequence[Demand]) -> int | None:
    """A trainer that never waited would take its samples in its own time alone."""
    unmet = 0.0
    for demand in starved:
        recent = demand.recent
        own_seconds = recent["reported"] - recent["waited"]
        if not recent["taken_samples"]:
            return None
        if own_seconds < max(recent["taken_batches"], 1) * _LEAST_STEP_SECONDS:
            return None
        unmet += recent["taken_samples"] / own_seconds - demand.samples_per_second
    # The processes at work for this pipeline, which jobs that share batches need only once.
    at_work = min(supply.recent.rate("working"), supply.processes) or supply.processes
    return max(math.ceil(at_work * unmet / supply.samples_per_second), 1)


def _on_workers(supply: Supply, more: int | None) -> str:
    work, busy = supply.work, busy_share(supply.recent)
    if not work["working"]:
        return "They have not finished a batch yet."
    if more is None:
        rate = work["made_samples"] / work["working"]
        advice = f"Each further worker process with a core of its own adds {rate:,.0f} samples/s."
    else:
        advice = (
            f"Add about {more} worker process{'es' if more > 1 else ''} to the "
            f"{supply.processes} at work, each with a core of its own."
        )
    reading = work.share("read", "working")
    advice += f" Reading takes {reading:.0%} of their time"
    advice += ", so faster storage would help as well." if reading >= 0.5 else "."
    if busy < 0.5:
        advice += f" They are only {busy:.0%} busy: look for a slow sample, or raise batch_size."
    return advice


def _on_delivery(supply: Supply, trainer: Period) -> str:
    if trainer.share("waited_for_budget", "waited") > 0.5:
        return "Workers stand idle because the gateway may hold too few batches; raise --budget."
    if trainer.share("receiving", "reported") >= _MOSTLY:
        cause = "the trainer's thread that decodes them has a full core; try normalize=False"
    elif supply.gateway_cpu >= _MOSTLY:
        cause = "the gateway has a full core; add a gateway"
    elif trainer.share("fetching") > 0.5:
        cause = "fetching them from the broker is slow; check Redis and the network to it"
    else:
        cause = (
            f"they reach the trainer at {trainer.rate('bytes') / 1e6:,.1f} MB/s; check the "
            "network, and that the trainer's machine has a core to spare"
        )
    return f"Batches are made in time, but {cause}."
