"""Which values a trainer may give to an argument of the factory."""

import json
import math
import re
from typing import Annotated, Any, Self

import pydantic

from batchwell_service.base.options import Options, listed

_MOST = 2**31 - 1
_WORD = re.compile(r"(?!\.)[\w.+-]{1,100}")  # so that it leads out of no folder


class Allowed(Options):
    """Without `choices`, a value has the type of the argument's default."""

    choices: list[Any] | None = pydantic.Field(None, min_length=1)
    min: int | float = -_MOST
    max: int | float = _MOST

    @pydantic.model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("its min should not be above its max")
        return self

    def check_default(self, default: Any) -> None:
        if self.choices:
            return
        if not isinstance(default, int | float | str):
            raise ValueError(
                "has no number, text or truth value as its default; give it one in 'args', or "
                "list the values that it may take"
            )
        if isinstance(default, bool | str) and self.model_fields_set:
            raise ValueError(f"is {default!r}, and 'min' and 'max' are for numbers; remove them")

    def checked(self, value: Any, default: Any) -> Any:
        """The value in its one spelling. Raises ValueError with what it should be."""
        for choice in [default, *(self.choices or ())]:
            if value == choice and isinstance(value, bool) == isinstance(choice, bool):
                return choice
        if self.choices:
            raise ValueError(f"one of {json.dumps(self.choices, ensure_ascii=False)[1:-1]}")
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise ValueError("True or False")
        elif isinstance(default, str):
            if not (isinstance(value, str) and _WORD.fullmatch(value)):
                raise ValueError("one word of text, with no slash and no dot at its start")
        else:
            return self._number(value, float in map(type, (default, self.min, self.max)))
        return value

    def _number(self, value: Any, takes_fractions: bool) -> int | float:
        is_within = type(value) in (int, float) and self.min <= value <= self.max
        if not (is_within and (takes_fractions or value == math.floor(value))):
            kind = "number" if takes_fractions else "whole number"
            raise ValueError(f"a {kind} from {self.min} to {self.max}")
        return float(value) if takes_fractions else int(value)


def _by_name(value: Any) -> Any:
    if not isinstance(value, dict):
        names = listed(value)
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError("it should be like [size], or {size: {min: 8, max: 512}}")
        value = dict.fromkeys(names)
    return {
        name: {"choices": it} if isinstance(it, list) else {} if it is None else it
        for name, it in value.items()
    }


Overridable = Annotated[dict[str, Allowed], pydantic.BeforeValidator(_by_name)]
