"""A set's joints, limbs and flip pairs: from its own file, unless the pipelines file gives them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Options, suggest
from batchwell_service.base.spelling import composed
from batchwell_service.data.poses import joint_names

# A joint that is called 1 needs no quotes.
Name = Annotated[str, pydantic.Field(coerce_numbers_to_str=True)]


def _spell_out(value: Any) -> Any:
    return joint_names.COCO_JOINTS if value == "coco" else value


class SkeletonOptions(Options):
    joints: Annotated[list[Name] | None, pydantic.BeforeValidator(_spell_out)] = None
    limbs: list[tuple[Name, Name]] | None = None
    flip_pairs: list[tuple[Name, Name]] | None = None

    @pydantic.field_validator("joints")
    @classmethod
    def _check_names(cls, names: list[str] | None) -> list[str] | None:
        if names is not None and (not names or len(set(names)) < len(names)):
            raise ValueError("it should name each joint once")
        return names


class Skeleton(NamedTuple):
    joints: list[str]
    limbs: list[list[int]]  # pairs of places in `joints`
    mirror: list[int] | None  # what each joint becomes in a flip; None if that is unknown
    notices: list[str]
    has_given_limbs: bool = False

    def described(self) -> dict[str, Any]:
        """For a recipe's meta."""
        pairs = [[a, b] for a, b in enumerate(self.mirror or ()) if a < b]
        return {"joints": self.joints, "limbs": self.limbs, "flip_pairs": pairs}


NO_SKELETON = Skeleton([], [], None, [])


def find_joint(joints: Sequence[str], name: str, option: str) -> int:
    """By its name. A number is a place from 0, unless the joints' names are numbers too."""
    if composed(name) in (spelt := list(map(composed, joints))):
        return spelt.index(composed(name))
    if name.isdecimal() and int(name) < len(joints) and not any(map(str.isdecimal, joints)):
        return int(name)
    raise InvalidInput(f"{option} names {name!r}, which is no joint; {suggest(name, joints)}")


def refuse_reordering(options: SkeletonOptions, own: Sequence[str], file: Path) -> None:
    """`joints` names the values where they stand, so another order would mislabel them."""
    if options.joints and joint_names.is_reordered(options.joints, own):
        raise InvalidInput(
            f"'joints' has the names of {file} in another order ({', '.join(own[:6])} there), "
            "and it cannot move keypoints; remove that option"
        )


def make_skeleton(
    options: SkeletonOptions,
    joints: list[str],
    own_limbs: list[list[int]],
    own_mirror: list[int] | None = None,
    notices: Sequence[str] = (),
) -> Skeleton:
    """`own_limbs` and `own_mirror` are what the set's file says."""
    notes, places = list(notices), joint_names.coco_places(joints)
    if options.limbs is not None:
        limbs = _find_pairs(joints, options.limbs, "limbs")
    elif places and not own_limbs:
        limbs = [[places.index(joint) for joint in limb] for limb in joint_names.COCO_LIMBS]
    else:
        limbs = own_limbs
    if len(joints) == len(joint_names.COCO_JOINTS) and not places:
        notes.append(
            f"the 17 joints ({', '.join(joints[:3])}, ...) do not have COCO's names, so they are "
            "a skeleton of their own; if they are COCO's, in its order, set joints: coco"
        )
    mirror = _choose_mirror(options, joints, own_mirror, notes)
    return Skeleton(joints, limbs, mirror, notes, options.limbs is not None)


def _choose_mirror(
    options: SkeletonOptions, joints: list[str], own: list[int] | None, notes: list[str]
) -> list[int] | None:
    unswapped = list(range(len(joints)))
    if options.flip_pairs is not None:
        mirror = unswapped
        for a, b in _find_pairs(joints, options.flip_pairs, "flip_pairs"):
            if mirror[a] not in (a, b) or mirror[b] not in (a, b):
                raise InvalidInput(
                    f"flip_pairs gives {joints[a]!r} or {joints[b]!r} two partners; keep one"
                )
            mirror[a], mirror[b] = b, a
        return mirror
    if own and own != unswapped:
        return own
    named = joint_names.mirror_by_names(joints)
    if named and not joint_names.coco_places(joints):
        pairs = [f"{joints[a]}/{joints[b]}" for a, b in enumerate(named) if a < b]
        alone = [joints[a] for a, b in enumerate(named) if a == b]
        notes.append(
            f"{len(pairs)} flip pairs come from the joints' names, such as {pairs[0]}; "
            f"{len(alone)} joints have no partner ({', '.join(alone[:12])}); "
            "set 'flip_pairs' to change that"
        )
    elif not named and own:
        notes.append(
            "flip_idx swaps no joints, as exporters write it by default, so no sample is flipped; "
            "set 'flip_pairs', to [] if no joint has a side"
        )
    elif not named:
        notes.append(
            f"the joints' names ({', '.join(joints[:6])}) do not pair left with right, so no "
            "sample is flipped; set 'flip_pairs', to [] if no joint has a side"
        )
    return named


def _find_pairs(joints: list[str], pairs: list[tuple[str, str]], option: str) -> list[list[int]]:
    found = [[find_joint(joints, name, option) for name in pair] for pair in pairs]
    for a, b in found:
        if a == b:
            raise InvalidInput(f"{option} pairs {joints[a]!r} with itself; remove that pair")
    return found
