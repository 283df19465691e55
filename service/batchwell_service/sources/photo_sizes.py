"""Reads annotated photos' headers: for sizes that aren't declared, and to warn of EXIF turns."""

import struct
from pathlib import Path

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.findings import findings
from batchwell_service.data.imaging.header import size_and_orientation
from batchwell_service.data.scan_processes import Work, for_each_file
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage import Store, open_store

# Opening every photo of a large set only to warn would make its first start many times slower.
PHOTOS_SAMPLED = 10_000


def measure_photos(
    folder: Path, names: list[str], file_sizes: Array, declared: Array, exif: str
) -> tuple[Array, str, list[str]]:
    """Returns heights and widths as the source will give the photos, what the labels mean
    where sizes don't tell ("upright" or "stored"), and notices.
    """
    is_declared: Array = declared.min(axis=1) > 0
    is_read = ~is_declared | (exif != "auto")
    is_read[np.linspace(0, len(names) - 1, PHOTOS_SAMPLED).astype(int)] = True
    numbers = np.flatnonzero(is_read & (file_sizes > 0))
    headers = np.zeros((len(names), 3), np.int32)
    jobs = ((0, names[at], int(file_sizes[at])) for at in numbers.data)
    found = for_each_file(Work(_packed_header, open_store(folder)), jobs, len(numbers))
    read = b"".join(with_progress(found, len(numbers), f"reading photos in {folder}"))
    headers[numbers] = np.frombuffer(read, np.int32).reshape(-1, 3)

    upright, orientations = headers[:, :2], headers[:, 2]
    stored = np.where(orientations[:, None] >= 5, upright[:, ::-1], upright)
    fits_upright, fits_stored = ((declared == each).all(axis=1) for each in (upright, stored))
    is_known = upright.all(axis=1)
    is_misfit = is_known & is_declared & ~fits_upright & ~fits_stored
    meant, is_told = exif, (fits_stored != fits_upright) & (exif == "auto")
    if exif == "auto":  # one tool made the labels, so the photos that tell speak for the others
        meant = "stored" if is_told.any() and fits_stored[is_told].all() else "upright"
    is_stored = np.where(is_told, fits_stored, meant == "stored")
    sizes = np.where(is_stored[:, None], stored, upright)
    sizes = np.where((is_known & ~is_misfit)[:, None], sizes, declared * is_declared[:, None])

    photos = "photos" if is_read.all() else f"of {len(numbers)} photos looked at"
    turned = f"{photos} have an EXIF orientation, and their labels are taken to mean the"
    advice = "look at a preview, and if they miss, set exif:"
    notices = {
        f"{turned} upright picture; {advice} stored": (orientations > 1) & ~is_stored,
        f"{turned} stored pixels; {advice} upright": (orientations > 1) & is_stored,
        f"{photos} do not have the size that the file declares: they are bad samples": is_misfit,
    }
    return sizes, meant, findings(notices, lambda number: repr(names[number]))


def _packed_header(store: Store, name: str, file_size: int) -> bytes:
    """Upright height and width, and the EXIF orientation. A photo that can't be read has zeros."""
    try:
        found = size_and_orientation(lambda length: store.read(name, 0, length)[0], file_size)
    except (FileNotFoundError, PermissionError):  # reading the sample will tell of it
        found = 0, 0, 0
    return struct.pack("3i", *found)
