"""What every transform offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import FieldNames, Options
from batchwell_service.data import kinds


class TransformOptions(Options):
    p: float = pydantic.Field(1, ge=0, le=1)
    # Under `augment: false`, "augment" leaves it out, and None refuses it if it draws.
    when: Literal["augment", "always"] | None = "augment"
    ragged: FieldNames = ()


class Transform(ABC):
    """Draws its parameters, and then applies them to a sample that a recipe has made."""

    options_type: ClassVar[type[TransformOptions]] = TransformOptions
    needs_picture: ClassVar[bool] = False

    @classmethod
    def code_names(cls, options: Any) -> list[str]:
        """The user's callables that the options name, each as `module:name`."""
        return []

    @classmethod  # noqa: B027
    def check(cls, options: Any) -> None:
        """Raises InvalidInput before any data are opened. The named callables are loaded."""

    def __init__(self, options: Any, field_kinds: Mapping[str, kinds.Kind]) -> None:
        """`field_kinds` are the recipe's."""
        self.options, self.field_kinds = options, field_kinds
        if self.needs_picture and not isinstance(field_kinds.get("image"), kinds.Picture):
            raise InvalidInput("it needs a recipe that gives a picture, such as 'image'")

    def draw(self, rng: np.random.Generator) -> Any:
        return None

    @abstractmethod
    def apply(self, sample: Any, drawn: Any) -> Any:
        """Returns another sample. The given one may share its arrays with a cache."""

    def users_objects(self) -> Any:
        """Where to look for random generators that the user's code keeps."""
        return self
