"""Says which source holds a partner. That source then scans, checks and reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Url
from batchwell_service.sources.paired.options import Partner

# So that no name of a folder or a label is taken to mean anything.
_EVERY_FILE = {"layout": "classes", "all_images": True, "classes": ["partner"]}


def field_of(name: str, partner: Partner, is_in_samples: bool) -> str | None:
    """Where nothing else is said, a partner is the field of its own name."""
    is_by_name = partner.path or partner.match or partner.pattern
    return partner.field or (None if is_by_name and not is_in_samples else name)


def holder_entry(
    main: Mapping[str, Any], name: str, partner: Partner, where: str
) -> dict[str, Any] | None:
    """`main` is the entry of the pictures' source. None if its own samples hold the partner."""
    kind, field = main["type"], field_of(name, partner, main["type"] == "python")
    path = partner.path.root if isinstance(partner.path, Url) else partner.path
    shared = {key: main[key] for key in ("color_profiles", "encoding") if key in main}
    if kind == "python":
        if path or partner.match or partner.pattern:
            raise InvalidInput(
                f"{where}: a dataset's partner is in its samples; name it in 'field'"
            )
        return None
    if kind == "table" and field:
        return {**main, "image_field": field, **({"images": path} if path else {})}
    if isinstance(own := main.get("path"), list):
        raise InvalidInput(f"{where}: 'paired' takes one folder; make each a source of a mix")
    if path:
        held_by = _type_at(path)
    elif kind == "table":
        raise InvalidInput(
            f"{where}: give the partners' folder in 'path', or their column in 'field'"
        )
    else:
        path, held_by = own["path"] if isinstance(own, Mapping) else own, kind
    entry = {"type": held_by, "path": path, **shared, **({} if held_by == "lmdb" else _EVERY_FILE)}
    if held_by == "tar" and not partner.path:
        # Such members are parts of a sample, and no rows unless they are asked for by their suffix.
        if not (suffix := (partner.pattern or "").rpartition("*")[2].partition(".")[2]):
            raise InvalidInput(
                f"{where}: name the partner's member with its suffix, as in pattern: '*.mask.png'"
            )
        entry["image_suffix"] = suffix
    return entry


def _type_at(path: Path | str) -> str:
    if isinstance(path, Path) and (
        path.suffix in (".lmdb", ".mdb") or (path / "data.mdb").exists()
    ):
        return "lmdb"
    holds_shards = isinstance(path, Path) and path.is_dir() and any(path.glob("*.tar"))
    return "tar" if holds_shards or str(path).lower().endswith(".tar") else "folder"
