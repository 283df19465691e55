"""The picture cache of the pipeline whose batch a worker process is making."""

import contextlib
from collections.abc import Iterator

from batchwell_service.data.cache import PictureCache

NO_CACHE = PictureCache()
_current = [NO_CACHE]


def current_cache() -> PictureCache:
    return _current[-1]


@contextlib.contextmanager
def using_cache(cache: PictureCache) -> Iterator[None]:
    cache.begin_batch()
    _current.append(cache)
    try:
        yield
    finally:
        _current.pop()


__all__ = ["NO_CACHE", "PictureCache", "current_cache", "using_cache"]
