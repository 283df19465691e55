"""Writes small image sets as folders, tar shards and LMDBs, and opens their sources."""

import functools
import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from batchwell_service.data.index_cache import current_index, default_cache_dir
from batchwell_service.sources import SOURCES
from batchwell_service.sources.base import scan_with_checksum
from batchwell_service.usercode.importing import load

WHITE = (255, 255, 255)


def pattern(width=48, height=32, seed=0):
    """Smooth RGB pixels that differ under every flip and turn."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", orientation=None, **settings):
    if orientation:
        settings["exif"] = Image.Exif()
        settings["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def png(seed=0, width=48, height=32):
    return encoded(pattern(width, height, seed))


def jpeg(seed=0, width=48, height=32, **settings):
    return encoded(pattern(width, height, seed), "JPEG", quality=95, **settings)


def ppm(level):
    """Its bytes depend on no library's version."""
    return b"P6 3 2 255\n" + bytes([level]) * 18


def bgr(image):
    return np.asarray(image.convert("RGB"))[..., ::-1]


def _as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def write_files(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(_as_bytes(content))
    return Path(folder)


def tar_bytes(files, **settings):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, **{"mode": "w", **settings}) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(_as_bytes(content))
            archive.addfile(info, io.BytesIO(_as_bytes(content)))
    return file.getvalue()


def write_lmdb(folder, values, listed=True):
    """BasicSR's layout, with sizes in meta_info.txt that are wrong."""
    import lmdb

    with lmdb.open(str(folder), map_size=1 << 26) as database, database.begin(write=True) as writer:
        for key, value in values.items():
            writer.put(key.encode(), value)
    if listed:
        write_files(folder, {"meta_info.txt": "".join(f"{key}.png (1,2,3) 1\n" for key in values)})
    return Path(folder)


def open_source(kind, path, **options):
    found = load(SOURCES[kind])
    parsed = found.options_type.parse({"path": path, **options}, kind)
    key = [kind, parsed.model_dump(mode="json")]
    scanner = functools.partial(scan_with_checksum, found, parsed)
    return found(parsed, current_index(key, scanner, default_cache_dir()))


def pixels_of(source, item, background=WHITE, needed=None):
    return source.read_item(item)["image"].open(background, needed).whole()


def sizes_of(source):
    return source.index_columns["size"]


def column(source, key):
    return [source.read_item(item)[key] for item in range(len(source))]


def image_entry(kind, path, recipe=(), **options):
    return {
        "source": {"type": kind, "path": path, **options},
        "recipe": {"type": "image", "size": 16, **dict(recipe)},
    }
