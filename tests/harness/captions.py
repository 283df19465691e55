"""Writes small sets of features and captions."""

import json
from pathlib import Path

import numpy as np

WORDS = ["<pad>", "<start>", "<end>", "<unk>", "a", "dog", "cat", "runs", "it", ".", "fast"]
IDS = {word: number for number, word in enumerate(WORDS)}


def some_captions(count):
    return [f"A {('dog', 'cat')[n % 2]} runs{' fast' * (n * 7 % 5)}." for n in range(count)]


def write_precomp(folder, captions, features, split="train"):
    """`captions` are lines or the file's bytes; `features` an array or a number of rows."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(features, int):
        features = np.arange(features * 6, dtype=np.float32).reshape(features, 2, 3)
    if not isinstance(captions, bytes):
        captions = "".join(f"{line}\n" for line in captions).encode()
    np.save(folder / f"{split}_ims.npy", features)
    (folder / f"{split}_caps.txt").write_bytes(captions)
    (folder / "vocab.json").write_text(json.dumps({"word2idx": IDS}))
    return features


def precomp_entry(source=(), **recipe):
    if "tokenizer" not in recipe:
        recipe.setdefault("vocab", "vocab.json")
    return {
        "source": {"type": "precomp", "path": ".", **dict(source)},
        "recipe": {"type": "captions", **recipe},
    }


def write_tokenizer(folder, **settings):
    """A Hugging Face one, of the same words. `settings` go into its tokenizer_config.json."""
    (folder := Path(folder, "tokenizer")).mkdir(parents=True)
    model = {"type": "WordLevel", "vocab": IDS, "unk_token": "<unk>"}
    saved = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
