"""Reads a YOLO set's data.yaml."""

from pathlib import Path
from typing import Annotated, Any

import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Options, as_list, suggest
from batchwell_service.base.spelling import composed
from batchwell_service.base.yaml_file import read_yaml
from batchwell_service.data.poses import joint_names
from batchwell_service.data.poses.skeleton import (
    Name,
    Skeleton,
    SkeletonOptions,
    make_skeleton,
    refuse_reordering,
)

_MAX_JOINTS, _MAX_CLASSES = 10_000, 100_000
_SAME_SPLIT = {"valid": "val", "validation": "val"}


def plain_split(name: str) -> str:
    return _SAME_SPLIT.get(name.casefold(), name.casefold())


def _by_number(value: Any) -> Any:
    return {str(at): name for at, name in enumerate(value)} if isinstance(value, list) else value


class _Fields(Options):
    kpt_shape: (
        tuple[
            Annotated[int, pydantic.Field(ge=1, le=_MAX_JOINTS)],
            Annotated[int, pydantic.Field(ge=2, le=3)],
        ]
        | None
    ) = None
    nc: Any = None
    path: Name = "."
    names: Annotated[dict[int, Name], pydantic.BeforeValidator(_by_number)] = pydantic.Field({})
    flip_idx: Any = None
    kpt_names: dict[str, list[Name]] | list[Name] = pydantic.Field([])


class DataFile:
    def __init__(self, file: Path, encoding: str) -> None:
        content = read_yaml(file, encoding)
        if not isinstance(content, dict):
            raise InvalidInput(f"{file} is not a YOLO data.yaml; correct the option 'path'")
        known = {key: content[key] for key in _Fields.model_fields if content.get(key) is not None}
        self.file, self.encoding, self._fields = file, encoding, _Fields.parse(known, str(file))
        self.root, self.classes = self._fields.path, self._fields.names
        self.joint_count, self.values_per_joint = self._fields.kpt_shape or (0, 3)
        # For each split, its folders and lists of photos, as they are written.
        self.splits: dict[str, list[str]] = {}
        for key, value in content.items():
            entries = as_list(value)
            is_split = value and key not in (*_Fields.model_fields, "download")
            if is_split and all(isinstance(entry, str) for entry in entries):
                self.splits[str(key)] = entries

    def require_keypoints(self) -> None:
        if not self.joint_count:
            raise InvalidInput(
                f"{self.file} has no kpt_shape, so its labels have no keypoints; export the set "
                "for pose, or add kpt_shape: [joints, 2 or 3]"
            )

    def all_classes(self) -> dict[int, str]:
        """By number. They never depend on the labels, so every split has the same."""
        count = str(self._fields.nc)
        if not (self.classes or (count.isdecimal() and 0 < int(count) <= _MAX_CLASSES)):
            raise InvalidInput(f"{self.file} names no classes; list them under 'names'")
        return dict(sorted(self.classes.items())) or {at: str(at) for at in range(int(count))}

    def entries(self, split: str) -> list[str]:
        alike = (
            each for key, each in self.splits.items() if plain_split(key) == plain_split(split)
        )
        if not (entries := self.splits.get(split) or next(alike, None)):
            raise InvalidInput(
                f"{self.file} names no photos under {split!r}; set the option 'split' to one "
                f"that it has ({', '.join(self.splits) or 'none'})"
            )
        return entries

    def class_number(self, category: str) -> int:
        for number, name in self.classes.items():
            if composed(name) == composed(category):
                return number
        if category.isdecimal() and (not self.classes or int(category) in self.classes):
            return int(category)
        hint = suggest(category, self.classes.values())
        raise InvalidInput(f"{self.file} has no category {category!r}; {hint}")

    def skeleton(self, options: SkeletonOptions, used_classes: list[int]) -> Skeleton:
        count, own = self.joint_count, self._joint_names(used_classes)
        for names in own:
            refuse_reordering(options, names, self.file)
        if len(own) > 1 and not options.joints:
            raise InvalidInput(
                f"{self.file} has categories with different joints (kpt_names); "
                "choose one with the option 'category'"
            )
        named = options.joints or list(own[0] if own else ())
        if named and len(named) != count:
            raise InvalidInput(
                f"{'joints' if options.joints else 'kpt_names'} has {len(named)} names, and "
                f"kpt_shape in {self.file} says {count}; give 'joints' a name for each"
            )
        notices = [f"the file names no joints, so they are 0 to {count - 1}; set 'joints'"]
        joints = named or [str(number) for number in range(count)]
        mirror = self._mirror(joints) if options.flip_pairs is None else None
        return make_skeleton(options, joints, [], mirror, [] if named else notices)

    def _mirror(self, joints: list[str]) -> list[int] | None:
        """flip_idx has a partner for each joint. People also write just the pairs."""
        written, places = self._fields.flip_idx, list(range(len(joints)))
        if not written:
            return None
        by_name = dict(zip(joints, places, strict=True)) | {str(at): at for at in places}
        items = list(map(list, written.items())) if isinstance(written, dict) else written
        groups = [
            [by_name.get(str(end).removesuffix(".0"), -1) for end in as_list(item)]
            for item in as_list(items)
        ]
        if any(len(group) == 2 for group in groups):
            partners = {(a, b) for group in groups for a, b in zip(group, group[::-1], strict=True)}
            mirror = list((dict(enumerate(places)) | dict(partners)).values())
            is_clear = len(dict(partners)) == len(partners) and max(map(len, groups)) == 2
        else:
            mirror, is_clear = [end for group in groups for end in group], True
        if is_clear and len(mirror) == len(joints) and joint_names.is_mirror(mirror):
            return mirror
        raise InvalidInput(
            f"flip_idx in {self.file} is {written!r:.80}, but it should give each of the "
            f"{len(joints)} joints, counted from 0, a partner that names it in turn, or list "
            "pairs; mend it, or set 'flip_pairs'"
        )

    def _joint_names(self, used_classes: list[int]) -> list[tuple[str, ...]]:
        """Each different list of names that these classes have."""
        names = self._fields.kpt_names
        if isinstance(names, list):
            return [tuple(names)]
        lists = (names.get(str(n)) or names.get(self.classes.get(n, "")) for n in used_classes)
        return sorted({tuple(each) for each in lists if each})
