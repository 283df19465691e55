"""The arguments of a pipeline's factories that a trainer may set."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Options, suggest
from batchwell_service.pipeline.choice import ChoiceOptions
from batchwell_service.pipeline.sourcing import Sourcing
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.sources.python.overridable import Allowed
from batchwell_service.usercode.importing import load


class Arguments:
    def __init__(self, source: Sourcing, recipe_options: type[Options]) -> None:
        self._recipes_fields = recipe_options.model_fields
        self._recipes_overridable = recipe_options.overridable_names()
        self._allowed: dict[str, Allowed] = {}
        self._fixed: set[str] = set()
        self.defaults: dict[str, Any] = {}
        for each in source:
            if isinstance(options := each.options, PythonOptions):
                self._fixed.update(options.args, options.paths)
                for name in options.overridable:
                    try:
                        self._add(name, options)
                    except ValueError as error:
                        raise InvalidInput(f"{each.where}.overridable: {name!r} {error}") from None

    def _add(self, name: str, options: PythonOptions) -> None:
        if name in options.paths:
            raise ValueError("is in 'paths', and a trainer can name no path; remove it")
        if name == "transforms" or not name.isidentifier():
            raise ValueError("cannot be a key of a loader's options; rename the argument")
        allowed, default = options.overridable[name], _default_of(name, options)
        allowed.check_default(default)
        known = self._allowed.setdefault(name, allowed), self.defaults.setdefault(name, default)
        if known != (allowed, default):
            raise ValueError("has another default or other values in another source; align them")

    def divide(
        self, options: Mapping[str, Any], where: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments that differ from their defaults, and the options that are for others.

        A name that the recipe takes too, such as `augment`, goes to both.
        """
        arguments, rest = {}, {}
        for key, value in options.items():
            if key not in self._allowed:
                self._refuse_unless_for_others(key, where)
                rest[key] = value
                continue
            try:
                checked = self._allowed[key].checked(value, self.defaults[key])
            except ValueError as error:
                raise InvalidInput(
                    f"{where}: {key} is {value!r:.60}, but it should be {error}"
                ) from None
            if checked is not self.defaults[key]:
                arguments[key] = checked
            if key in self._recipes_overridable:
                rest[key] = value
        return arguments, rest

    def _refuse_unless_for_others(self, key: str, where: str) -> None:
        if key in self._recipes_fields or key in ("transforms", *ChoiceOptions.model_fields):
            return
        if key in self._fixed:
            raise InvalidInput(
                f"{where}: a trainer cannot set {key!r}; set it in the pipelines file, or list it "
                "there under the source's 'overridable'"
            )
        if self._allowed:
            known = {*self._allowed, *self._recipes_overridable}
            raise InvalidInput(f"{where}: unknown key {key!r:.100}; {suggest(key, known)}")


def _default_of(name: str, options: PythonOptions) -> Any:
    if name in options.args:
        return options.args[name]
    parameters: Mapping[str, inspect.Parameter] = {}
    with contextlib.suppress(TypeError, ValueError):  # compiled code may have no signature
        parameters = inspect.signature(load(options.factory)).parameters
    if name not in parameters:
        advice = f", or {suggest(name, parameters)}" if parameters else ""
        raise ValueError(f"is no argument of {options.factory}; put it in 'args'{advice}")
    if not isinstance(default := parameters[name].default, int | float | str | None):
        raise ValueError("has no plain default; give it one in 'args'")
    return default
