"""Makes the user's dataset, and reads from it."""

import functools
from typing import Any

from batchwell.wire.errors import Error, InvalidInput
from batchwell_service.data.stacking import is_picture
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.sources.python.summary import field_digests
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.generators import HeldGenerators
from batchwell_service.usercode.importing import load
from batchwell_service.usercode.seeding import Seeder
from batchwell_service.usercode.settings import packages_of

MAX_SAMPLES = 2**31 - 1


class Dataset:
    def __init__(self, options: PythonOptions) -> None:
        self.name = name = options.factory
        self._paths = {key: str(path) for key, path in options.paths.items()}
        keywords = options.args | self._paths
        try:
            # One seed everywhere, so that all workers agree on a random split or shuffle.
            self.users = Seeder().run("factory", lambda: call(name, load(name), **keywords))
            if not (hasattr(self.users, "__len__") and hasattr(self.users, "__getitem__")):
                raise InvalidInput(
                    f"{name} returned a {type(self.users).__name__}; return an object with "
                    "__len__ and __getitem__, since workers read samples in any order"
                )
            self.length: int = call(f"len() of {name}", len, self.users)
        except Error as error:
            raise InvalidInput(str(error)) from None
        if not 0 < self.length <= MAX_SAMPLES:
            raise InvalidInput(
                f"{name} returned {self.length:,} samples, and it must be 1 to {MAX_SAMPLES:,}; "
                "check its 'args' and 'paths'"
            )

    def __getitem__(self, item: int) -> Any:
        return call(f"sample {item} of {self.name}", self.users.__getitem__, int(item))

    def decoded(self, item: int) -> Any:
        """Pillow opens files lazily. Here a broken one can still be blamed on its sample."""
        sample = self[item]
        call(f"decoding an image in sample {item} of {self.name}", _load_pictures, sample)
        return sample

    def digests(self, item: int) -> dict[str, str]:
        """What a sample's fields hold under one fixed seed."""
        sample = self.seeder.run(f"content {item}", lambda: self.decoded(item))
        try:
            return field_digests(sample, self._paths.values())
        except Exception:  # an object that only the user's `collate` can read
            return {}

    @functools.cached_property
    def seeder(self) -> Seeder:
        return Seeder(HeldGenerators({"dataset": self.users}, packages_of([self.name])))


def _load_pictures(value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _load_pictures(part)
    elif is_picture(value):
        value.load()
