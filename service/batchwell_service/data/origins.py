"""Notes the class of a part of a sample, where a trainer can make that class again."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from batchwell.wire.batch import DictOf, Origin

_MAPPINGS = {("transformers", "BatchEncoding"), ("transformers", "BatchFeature")}
_MAPPINGS.add(("collections", "OrderedDict"))


def is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_bfloat16(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


def by_name(value: Any) -> Origin:
    return Origin(f"{type(value).__module__}:{type(value).__qualname__}", {})


def fields_of(value: Any) -> dict[str, Any]:
    """A dataclass's, with whatever else it has been given."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})


def like_mapping(items: dict[Any, Any], mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    if isinstance(mapping, DictOf):
        return DictOf(items, mapping.origin)
    for kind in type(mapping).__mro__:
        if (name := (kind.__module__.partition(".")[0], kind.__name__)) in _MAPPINGS:
            return DictOf(items, Origin(":".join(name), {}))
    return items


def of_tensor(tensor: Any, is_stacked: bool = False) -> Origin | None:
    """torchvision's tensors are plain ones once they are stacked, as in torch."""
    facts: dict[str, Any] = {"dtype": "bfloat16"} if is_bfloat16(tensor) else {}
    for kind in () if is_stacked else type(tensor).__mro__:
        if kind.__module__.startswith("torchvision.tv_tensors."):
            own = vars(tensor)
            if "format" in own:
                facts["format"] = own["format"].name
            if "canvas_size" in own:
                facts["canvas_size"] = [int(side) for side in own["canvas_size"]]
            if "clamping_mode" in own:
                facts["clamping_mode"] = own["clamping_mode"]
            return Origin(f"torchvision.tv_tensors:{kind.__name__}", facts)
    return Origin("torch:Tensor", facts) if facts else None
