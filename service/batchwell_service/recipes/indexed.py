"""A recipe that keeps slow work, such as tokenising, in a cached index of its own."""

from abc import abstractmethod
from typing import Any, ClassVar

from batchwell_service.data.index import Index, Scan
from batchwell_service.recipes.base import Recipe


class IndexedRecipe(Recipe):
    index_version: ClassVar[int] = 1  # raise it when scan() stores something else

    @classmethod
    @abstractmethod
    def index_settings(cls, options: Any) -> Any:
        """The options that scan() reads, as JSON values. None of them is overridable."""

    @classmethod
    @abstractmethod
    def scan(cls, options: Any, source: Any, previous: Index | None) -> Scan:
        """Returns `previous` if it still holds. The result enters tasks' fingerprints only."""

    @abstractmethod
    def __init__(self, options: Any, source: Any, index: Index) -> None: ...
