"""What a checkpoint of the Trainer holds of its loader."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput


@dataclass
class Bookmark:
    epoch: int  # in which training goes on
    step: int
    layout: dict[str, int]  # what gives those their meaning
    loader: dict[str, Any]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self)))

    @classmethod
    def read(cls, checkpoint: str, process: int) -> "Bookmark | None":
        """The first process's stands in for one that the earlier run did not have."""
        paths = (bookmark_path(checkpoint, number) for number in (process, 0))
        if (path := next(filter(Path.exists, paths), None)) is None:
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise InvalidInput(f"{path} is damaged; resume from an earlier checkpoint") from None


def bookmark_path(checkpoint: str, process: int) -> Path:
    return Path(checkpoint, f"batchwell_loader_{process}.json")
