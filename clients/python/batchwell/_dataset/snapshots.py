"""Saves and restores what decides a pass's order: generators, and the samplers' own attributes."""

import base64
import random
from collections.abc import Collection, Iterator
from typing import Any

import msgpack
import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, Sampler

Snapshot = dict[str, str]  # packed values, by their path from the loader

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBALS = {"random": random, "numpy": np.random, "torch": torch.default_generator}
_MOST_ITEMS = 1 << 22  # of an attribute that is worth saving
_TUPLE, _INTEGER, _ARRAY, _TENSOR = range(4)


def generator_state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # numpy reads a list back several times as fast
            state["state"]["key"] = state["state"]["key"].tolist()
        return state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def set_generator_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState | torch.Generator):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def samplers_of(loader: Any) -> dict[str, Any]:
    """Also those that another one wraps, each by its path."""
    found: dict[str, Any] = {}
    waiting = [("sampler", loader.sampler), ("batch_sampler", loader.batch_sampler)]
    for path, sampler in waiting:
        is_known = sampler is loader.dataset or any(sampler is each for each in found.values())
        if hasattr(sampler, "__dict__") and not is_known:
            found[path] = sampler
            waiting += [
                (f"{path}.{name}", part)
                for name, part in vars(sampler).items()
                if isinstance(part, Sampler) or name.endswith("sampler")
            ]
            if type(inner := vars(sampler).get("dataset")).__name__ == "_DatasetSamplerWrapper":
                waiting.append((f"{path}.dataset", vars(inner).get("_sampler")))  # Lightning's
    return found


class Chance:
    """The sources of a loader's order. It is made with the loader, to see what changes later."""

    def __init__(self, loader: Any) -> None:
        self._as_made = {path: _digest(packed) for path, packed in self._attributes(loader)}
        self._origins = {path: _origin(each) for path, each in self._generators(loader).items()}

    def origins(self) -> Snapshot:
        return self._origins | {"torch": _origin(torch.default_generator)}

    def seeded_apart(self, loader: Any, theirs: Snapshot, is_split: bool) -> set[str]:
        """The generators that are not seeded as another rank's were, which had these origins."""
        apart = {path for path, own in self.origins().items() if theirs.get(path, own) != own}
        if "torch" in apart:
            apart.update(_GLOBALS)
        elif is_split:  # the ranks must agree on an order, and these show no seed to tell by
            apart.difference_update(_GLOBALS)
        if any(type(each).__name__ == "BatchSamplerShard" for each in samplers_of(loader).values()):
            apart &= {*_GLOBALS, "generator"}  # Accelerate gives each sampler rank 0's generator
        return apart

    def of_generators(self, loader: Any) -> Snapshot:
        found = self._generators(loader).items()
        return {path: _text(_pack(generator_state(generator))) for path, generator in found}

    def of_attributes(self, loader: Any) -> Snapshot:
        """Such as an epoch's number, or a list that a sampler shuffles in place."""
        return {
            path: _text(packed)
            for path, packed in self._attributes(loader)
            if path.endswith("epoch") or _digest(packed) != self._as_made.get(path)
        }

    def restore(
        self, loader: Any, snapshot: Snapshot, is_own: bool, apart: Collection[str]
    ) -> None:
        """What another rank saved may list that rank's rows, so only its numbers are taken."""
        generators, samplers = self._generators(loader), samplers_of(loader)
        for path, text in snapshot.items():
            value, (owner, _, name) = _unpack(base64.b64decode(text)), path.rpartition(".")
            if path in generators:
                if path not in apart:
                    set_generator_state(generators[path], value)
            elif owner in samplers and name == "generator":  # the sampler makes it at first use
                samplers[owner].generator = torch.Generator()
                set_generator_state(samplers[owner].generator, value)
            elif owner in samplers and (is_own or isinstance(value, int | float)):
                _assign(samplers[owner], name, value)

    def _generators(self, loader: Any) -> dict[str, Any]:
        samplers = samplers_of(loader)
        found = {
            f"{path}.{name}": part
            for path, sampler in samplers.items()
            for name, part in vars(sampler).items()
            if isinstance(part, _GENERATORS)
        }
        if loader.generator is not None:
            found["generator"] = loader.generator
        is_foreign = any(
            not type(each).__module__.startswith("torch.") for each in samplers.values()
        )
        if is_foreign or isinstance(loader.dataset, IterableDataset):
            return found | _GLOBALS
        if any(getattr(each, "generator", 0) is None for each in (loader, *samplers.values())):
            found["torch"] = torch.default_generator
        return found

    def _attributes(self, loader: Any) -> Iterator[tuple[str, bytes]]:
        for path, sampler in samplers_of(loader).items():
            for name, value in vars(sampler).items():
                if (
                    value is loader.dataset
                    or name in ("dataset", "data_source")
                    or "__" in name[:2]
                ):
                    continue
                try:
                    if not isinstance(value, list | dict) or len(value) <= _MOST_ITEMS:
                        yield f"{path}.{name}", _pack(value)
                except (TypeError, ValueError, RuntimeError):
                    continue  # it is more than plain data


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(present := vars(owner).get(name), dict) and isinstance(value, dict):
        present.clear()  # in place, as it may be a defaultdict
        present.update(value)
    else:
        vars(owner)[name] = value


def _origin(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return str(generator.initial_seed())
    return str(_digest(_pack(generator_state(generator))))


def _digest(packed: bytes) -> int:
    return xxhash.xxh3_64_intdigest(packed)


def _text(packed: bytes) -> str:
    return base64.b64encode(packed).decode()


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_simplified, strict_types=True)
    return packed


def _simplified(value: Any) -> Any:
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if type(value) is int:
        return msgpack.ExtType(_INTEGER, str(value).encode())
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, dict):
        return dict(value)
    code = _TENSOR if type(value) is torch.Tensor else _ARRAY
    array = value.numpy() if code == _TENSOR else value
    if type(array) is np.ndarray and array.dtype.kind in "biuf" and array.size <= _MOST_ITEMS:
        return msgpack.ExtType(code, _pack([array.dtype.str, list(array.shape), array.tobytes()]))
    raise TypeError(type(value).__name__)


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=_rebuilt, strict_map_key=False)


def _rebuilt(code: int, data: bytes) -> Any:
    if code in (_TUPLE, _INTEGER):
        return tuple(_unpack(data)) if code == _TUPLE else int(data)
    dtype, shape, content = _unpack(data)
    array = np.frombuffer(content, dtype).reshape(shape).copy()
    return torch.from_numpy(array) if code == _TENSOR else array
