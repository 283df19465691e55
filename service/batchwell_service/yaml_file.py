"""Reads YAML without the surprises of its version 1.1."""

import re
from pathlib import Path
from typing import Any

import yaml

from batchwell._errors import InvalidInput
from batchwell_service.text import read_text

_TAG = "tag:yaml.org,2002:"
_MAX_BYTES = 16 << 20
# Only these become other than text: `no`, `010`, `1:30` and dates stay as they were typed.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TAG + "str"
        return node


def read_yaml(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InvalidInput(f"{path} is over 16 MiB, so it is no settings file; check the path")
    text = read_text(path)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        typed = "".join(text.splitlines()[line : line + 1])
        raise InvalidInput(f"{path}, line {line + 1}: {error.problem}; {_advice(typed)}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidInput(f"{path} is not YAML: {str(error).splitlines()[0]}") from None


def _advice(line: str) -> str:
    if "\t" in line:
        return "use spaces, not tabs"
    if "${" in line:
        return "put a value that holds ${...} in quotes"
    if "\\" in line:
        return "write paths with forward slashes"
    return "mend the YAML there"
