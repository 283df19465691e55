"""What the `folder` source's scan rests on."""

import contextlib
from collections.abc import Sequence

from batchwell_service.base.spelling import composed
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.storage import Location, Store, above
from batchwell_service.sources.annotations import METADATA
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.folder.surroundings import Surroundings
from batchwell_service.sources.survey import Ground, Listing, tree


def grounds_of(root: Location, options: FolderOptions) -> list[Ground]:
    endings = tuple(f".{suffix}" for suffix in options.caption_suffixes)

    def inside(store: Store) -> Listing:
        suffixes = {*IMAGE_SUFFIXES, *options.caption_suffixes}
        return tree(store, suffixes, also=METADATA) if store.can_list else [("", METADATA)]

    def annotations(names: Sequence[str]) -> list[str]:
        """A text that belongs to no picture, such as a log, may change."""
        texts = {name for name in names if name.lower().endswith(endings)}
        others = (composed(name) for name in (names if texts else ()) if name not in texts)
        stems = {stem for name in others for stem in (name, name.rpartition(".")[0])}
        captions = [name for name in texts if composed(name.rpartition(".")[0]) in stems]
        return [*captions, *metadata(names)]

    def metadata(names: Sequence[str]) -> list[str]:
        return [name for name in METADATA if name in names]

    def around(_: Store) -> Listing:
        with contextlib.ExitStack() as stack:
            (surroundings := Surroundings(root, options, stack)).look()
            return surroundings.listing()

    return [Ground(root, inside, annotations), Ground(above(root)[0] or root, around, metadata)]
