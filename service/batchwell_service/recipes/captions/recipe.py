"""The captions recipe."""

import itertools
from typing import Any, cast

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import kinds
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.selection import Selection
from batchwell_service.data.tokenizer import HubTokenizer
from batchwell_service.recipes.base import Needs
from batchwell_service.recipes.captions.features import converted
from batchwell_service.recipes.captions.grouping import length_groups, padding
from batchwell_service.recipes.captions.options import CaptionsOptions
from batchwell_service.recipes.captions.tokenizers import WordTokenizer
from batchwell_service.recipes.indexed import IndexedRecipe
from batchwell_service.sources.base import Source

_CAPTIONS_AT_ONCE = 10_000
_MANY_UNKNOWN = 0.05


class CaptionsRecipe(IndexedRecipe):
    options_type = CaptionsOptions
    source_needs = Needs(
        {"features": kinds.Array}, ["caption"], "features; use the source 'precomp'"
    )
    index_version = 2

    @classmethod
    def index_settings(cls, options: CaptionsOptions) -> Any:
        return options.model_dump(mode="json", include={"vocab", "tokenizer", "max_length"})

    @classmethod
    def scan(cls, options: CaptionsOptions, source: Source, previous: Index | None) -> Scan:
        tokenizer = (
            WordTokenizer(options.vocab, options.max_length)
            if options.vocab
            else HubTokenizer(options.tokenizer or "", options.max_length)
        )
        # Only a stamp, since a library's release may respell its tokenizer.
        stamp = fingerprint(source.index.identity, tokenizer.definition)
        if previous and previous.stamp == stamp:
            return previous
        captions, parts, lengths = list(source.index_columns["caption"]), [], [0]
        for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
            encoded = tokenizer.encode(captions[start : start + _CAPTIONS_AT_ONCE])
            parts.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
            lengths.extend(map(len, encoded))
        tokens = np.concatenate(parts)
        arrays: dict[str, Array] = {"tokens": tokens, "starts": np.cumsum(lengths, dtype=np.int64)}
        facts = {
            "vocab_size": max(tokenizer.ids.values()) + 1,
            "pad_id": tokenizer.pad_id,
            "unknown_share": int((tokens == tokenizer.unknown_id).sum()) / max(len(tokens), 1),
        }
        return Scan(fingerprint(tokenizer.ids), arrays, facts).stamped(stamp)

    def __init__(self, options: CaptionsOptions, source: Source, index: Index) -> None:
        self._source, self._facts = source, index.facts
        self._tokens, self._starts = index["tokens"], index["starts"]
        self._stored = cast(kinds.Array, source.field_kinds["features"])
        self._dtype = np.dtype(self._stored.dtype if options.dtype == "stored" else options.dtype)
        rows = Selection.of(len(source)).noting(source.set_facts().get("left_out", {}))
        self.selection = rows.grouped(length_groups(np.diff(self._starts), options.length_groups))
        self.field_kinds = {
            "features": kinds.Array(),
            "tokens": kinds.Tokens(pad_id=self._facts["pad_id"]),
            "image_index": kinds.Array(dtype="int64"),
        }

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        item = self._source.read_item(row)
        image = item.get("image_index", row)
        try:
            features = converted(item["features"], self._dtype)
        except FloatingPointError:
            raise InvalidInput(
                f"the features of image {image} are too large for {self._dtype}; set 'dtype' to "
                "'stored'"
            ) from None
        tokens = self._tokens[self._starts[row] : self._starts[row + 1]]
        return {"features": features, "tokens": tokens, "image_index": image}

    def meta(self) -> dict[str, Any]:
        return {
            "vocab_size": self._facts["vocab_size"],
            "pad_id": self._facts["pad_id"],
            "longest": int(np.diff(self._starts).max()),
            "feature_shape": list(self._stored.shape or ()),
            "feature_dtype": self._dtype.name,
            "captions_per_image": self._source.set_facts().get("captions_per_image", 1),
        }

    def notices(self) -> list[str]:
        share = self._facts["unknown_share"]
        notice = f"{share:.0%} of the tokens are not in the vocabulary; is it the right one?"
        return [notice] if share > _MANY_UNKNOWN else []

    def report(self, batch_size: int, world_size: int, rows: Array) -> list[str]:
        lengths, groups = np.diff(self._starts)[rows], self.selection.taking(rows).groups
        plain = padding(lengths, None, batch_size, world_size)
        unknown = self._facts["unknown_share"]
        lines = [f"tokens: {lengths.mean():.1f} a caption, {unknown:.1%} of them unknown"]
        if groups is None:
            return [*lines, f"padding: {plain:.1f} tokens a caption; length_groups would lower it"]
        grouped = padding(lengths, groups, batch_size, world_size)
        saved = 1 - grouped / plain if plain else 0
        return [
            *lines,
            f"padding: {grouped:.1f} tokens a caption in {groups.max() + 1} length groups, "
            f"{plain:.1f} without: {saved:.0%} saved",
        ]
