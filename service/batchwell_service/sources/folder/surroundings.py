"""What the folder above a source's own tells: metadata, and the classes of other splits."""

import contextlib
import errno
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.storage import Location, Store, above, open_store
from batchwell_service.sources.files import require_folder
from batchwell_service.sources.folder.metadata import MetadataFile, find_metadata
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.labels import refuse_other_numbers
from batchwell_service.sources.splits import is_training, is_wrapper, split_word, splits_among
from batchwell_service.sources.survey import Listing, by_folder


class Surroundings:
    def __init__(self, root: Location, options: FolderOptions, stack: contextlib.ExitStack) -> None:
        self._root, self._options = root, options
        self.metadata: MetadataFile | None = None
        # Of the splits that have a say in the labels: their class folders, and their metadata.
        self._folders: dict[str, list[str]] = {}
        self._files: dict[str, MetadataFile] = {}
        parent, self.name = above(root)
        self._store = stack.enter_context(open_store(parent or root, is_patient=True))
        self._can_look = bool(parent) and self._store.can_list
        if options.split and isinstance(parent, Path):
            require_folder(parent, "path")

    def require_split(self) -> None:
        if self._can_look and self.name not in (folders := self._store.children()[0]):
            advice = suggest(self.name, folders) if folders else "remove it"
            raise InvalidInput(
                f"{self._store.where()} has no folder {self.name!r}; for 'split', {advice}"
            )

    def look(self) -> None:
        try:
            if self._can_look:
                self._look(self._store)
        except OSError as error:  # one may be allowed a folder, and not its surroundings
            if self._options.split or error.errno != errno.EACCES:
                raise

    def _look(self, store: Store) -> None:
        options, own = self._options, self.name
        if found := find_metadata(store):
            self.metadata = MetadataFile(found, f"{own}/")
        if not (options.split or split_word(own)):
            return
        for other in store.children()[0]:
            is_split = not split_word(own) or splits_among([own, other])
            has_say = options.split or (is_training(other) and not is_training(own))
            if other != own and is_split and has_say and not options.classes:
                folder = f"{other}/"
                while is_wrapper(inner := store.children(folder)[0]):
                    folder += f"{inner[0]}/"
                self._folders[other] = inner
                if found := find_metadata(store, f"{other}/"):
                    self._files[other] = MetadataFile(found)

    def state(self) -> Any:
        """Changes when what is read from here does."""
        files = filter(None, [self.metadata, *self._files.values()])
        return [self.name, self._folders, [[each.table.name, *each.table.entry] for each in files]]

    def listing(self) -> Listing:
        """The names that `state` rests on. The folder's own counts only where it is read."""
        files = filter(None, [self.metadata, *self._files.values()])
        names = [each.table.name for each in files]
        names += [f"{split}/{name}" for split, inner in self._folders.items() for name in inner]
        is_read = self.metadata or self._options.layout == "kohya"
        return by_folder([*names, self.name] if is_read else names)

    def folder_classes(self, own: set[str]) -> set[str]:
        return self._settled(own, self._folders)

    def metadata_classes(self, own: set[str]) -> set[str]:
        names = {split: file.class_names(self._options) for split, file in self._files.items()}
        return self._settled(own, self._folders | names)

    def labels_of_other_splits(self) -> set[str]:
        """Those in their metadata, or in one that all share."""
        files = (
            [*self._files.values(), *filter(None, [self.metadata])] if self._options.split else []
        )
        return set().union(*(file.class_names(self._options) for file in files))

    def _settled(self, own: set[str], others: dict[str, Any]) -> set[str]:
        if self._options.split:
            return own.union(*others.values())
        for split, names in others.items():
            refuse_other_numbers(own, names, str(self._root), self._store.where(split))
        return own
