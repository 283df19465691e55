"""Where a loader stands, and how that is saved. All epoch logic is here."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Description, StepHeader

STATE_VERSION = 2  # format 1 is the same, but its fingerprint has no checksums
_VERSION = "version"  # of the pipeline


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    position: int = 0  # samples handed over, by all ranks together
    step: int = 0
    finished: bool = False


@dataclass(frozen=True)
class Order:
    """What gives a position its meaning."""

    fingerprint: str  # see `data_fingerprint`
    seed: int
    shuffle: bool
    global_batch_size: int


class Progress:
    skips_next_choice = False  # for a trainer that is about to choose an epoch that is past
    before_last_batch = Place()

    def __init__(self) -> None:
        self.restores = 0
        self._place = Place()
        # The next pass goes on at _place: it is the start, a checkpoint, or where an error struck.
        self._resumes = True
        self._chosen_epoch: int | None = None
        self._live_pass: object | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live_pass": None}

    @property
    def place(self) -> Place:
        """What a checkpoint should hold now."""
        if self._chosen_epoch is None or (self._live_pass and not self._place.finished):
            return self._place
        return self.next_start()

    @property
    def coming_epoch(self) -> int:
        is_under_way = self._live_pass and self._chosen_epoch is None
        return self._place.epoch if is_under_way else self.next_start().epoch

    @property
    def has_chosen_epoch(self) -> bool:
        return self._chosen_epoch is not None

    @property
    def gave_last_batch(self) -> bool:
        return self._place.finished

    def next_start(self, endless: bool = False) -> Place:
        place, chosen = self._place, self._chosen_epoch
        if chosen is not None:
            return place if self._resumes and chosen == place.epoch else Place(chosen)
        goes_on = (self._resumes or endless) and not place.finished
        return place if goes_on else Place(place.epoch + 1)

    def choose_epoch(self, epoch: int) -> None:
        if not self.skips_next_choice:
            self._chosen_epoch = epoch
        self.skips_next_choice = False

    def restore(self, place: Place) -> None:
        if self._chosen_epoch != place.epoch:
            self._chosen_epoch = None
        self._place, self._resumes, self._live_pass = place, True, None
        self.restores += 1

    def begin_pass(self, start: Place) -> object:
        self._place, self._resumes, self._chosen_epoch = start, False, None
        self._live_pass = token = object()
        return token

    def advance(self, token: object, header: StepHeader) -> None:
        """The pass that last handed over a batch has the say, so a look aside is forgotten."""
        self.before_last_batch = Place(header.epoch, header.start, header.step)
        self._place = Place(header.epoch, header.end, header.step + 1, header.last)
        self._live_pass, self._resumes = token, False

    def end_pass(self, token: object, failed: bool = False) -> None:
        if token and token is self._live_pass:
            self._live_pass, self._resumes = None, failed


def data_fingerprint(description: Description) -> str:
    """The rows' fingerprint, NAME=CHECKSUM for what was seen of their content, and the version.

    One string, since tools that restore into a template need the same keys in every format.
    """
    pairs = [*sorted(description.checksums.items()), (_VERSION, description.version)]
    return " ".join([description.plan_fingerprint, *(f"{name}={it}" for name, it in pairs)])


def version_of(order: Order) -> str:
    """Empty for a checkpoint that names none."""
    return _pairs(order).get(_VERSION, "")


def _pairs(order: Order) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in order.fingerprint.split()[1:])


def _has_other_content(saved: Order, current: Order) -> bool:
    """Only a checksum that both have can tell."""
    theirs, ours = _pairs(saved), _pairs(current)
    return any(theirs[name] != ours[name] for name in theirs.keys() & ours.keys() - {_VERSION})


def dump_state(place: Place, order: Order) -> dict[str, Any]:
    return {"version": STATE_VERSION, **asdict(place), **asdict(order)}


def is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and all(field.name in value for field in fields(Order))


def parse_state(state: Mapping[str, Any]) -> tuple[Place, Order]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise InvalidInput("this is not a loader's state; pass what state_dict() returned")
    if state["version"] not in (1, STATE_VERSION):
        raise InvalidInput(
            f"the loader's state has format {state['version']!r} and this Batchwell reads "
            f"{STATE_VERSION}; upgrade Batchwell"
        )
    for field in (*fields(Place), *fields(Order)):
        value = state.get(field.name)
        if type(value) is not field.type or (isinstance(value, int) and value < 0):
            raise InvalidInput(
                f"the loader's state has {field.name}={value!r}; "
                "pass what state_dict() returned, unchanged"
            )
    return (
        Place(**{field.name: state[field.name] for field in fields(Place)}),
        Order(**{field.name: state[field.name] for field in fields(Order)}),
    )


def fit_place(place: Place, saved: Order, current: Order, grouped: bool, strict: bool) -> Place:
    """The place at which a loader of order `current` goes on from a checkpoint."""
    for name in ("seed", "shuffle") if strict else ():
        theirs, ours = getattr(saved, name), getattr(current, name)
        if theirs != ours:
            raise InvalidInput(
                f"the checkpoint has {name}={theirs} and this loader {name}={ours}; pass "
                f"{name}={theirs}, or strict=False to go on in another order"
            )
    has_other_content = _has_other_content(saved, current)
    saved, current = (
        replace(order, fingerprint=order.fingerprint.partition(" ")[0])
        for order in (saved, current)
    )
    if strict and saved.fingerprint != current.fingerprint:
        raise InvalidInput(
            f"the checkpoint is from other data (fingerprint {saved.fingerprint}, now "
            f"{current.fingerprint}): files, annotations, filters, split, shares, buckets or "
            "subset differ; restore them, or pass strict=False to go on from the same position"
        )
    if strict and has_other_content:
        raise InvalidInput(
            "the checkpoint is from other data: the rows are as many, but their content or order "
            "differs; restore the data, or pass strict=False to go on from the same position"
        )
    if grouped and saved != current and place.position and not place.finished:
        if strict:
            raise InvalidInput(
                f"the checkpoint has a global batch size of {saved.global_batch_size} and this "
                f"loader {current.global_batch_size}, which groups the rows differently; keep "
                "batch_size x world_size, or pass strict=False to start the epoch again"
            )
        return Place(place.epoch)
    return place
