"""Recognises a set's splits by the names of its folders and files."""

import collections
import contextlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.storage import Location, above, open_store

_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|test(?:ing)?|holdout)"
    r"(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
_FILLERS = re.compile(r"images?|imgs?|data|set")
_SHARD_NUMBER = re.compile(r"([-_.]\d+(-of-\d+.*)?)?\.[^.]*$")
_PARTITION = re.compile(r"(?!(split|set|subset)=)[^=]+=.*", re.IGNORECASE)  # label=train is a class


def split_word(name: str) -> str | None:
    """The last of the words in it that name a split."""
    return found[-1].lower() if (found := _WORD.findall(name)) else None


def is_training(name: str) -> bool:
    return (split_word(name) or "").startswith("train")


def _rest(name: str) -> str:
    """The letters that tell of neither a split nor pictures."""
    return re.sub(r"[\W\d_]", "", _FILLERS.sub("", _WORD.sub("", name).lower()))


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds pictures, and so is no class."""
    is_plain = not _rest(name) and any(map(str.isalpha, name))
    return is_plain or name.lower() in ("unknown", "unlabeled", "unlabelled")


def is_wrapper(names: Collection[str]) -> bool:
    """Whether these, a split's folders, are one that only holds its classes, as in train/train/."""
    return len(names) == 1 and all(is_container(name) or split_word(name) for name in names)


def splits_among(names: Iterable[str]) -> list[str]:
    """Those that differ only in a split's word, or most of all if they begin with one.

    So seg_train and seg_test are splits, and the classes bullet_train and test_tube are not.
    """
    names, alike = sorted(names), collections.defaultdict(list)
    for name in filter(split_word, names):
        alike[_rest(name)].append(name)
    leading = [name for name in names if _WORD.match(name)]
    groups = [leading if 2 * len(leading) > len(names) else [], *alike.values()]
    return next((each for each in groups if len(set(map(split_word, each))) > 1), [])


def children_of(folders: Iterable[str]) -> dict[str, set[str]]:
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
    children = children_of(folders)
    for parent in sorted(children, key=lambda parent: (len(parent), parent)):
        if splits := splits_among(children[parent]):
            return parent, splits
    top = sorted(children.get("", ()))
    named = [name for name in top if split_word(name) and f"{name}/" in children]
    lone = [name for name in named if len(top) == 1 or (len(top) == 2 and is_container(name))]
    return ("", lone) if lone else None


def split_of_file(name: str) -> str | None:
    """The part of its path that names its split, such as validation_matched."""
    *folders, base = name.lower().split("/")
    parts = [each.rpartition("=")[2] for each in folders if not _PARTITION.fullmatch(each)]
    return next(filter(split_word, [_SHARD_NUMBER.sub("", base), *reversed(parts)]), None)


class Chosen(NamedTuple):
    own: list[str]
    of_other_splits: list[str]


def choose_files(names: Sequence[str], split: str, where: object) -> Chosen:
    """By the split's whole name, else by its word, else by any part of a path."""
    splits, wanted = {name: split_of_file(name) for name in names}, split.lower()
    known = sorted(set(filter(None, splits.values())))
    fitting = (
        [wanted] if wanted in known else [each for each in known if split_word(each) == wanted]
    )
    if len(fitting) > 1:
        raise InvalidInput(
            f"{where} has both {fitting[0]!r} and {fitting[1]!r}; name one in 'split'"
        )
    naming = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z])")
    own = {n for n in names if (splits[n] in fitting if fitting else naming.search(n.lower()))}
    if not own:
        advice = suggest(split, known) if known else "remove it; for a column, use 'where'"
        raise InvalidInput(f"no file of {where} is named after {split!r}; for 'split', {advice}")
    others = [name for name in names if name not in own and (splits[name] or not known)]
    return Chosen([name for name in names if name in own], others)


def training_files(path: Location, suffixes: Collection[str]) -> tuple[Location, list[str]] | None:
    """If `path` names a split such as val.csv or test/*.tar: the training split's files."""
    folder, name = above(path)
    is_folder = name.rpartition(".")[2].lower() not in suffixes
    if folder and not split_word(name):
        (folder, name), is_folder = above(folder), True
    if not folder or not split_word(name) or is_training(name):
        return None
    start = name[: list(_WORD.finditer(name))[-1].start()]
    with contextlib.suppress(OSError, InvalidInput), open_store(folder) as store:
        pattern = f"{start}[tT]rain*{'/**/*' if is_folder else ''}"
        found = store.glob(pattern) if store.can_list else []
        if files := [each for each in found if each.rpartition(".")[2].lower() in suffixes]:
            return folder, files
    return None
