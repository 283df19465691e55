"""The two ways from captions to ids. Only the process that builds the index loads either."""

import json
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.spelling import composed
from batchwell_service.recipes.captions.vocabulary import END, PAD, START, UNKNOWN, read_vocabulary
from batchwell_service.recipes.captions.words import words


class WordTokenizer:
    def __init__(self, path: Path, max_length: int | None) -> None:
        self.ids = read_vocabulary(path)
        self.pad_id = self.ids.get(PAD, 0)
        self.unknown_id: int | None = self.ids[UNKNOWN]
        self.definition = fingerprint(self.ids)
        self._composed = {composed(word): number for word, number in self.ids.items()}
        self._max_words = max_length and max_length - 2

    def encode(self, captions: list[str]) -> list[list[int]]:
        ids, start, end, unknown = self.ids, self.ids[START], self.ids[END], self.ids[UNKNOWN]

        def look_up(word: str) -> int:
            return ids[word] if word in ids else self._composed.get(composed(word), unknown)

        return [[start, *map(look_up, words(each)[: self._max_words]), end] for each in captions]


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
        usual_pad_id = self.ids.get("[PAD]", self.ids.get(PAD, 0))
        self.pad_id: int = padding["pad_id"] if padding else usual_pad_id
        self.unknown_id = self.ids.get(settings["model"].get("unk_token"))
        self.definition = fingerprint(settings, self.pad_id)

    def encode(self, captions: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(captions)]


def _truncation(max_length: int | None) -> dict[str, Any] | None:
    rule = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
    return {"max_length": max_length, **rule} if max_length else None
