"""Word vocabularies: SCAN's JSON and VSE++'s pickle."""

import collections
import io
import json
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.spelling import composed
from batchwell_service.base.text import read_text
from batchwell_service.recipes.captions.words import words

PAD, START, END, UNKNOWN = SPECIAL = ("<pad>", "<start>", "<end>", "<unk>")
_MAX_BYTES = 256 << 20
_Ids = dict[str, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_PICKLE_STARTS = (b"\x80", b"c", b"(")


def read_vocabulary(path: Path) -> dict[str, int]:
    if not path.is_file():
        raise InvalidInput(
            f"{path} does not exist; correct the option 'vocab', or build a new vocabulary with "
            "`batchwell vocab`"
        )
    if path.stat().st_size > _MAX_BYTES:
        raise InvalidInput(f"{path} is over 256 MiB, so it is no vocabulary; correct 'vocab'")
    data = path.read_bytes()
    content = _unpickle(data, path) if data.startswith(_PICKLE_STARTS) else _parse_json(path)
    given = content.get("word2idx", content) if isinstance(content, dict) else None
    if not isinstance(given, dict):
        raise InvalidInput(f"{path} has no 'word2idx' from words to ids; correct 'vocab'")
    ids: dict[str, int] = {}
    for word, number in given.items():
        try:
            ids |= msgspec.convert({word: number}, _Ids, strict=False)
        except msgspec.ValidationError:
            raise InvalidInput(
                f"{path} has no 'word2idx' from words to ids: it gives {word!r:.40} the value "
                f"{number!r:.40}; write a whole number from 0 there, or correct 'vocab'"
            ) from None
    if missing := [word for word in (START, END, UNKNOWN) if word not in ids]:
        raise InvalidInput(
            f"{path} lacks {', '.join(missing)}; add them, or for a Hugging Face tokenizer use "
            "the option 'tokenizer'"
        )
    return ids


def build_vocabulary(captions: Iterable[str], min_count: int) -> dict[str, Any]:
    """In SCAN's form, with the commonest words first."""
    counts = collections.Counter(word for caption in captions for word in words(composed(caption)))
    common = sorted((-count, word) for word, count in counts.items() if count >= min_count)
    listed = [*SPECIAL, *(word for _, word in common)]
    return {
        "word2idx": {word: number for number, word in enumerate(listed)},
        "idx2word": dict(enumerate(listed)),
        "idx": len(listed),
    }


def _parse_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"{path} is neither JSON nor a pickle ({error}); correct it, or the option 'vocab'"
        ) from None


def _unpickle(data: bytes, path: Path) -> Any:
    """Every name that the pickle may use leads to an empty class of ours, so nothing runs."""

    class Inert:
        def __init__(self, *_: Any) -> None: ...

    allowed = {
        ("__main__", "Vocabulary"),
        ("vocab", "Vocabulary"),
        # How protocols 0 and 1 make any object.
        ("copy_reg", "_reconstructor"),
        ("__builtin__", "object"),
    }

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in allowed:
                raise InvalidInput(
                    f"{path} names {f'{module}.{name}'!r:.80}, and a pickle may name only "
                    "__main__.Vocabulary; save its word2idx as JSON"
                )
            return Inert

    try:
        content = Reader(io.BytesIO(data), encoding="utf-8").load()
    except InvalidInput:
        raise
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise InvalidInput(f"{path} is no whole pickle ({error!r:.80}); correct 'vocab'") from None
    return vars(content) if isinstance(content, Inert) else content
