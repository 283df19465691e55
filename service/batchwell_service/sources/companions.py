"""Recognises the pictures that only accompany others, such as masks, by their names."""

import re
from collections.abc import Iterable

from batchwell_service.data.index import Texts
from batchwell_service.sources.splits import children_of

_PICTURES = re.compile(r"(jpeg|original_?)?(images?|imgs?|photos?)|rgb|leftimg8bit")
_COMPANIONS = re.compile(
    r"(\w+[_-])?(masks?|labels?|annotations?|trimaps?|depths?)|segmentation\w*|segs?|gts?"
    r"|gt(fine|coarse)|ground[_ -]?truths?|conditioning\w*"
)
_SIDECAR = re.compile(
    r"(.+)[-_.](?:masklabel|condlabel|mask|seg|segmentation|depth|label|gt)(?:_\d)?\.[^./]+",
    re.IGNORECASE,
)


def companion_folders(folders: Iterable[str], spares_top: bool) -> tuple[str, ...]:
    """Such as masks/ beside images/."""
    found = []
    for parent, names in children_of(folders).items():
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
