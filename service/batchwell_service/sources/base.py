"""What every source offers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from batchwell_service.base.options import Options
from batchwell_service.data.index import LOCAL, Index, Scan
from batchwell_service.sources.checksums import BYTES, Parts, checksum_of
from batchwell_service.sources.images import Images

_DIGESTS = f"{LOCAL}digests"


class Source(ABC):
    """Random access to raw samples, called items.

    A method that reads an item raises BadSample if it never will succeed, Changed if the data
    differ from the index, and OSError for what may pass.
    """

    options_type: ClassVar[type[Options]] = Options
    index_version: ClassVar[int] = 1  # raise it when scan() stores something else
    scans_in_trial: ClassVar[bool] = False  # its scan runs the user's samples, and takes `attempt`

    @classmethod
    @abstractmethod
    def scan(cls, options: Any, previous: Index | None) -> Scan | Index:
        """Looks at the data. Returns `previous`, the last scan's result, if that still holds."""

    @classmethod
    def parts(cls, options: Any, found: Scan | Index) -> Parts | None:
        """The bytes behind a scan, which tell its data from others of the same names and sizes."""
        return None

    @classmethod
    def with_image_sizes(cls) -> type["Source"]:
        """The class to use in this one's place if the recipe needs `as_images().sizes()`."""
        return cls

    @classmethod
    def code_names(cls, options: Any) -> list[str]:
        """The user's callables that the options name, each as `module:name`."""
        return []

    def __init__(self, options: Any, index: Index) -> None:
        """Runs in every process, so it is quick and keeps no object per item."""
        self.options, self.index = options, index

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, item: int) -> str:
        """What a person would call the item, such as its relative path."""

    def as_images(self) -> Images | None:
        """The items as pictures, if that is what they are."""
        return None

    def checksums(self, code: str) -> dict[str, str]:
        """What checkpoints hold of the content. `code` is a fingerprint of the user's code."""
        return self.index.checksums

    def version(self, item: int, is_cached: bool) -> object:
        """Changes whenever the item's files do, so that the cache serves nothing outdated."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Runs after each batch's samples. Raises Changed if no read would have noticed."""

    def users_objects(self) -> dict[str, Any]:
        """Where to look for random generators that the user's code keeps."""
        return {"source": self}

    def warm_up(self) -> None:  # noqa: B027
        """Does slow one-time work before a worker takes its first task."""

    def notices(self) -> list[str]:
        """What the user should know about these data."""
        return []


def scan_with_checksum(
    source: type[Source], options: Any, previous: Index | None, **for_scan: Any
) -> Scan | Index:
    found = source.scan(options, previous, **for_scan)
    if not (parts := source.parts(options, found)):
        return found
    digests = parts.digests(previous[_DIGESTS] if previous else None)
    if isinstance(found, Scan):
        found.arrays[_DIGESTS], found.checksums[BYTES] = digests, checksum_of(digests)
    elif found.checksums[BYTES] != checksum_of(digests):
        # Other data can have the old sizes and times, as in a container image's layer.
        return scan_with_checksum(source, options, None, **for_scan)
    return found
