"""Gives the parts of a gateway's batch the classes that they had in the user's dataset.

A gateway cannot make the trainer import a module or run a constructor of its choice. Only the
classes named here are built by calling them. A named tuple or dataclass is only filled in, and only
if the trainer has imported it.
"""

import collections
import dataclasses
import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchwell._settings import Columns
from batchwell.wire.batch import Origin
from batchwell.wire.errors import Error

_MAPPINGS = {"collections:OrderedDict", "transformers:BatchEncoding", "transformers:BatchFeature"}
_TV_TENSORS = {
    f"torchvision.tv_tensors:{name}"
    for name in ("BoundingBoxes", "Image", "KeyPoints", "Mask", "Video")
}
_MOST_FIELDS = 256


class Origins:
    """Those of one batch, as a tree of the batch's shape."""

    def __init__(self) -> None:
        self._own: Origin | None = None
        self._parts: dict[Any, Origins] = collections.defaultdict(Origins)

    @classmethod
    def of(cls, listed: Sequence[tuple[Sequence[Any], Origin]], columns: Columns) -> "Origins":
        root = cls()
        for path, origin in listed:
            node = root
            for key in path:
                node = node._parts[key]
            node._own = origin
        if columns is None:
            return root
        chosen, named = (
            cls(),
            columns.items() if isinstance(columns, Mapping) else enumerate(columns),
        )
        chosen._parts = {new: root._parts[key] for new, key in named if key in root._parts}
        return chosen

    def restore(self, batch: Any) -> Any:
        try:
            return self._restored(batch)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(
                f"a part of the batch cannot be given its class ({error!r:.200}); install the "
                "workers' versions of torchvision and transformers beside the trainer"
            ) from error

    def _restored(self, value: Any) -> Any:
        if self._parts:
            parts = dict(value) if isinstance(value, dict) else list(value)
            for key, origins in self._parts.items():
                parts[key] = origins._restored(parts[key])
            value = getattr(value, "_make", tuple)(parts) if isinstance(value, tuple) else parts
        if self._own is None:
            return value
        if isinstance(value, torch.Tensor):
            return _tensor(value, self._own)
        if isinstance(value, tuple):
            return _named_tuple(value, self._own.name)
        if self._own.name in _MAPPINGS:
            return (_library_class(self._own.name) or dict)(value)
        return _dataclass(value, self._own.name)


def _tensor(tensor: torch.Tensor, origin: Origin) -> torch.Tensor:
    facts = origin.facts
    if facts.get("dtype") == "bfloat16":
        is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
        tensor = torch.empty_like(tensor, dtype=torch.bfloat16, pin_memory=is_pinned).copy_(tensor)
    if origin.name not in _TV_TENSORS or not (kind := _library_class(origin.name)):
        return tensor
    keywords: dict[str, Any] = {
        name: facts[name] for name in ("format", "clamping_mode") if name in facts
    }
    if "canvas_size" in facts:
        keywords["canvas_size"] = tuple(facts["canvas_size"])
    made: torch.Tensor = kind(tensor, **keywords)
    return made


@functools.cache
def _library_class(name: str) -> Any:
    """None if the trainer lacks the library, and so could do nothing with the class."""
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ModuleNotFoundError:
        return None


def _imported_classes(name: str) -> list[type]:
    """A script that is its own factory has its own name in the workers, and is `__main__` here."""
    module, _, path = name.partition(":")
    found: list[Any] = [sys.modules.get(module), sys.modules.get("__main__")]
    for attribute in path.split("."):
        found = [getattr(each, "__dict__", {}).get(attribute) for each in found]
    return [each for each in found if isinstance(each, type) and not hasattr(each, "__del__")]


def _named_tuple(value: Any, name: str) -> Any:
    for kind in _imported_classes(name):
        if issubclass(kind, tuple) and getattr(kind, "_fields", None) == value._fields:
            return tuple.__new__(kind, value)
    return value


def _dataclass(values: dict[str, Any], name: str) -> Any:
    if len(values) > _MOST_FIELDS or any(key.startswith("__") for key in values):
        return values
    for kind in _imported_classes(name):
        if dataclasses.is_dataclass(kind):
            fields = {field.name for field in dataclasses.fields(kind)}
            if fields <= values.keys():
                made = object.__new__(kind)
                for key, value in values.items():
                    if key in fields:
                        object.__setattr__(made, key, value)
                    else:  # its __post_init__ added it
                        vars(made)[key] = value
                return made
    return _lookalike(name.replace(":", ".").rpartition(".")[2], values)


def _lookalike(name: str, values: dict[str, Any]) -> Any:
    return _lookalike_class(name, tuple(values))(**values)


@functools.lru_cache(64)
def _lookalike_class(name: str, fields: tuple[str, ...]) -> type:
    def reduce(self: Any) -> Any:  # no module holds the class
        return _lookalike, (name, vars(self))

    name = name if name.isidentifier() else "Batch"
    return dataclasses.make_dataclass(name, fields, namespace={"__reduce__": reduce})
