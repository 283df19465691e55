"""Gives the user's samples the structure of torch's default collation, without importing torch."""

import collections
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import DTYPES, DictOf, Tensor, TupleOf
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import origins

_NUMBERS = (int, float, complex, np.number, np.bool_)
_STACKED_HERE_BYTES = 4096  # larger arrays are stacked as they are sent, which spares a copy
_MOST_OUTLINED = 16  # of the numbers in a list, such as token ids
_TEXT, _NOTHING, _OTHER = "that are text", "that are None", "that are no data"


def is_torch_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_picture(value: Any) -> bool:
    return (image := sys.modules.get("PIL.Image")) is not None and isinstance(value, image.Image)


def stack(
    samples: Sequence[Any],
    ragged: Collection[str] = (),
    lists: Collection[str] | None = None,
) -> Any:
    """A field whose dotted path is in `ragged`, or in `lists` if it is there, becomes a list.

    With `lists`, any other field that cannot be stacked is refused, as its type would vary from
    batch to batch, and large arrays become a Tensor, which is good only for sending.
    """
    found: set[str] = set()

    def merge(column: Sequence[Any], path: str) -> Any:
        if path in ragged or path in (lists or ()):
            found.update(name for name in ragged if _is_within(name, path))
            return [sendable(value, path) for value in column]
        values = [_plain(value, path) for value in column]
        first, forms = values[0], {_form(value) for value in values}
        if all(isinstance(value, _NUMBERS) for value in values):
            return _numbers(values, path)
        if forms <= {_TEXT, _NOTHING} and _TEXT in forms:
            return TupleOf(values) if isinstance(column, tuple) else values  # as torch has them
        if len(forms) > 1 or forms & {_NOTHING, _OTHER}:
            listed = [sendable(value, path) for value in values]
            if lists is not None:
                raise uneven_error(path, forms)
            return listed
        if isinstance(first, Mapping):
            items = {
                _key(key, path): merge([value[key] for value in values], _below(path, key))
                for key in first
            }
            return origins.like_mapping(items, first)
        if _is_sequence(first):
            names = _tuple_names(first)
            columns = zip(names[1:] or range(len(first)), zip(*values, strict=True), strict=True)
            merged = [merge(each, _below(path, key)) for key, each in columns]
            return TupleOf(merged, names, origins.by_name(first)) if names else merged
        arrays = [np.asarray(value) for value in values]
        if lists is not None and all(map(origins.is_bfloat16, column)):
            return Tensor(arrays, origin=origins.of_tensor(column[0], is_stacked=True))
        return np.stack(arrays) if lists is None else stacked(arrays)

    batch = merge(list(samples), "")
    if missing := sorted(set(ragged) - found):
        raise InvalidInput(
            f"'ragged' names {missing[0]!r}, which is no field of every sample; write a key or "
            "a position, and dots between levels, like '1.boxes'"
        )
    return batch


def outline(sample: Any, path: str = "") -> dict[str, str]:
    """The form of each of a sample's fields, by dotted path."""
    sample = _plain(sample, path)
    forms, parts = {path: _form(sample)}, []
    if isinstance(sample, Mapping):
        parts = list(sample.items())
    elif _is_sequence(sample):
        parts = list(zip(_tuple_names(sample)[1:] or range(len(sample)), sample, strict=True))
    for key, part in parts:
        if len(parts) <= _MOST_OUTLINED or not isinstance(part, _NUMBERS):
            forms |= outline(part, _below(path, key))
    return forms


def uneven_fields(outlines: Iterable[Mapping[str, str]]) -> list[str]:
    """The outermost fields that some batch of these samples could not stack."""
    forms = collections.defaultdict(set)
    for each in outlines:
        for path, form in each.items():
            forms[path].add(form)
    uneven: list[str] = []
    for path in sorted(forms, key=len):
        is_uneven = len(forms[path]) > 1 or forms[path] & {_NOTHING, _OTHER}
        if is_uneven and not any(_is_within(path, outer) for outer in uneven):
            uneven.append(path)
    return sorted(uneven)


def _form(value: Any) -> str:
    """Values of one form can be merged."""
    if isinstance(value, (np.ndarray, *_NUMBERS)):
        return f"of the shape {np.shape(value)}"
    if isinstance(value, Mapping):
        return f"with the keys {sorted(map(str, value))}"
    if _is_sequence(value):
        return f"of the length {len(value)}"
    return _TEXT if isinstance(value, str | bytes) else _NOTHING if value is None else _OTHER


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def uneven_error(path: str, forms: Collection[str]) -> InvalidInput:
    seen = " and ".join(f"{form:.200}" for form in sorted(forms)[:2])
    if not path:
        return InvalidInput(
            f"a batch has samples {seen}, which cannot be stacked; make them alike, or write "
            "ragged: [''] to get every batch as a list of samples"
        )
    return InvalidInput(
        f"the field {path!r} has values {seen}, so it cannot be stacked in every batch; make "
        "them alike, or name it in the 'ragged' of the source or transform that gives it, to "
        "get a list every time"
    )


def sendable(tree: Any, path: str = "") -> Any:
    """The same structure, of values that the wire can carry."""
    if is_torch_tensor(tree) and (origin := origins.of_tensor(tree)):
        return Tensor(_plain(tree, path), origin=origin)
    tree = _plain(tree, path)
    if isinstance(tree, Mapping):
        items = {_key(key, path): sendable(value, _below(path, key)) for key, value in tree.items()}
        return origins.like_mapping(items, tree)
    if _is_sequence(tree):
        values = [sendable(value, _below(path, place)) for place, value in enumerate(tree)]
        if names := _tuple_names(tree):
            return TupleOf(values, names, origins.by_name(tree))
        return TupleOf(values) if isinstance(tree, tuple) else values
    if tree is None or isinstance(tree, (np.ndarray, Tensor, TupleOf, str, bytes, *_NUMBERS)):
        return tree
    if origins.is_dataclass(tree):
        return DictOf(sendable(origins.fields_of(tree), path), origins.by_name(tree))
    raise _refusal(path, f"a {type(tree).__name__}", "use arrays, numbers, strings, dicts or lists")


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_torch_tensor(value):
        try:
            value = (value.float() if origins.is_bfloat16(value) else value).numpy(force=True)
        except (TypeError, RuntimeError) as error:
            what = f"a tensor that numpy cannot hold ({error})"
            raise _refusal(path, what, "make it a dense one of another dtype") from None
    elif is_picture(value):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype == np.bool_:
        return np.asarray(value.view(np.uint8) != 0)  # Pillow's mode "1" stores true as 255
    if isinstance(value, np.ndarray) and value.dtype.name not in DTYPES:
        if value.dtype.kind not in "USO":
            raise _refusal(path, f"an array of {value.dtype}", "convert it to numbers")
        return value.tolist()
    return value


def _numbers(values: list[Any], path: str) -> Any:
    array = np.array(values)
    if array.dtype.kind not in "biu" and all(isinstance(value, int) for value in values):
        raise _refusal(path, "an integer beyond int64", "make it a string")
    return array


def stacked(arrays: list[Any]) -> Any:
    """Of one shape."""
    first = arrays[0]
    if first.nbytes < _STACKED_HERE_BYTES or any(each.dtype != first.dtype for each in arrays):
        return np.stack(arrays)
    return Tensor(arrays)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _tuple_names(value: Any) -> tuple[str, ...]:
    is_named = isinstance(value, tuple) and hasattr(value, "_fields")
    return (type(value).__name__, *value._fields) if is_named else ()


def _key(key: Any, path: str) -> Any:
    if not isinstance(key, str | bytes | int | float | np.number | None):
        raise _refusal(path, f"a dict with the key {key!r:.60}", "use strings or numbers as keys")
    return key


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _refusal(path: str, what: str, fix: str) -> InvalidInput:
    place = f"the field {path!r}" if path else "a sample or its batch"
    return InvalidInput(f"{place} is {what}, which cannot be sent; {fix}")
