"""The `folder` source's options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from batchwell_service.base.options import DataLocation, Options, as_list, suggest
from batchwell_service.data.storage import Location, below
from batchwell_service.sources.annotations import LayoutOptions

# Left out of dumps, so that a change needs no new scan. Fingerprints see it in the rows.
MAX_REPEATS = 100_000
_Repeats = Annotated[int, pydantic.Field(ge=1, le=MAX_REPEATS, exclude=True)]


class Folder(Options):
    path: DataLocation
    repeats: _Repeats = 1


def _as_folders(value: Any) -> Any:
    folders = [each if isinstance(each, Mapping) else {"path": each} for each in as_list(value)]
    for key in (key for folder in folders for key in folder if key not in Folder.model_fields):
        raise ValueError(f"the key {key!r} is unknown; {suggest(key, Folder.model_fields)}")
    if not folders:
        raise ValueError("it should name at least one folder")
    return folders


class FolderOptions(LayoutOptions):
    path: Annotated[tuple[Folder, ...], pydantic.BeforeValidator(_as_folders)]
    repeats: _Repeats = 1
    layout: Literal["classes", "kohya"] | None = None

    @property
    def roots(self) -> list[Location]:
        """The folders that hold the pictures."""
        return [below(each.path, self.split) if self.split else each.path for each in self.path]
