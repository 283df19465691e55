"""The `mix` source's options."""

import math
from fractions import Fraction
from typing import Any

import pydantic

from batchwell_service.base.class_names import ClassNames
from batchwell_service.base.options import Options

_FINEST = 2**30  # parts of a whole; more would overflow the schedule's 64 bits


class MixOptions(Options):
    # Left out of dumps, since it holds paths. Each source's own options stand for it.
    sources: tuple[dict[str, Any], ...] = pydantic.Field(min_length=1, max_length=255, exclude=True)
    classes: ClassNames = None

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> "MixOptions":
        _ = self.weights
        return self

    @property
    def weights(self) -> list[int | None]:
        """As the smallest whole numbers in their proportion, or None if none is given."""
        if not any("weight" in each for each in self.sources):
            return [None] * len(self.sources)
        weights = [_weight(each.get("weight"), at) for at, each in enumerate(self.sources)]
        shares = [weight / sum(weights) for weight in weights]
        parts = min(math.lcm(*(share.denominator for share in shares)), _FINEST)
        return [max(round(share * parts), 1) for share in shares]


def _weight(value: Any, place: int) -> Fraction:
    if value is None:
        raise ValueError(f"sources[{place}] has no weight; give one to every source, or to none")
    try:
        if (weight := Fraction(str(value))) > 0:
            return weight
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError(f"sources[{place}] has the weight {value!r}; write a number above 0")
