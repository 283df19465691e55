"""Fills in ${VAR} and ${VAR:-default}. After parsing, so a value cannot add YAML."""

import os
import re
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.yaml_file import TaggedText, as_typed

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
# These take numbers and text alike. Any other option makes of text the type that it needs.
_OF_ANY_TYPE = ("args", "overridable", "image_field")
# A version such as 1.10 or a commit such as 12e3456, whose spelling a number would lose.
_MAY_BE_A_NAME = re.compile(r"\d+\.\d+0|\d+[eE]\d\d+")


def expand(value: Any, where: str, takes_any_type: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: expand(item, f"{where}.{key}", takes_any_type or key in _OF_ANY_TYPE)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [expand(item, where, takes_any_type) for item in value]
    if not isinstance(value, str):
        return value
    text = str(_VARIABLE.sub(lambda match: _look_up(match, where), value))
    if isinstance(value, TaggedText) or not (whole := _VARIABLE.fullmatch(value)):
        return text
    name, default = whole.groups()
    if default is not None and isinstance(as_typed(default), str):
        return text
    if not takes_any_type:
        return None if default and as_typed(default) is as_typed(text) is None else text
    if _MAY_BE_A_NAME.fullmatch(text) and not (default and as_typed(default) is not None):
        raise InvalidInput(
            f"{where}: {name} is {text}, which may be a name or a number; write "
            f'!!str "${{{name}}}" for text, or give it a number as its default: "${{{name}:-1}}"'
        )
    return as_typed(text)


def _look_up(match: re.Match[str], where: str) -> str:
    name, default = match.groups()
    found = os.environ.get(name) or default
    if found is None:
        raise InvalidInput(f"{where} uses ${{{name}}}, which is not set; export {name}")
    return found
