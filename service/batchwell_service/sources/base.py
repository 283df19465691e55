"""What every source offers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.base.options import Options
from batchwell_service.data import kinds
from batchwell_service.data.imaging.picture import Pair, Picture
from batchwell_service.data.index import LOCAL, Index, Scan, Texts
from batchwell_service.data.items import Item, Photo, apart_from
from batchwell_service.data.reader import Reader
from batchwell_service.data.sampling import Share
from batchwell_service.data.storage import Location, Wish
from batchwell_service.sources.checksums import BYTES, Parts, checksum_of
from batchwell_service.sources.files import FileTable
from batchwell_service.sources.images import Images
from batchwell_service.sources.survey import Ground

DIGESTS = f"{LOCAL}digests"
Need = Literal["samples", "sizes", "objects"]  # no recipe, the column `size`, or `boxes`


class Source(ABC):
    """Random access to items: dicts of named fields, each of a kind.

    A method that reads an item raises BadSample if it never will succeed, Changed if the data
    differ from the index, and OSError for what may pass. Users' classes extend this one, so a new
    member needs a name that theirs are unlikely to have.
    """

    options_type: ClassVar[type[Options]] = Options
    index_version: ClassVar[int] = 1  # raise it when scan() stores something else
    scans_in_trial: ClassVar[bool] = False  # its scan runs the user's samples, and takes `attempt`
    is_cacheable = False  # its photos come from `item_reader`, and have versions
    other_kind = kinds.Kind()  # of the fields that `field_kinds` lacks

    @classmethod
    @abstractmethod
    def scan(cls, options: Any, previous: Index | None) -> Scan:
        """Looks at the data. Returns `previous`, the last scan's result, if that still holds."""

    @classmethod
    def file_roots(cls, options: Any, found: Scan) -> dict[str, Location]:
        """The root of each FileTable in its index.

        With any, another machine's index stands in for a scan. Without, it is only its `previous`.
        """
        return {}

    @classmethod
    def file_tables(
        cls, options: Any, found: Scan, is_patient: bool = False
    ) -> dict[str, FileTable]:
        roots = cls.file_roots(options, found)
        return {name: FileTable(found, name, root, is_patient) for name, root in roots.items()}

    @classmethod
    def checksum_parts(cls, options: Any, found: Scan) -> Parts | None:
        """The bytes behind a scan, which tell its data from others of the same names and sizes."""
        tables = cls.file_tables(options, found, is_patient=True).values()
        return Parts.joined([table.parts() for table in tables]) if tables else None

    @classmethod  # noqa: B027
    def settle_index(cls, options: Any, stored: Scan, cache_dir: Path) -> None:
        """Puts this machine's places into another's index."""

    @classmethod
    def survey_grounds(cls, options: Any) -> list[Ground]:
        """What another machine must find alike before it may take this one's index."""
        return []

    @classmethod  # noqa: B027
    def refuse_other_contents(cls, options: Any, stored: Scan) -> None:
        """Raises Changed if a copy differs in annotations that lie among its pictures."""

    @classmethod
    def data_folders(cls, options: Any) -> list[Location]:
        """Where its data lie, also by way of other files, so that nothing is written there."""
        return list(options.locations())

    @classmethod
    def classes_by_need(cls) -> Mapping[Need, type["Source"]]:
        """The classes to use in this one's place, by what the recipe needs."""
        return {}

    @classmethod
    def mixed_entries(cls, options: Any) -> Sequence[Mapping[str, Any]]:
        """For a `Composite`: the sources that it is made of."""
        return ()

    @classmethod
    def code_names(cls, options: Any) -> list[str]:
        """The user's callables that the options name, each as `module:name`."""
        return []

    def __init__(self, options: Any, index: Index) -> None:
        """Runs in every process, so it is quick and keeps no object per item."""
        self.options, self.index = options, index

    @functools.cached_property
    def item_reader(self) -> Reader:
        """A worker process puts its own here, before anything is read."""
        return Reader()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, item: int) -> str:
        """What a person would call the item, such as its relative path."""

    @functools.cached_property
    def field_kinds(self) -> Mapping[str, kinds.Kind]:
        """The kinds of its items' fields, by name. The main picture's name is `image`."""
        return {"image": kinds.Picture()} if self._as_images else {}

    def read_item(self, item: int) -> Item:
        """Its fields. A picture is a `Photo`, which is read only if its pixels are asked for."""
        if not (images := self._as_images):
            raise InvalidInput(f"{type(self).__name__} gives no items; add read_item() to it")
        photo = Photo(lambda *how: Picture.of(images.load(item, *how)), self._size_of(item))
        return {"image": photo, **apart_from(images.fields(item), ["image"])}

    @functools.cached_property
    def index_columns(self) -> Mapping[str, Any]:
        """What is known of all items without reading any, such as `size` and `repeats`."""
        images = self._as_images
        return {"size": images.sizes(), "repeats": images.repeats()} if images else {}

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        """What makes each column for `where` and its like: a value for every item."""
        columns: dict[str, Callable[[], Any]] = {}
        for name, values in self.index_columns.items():
            if name == "size" and values is not None:
                columns["height"] = lambda: np.asarray(self.index_columns["size"])[:, 0]
                columns["width"] = lambda: np.asarray(self.index_columns["size"])[:, 1]
            elif name != "repeats" and isinstance(values, np.ndarray | Texts | list):
                columns[name] = functools.partial(self.index_columns.get, name)
        images = self._as_images
        return columns | field_columns(images.fields, len(self)) if images else columns

    def picture_names(self) -> Any:
        """A column of texts, or of uint64 hashes, that decides each item's split.

        So it must outlast a move and added files.
        """
        return [self.name(item) for item in range(len(self))]

    def annotation_counts(self, items: Array) -> dict[str, int]:
        """For a source whose classes are those of objects in its pictures."""
        return {}

    def epoch_shares(self) -> list[Share]:
        return [Share()]

    def set_facts(self) -> Mapping[str, Any]:
        """JSON values about the whole set, such as `classes`."""
        return {"classes": self._as_images.classes()} if self._as_images else {}

    def read_ahead(self, items: list[int]) -> None:
        """Says which items are about to be read, so that slow reads can overlap."""
        if self._as_images:
            self._as_images.prefetch(items)

    def item_wishes(self, items: list[int]) -> list[Wish | None]:
        """`read_ahead` beside other sources: returns the requests for the reader's threads."""
        self.read_ahead(items)
        return []

    def example_item(self, item: int) -> Item:
        """The fields that `read_item` gives, with as little reading as it takes to tell them."""
        return self.read_item(item)

    def as_images(self) -> Images | None:
        """A short way to give all of the above, for a source of plain pictures."""
        return None

    @functools.cached_property
    def _as_images(self) -> Images | None:
        return self.as_images()

    def _size_of(self, item: int) -> Pair:
        sizes = self.index_columns.get("size")
        return (0, 0) if sizes is None else tuple(np.asarray(sizes[item]).tolist())

    def data_checksums(self, code: str) -> dict[str, str]:
        """What checkpoints hold of the content. `code` is a fingerprint of the user's code."""
        return self.index.checksums

    def item_version(self, item: int, is_cached: bool) -> object:
        """Changes whenever the item's files do, so that the cache serves nothing outdated."""
        return None

    def verify_content(self) -> None:  # noqa: B027
        """Runs after each batch's samples. Raises Changed if no read would have noticed."""

    def refuse_if_changed(self) -> None:
        """Raises Changed unless the data still give the index's items. More may have come."""
        options, index = self.options, self.index
        for table in (tables := self.file_tables(options, index)).values():
            table.refuse_if_changed()
        if not (tables or index.is_like(scan_with_checksum(type(self), options, index))):
            raise Changed("its data have changed since they were scanned")

    def users_objects(self) -> dict[str, Any]:
        """Where to look for random generators that the user's code keeps."""
        return {"source": self}

    def prepare_reading(self) -> None:  # noqa: B027
        """Does slow work once for a machine that will read items, before its workers start."""

    def caption_lookalikes(self) -> list[str]:
        """Files that may hold the captions which it has not found."""
        return []

    def warm_up(self) -> None:  # noqa: B027
        """Does slow one-time work before a worker takes its first task."""

    def notices(self) -> list[str]:
        """What the user should know about these data."""
        return []


def field_columns(fields: Callable[[int], Item], count: int) -> dict[str, Callable[[], Any]]:
    """For a source that knows its items' fields, which are the same for all."""

    def column(key: str) -> list[Any]:
        return [fields(item)[key] for item in range(count)]

    return {key: functools.partial(column, key) for key in fields(0)}


def scan_with_checksum(
    source: type[Source], options: Any, previous: Index | None, **for_scan: Any
) -> Scan:
    found = source.scan(options, previous, **for_scan)
    if not (parts := source.checksum_parts(options, found)):
        return found
    digests = parts.digests(previous[DIGESTS] if previous else None)
    if not isinstance(found, Index):
        found.arrays[DIGESTS], found.checksums[BYTES] = digests, checksum_of(digests)
    elif found.checksums[BYTES] != checksum_of(digests):
        # Other data can have the old sizes and times, as in a container image's layer.
        return scan_with_checksum(source, options, None, **for_scan)
    return found
