"""Joins what a mix's sources say of their objects."""

from collections.abc import Mapping, Sequence
from typing import Any


def joined_object_facts(each: Sequence[Mapping[str, Any]], classes: list[str]) -> dict[str, Any]:
    """Classes meet by name. Their ids survive if each name has one id, and each id one name."""
    if not all("category_ids" in facts for facts in each):
        return {}
    pairs = {pair for it in each for pair in zip(it["classes"], it["category_ids"], strict=True)}
    ids = dict(pairs)
    do_agree = len(pairs) == len(ids) == len(set(ids.values()))
    return {
        "category_ids": [ids.get(name) if do_agree else None for name in classes],
        "strays": [],  # the recipe leaves such objects out
        "objections": {
            option: f"sources[{at}]: {why}"
            for at, facts in enumerate(each)
            for option, why in facts["objections"].items()
        },
        "mask_notices": [
            f"sources[{at}]: {notice}"
            for at, it in enumerate(each)
            for notice in it["mask_notices"]
        ],
    }
