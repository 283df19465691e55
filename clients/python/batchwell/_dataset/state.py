"""What `state_dict()` holds for a dataset object."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from batchwell._dataset.snapshots import Snapshot, samplers_of
from batchwell._progress import is_state as is_pipelines_state
from batchwell.wire.errors import InvalidInput

_FORMAT = 1
# Tools that restore into a template need the same keys in every state.
_AS_TEXT = ("at_start", "now", "sizes", "origins")


@dataclass
class State:
    epoch: int
    step: int = 0
    # A pass is under way until it is asked for a batch more than it has.
    is_under_way: bool = False
    draws: int = 0  # from the sampler, which is ahead of `step`
    digest: str = ""  # of those draws, or of an IterableDataset's first batch
    seed: int = -1  # of the latest pass
    seed_before: int = -1
    at_start: Snapshot = field(default_factory=dict)  # of the pass
    now: Snapshot = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    rank: int = 0
    ranks: int = 1
    origins: Snapshot = field(default_factory=dict)  # which tell how each generator was seeded

    def dump(self) -> dict[str, Any]:
        texts = {name: json.dumps(getattr(self, name)) for name in _AS_TEXT}
        return {"dataset_format": _FORMAT, **vars(self), **texts}

    @classmethod
    def parse(cls, saved: Any) -> "State":
        if is_pipelines_state(saved):
            raise InvalidInput(
                "this state is from a loader with a pipeline, whose order a dataset object does "
                "not have; load it into such a loader"
            )
        if not is_state(saved):
            raise InvalidInput("this is not a loader's state; pass what state_dict() returned")
        if saved["dataset_format"] != _FORMAT:
            raise InvalidInput(
                f"the loader's state has format {saved['dataset_format']!r} and this Batchwell "
                f"reads {_FORMAT}; upgrade Batchwell"
            )
        values = {}
        for name, example in vars(cls(0)).items():
            value = saved.get(name)
            with contextlib.suppress(TypeError, ValueError):
                value = json.loads(value) if name in _AS_TEXT else value
            values[name] = value
            is_negative = type(value) is int and value < min(example, 0)
            if type(value) is not type(example) or is_negative:
                raise InvalidInput(
                    f"the loader's state has {name}={value!r:.60}; pass what state_dict() "
                    "returned, unchanged"
                )
        return cls(**values)

    def check_sizes(self, current: dict[str, int]) -> None:
        for name in sorted(self.sizes.keys() & current.keys()):
            if self.sizes[name] != current[name]:
                raise InvalidInput(
                    f"the checkpoint is from a pass with {self.sizes[name]} {name}, and this "
                    f"loader has {current[name]}; restore the dataset and the arguments, or pass "
                    "strict=False to go on from the same step"
                )


def is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "dataset_format" in value


def sizes_of(loader: Any) -> dict[str, int]:
    """What gives a step its meaning."""
    if isinstance(loader.dataset, IterableDataset):
        return {"workers": loader.num_workers, "samples a batch": loader.batch_size or 1}
    sizes = {}
    with contextlib.suppress(TypeError, NotImplementedError):
        sizes["samples"] = len(loader.dataset)
    # Another sampler's length may be a guess, differ by epoch, or use up random numbers.
    if all(type(each).__module__.startswith("torch.") for each in samplers_of(loader).values()):
        with contextlib.suppress(TypeError):
            sizes["batches"] = len(loader)
    return sizes
