"""The entries of a `transforms` list, checked, and as a trainer overrides them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.transforms import FUNCTION, TRANSFORMS, Transform, TransformOptions
from batchwell_service.transforms.base import BatchTransform
from batchwell_service.usercode.importing import find_callable, find_class


class Step(NamedTuple):
    place: str  # such as "transforms[1]"
    name: str
    type: type[Transform]
    options: TransformOptions
    code_names: list[str]  # of the user's code behind it
    inner: tuple["Step", ...]  # the entries of its own option `transforms`

    @property
    def needs_picture(self) -> bool:
        return self.type.needs_picture or any(each.needs_picture for each in self.inner)

    def described(self) -> dict[str, Any]:
        inner = {"transforms": [each.described() for each in self.inner]} if self.inner else {}
        return {"type": self.name, **self.options.portable(), **inner}


Steps = tuple[Step, ...]


def parse_steps(entries: Sequence[Mapping[str, Any]], key: str, where: str, folder: Path) -> Steps:
    """`key` is the list's place in its pipeline, and `where` the pipeline's."""
    steps = []
    for number, entry in enumerate(entries):
        place, name = f"{key}[{number}]", entry.get("type", FUNCTION)
        here = f"{where}.{place}"
        found = find_class(name, TRANSFORMS, Transform, folder, here)
        options = found.options_type.parse(
            {k: entry[k] for k in entry if k != "type"}, here, folder
        )
        if issubclass(found, BatchTransform) and (key, number) != ("transforms", len(entries) - 1):
            raise InvalidInput(
                f"{here}: {name} works on a batch; put it last in the pipeline's list"
            )
        names = found.code_names(options)
        for each in names:
            find_callable(each, folder, here)
        inherited = {"when": "always"} if options.when == "always" else {}
        own = [inherited | each for each in getattr(options, "transforms", ())]
        inner = parse_steps(own, f"{place}.transforms", where, folder)
        steps.append(Step(place, name, found, options, names + [name] * (":" in name), inner))
    return tuple(steps)


def every(*lists: Steps) -> Iterator[Step]:
    for step in (step for steps in lists for step in steps):
        yield step
        yield from every(step.inner)


def overridden(lists: Sequence[Steps], overrides: Any, where: str) -> list[Steps]:
    """A key of `overrides` is a type, which means all its entries, or an entry's place."""
    if not isinstance(overrides, Mapping) or not all(
        isinstance(v, Mapping) for v in overrides.values()
    ):
        raise InvalidInput(f"{where}: write 'transforms' like {{'mixup_cutmix': {{'p': 0}}}}")

    def keys_of(step: Step) -> list[str]:
        number = step.place.removeprefix("transforms[").removesuffix("]")
        return [step.name, step.place, *([number] if number.isdecimal() else [])]

    known = {key for step in every(*lists) for key in keys_of(step)}
    for key in sorted(overrides.keys() - known):
        advice = suggest(key, known) if known else "the pipeline has none"
        raise InvalidInput(f"{where}: there is no transform {key!r}; {advice}")

    def changed(step: Step) -> Step:
        values = {k: v for key in keys_of(step) for k, v in overrides.get(key, {}).items()}
        options = (
            step.options.overridden(values, f"{where}: {step.place}") if values else step.options
        )
        return step._replace(options=options, inner=tuple(map(changed, step.inner)))

    return [tuple(map(changed, steps)) for steps in lists]
