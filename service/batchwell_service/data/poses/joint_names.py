"""What joints' names tell: whether they are COCO's, their sides, and their half of the body."""

import itertools
import re
from collections.abc import Sequence

_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_SIDES = ("left", "right")
COCO_JOINTS = ["nose", *(f"{side}_{part}" for part in _PARTS for side in _SIDES)]
_COCO_PLACES = {
    spelling: place
    for place, name in enumerate(COCO_JOINTS)
    for spelling in (name.replace("_", ""), re.sub("(eft|ight)_", "", name))
}
# fmt: off
COCO_LIMBS = [
    (15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8),
    (7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6),
]
# fmt: on

_FOOT = ("big_toe", "small_toe", "heel")
_FINGERS = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
_HAND = ("hand_root", *(f"{finger}{number}" for finger in _FINGERS for number in range(1, 5)))
# The fields of a COCO-WholeBody annotation, in the order in which they follow the body's 17.
WHOLEBODY_PARTS = {
    "foot_kpts": [f"{side}_{part}" for side in _SIDES for part in _FOOT],
    "face_kpts": [f"face-{number}" for number in range(68)],
    "lefthand_kpts": [f"left_{part}" for part in _HAND],
    "righthand_kpts": [f"right_{part}" for part in _HAND],
}
# In the 68-point face, a flip reverses each of these runs of points.
_FACE_RUNS = (
    range(17), range(17, 27), range(31, 36), (36, 37, 38, 39, 42, 43, 44, 45), (40, 41, 46, 47),
    range(48, 55), range(55, 60), range(60, 65), range(65, 68),
)  # fmt: skip
_FACE_TWINS = {a: b for run in _FACE_RUNS for a, b in zip(run, reversed(run), strict=True)}
# So many joints that differ only by a number are an outline, whose sides no name tells.
_OUTLINE_POINTS = 10
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_HAS_SIDE = re.compile(r"\b(left|right)|(left|right)\b|\b[lr]\b")
_LOWER_BODY = re.compile(
    r"knee|ankle|foot|feet|toe|pelvis|thigh|\b(back|hind|b) "
    # These also end other words: whip, flank, wheel, detail, shock.
    r"|\b(left|right|mid|[lr])?(hip|ank|heel|tail|hock)"
)


def wholebody_limbs() -> list[tuple[str, str]]:
    limbs = []
    for side in _SIDES:
        chains = [("ankle", part) for part in _FOOT] + [("wrist", "hand_root")]
        for first in range(1, len(_HAND), 4):
            chains += itertools.pairwise(("hand_root", *_HAND[first : first + 4]))
        limbs += [(f"{side}_{start}", f"{side}_{end}") for start, end in chains]
    return limbs


def coco_places(names: Sequence[str]) -> list[int] | None:
    """Each joint's place among COCO's 17, if the names are those. Their count proves nothing."""
    places = [_COCO_PLACES.get("".join(_words(name)), -1) for name in names]
    return places if sorted(places) == list(range(len(COCO_JOINTS))) else None


def is_reordered(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether both name the same joints, however they are spelt, in different orders."""
    first, second = (
        list(map(str, coco_places(each) or ("".join(_words(name)) for name in each)))
        for each in (names, others)
    )
    return first != second and sorted(first) == sorted(second)


def mirror_by_names(names: Sequence[str]) -> list[int] | None:
    """For each joint, the one that it becomes in a flip. None if the names don't tell."""
    words = [_words(name) for name in names]
    places = {"".join(each): place for place, each in enumerate(words)}
    mirror = list(range(len(names)))
    for place, each in enumerate(words):
        twins = [places[twin] for twin in _twins(each) if twin in places]
        if twins:
            mirror[place] = twins[0]
        elif _HAS_SIDE.search(" ".join(each)):
            return None
    alone = [names[place] for place, twin in enumerate(mirror) if place == twin]
    numbered = sum(bool(re.search(r"\d", name)) for name in alone)
    face = [places.get(f"face{number}", -1) for number in range(68)]
    if -1 not in face and "face68" not in places:
        numbered -= len(face)
        for number, twin in _FACE_TWINS.items():
            mirror[face[number]] = face[twin]
    is_sound = len(places) == len(names) and is_mirror(mirror) and numbered < _OUTLINE_POINTS
    return mirror if is_sound and mirror != sorted(mirror) else None


def is_mirror(mirror: Sequence[int]) -> bool:
    """Whether flipping twice gives every joint back."""
    return all(0 <= twin < len(mirror) and mirror[twin] == at for at, twin in enumerate(mirror))


def body_halves(names: Sequence[str]) -> tuple[list[int], list[int]]:
    """The upper and the lower joints. Both are empty unless some name is a lower joint's."""
    lower = [at for at, name in enumerate(names) if _LOWER_BODY.search(" ".join(_words(name)))]
    # As in mmpose, WholeBody's face and hands belong to neither half.
    neither = {name for part in list(WHOLEBODY_PARTS.values())[1:] for name in part}
    upper = [at for at, name in enumerate(names) if at not in lower and name not in neither]
    return (upper, lower) if upper and lower else ([], [])


def _words(name: str) -> list[str]:
    """'LShoulder', 'l_shoulder' and 'L Shoulder' all give ['l', 'shoulder']."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


def _twins(words: list[str]) -> list[str]:
    """Names that the other side's joint may have, the likeliest first."""
    joined = "".join(words)
    twins = [
        "".join(_OTHER_SIDE.get(word, word) for word in words),
        re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], joined),
    ]
    for at, word in enumerate(words):
        # 'lwrist' and 'LF_paw' begin with their side; 'FL_wheel' ends a pair of letters with it.
        for letter in (0, 1) if len(word) == 2 else (0,):
            if word[letter] in _OTHER_SIDE:
                twin = word[:letter] + _OTHER_SIDE[word[letter]] + word[letter + 1 :]
                twins.append("".join([*words[:at], twin, *words[at + 1 :]]))
    return [twin for twin in twins if twin != joined]
