"""The `tokenize` transform: the caption as it is by now, through a Hugging Face tokenizer."""

import functools
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import overridable
from batchwell_service.data.tokenizer import HubTokenizer, TokenizerName, settings_beside
from batchwell_service.transforms.base import Sample, Setting, Transform, TransformOptions


class TokenizeOptions(TransformOptions):
    tokenizer: TokenizerName
    max_length: int | None = overridable(None, ge=3, le=1 << 16)
    pad_token: str | None = None
    field: str = "caption"
    when: Literal["augment", "always"] = "always"
    p: float = pydantic.Field(1, ge=1, le=1)  # or only some rows would have tokens


@functools.lru_cache(8)
def _opened(name: str | Path, length: int | None, pad: str | None) -> tuple[HubTokenizer, int, int]:
    """With the length and the id of its padding."""
    settings = {} if length and pad else settings_beside(name)
    length = length or settings.get("model_max_length")
    if not length or length > 1 << 16:
        raise InvalidInput("the tokenizer names no length of its own; add 'max_length'")
    tokenizer, token = HubTokenizer(name, length), pad or settings.get("pad_token")
    token = token["content"] if isinstance(token, dict) else token
    pad_id = tokenizer.ids.get(token) if token else tokenizer.own_pad_id
    if pad_id is None:
        raise InvalidInput("set 'pad_token' to the token of this tokenizer that should pad")
    return tokenizer, length, pad_id


class Tokenize(Transform):
    options_type = TokenizeOptions
    takes_canvas = True  # it leaves the picture alone

    def __init__(self, options: TokenizeOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        opened = _opened(options.tokenizer, options.max_length, options.pad_token)
        self._tokenizer, self._length, self._pad_id = opened
        self.signature = fingerprint(self._tokenizer.definition, self._length, self._pad_id)

    def apply(self, sample: Any, drawn: None) -> Sample:
        key, fields = self.options.field, sample if isinstance(sample, dict) else {}
        text = fields.get(key, fields.get("fields", {}).get(key))
        if not isinstance(text, str):
            raise InvalidInput(
                f"tokenize finds no text in the field {key!r} of a sample; give the source "
                "captions, or name another field in 'field'"
            )
        (ids,) = self._tokenizer.encode([text])
        input_ids = np.full(self._length, self._pad_id, np.int64)
        input_ids[: len(ids)] = ids
        mask = (np.arange(self._length) < len(ids)).astype(np.int64)
        return fields | {"input_ids": input_ids, "attention_mask": mask}
