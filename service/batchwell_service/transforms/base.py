"""What every transform offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import FieldNames, Options, listed, overridable
from batchwell_service.base.yaml_file import as_typed
from batchwell_service.data import kinds

Sample = dict[str, Any]
Range = tuple[float, float]  # drawn uniformly


def ranging(low: float, high: float, around: float | None = None) -> list[Any]:
    """For a `Range` within these bounds. A number is itself, or a reach to both sides `around`."""

    def spelt_out(value: Any) -> Any:
        value = as_typed(value) if isinstance(value, str) else value  # as from a variable
        if not isinstance(value, int | float):
            return value
        return (value, value) if around is None else (max(around - value, low), around + value)

    def checked(pair: Range) -> Range:
        if not low <= pair[0] <= pair[1] <= high:
            raise ValueError(f"it should lie from {low:g} to {high:g}, with the lower number first")
        return pair

    return [BeforeValidator(spelt_out), AfterValidator(checked)]


def _entry(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("it should be a name such as 'my_project.data:blur', or have a 'type'")
    return {"function": value} if isinstance(value, str) else value


# A list of transforms, as it was written.
Entries = Annotated[
    tuple[Annotated[dict[str, Any], BeforeValidator(_entry)], ...], BeforeValidator(listed)
]


class TransformOptions(Options):
    p: float = overridable(1, ge=0, le=1)
    # Under `augment: false`, "augment" leaves it out, and None refuses it if it draws.
    when: Literal["augment", "always"] | None = "augment"
    ragged: FieldNames = ()


class CodeOptions(TransformOptions):
    """Of an entry that names the user's code."""

    args: dict[str, Any] = Field(default_factory=dict)
    when: Literal["augment", "always"] | None = None


class Setting(NamedTuple):
    """What a transform knows of its pipeline."""

    field_kinds: Mapping[str, kinds.Kind]  # the recipe's
    classes: Sequence[str] = ()
    # For each entry of its own option `transforms`, what runs that entry on a sample.
    inner: Sequence[Callable[[Any, np.random.Generator], Any]] = ()


class Transform(ABC):
    """Draws its parameters, and then applies them to a sample that a recipe has made."""

    options_type: ClassVar[type[TransformOptions]] = TransformOptions
    needs_picture: ClassVar[bool] = False  # then it runs on each of a sample's views by itself
    takes_canvas: ClassVar[bool] = False  # the picture may come, and go on, as a `Canvas`
    signature = ""  # names whatever decides its results, beside its options and code

    @classmethod
    def code_names(cls, options: Any) -> list[str]:
        """The user's callables that the options name, each as `module:name`."""
        return []

    def __init__(self, options: Any, setting: Setting) -> None:
        """Raises InvalidInput if it cannot work in this pipeline."""
        self.options, self.setting = options, setting
        if self.needs_picture and not isinstance(setting.field_kinds.get("image"), kinds.Picture):
            raise InvalidInput("it needs a recipe that gives a picture, such as 'image'")

    def draw(self, rng: np.random.Generator) -> Any:
        return None

    @abstractmethod
    def apply(self, sample: Any, drawn: Any) -> Any:
        """Returns another sample. The given one may share its arrays with a cache."""

    def users_objects(self) -> Any:
        """Where to look for random generators that the user's code keeps."""
        return self

    def warm_up(self) -> None:  # noqa: B027
        """Does slow one-time work, such as compiling, before a worker takes its first task."""


class BatchTransform(Transform):
    """Comes last. Its `apply` takes and returns a batch's samples, each with its `valid`."""
