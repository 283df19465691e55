"""The `yolo` source."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding, findings
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath
from batchwell_service.base.text import read_text
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.poses.skeleton import NO_SKELETON, Name
from batchwell_service.data.storage import MISSING, Location, Store, open_store
from batchwell_service.sources.base import Need, Source
from batchwell_service.sources.files import fate_of_missing, require_folder, states_of
from batchwell_service.sources.objects import ObjectSource, is_bare, object_facts, object_targets
from batchwell_service.sources.photo_sizes import measure_photos
from batchwell_service.sources.pose import Annotated, PoseOptions, PoseSource
from batchwell_service.sources.pose_boxes import mend_objects, mend_people
from batchwell_service.sources.survey import Ground, Listing, one_file, tree
from batchwell_service.sources.yolo.data_file import DataFile
from batchwell_service.sources.yolo.labels import Labels, first_oriented, read_labels
from batchwell_service.sources.yolo.layout import Layout, find_layout, find_places

_FOLDER = f"{LOCAL}folder"
_WAY = f"{LOCAL}way"  # to the folder, from the options' path


class YoloOptions(PoseOptions):
    path: DataPath
    split: Name = "train"
    root: DataPath | None = None
    exif: Literal["upright", "stored"] = "upright"


class YoloSource(PoseSource):
    options_type = YoloOptions
    index_version = 7

    @classmethod
    def scan(cls, options: YoloOptions, previous: Index | None) -> Scan:
        if options.root:
            require_folder(options.root, "root")
        file = _data_file(options.path)
        data, text = DataFile(file, options.encoding), read_text(file, options.encoding)
        cls._check(data)
        layout = find_layout(data, options.split, options.root)
        photos = states_of(open_store(layout.folder), layout.photos)
        labels = states_of(open_store(Path("/")), [path[1:] for path in layout.labels])
        stamp = fingerprint(text, str(layout.folder), *layout[1:], photos, labels)
        if previous and previous.stamp == stamp:
            return previous
        scan = _scan(options, data, layout, photos, labels[:, 0] != MISSING, cls._annotate)
        way = os.path.relpath(layout.folder, options.root or options.path)
        scan.arrays |= pack_texts(_FOLDER, [str(layout.folder)]) | pack_texts(_WAY, [way])
        return scan.stamped(stamp)

    @classmethod
    def classes_by_need(cls) -> dict[Need, type[Source]]:
        return {"objects": YoloObjects}

    @staticmethod
    def _check(data: DataFile) -> None:
        data.require_keypoints()

    @staticmethod
    def _annotate(options: YoloOptions, data: DataFile, labels: Labels) -> Annotated:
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
        return Annotated(people, None, facts, notices, people.keypoints)

    @classmethod
    def file_roots(cls, options: YoloOptions, found: Scan) -> dict[str, Location]:
        return {"photos": Path(Texts(found.arrays, _FOLDER)[0])}

    @classmethod
    def settle_index(cls, options: YoloOptions, stored: Scan, cache_dir: Path) -> None:
        folder = os.path.normpath((options.root or options.path) / Texts(stored.arrays, _WAY)[0])
        if folder != Texts(stored.arrays, _FOLDER)[0]:
            stored.stamped("").arrays |= pack_texts(_FOLDER, [folder])

    @classmethod
    def survey_grounds(cls, options: YoloOptions) -> list[Ground]:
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


class YoloObjects(ObjectSource, YoloSource):
    """Its labels may be boxes, polygons, or boxes with keypoints."""

    @staticmethod
    def _check(data: DataFile) -> None:
        data.classes = data.all_classes()

    @staticmethod
    def _annotate(options: YoloOptions, data: DataFile, labels: Labels) -> Annotated:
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
        return Annotated(people, labels.polygons, facts, notices, object_targets(people))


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
    states: Array,
    has_labels: Array,
    annotate: Callable[[YoloOptions, DataFile, Labels], Annotated],
) -> Scan:
    missing = states[:, 0] == MISSING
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
    fate = fate_of_missing(options.skip_missing)
    absences = {
        f"photos are missing: they are {fate}": missing,
        "photos have no label file, so they show nobody": ~missing & ~has_labels,
    }
    notices = findings(absences, lambda number: repr(layout.photos[number]))
    strays = "label files have no photo of their name, and are left out"
    notices += finding(layout.stray_labels, strays)
    notices += finding(layout.repeats, "photos are listed more than once, and are served once")
    kept = np.flatnonzero(~missing | (not options.skip_missing))
    names, states = [layout.photos[at] for at in kept], states[kept]
    undeclared = np.zeros((len(names), 2), np.int32)
    sizes, exif, turns = measure_photos(
        layout.folder, names, states[:, 0], undeclared, options.exif
    )
    labels = read_labels(
        [layout.labels[at] if has_labels[at] else None for at in kept],
        sizes,
        data,
        None if options.category is None else data.class_number(options.category),
    )
    annotated = annotate(options, data, labels)
    scan = annotated.as_scan(names, states, _image_ids(layout.photos)[kept], sizes)
    scan.facts |= {"exif": exif, "notices": notices + turns + labels.notices + annotated.notices}
    return scan


def _image_ids(names: list[str]) -> Array:
    """The files' names if they are all different numbers, as COCO's are; else places from 0."""
    stems = [os.path.splitext(os.path.basename(name))[0] for name in names]
    numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) <= 18]
    return np.array(numbers if len(set(numbers)) == len(names) else range(len(names)), np.int64)
