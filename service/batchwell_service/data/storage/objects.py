"""Reads what a server says of its files: the headers of an answer, and a bucket's listing."""

import contextlib
import re
from datetime import datetime
from email.utils import parsedate_to_datetime
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import xxhash
from urllib3 import BaseHTTPResponse as Response

from batchwell_service.data.storage.base import Entry

# A server that ignores `encoding-type` writes a key's control characters as XML doesn't allow.
_ILLEGAL_IN_XML = re.compile(
    rb"[\0-\x08\x0b\x0c\x0e-\x1f]|&#(?:x0*1?[0-9a-fA-F]|0*(?:[12]?\d|3[01]));"
)


def size_in(answer: Response) -> int | None:
    """The whole file's, if the headers tell."""
    if answer.status == 206:
        size = answer.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = answer.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def stamp_in(answer: Response) -> int:
    tag, time = answer.headers.get("ETag", ""), None
    if not tag.removeprefix("W/").strip('"'):
        with contextlib.suppress(ValueError):
            time = parsedate_to_datetime(answer.headers.get("Last-Modified", ""))
    return _stamp(tag, time)


def read_page(answer: Response) -> tuple[list[tuple[str, Entry]], str | None]:
    """The keys of a ListObjectsV2 answer, and the token for the next page."""
    try:
        page = ElementTree.fromstring(_ILLEGAL_IN_XML.sub(b"&#9;", answer.read()))
        if not page.tag.endswith("ListBucketResult"):
            raise ValueError
        is_encoded, found = page.findtext("{*}EncodingType") == "url", []
        for each in page.iterfind("{*}Contents"):
            values = {part.tag.rpartition("}")[2]: part.text or "" for part in each}
            tag, key = values.get("ETag", ""), values["Key"]
            stamp = _stamp(tag, None if tag else datetime.fromisoformat(values["LastModified"]))
            key = unquote_plus(key, errors="surrogateescape") if is_encoded else key
            found.append((key, Entry(int(values["Size"]), stamp)))
        for folder in (each.text or "" for each in page.iterfind("{*}CommonPrefixes/{*}Prefix")):
            key = unquote_plus(folder, errors="surrogateescape") if is_encoded else folder
            found.append((key, Entry(0, 0)))
        token = page.findtext("{*}NextContinuationToken")
        if page.findtext("{*}IsTruncated") == "true" and not token:
            raise ValueError
    except (ElementTree.ParseError, KeyError, ValueError):
        raise OSError("the answer is not a whole listing of a bucket; check the endpoint") from None
    return found, token


def _stamp(tag: str, time: datetime | None) -> int:
    version = tag.removeprefix("W/").strip('"') or str(time and int(time.timestamp()))
    return xxhash.xxh3_64_intdigest(version.encode()) >> 1
