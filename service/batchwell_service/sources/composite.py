"""What the sources share that are made of other sources."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from batchwell_service.data.index import Index, Scan
from batchwell_service.sources.base import Source
from batchwell_service.usercode.attempts import Attempt


def _directly(item: int, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Composite(Source):
    """Its scan and its constructor take the others, opened, as `members`."""

    @classmethod
    def scan(  # type: ignore[override]
        cls,
        options: Any,
        previous: Index | None,
        members: Sequence[Source],
        attempt: Any = _directly,
    ) -> Scan:
        """An index holds as long as the members' are the same."""
        contents = [member.index.content for member in members]
        if previous and previous.facts["of"] == contents:
            return previous
        scan = cls._scan(options, members, attempt)
        scan.facts["of"] = contents
        return scan

    @classmethod
    @abstractmethod
    def _scan(cls, options: Any, members: Sequence[Source], attempt: Attempt) -> Scan: ...

    def __init__(self, options: Any, index: Index, members: Sequence[Source]) -> None:
        super().__init__(options, index)
        self._members = members

    def read_ahead(self, items: list[int]) -> None:
        self.item_reader.ahead.expect(self.item_wishes(items))

    def data_checksums(self, code: str) -> dict[str, str]:
        each = (member.data_checksums(code).items() for member in self._members)
        theirs = {f"{at}.{name}": value for at, pairs in enumerate(each) for name, value in pairs}
        return self.index.checksums | theirs

    def users_objects(self) -> dict[str, Any]:
        each = (member.users_objects().items() for member in self._members)
        return {f"{name} of source {at}": it for at, pairs in enumerate(each) for name, it in pairs}

    def verify_content(self) -> None:
        for member in self._members:
            member.verify_content()

    def refuse_if_changed(self) -> None:
        for member in self._members:
            member.refuse_if_changed()

    def prepare_reading(self) -> None:
        for member in self._members:
            member.prepare_reading()

    def warm_up(self) -> None:
        for member in self._members:
            member.warm_up()
