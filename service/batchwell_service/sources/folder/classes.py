"""Labels a folder's images by the folders that they lie in."""

import re
from collections.abc import Sequence

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.folder.listing import Listing
from batchwell_service.sources.folder.options import MAX_REPEATS, FolderOptions
from batchwell_service.sources.folder.surroundings import Surroundings
from batchwell_service.sources.labels import Labelling, by_name
from batchwell_service.sources.splits import (
    children_of,
    is_container,
    is_training,
    is_wrapper,
    split_folders,
)

_KOHYA = re.compile(r"(\d+)_(.*)", re.DOTALL)
_LIKELY_KOHYA = re.compile(r"[1-9]\d{0,2}_\D.*")  # not 001_cat, 2024_trip or 12_31


def refuse_splits(listing: Listing, where: str, is_a_split: bool) -> None:
    if not (found := split_folders(each.path for each in listing.directories if len(each))):
        return
    parent, splits = found
    if is_a_split and len(splits) == 1:
        return
    chosen = f"'split: {next(filter(is_training, splits), splits[0])}'"
    raise InvalidInput(
        f"{where}{'/' if parent else ''}{parent[:-1]} holds {' and '.join(map(repr, splits[:4]))}, "
        f"which look like splits; {'point path at that folder and ' if parent else ''}add "
        f"{chosen}, or add 'layout: classes' to serve all of it"
    )


def kohya_parts(folder: str) -> tuple[int, str]:
    """A folder's repeats, and its concept."""
    found = _KOHYA.fullmatch(folder)
    return (int(found[1]), found[2].strip()) if found else (1, "")


def kohya_repeats(listings: Sequence[Listing], names: Sequence[str]) -> tuple[Array, list[str]]:
    """`names` are those of the listed folders themselves."""
    pairs = [
        (d, name) for each, name in zip(listings, names, strict=True) for d in each.directories
    ]
    folders = [(each.top or name, len(each)) for each, name in pairs if len(each)]
    plain = sorted({folder for folder, _ in folders if not _KOHYA.fullmatch(folder)})
    if len(plain) == len({folder for folder, _ in folders}):
        raise InvalidInput(
            f"no folder is named like '10_red fox' (found: {plain[0]!r}); point 'path' at the "
            "folder that holds them, or remove 'layout: kohya'"
        )
    repeats = [kohya_parts(folder)[0] for folder, _ in folders]
    if max(repeats) > MAX_REPEATS:
        folder = folders[repeats.index(max(repeats))][0]
        raise InvalidInput(f"{folder!r} is over the limit of {MAX_REPEATS:,} repeats; rename it")
    notices = [
        f"{len(plain)} folders, such as {name!r}, name no repeats, and count once"
        for name in plain[:1]
    ]
    return np.repeat(np.array(repeats, np.int32), [count for _, count in folders]), notices


def likely_kohya(listings: Sequence[Listing]) -> str:
    """The name of a folder that suggests it, if there is one."""
    tops = (each.top for listing in listings for each in listing.directories if len(each))
    return next(filter(_LIKELY_KOHYA.fullmatch, tops), "")


def by_subfolder(listings: Sequence[Listing]) -> Array:
    """torchvision's labels, which are part of a set's identity, whatever the options say."""
    directories = [each for listing in listings for each in listing.directories]
    counts = [len(each) for each in directories]
    if not any(each.top for each in directories if len(each)):
        return np.zeros(sum(counts), np.int32)
    names = [each.top or None for each in directories]
    return by_name(names, np.repeat(np.arange(len(names)), counts), None).labels


def label_by_folder(
    listings: Sequence[Listing], around: Sequence[Surroundings], options: FolderOptions
) -> tuple[Labelling | None, list[str]]:
    """None if the folders name no classes."""
    directories = [each for listing in listings for each in listing.directories]
    names = [name for listing in listings for name in _class_folders(listing, options)]
    if not any(name for name, each in zip(names, directories, strict=True) if len(each)):
        own = [None if is_container(each.name) else each.name for each in around]
        is_telling = len(set(filter(None, own))) > 1 or set(own) & set(options.classes or ())
        pairs = zip(listings, own, strict=True)
        names = [name if is_telling else None for each, name in pairs for _ in each.directories]
    if options.layout == "kohya":
        names = [name and (kohya_parts(name)[1] or name) for name in names]

    def widen(own: set[str]) -> set[str]:
        others = set().union(*(each.folder_classes(own) for each in around))
        return (
            {kohya_parts(n)[1] or n for n in others - own} if options.layout == "kohya" else others
        )

    counts = [len(each) for each in directories]
    labelling = by_name(names, np.repeat(np.arange(len(names)), counts), options.classes, widen)
    if not labelling.classes:
        return None, []
    used, notices = {name for name, count in zip(names, counts, strict=True) if count}, []
    if empty := sorted(set(filter(None, names)) - used):
        notices.append(f"{len(empty)} class folders, such as {empty[0]!r}, hold no images")
    if loose := int((labelling.labels < 0).sum()):
        notices.append(f"{loose} images lie outside the class folders; their label is -1")
    return labelling, notices


def _class_folders(listing: Listing, options: FolderOptions) -> list[str | None]:
    """For each directory. An empty one keeps its number, as in torchvision."""
    paths, start = [each.path for each in listing.directories if len(each)], ""
    # Such as images/, once masks/ is left out, or test/unknown/.
    if (listing.left_out or options.split) and options.layout != "classes":
        children = children_of(paths)
        while start not in paths and is_wrapper(inner := children.get(start, ())):
            start += f"{min(inner)}/"
    below = (
        each.path[len(start) :] if each.path.startswith(start) else ""
        for each in listing.directories
    )
    return [path.partition("/")[0] or None for path in below]
