"""Reads YAML without the surprises of its version 1.1."""

import re
from pathlib import Path
from typing import Any

import yaml

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_text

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
# What double quotes make of "C:\temp\new". A line break alone is no sign: "Q:\nwhat" is a prompt.
_MANGLED_PATH = re.compile(r"[A-Za-z]:(?![ -~])[^ ]*[\0-\t\v\f\x0e-\x1f\x85\u2028\u2029][^ ]*")
_PATH_ADVICE = "write paths with forward slashes, or in single quotes"
_NO_BREAK_ADVICE = "replace the non-breaking spaces (U+00A0) with plain ones"


class TaggedText(str):
    """What was written after `!!str`."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._made_text: set[yaml.Node] = set()  # keys that were typed as numbers and the like

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        is_tagged = self.peek_event().tag == _TAG + "str"  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        node.value = TaggedText(node.value) if is_tagged else node.value
        if not node.style and re.search("(^-?|:)\xa0", node.value):  # like an indent or a space
            problem, advice = f"cannot read {node.value!r:.60}", _NO_BREAK_ADVICE
        elif node.style == '"' and _MANGLED_PATH.fullmatch(node.value):
            problem = f"in double quotes, backslashes make control characters: {node.value!r:.60}"
            advice = _PATH_ADVICE
        else:
            return node
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note=advice)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.tag != _TAG + "str":
                    self._made_text.add(key)
                key.tag = _TAG + "str"
                if key.value == "args":
                    self._refuse_keys_made_text(value)
        return node

    def _refuse_keys_made_text(self, args: yaml.Node) -> None:
        """The user's code would look up 1, and the key would be "1"."""
        waiting, seen = [args], set()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if isinstance(node, yaml.SequenceNode):
                waiting += node.value
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key in self._made_text:
                        raise yaml.MarkedYAMLError(
                            problem=f"the key {key.value} under 'args' would arrive as text",
                            problem_mark=key.start_mark,
                            note="quote it and convert it in your code, or use a list of pairs",
                        )
                    waiting.append(value)


def as_typed(text: str) -> Any:
    """The number, truth value or None that `text` is without quotes; or else `text` itself."""
    forms = (_SCALARS[name] for name in ("null", "bool", "int", "float"))
    is_other = 0 < len(text) <= 100 and any(re.fullmatch(form, text) for form in forms)
    return yaml.load(text, _Loader) if is_other else text


def read_yaml(path: Path, encoding: str | None = None) -> Any:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InvalidInput(f"{path} is over 16 MiB, so it is no settings file; check the path")
    text = read_text(path, encoding)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        is_unclosed = error.context == "while scanning a quoted scalar"  # found only at the end
        mark = error.context_mark if is_unclosed else error.problem_mark
        line = mark.line if mark else 0
        typed = "".join(text.splitlines()[line : line + 1])
        advice = error.note or _advice(typed)
        raise InvalidInput(f"{path}, line {line + 1}: {error.problem}; {advice}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidInput(f"{path} is not YAML: {str(error).splitlines()[0]}") from None


def _advice(line: str) -> str:
    if "\t" in line:
        return "use spaces, not tabs"
    if "\xa0" in line:
        return _NO_BREAK_ADVICE
    if "${" in line:
        return "put a value that holds ${...} in quotes"
    if "\\" in line:
        return _PATH_ADVICE
    return "mend the YAML there"
