"""Makes a batch of samples, each field by its kind, and packs it for the wire.

What has no kind is judged by its values, in `stacking`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array, Normalization, Packed, Tensor
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.items import apart_from
from batchwell_service.data.stacking import (
    is_picture,
    is_torch_tensor,
    sendable,
    stack,
    stacked,
    uneven_error,
)

Kinds = Mapping[str, kinds.Kind]
Sample = Mapping[str, Any]
_RESERVED = ("index", "valid")
_PACKED_ALONE_BYTES = 16 << 10


def packed(sample: Any, fields: Kinds, lists: Collection[str]) -> Any:
    """Compressing is cheapest straight away, with the sample in the CPU's cache."""
    for key, kind in fields.items():
        if isinstance(kind, kinds.ObjectMasks):
            sample = {**sample, key: _packed_masks(np.asarray(sample[key], np.uint8))}
        elif kind.is_sparse and not isinstance(kind, kinds.Weights) and key not in lists:
            value = np.asarray(sample[key])
            if value.nbytes >= _PACKED_ALONE_BYTES and value.dtype.isnative:
                from batchwell_service.data.imaging.runs import pack_runs

                sample = {**sample, key: pack_runs(value)}
    return sample


def _packed_masks(masks: Array) -> list[Packed] | Array:
    from batchwell_service.data.imaging.runs import pack_runs

    return [pack_runs(mask) for mask in masks] or masks


def warm_up_packing(fields: Kinds) -> None:
    if sparse := {key: kind for key, kind in fields.items() if kind.is_sparse}:
        packed(dict.fromkeys(sparse, np.zeros(_PACKED_ALONE_BYTES, np.uint8)), sparse, ())


def order_of(samples: Sequence[Any], fields: Kinds) -> Sequence[int]:
    """The samples' places, in the order in which the batch holds them."""
    for key, kind in fields.items():
        if isinstance(kind, kinds.Tokens):
            return sorted(range(len(samples)), key=lambda place: -len(samples[place][key]))
    return range(len(samples))


def flattened(samples: Sequence[Sample], fields: Kinds) -> list[dict[str, Any]]:
    """The source's fields in each sample, under the names that they have in the batch."""
    holder = next((key for key, kind in fields.items() if isinstance(kind, kinds.Fields)), None)
    taken = [*(key for key in fields if key != holder), *_RESERVED]
    return [apart_from(sample[holder], taken) if holder else {} for sample in samples]


def collate(
    samples: Sequence[Sample], fields: Kinds, valid: Array, lists: Collection[str]
) -> dict[str, Any]:
    """A field in `lists` gets an entry for each sample. Any other has one form in every batch."""
    batch: dict[str, Any] = {}
    for key, kind in fields.items():
        if isinstance(kind, kinds.Fields):
            carried = flattened(samples, fields)
            for name in dict.fromkeys(name for each in carried for name in each):
                values = [each.get(name) for each in carried]
                batch[name] = _column(name, values, kind.kinds.get(name, kind.other), valid, lists)
        elif isinstance(kind, kinds.Views):
            columns = zip(
                kind.pictures(), zip(*(each[key] for each in samples), strict=True), strict=True
            )
            batch[key] = [_column(key, list(values), one, valid, ()) for one, values in columns]
        elif isinstance(kind, kinds.Tokens):
            batch[key], batch["lengths"] = _padded([sample[key] for sample in samples], kind.pad_id)
        else:
            batch[key] = _column(key, [sample[key] for sample in samples], kind, valid, lists)
    return batch


def with_added(
    batch: dict[str, Any], samples: Sequence[Any], known: Collection[Any], lists: frozenset[str]
) -> Any:
    """A recipe collates the keys that it knows. Those that transforms added come along."""
    keys = dict.fromkeys(key for each in samples if isinstance(each, dict) for key in each)
    added = [key for key in keys if key not in known]
    for key in (key for key in _RESERVED if key in added and key in batch):
        raise InvalidInput(f"a transform adds the key {key!r}, which is reserved; rename it")
    added += sorted(key for key in lists - {*batch, *added} if "." not in key)  # none has it
    return batch | stack([{key: _field(each, key) for key in added} for each in samples], (), lists)


def _field(sample: Sample, key: Any) -> Any:
    """A transform may replace the label of only some samples. The others keep their own."""
    own = sample.get("fields")
    return sample.get(key, own.get(key) if isinstance(own, dict) else None)


def _column(
    key: str, values: list[Any], kind: kinds.Kind, valid: Array, lists: Collection[str]
) -> Any:
    codec: Any = "lz4" if kind.is_sparse else "raw"
    has_own_size = key in lists or "image" in lists
    if isinstance(kind, kinds.Picture):
        normalization = Normalization(kind.mean, kind.std) if kind.mean else None
        if has_own_size:
            return [Tensor(each, codec, normalization) for each in values]
        return Tensor(_alike(key, values), codec, normalization)
    if isinstance(kind, kinds.ObjectMasks | kinds.ObjectValues):
        return [Tensor(each) if isinstance(kind, kinds.ObjectMasks) else each for each in values]
    if isinstance(kind, kinds.Weights):
        weights = np.stack(values) * np.array(kind.scale, np.float32) if kind.scale else values
        weights = np.asarray(weights)
        return Tensor(weights * valid.reshape(-1, *[1] * (weights.ndim - 1)), codec)
    if isinstance(kind, kinds.Mask) and kind.dtype:
        masks = [each.astype(kind.dtype) for each in values]
        return (
            [Tensor(each, codec) for each in masks]
            if has_own_size
            else Tensor(_alike(key, masks), codec)
        )
    if kind.is_sparse and key not in lists:
        return Tensor(values if isinstance(values[0], Packed) else np.stack(values), codec)
    if isinstance(kind, kinds.Array | kinds.Keypoints) and key not in lists:
        arrays = [np.asarray(each, getattr(kind, "dtype", None)) for each in values]
        return stacked(_alike(key, arrays))
    if all(type(value) is str for value in values):
        return values
    is_list = key in lists or (has_own_size and isinstance(kind, kinds.Mask))
    if is_list or not any(_is_stacked(value, kind) for value in values):
        return sendable(values, key)
    return stack([{key: value} for value in values], (), lists)[key]


def _alike(key: str, arrays: list[Any]) -> list[Any]:
    if len(shapes := {each.shape for each in arrays}) > 1:
        raise uneven_error(key, [f"of the shape {shape}" for shape in shapes])
    return arrays


def _is_stacked(value: Any, kind: kinds.Kind) -> bool:
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return not isinstance(kind, kinds.Record)
    return isinstance(value, np.ndarray | np.generic) or is_torch_tensor(value) or is_picture(value)


def _padded(values: list[Array], pad_id: int) -> tuple[Array, Tensor]:
    lengths = np.array([len(each) for each in values], np.int64)
    tokens = np.full((len(values), lengths.max()), pad_id, np.int64)
    for line, each in zip(tokens, values, strict=True):
        line[: len(each)] = each
    return tokens, Tensor(lengths, host=True)  # pack_padded_sequence wants them there
