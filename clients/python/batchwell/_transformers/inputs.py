"""Turns a loader's batch into a model's keyword arguments."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from batchwell.wire.errors import InvalidInput

_MODELS_NAMES = {"image": "pixel_values", "label": "labels", "label_ids": "labels"}


@dataclass(frozen=True)
class Inputs:
    parameters: Collection[str]  # of the model's `forward`, with its labels
    keeps_unused: bool

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InvalidInput(
                f"the Trainer gives a batch to the model as keywords, but this loader yields a "
                f"{type(batch).__name__}; have it yield dicts, without with_info"
            )
        if "soft_label" in batch and "soft_label" not in self.parameters and not self.keeps_unused:
            raise InvalidInput(
                "the batches are mixed, and the model would get the labels from before that; give "
                "the loader columns={'pixel_values': 'image', 'labels': 'soft_label'}, and the "
                "Trainer a compute_loss_func for them"
            )
        named = {self._name_of(key, batch): value for key, value in batch.items()}
        inputs = {
            key: it for key, it in named.items() if self.keeps_unused or key in self.parameters
        }
        if not inputs.keys() - {"labels"}:
            raise InvalidInput(
                f"the model takes none of the batch's {', '.join(map(str, batch))}; name them for "
                "it with the loader's columns={model's name: batch's name}"
            )
        return inputs

    def _name_of(self, key: str, batch: Mapping[str, Any]) -> str:
        name = _MODELS_NAMES.get(key, key)
        is_wanted = key not in self.parameters and name in self.parameters
        return name if name not in batch and (is_wanted or name == "labels") else key


@dataclass(frozen=True)
class Collated:
    """A `collate_fn` that goes on to make inputs of its batch."""

    collate: Any
    inputs: Inputs

    def __call__(self, samples: Any) -> dict[str, Any]:
        return self.inputs(self.collate(samples))
