"""Precomputed image features beside their captions: `<split>_ims.npy` and `<split>_caps.txt`."""

import functools
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath, Options, suggest
from batchwell_service.base.text import Encoding, read_text
from batchwell_service.data import kinds
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.items import Item
from batchwell_service.data.storage import open_store
from batchwell_service.sources.base import Source
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import changed, require_folder, states_of
from batchwell_service.sources.survey import Ground, one_file

MAX_CAPTIONS_BYTES = 2 << 30
_DEV_CAPTIONS = 5000
_STATS = f"{LOCAL}stats"


class PrecompOptions(Options):
    path: DataPath
    split: str = pydantic.Field("train", pattern=r"^[^/\\]+$", coerce_numbers_to_str=True)
    encoding: Encoding = "utf-8"
    max_captions: int | None = pydantic.Field(None, ge=0)

    @property
    def features_file(self) -> Path:
        return self.path / f"{self.split}_ims.npy"

    @property
    def captions_file(self) -> Path:
        return self.path / f"{self.split}_caps.txt"


class PrecompSource(Source):
    """An item is a caption."""

    options_type = PrecompOptions
    options: PrecompOptions
    index_version = 2

    @classmethod
    def scan(cls, options: PrecompOptions, previous: Index | None) -> Scan:
        _require_files(options)
        names = [options.features_file.name, options.captions_file.name]
        stats = states_of(open_store(options.path), names)
        if previous and np.array_equal(previous[_STATS], stats):
            return previous
        features = _map_features(options.features_file)
        captions = read_captions(options.captions_file, options.encoding)
        if not captions or len(captions) % len(features):
            blank = captions.count("")
            raise InvalidInput(
                f"{options.captions_file} has {len(captions)} captions"
                f"{f' ({blank} of them blank lines)' if blank else ''} and {names[0]} has "
                f"{len(features)} rows; give every image the same number of captions, one a line"
            )
        per_image, limit = len(captions) // len(features), options.max_captions
        if limit is None and options.split == "dev":
            limit = _DEV_CAPTIONS
        kept = captions[: limit or None]
        texts = pack_texts("captions", kept)
        facts = {
            "per_image": per_image,
            "over_limit": len(captions) - len(kept),
            "blank": kept.count(""),
            "shape": features.shape[1:],
            "dtype": features.dtype.name,
        }
        identity = fingerprint("precomp", per_image, *texts.values())
        return Scan(identity, texts | {_STATS: stats}, facts)

    @classmethod
    def checksum_parts(cls, options: PrecompOptions, found: Scan) -> Parts:
        data = np.asarray(_map_features(options.features_file)).ravel(order="K").view(np.uint8)
        version = open_store(options.path).version(options.features_file.name)
        return Parts(
            np.array([len(data)]),
            lambda _, start, length: data[start : start + length].tobytes(),
            lambda _: version,
        )

    @classmethod
    def survey_grounds(cls, options: PrecompOptions) -> list[Ground]:
        return [one_file(options.captions_file)]

    def __init__(self, options: PrecompOptions, index: Index) -> None:
        super().__init__(options, index)
        self._captions, facts = Texts(index.arrays, "captions"), index.facts
        self._per_image: int = facts["per_image"]
        self.index_columns = {"caption": self._captions}
        self.field_kinds = {
            "features": kinds.Array(shape=tuple(facts["shape"]), dtype=facts["dtype"]),
            "image_index": kinds.Number(),
            "caption": kinds.Text(),
        }
        self._file, self._scanned = str(options.features_file), index[_STATS][0].tolist()

    def __len__(self) -> int:
        return len(self._captions)

    def name(self, item: int) -> str:
        return f"{self.options.captions_file.name}, line {item + 1}"

    def data_checksums(self, code: str) -> dict[str, str]:
        """The rows are the captions, so a checkpoint also fits other features of them."""
        return {}

    def picture_names(self) -> Array:
        """An image's captions stay together."""
        return np.arange(len(self)) // self._per_image

    def set_facts(self) -> dict[str, Any]:
        left_out = {"captions beyond max_captions": self.index.facts["over_limit"]}
        return {"captions_per_image": self._per_image, "left_out": left_out}

    def read_item(self, item: int) -> Item:
        """The features are a read-only view of the mapped file."""
        self._check_unchanged()
        image = item // self._per_image
        features = self._features[image, ...]
        return {"features": features, "image_index": image, "caption": self._captions[item]}

    def read_ahead(self, items: list[int]) -> None:
        """Has the kernel read the rows side by side, and not a page fault at a time."""
        try:
            self._check_unchanged()
        except OSError:  # read_item() meets it too, where it is retried
            return
        array = self._features
        if array.flags.c_contiguous:
            memory: Any = array.base.base  # type: ignore[union-attr]
            size, header = array.strides[0], len(memory) - array.nbytes
            for image in {item // self._per_image for item in items}:
                page, within = divmod(header + image * size, mmap.PAGESIZE)
                memory.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, within + size)

    def notices(self) -> list[str]:
        blank, file = self.index.facts["blank"], self.options.captions_file.name
        return [f"{file} has {blank} blank lines, which count as captions"] if blank else []

    @functools.cached_property
    def _features(self) -> Array:
        return np.asarray(_map_features(self.options.features_file))

    def _check_unchanged(self) -> None:
        status = os.stat(self._file)
        if [status.st_size, status.st_mtime_ns] != self._scanned:
            raise changed(self._file)


def read_captions(path: Path, encoding: str) -> list[str]:
    """One a line. LF ends a line, or CR where there is no LF. Blank lines at the end are none."""
    if path.is_file() and path.stat().st_size > MAX_CAPTIONS_BYTES:
        raise InvalidInput(f"{path} is over the limit of 2 GiB; divide it into splits")
    text = read_text(path, encoding).rstrip().removesuffix("\x1a").rstrip()
    lines = text.split("\n" if "\n" in text else "\r") if text else []
    # Joining files leaves their byte order marks at the starts of lines.
    return [line.lstrip("\ufeff").strip() for line in lines]


def _require_files(options: PrecompOptions) -> None:
    require_folder(options.path, "path")
    if not options.captions_file.is_file():
        splits = [file.name.removesuffix("_caps.txt") for file in options.path.glob("*_caps.txt")]
        fix = f"for 'split', {suggest(options.split, splits)}" if splits else "correct 'path'"
        raise InvalidInput(f"{options.captions_file} does not exist; {fix}")
    if not options.features_file.is_file():
        raise InvalidInput(f"{options.features_file} does not exist; put the features there")


def _map_features(path: Path) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError, OverflowError) as error:
        raise InvalidInput(
            f"{path} is cut short or is no plain array ({error}); save one array of numbers "
            "with numpy.save"
        ) from None
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or not array.ndim or not array.size:
        raise InvalidInput(
            f"{path} holds {array.dtype} of shape {array.shape}; it must hold real numbers of up "
            "to 64 bits, one row an image"
        )
    return array
