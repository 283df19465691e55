"""Lists a tar file's members with their offsets, and refuses one that is not whole."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.storage.base import is_junk

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_LONGEST_CHAIN = 8  # of links


class Member(NamedTuple):
    name: str
    start: int
    size: int
    link: str | None = None  # its target, if that is no file of the shard

    def read(self, file: BinaryIO, length: int) -> bytes:
        file.seek(self.start)
        return file.read(length)


def members_of(file: BinaryIO, size: int, where: str) -> Iterator[Member]:
    """Files and links, but junk. Links to later files come last. The caller may move `file`."""
    if file.read(8).startswith(_COMPRESSED):
        raise InvalidInput(f"{where} is compressed and cannot be read by offset; make it a .tar")
    file.seek(0)
    damaged = InvalidInput(f"{where} is cut short, damaged or not a tar file; copy it again")
    seen: dict[str, Member] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if info.size < 0 or (not info.issparse() and info.offset_data + info.size > size):
                    raise damaged
                if member := _member(info, seen, where):
                    seen[member.name] = member
                    if member.link is None and _is_wanted(member):
                        yield member
                file.seek(archive.offset)
            file.seek(archive.offset)
    except InvalidInput:
        raise
    except (tarfile.TarError, ValueError):
        raise damaged from None
    # tarfile takes a damaged or missing header for the end, and so would lose the rest unseen.
    ending = file.read(1 << 16)
    if not ending or any(ending):
        if ending.startswith(bytes(tarfile.BLOCKSIZE)):
            raise InvalidInput(f"{where} is several tar files joined; keep them as separate shards")
        raise damaged
    for member in seen.values():
        if member.link is not None and _is_wanted(member):
            target = member
            for _ in range(_LONGEST_CHAIN):
                target = seen.get(target.link or "", target)
            yield target._replace(name=member.name)


def _is_wanted(member: Member) -> bool:
    return not any(map(is_junk, member.name.split("/")))


def _member(info: tarfile.TarInfo, seen: dict[str, Member], where: str) -> Member | None:
    name = _plain(info.name)
    if info.islnk() or info.issym():
        folder = posixpath.dirname(name) if info.issym() else ""
        link = _plain(posixpath.join(folder, info.linkname))
        return seen.get(link, Member(name, 0, 0, link))._replace(name=name)
    if info.issparse():
        raise InvalidInput(f"{where} holds {name!r} as a sparse file; pack it without --sparse")
    return Member(name, info.offset_data, info.size) if info.isreg() else None


def _plain(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")
