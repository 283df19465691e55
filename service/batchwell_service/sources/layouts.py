"""What the names of files and folders tell: splits, and pictures that only accompany others."""

import collections
import contextlib
import re
from collections.abc import Collection, Iterable

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.index import Texts
from batchwell_service.data.storage import open_store
from batchwell_service.data.storage.locations import Location, above

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|test(?:ing)?|holdout)"
    r"(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
_FILLERS = re.compile(r"images?|imgs?|data|set|[^a-z]")
_PICTURES = re.compile(r"(jpeg|original_?)?(images?|imgs?|photos?)|rgb|leftimg8bit")
_COMPANIONS = re.compile(
    r"(\w+[_-])?(masks?|labels?|annotations?|trimaps?|depths?)|segmentation\w*|segs?|gts?"
    r"|gt(fine|coarse)|ground[_ -]?truths?|conditioning\w*"
)
_SIDECAR = re.compile(
    r"(.+)[-_.](?:masklabel|condlabel|mask|seg|segmentation|depth|label|gt)(?:_\d)?\.[^./]+",
    re.IGNORECASE,
)


def split_word(name: str) -> str | None:
    """The last of the words in it that name a split."""
    return found[-1].lower() if (found := _SPLIT.findall(name)) else None


def is_training(name: str) -> bool:
    return (split_word(name) or "").startswith("train")


def _beside_split_word(name: str) -> str:
    return _FILLERS.sub("", _SPLIT.sub("", name).lower())


def splits_among(names: Iterable[str]) -> list[str]:
    """Those that differ only in a split's word: seg_train and seg_test, but not test_tube."""
    alike = collections.defaultdict(list)
    for name in sorted(filter(split_word, names)):
        alike[_beside_split_word(name)].append(name)
    return next((each for each in alike.values() if len(set(map(split_word, each))) > 1), [])


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds pictures, and so is no class."""
    return not _beside_split_word(name) or name.lower() in ("unknown", "unlabeled", "unlabelled")


def _children(folders: Iterable[str]) -> dict[str, set[str]]:
    """`folders` are "" or "a/b/", and so are the result's keys."""
    children = collections.defaultdict(set)
    for folder in folders:
        while folder:
            parent, slash, name = folder[:-1].rpartition("/")
            folder = parent + slash
            children[folder].add(name)
    return dict(children)


def split_folders(folders: Iterable[str]) -> tuple[str, list[str]] | None:
    """Among these folders of pictures: one whose subfolders are splits, and their names."""
    children = _children(folders)
    for parent in sorted(children, key=lambda parent: (len(parent), parent)):
        if splits := splits_among(children[parent]):
            return parent, splits
    top = sorted(children.get("", ()))
    lone = [n for n in top if split_word(n) and is_container(n) and f"{n}/" in children]
    return ("", lone) if lone and len(top) <= 2 else None


def companion_folders(folders: Iterable[str], spares_top: bool) -> tuple[str, ...]:
    """Such as masks/ beside images/."""
    found = []
    for parent, names in _children(folders).items():
        has_pictures = any(_PICTURES.fullmatch(name.lower()) for name in names)
        if has_pictures and (parent or not spares_top):
            found += [f"{parent}{name}/" for name in names if _COMPANIONS.fullmatch(name.lower())]
    return tuple(sorted(found))


def sidecars(names: Texts) -> set[str]:
    """Of these pictures, those like a-masklabel.png beside a.png."""
    owners = {name: found[1] for name in names if (found := _SIDECAR.fullmatch(name))}
    wanted = set(owners.values())
    stems = (stem for name in (names if owners else ()) for stem in (name, name.rpartition(".")[0]))
    present = wanted.intersection(stems)
    return {name for name, stem in owners.items() if stem in present}


def note_companions(count: int, example: str) -> list[str]:
    notice = (
        f"{count} images, such as {example!r}, look like masks or other companions of a picture, "
        "and are left out; name them in 'paired', or set 'all_images: true' to serve them as rows"
    )
    return [notice] if count else []


def training_files(path: Location, suffixes: Collection[str]) -> tuple[Location, list[str]] | None:
    """If `path` names a split such as val.csv or test/*.tar: the training split's files."""
    folder, name = above(path)
    is_folder = name.rpartition(".")[2].lower() not in suffixes
    if folder and not split_word(name):
        (folder, name), is_folder = above(folder), True
    if not folder or not split_word(name) or is_training(name):
        return None
    start = name[: list(_SPLIT.finditer(name))[-1].start()]
    with (
        contextlib.suppress(OSError, InvalidInput),
        contextlib.closing(open_store(folder)) as store,
    ):
        pattern = f"{start}[tT]rain*{'/**/*' if is_folder else ''}"
        found = store.glob(pattern) if store.can_list else []
        if files := [each for each in found if each.rpartition(".")[2].lower() in suffixes]:
            return folder, files
    return None
