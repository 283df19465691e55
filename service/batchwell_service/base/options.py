"""The base of every option set, and its one-line errors."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, ValidationInfo

from batchwell.wire.errors import InvalidInput


def suggest(word: object, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(names)}"


def overridable(default: Any, **constraints: Any) -> Any:
    """An option that a trainer may change. It must open no file and rebuild no index."""
    return pydantic.Field(default, json_schema_extra={"overridable": True}, **constraints)


class Url(pydantic.RootModel[str], frozen=True):
    """Data in object storage or on a web server."""

    def __str__(self) -> str:
        """Without the password and the query, which may hold secrets."""
        shown = re.sub(r"(?<=://)[^/]*@", "", self.root)
        return shown.partition("?")[0] if shown.startswith("http") else shown


_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_CONTROL = re.compile("[\0-\x1f\x85\u2028\u2029]")


def _path_or_url(value: Any, info: ValidationInfo) -> Path | Url:
    if not (isinstance(value, str) and (scheme := _SCHEME.match(value))):
        return _from_the_files_folder(value, info)
    if scheme[1].lower() not in ("s3", "gs", "https", "http"):
        raise ValueError("a URL should begin with s3://, gs:// or https://")
    return Url(scheme[0].lower() + value[scheme.end() :])


def _from_the_files_folder(value: Any, info: ValidationInfo) -> Path:
    if isinstance(value, str) and _SCHEME.match(value):
        raise ValueError("this source reads only local files; copy or mount the data")
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or value == "":
        raise ValueError("it should be a path")
    folder, text = (info.context or {}).get("folder", ""), os.path.expanduser(str(value))
    if not os.path.lexists(os.path.join(folder, text)):  # it may have been typed on Windows
        if _CONTROL.search(text):
            raise ValueError(
                "it does not exist; in double quotes a backslash makes a control character, so "
                "write the path with forward slashes, or in single quotes"
            )
        text = os.path.expanduser(text.replace("\\", "/"))
    return Path(folder, text).absolute()


def listed(value: Any) -> Any:
    """For a list whose only entry may stand alone."""
    return [] if value is None else [value] if isinstance(value, str | dict) else value


def both_sides(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _each_channel(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,) * 3


def as_list(value: Any) -> list[Any]:
    """As `listed`, where the entries may be of any type."""
    return list(value) if isinstance(value, list | tuple) else [value]


FieldNames = Annotated[tuple[str, ...], BeforeValidator(lambda it: list(map(str, as_list(it))))]
DataPath = Annotated[Path, BeforeValidator(_from_the_files_folder)]
DataLocation = Annotated[Path | Url, BeforeValidator(_path_or_url)]
_Side = Annotated[int, pydantic.Field(ge=1, le=8192)]
Size = Annotated[tuple[_Side, _Side], BeforeValidator(both_sides)]  # height, width
_Level = Annotated[int, pydantic.Field(ge=0, le=255)]
Color = Annotated[tuple[_Level, _Level, _Level], BeforeValidator(_each_channel)]  # R, G, B
Mean = Annotated[tuple[float, float, float], BeforeValidator(_each_channel)]
_Spread = Annotated[float, pydantic.Field(gt=0)]
Std = Annotated[tuple[_Spread, _Spread, _Spread], BeforeValidator(_each_channel)]


class Options(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def parse(cls, values: Any, where: str, folder: Path | None = None) -> Self:
        """`where` begins the error message; relative paths start at `folder`."""
        if not isinstance(values, Mapping):
            raise InvalidInput(f"{where} should be a mapping of options, not {values!r:.60}")
        for key in values:
            if key not in cls.model_fields:
                raise InvalidInput(
                    f"{where}: unknown key {key!r}; {suggest(key, cls.model_fields)}"
                )
        try:
            return cls.model_validate(values, context={"folder": folder or ""})
        except pydantic.ValidationError as error:
            raise InvalidInput(f"{where}: {_explain(error.errors()[0])}") from None

    @classmethod
    def overridable_names(cls) -> set[str]:
        fields = cls.model_fields.items()
        return {key for key, field in fields if field.json_schema_extra == {"overridable": True}}

    def overridden(self, overrides: Mapping[str, Any], where: str) -> Self:
        for key in overrides:
            if key in type(self).model_fields and key not in self.overridable_names():
                raise InvalidInput(
                    f"{where}: a trainer cannot override {key!r}; set it in the pipelines file"
                )
        return self.parse({**self.model_dump(), **overrides}, where)

    def differences(self, other: Self) -> dict[str, Any]:
        """The overrides that make these options of `other`."""
        theirs = other.portable()
        return {key: value for key, value in self.portable().items() if value != theirs[key]}

    def portable(self) -> dict[str, Any]:
        """As JSON values, without the paths and URLs, which differ between machines."""
        return self.model_dump(mode="json", exclude=_locations(self))

    def locations(self) -> list[Path | Url]:
        return list(_each_location(self))


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, pydantic.BaseModel | dict):
        return dict(value).items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _each_location(value: Any) -> Iterable[Path | Url]:
    if isinstance(value, Path | Url):
        return [value]
    return (each for _, part in _parts(value) for each in _each_location(part))


def _locations(value: Any) -> Any:
    """Where in `value` the paths and URLs are, in the form of pydantic's `exclude`."""
    if isinstance(value, Path | Url):
        return True
    return {key: found for key, part in _parts(value) if (found := _locations(part))}


def _explain(problem: Any) -> str:
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = re.sub(r"^Value error, ", "", problem["msg"])
    if problem["type"] == "missing":
        is_item = isinstance(problem["loc"][-1], int)
        return f"{name} has too few values" if is_item else f"{name!r} is missing; add it"
    if not name:
        return message
    name = f"a value of {name}" if isinstance(problem["loc"][-1], int) else name
    return f"{name} is {problem['input']!r:.60}, but {message[0].lower()}{message[1:]}"
