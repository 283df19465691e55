"""Reads the folders inside shards as those on a disk: as splits, companions and classes."""

import itertools

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.index import Texts
from batchwell_service.sources import companions
from batchwell_service.sources.labels import Labelling, Widen, by_name, distinct
from batchwell_service.sources.splits import split_folders
from batchwell_service.sources.tar.shard import TarOptions

_MOST_CLASSES_OF_ONE_IMAGE = 1000  # beyond that, each sample has a folder of its own


class Layout:
    def __init__(self, members: Texts, options: TarOptions) -> None:
        self._options = options
        self._folders, self._codes = distinct(name[: name.rfind("/") + 1] for name in members)
        is_companion = np.zeros(len(members), bool)
        self._companions: tuple[str, ...] = ()
        if not options.all_images:
            self._companions = companions.companion_folders(self._folders, bool(options.layout))
            is_companion = self._within(self._companions)
            if not options.image_suffix and (sidecars := companions.sidecars(members)):
                is_companion |= np.fromiter((name in sidecars for name in members), bool)
        self._parent, self._splits = self._find_splits()
        is_chosen = self._within((f"{self._parent}{options.split}/",) if options.split else ("",))
        self.is_row: Array = is_chosen & ~is_companion
        left_out = np.flatnonzero(is_chosen & is_companion)
        self.notices = companions.note_companions(len(left_out), members[int(left_out[:1].sum())])

    def _within(self, folders: tuple[str, ...]) -> Array:
        return np.array([folder.startswith(folders) for folder in self._folders])[self._codes]

    def _find_splits(self) -> tuple[str, list[str]]:
        """The folder that holds them, and their names."""
        options = self._options
        kept = [f for f in self._folders if not f.startswith(self._companions)]
        parent, splits = split_folders(kept) or ("", [])
        if options.split and options.split not in splits:
            advice = (
                suggest(options.split, splits)
                if splits
                else "remove it, and choose the shards in 'path'"
            )
            raise InvalidInput(
                f"no folder of splits in {options.path} has {options.split!r}; for 'split', "
                f"{advice}"
            )
        if len(splits) > 1 and not (options.split or options.layout):
            raise InvalidInput(
                f"{options.path} holds {parent + splits[0]!r} and {parent + splits[1]!r}, which "
                "look like splits; choose one with 'split', or add 'layout: classes' to serve "
                "all of it"
            )
        return parent, splits if options.split else []

    def labelling(self, widen: Widen) -> Labelling | None:
        """By the first folder in which the pictures' paths differ, in any split."""
        starts = [f"{self._parent}{split}/" for split in self._splits] or [""]
        below = {
            folder: folder[len(start) :].split("/")
            for folder in self._folders
            for start in starts
            if folder.startswith(start) and not folder.startswith(self._companions)
        }
        levels = zip(*(parts[:-1] for parts in below.values()), strict=False)
        depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        names = [
            below[folder][depth] or None if folder in below else None for folder in self._folders
        ]
        count = len(set(filter(None, names)))
        if not count or count > max(len(self._codes) // 2, _MOST_CLASSES_OF_ONE_IMAGE):
            return None
        return by_name(names, self._codes, self._options.classes, widen)
