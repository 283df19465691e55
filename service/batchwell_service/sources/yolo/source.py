"""The `yolo` source."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding, findings
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath
from batchwell_service.base.text import Encoding, read_text
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.poses.skeleton import NO_SKELETON, Name, SkeletonOptions
from batchwell_service.data.storage import Store
from batchwell_service.data.storage.locations import Location
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import (
    MISSING,
    FileTable,
    pack_files,
    require_folder,
    stat_files,
)
from batchwell_service.sources.objects import ObjectSource, is_bare, object_facts, object_targets
from batchwell_service.sources.photo_sizes import measure_photos
from batchwell_service.sources.pose import PoseSource, pack_table
from batchwell_service.sources.pose_boxes import mend_objects, mend_people
from batchwell_service.sources.survey import Ground, Listing, one_file, tree
from batchwell_service.sources.yolo.data_file import DataFile
from batchwell_service.sources.yolo.labels import Labels, first_oriented, read_labels
from batchwell_service.sources.yolo.layout import Layout, find_layout, find_places

_FOLDER, _STAMP = f"{LOCAL}folder", f"{LOCAL}stamp"
_WAY = f"{LOCAL}way"  # to the folder, from the options' path


class YoloOptions(SkeletonOptions):
    path: DataPath
    split: Name = "train"
    root: DataPath | None = None
    category: Name | None = None
    exif: Literal["upright", "stored"] = "upright"
    skip_missing: bool = False
    encoding: Encoding = "utf-8"


class _Annotated(NamedTuple):
    arrays: dict[str, Array]
    facts: dict[str, Any]
    notices: list[str]
    targets: Array  # what names these labels in a checkpoint


class YoloSource(PoseSource):
    options_type = YoloOptions
    index_version = 7

    @classmethod
    def scan(cls, options: YoloOptions, previous: Index | None) -> Scan | Index:
        if options.root:
            require_folder(options.root, "root")
        file = _data_file(options.path)
        data, text = DataFile(file, options.encoding), read_text(file, options.encoding)
        cls._check(data)
        layout = find_layout(data, options.split, options.root)
        photos = stat_files(layout.folder, layout.photos)
        labels = stat_files(Path("/"), [path[1:] for path in layout.labels])
        stamp = fingerprint(text, str(layout.folder), *layout[1:], *photos, *labels)
        if previous and Texts(previous.arrays, _STAMP)[0] == stamp:
            return previous
        scan = _scan(options, data, layout, photos, labels[0] != MISSING, cls._annotate)
        scan.arrays |= pack_texts(_STAMP, [stamp]) | pack_texts(_FOLDER, [str(layout.folder)])
        scan.arrays |= pack_texts(
            _WAY, [os.path.relpath(layout.folder, options.root or options.path)]
        )
        return scan

    @classmethod
    def with_objects(cls) -> type[PoseSource]:
        return YoloObjects

    @staticmethod
    def _check(data: DataFile) -> None:
        data.require_keypoints()

    @staticmethod
    def _annotate(options: YoloOptions, data: DataFile, labels: Labels) -> _Annotated:
        people, objections = labels.people, []
        no_outlines = np.zeros(len(people.ids), bool)
        notices = mend_people(people, labels.photo_sizes, no_outlines, labels.describe)
        if options.category is not None and not len(people.ids):
            objections.append(f"no label has the class {options.category!r}; correct 'category'")
        facts = {
            "skeleton": data.skeleton(options, np.unique(people.category_ids).tolist()),
            "objections": objections,
            "categories": {str(number): name for number, name in data.classes.items()},
        }
        return _Annotated({}, facts, notices, people.keypoints)

    @classmethod
    def parts(cls, options: YoloOptions, found: Scan | Index) -> Parts:
        return FileTable(found, "photos", Path(Texts(found.arrays, _FOLDER)[0])).parts()

    @classmethod
    def settle(cls, options: YoloOptions, stored: Scan, cache_dir: Path) -> dict[str, Location]:
        folder = os.path.normpath((options.root or options.path) / Texts(stored.arrays, _WAY)[0])
        if folder != Texts(stored.arrays, _FOLDER)[0]:
            stored.arrays |= pack_texts(_FOLDER, [folder]) | pack_texts(_STAMP, [""])
        return {"photos": Path(folder)}

    @classmethod
    def grounds(cls, options: YoloOptions) -> list[Ground]:
        data = DataFile(_data_file(options.path), options.encoding)
        lists, folders = find_places(data, options.split, options.root)
        places = {Path(place) for pair in folders.items() for place in pair}
        root = Path(os.path.commonpath(places or [data.file.parent]))

        def listing(store: Store) -> Listing:
            for top in sorted(place for place in places if places.isdisjoint(place.parents)):
                below = "".join(f"{part}/" for part in top.relative_to(root).parts)
                yield from tree(store, {*IMAGE_SUFFIXES, "txt"}, below)

        labels = Ground(root, listing, lambda names: (n for n in names if n[-4:].lower() == ".txt"))
        return [*map(one_file, [data.file, *lists]), labels]

    @classmethod
    def data_folders(cls, options: YoloOptions) -> list[Location]:
        data = DataFile(_data_file(options.path), options.encoding)
        pairs = find_places(data, options.split, options.root)[1].items()
        folders = (place for pair in pairs for place in (*pair, os.path.commonpath(pair)))
        return [*options.locations(), *map(Path, folders)]

    def __init__(self, options: YoloOptions, index: Index) -> None:
        super().__init__(options, index, Path(Texts(index.arrays, _FOLDER)[0]))


class YoloObjects(ObjectSource, YoloSource):
    """Its labels may be boxes, polygons, or boxes with keypoints."""

    @staticmethod
    def _check(data: DataFile) -> None:
        data.classes = data.all_classes()

    @staticmethod
    def _annotate(options: YoloOptions, data: DataFile, labels: Labels) -> _Annotated:
        people, numbers, skeleton, objections = labels.people, [*data.classes], NO_SKELETON, {}
        if options.category is not None and not len(people.ids):
            raise InvalidInput(f"no label has the class {options.category!r}; correct 'category'")
        try:
            data.require_keypoints()
            skeleton = data.skeleton(options, np.unique(people.category_ids).tolist())
        except InvalidInput as error:
            objections["keypoints"] = str(error)
        people.category_ids[:] = np.searchsorted(numbers, people.category_ids)
        notices = mend_objects(people, labels.photo_sizes, labels.describe)
        if (turned := first_oriented(labels.polygons)) is not None:
            objections["boxes"] = (
                f"every label has four corners, and some are turned ({labels.describe(turned)}), "
                "so they look like oriented boxes, whose angle 'boxes' cannot hold"
            )
        classes = list(data.classes.values())
        bare = is_bare(np.fromiter(map(len, labels.polygons), np.int64))
        facts = object_facts(classes, numbers, skeleton, objections, bare, labels.describe)
        arrays = pack_texts("segmentations", labels.polygons)
        return _Annotated(arrays, facts, notices, object_targets(people))


def _data_file(path: Path) -> Path:
    if path.is_file():
        return path
    require_folder(path, "path")
    found = [path / "data.yaml"] if (path / "data.yaml").is_file() else list(path.glob("*.y*ml"))
    if len(found) != 1:
        raise InvalidInput(f"{path} has no data.yaml; point the option 'path' at the set's file")
    return found[0]


def _scan(
    options: YoloOptions,
    data: DataFile,
    layout: Layout,
    photos: tuple[Array, Array],
    has_labels: Array,
    annotate: Callable[[YoloOptions, DataFile, Labels], _Annotated],
) -> Scan:
    missing = photos[0] == MISSING
    if missing.all():
        raise InvalidInput(
            f"none of the {len(missing)} photos that {data.file} lists exists, such as "
            f"{layout.folder / layout.photos[0]}; mend the list"
        )
    if not has_labels.any():
        raise InvalidInput(
            f"no photo in {layout.folder} has a label file, such as {Path(layout.labels[0]).name}; "
            "put them in a folder 'labels' that is laid out like 'images', beside it"
        )
    fate = "left out" if options.skip_missing else "bad samples; set skip_missing: true to omit"
    absences = {
        f"photos are missing: they are {fate}": missing,
        "photos have no label file, so they show nobody": ~missing & ~has_labels,
    }
    notices = findings(absences, lambda number: repr(layout.photos[number]))
    strays, what = layout.stray_labels, "label files have no photo of their name, and are left out"
    notices += finding(range(len(strays)), what, lambda number: repr(strays[number]))
    repeats, what = layout.repeats, "photos are listed more than once, and are served once"
    notices += finding(range(len(repeats)), what, lambda number: repr(repeats[number]))
    kept = np.flatnonzero(~missing | (not options.skip_missing))
    names, (sizes, mtimes) = [layout.photos[at] for at in kept], (each[kept] for each in photos)
    undeclared = np.zeros((len(names), 2), np.int32)
    photo_sizes, exif, turns = measure_photos(layout.folder, names, sizes, undeclared, options.exif)
    labels = read_labels(
        [layout.labels[at] if has_labels[at] else None for at in kept],
        photo_sizes,
        data,
        None if options.category is None else data.class_number(options.category),
    )
    arrays, facts, found, targets = annotate(options, data, labels)
    people, image_ids = labels.people, _image_ids(layout.photos)[kept]
    arrays |= {
        "image_ids": image_ids,
        "photo_sizes": photo_sizes,
        **pack_table("people", people),
        **pack_files("photos", names, sizes, mtimes),
    }
    identity = fingerprint(names, sizes, image_ids, people.starts, targets)
    notices += turns + labels.notices + found
    return Scan(identity, arrays, facts | {"exif": exif, "notices": notices})


def _image_ids(names: list[str]) -> Array:
    """The files' names if they are all different numbers, as COCO's are; else places from 0."""
    stems = [os.path.splitext(os.path.basename(name))[0] for name in names]
    numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) <= 18]
    return np.array(numbers if len(set(numbers)) == len(names) else range(len(names)), np.int64)
