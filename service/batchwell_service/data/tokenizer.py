"""A Hugging Face tokenizer, by its name or from its files."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint

_SETTINGS = "tokenizer_config.json"


def _path_or_hub_name(value: Any, info: pydantic.ValidationInfo) -> Any:
    if not isinstance(value, str) or not (folder := (info.context or {}).get("folder")):
        return value
    path = Path(folder, os.path.expanduser(value))
    is_path = value.startswith((".", "/", "~")) or value.endswith(".json") or path.exists()
    return path if is_path else value


TokenizerName = Annotated[str | Path, pydantic.BeforeValidator(_path_or_hub_name)]


class HubTokenizer:
    def __init__(self, name: str | Path, max_length: int | None) -> None:
        try:
            from tokenizers import Tokenizer
        except ModuleNotFoundError:
            raise InvalidInput(
                "the option 'tokenizer' needs the tokenizers library; install Batchwell with its "
                "[tokenizers] extra"
            ) from None
        if isinstance(name, Path) and name.is_dir():
            name /= "tokenizer.json"
        try:
            load = Tokenizer.from_file if isinstance(name, Path) else Tokenizer.from_pretrained
            # Edited as JSON, which is the same in releases whose methods are not.
            settings = json.loads(load(str(name)).to_str())
            padding = settings.get("padding")
            settings |= {"padding": None, "truncation": _truncation(max_length)}
            tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises plain Exceptions
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            raise InvalidInput(
                f"cannot load the tokenizer {str(name)!r} ({reason:.200}); set 'tokenizer' to a "
                "model on the Hugging Face Hub, a tokenizer.json or its folder"
            ) from None
        self.ids: dict[str, int] = self._tokenizer.get_vocab()
        usual_pad_id = self.ids.get("[PAD]", self.ids.get("<pad>"))
        self.own_pad_id: int | None = padding["pad_id"] if padding else usual_pad_id
        self.pad_id = self.own_pad_id or 0
        self.unknown_id = self.ids.get(settings["model"].get("unk_token"))
        self.definition = fingerprint(settings, self.pad_id)

    def encode(self, captions: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(captions)]


def _truncation(max_length: int | None) -> dict[str, Any] | None:
    rule = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
    return {"max_length": max_length, **rule} if max_length else None


def settings_beside(name: str | Path) -> dict[str, Any]:
    """What transformers reads beside tokenizer.json, such as the token that pads."""
    if isinstance(name, Path):
        file = (name if name.is_dir() else name.parent) / _SETTINGS
    else:
        from huggingface_hub import errors, hf_hub_download

        try:
            file = Path(hf_hub_download(name, _SETTINGS))
        except (errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError):
            return {}
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot fetch {_SETTINGS} of {name!r}: {error!s:.200}") from None
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"{file} is not a JSON object ({error}); correct it") from None
