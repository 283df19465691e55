"""The client runs on an older Python than the service, which comes in the same package."""

import sys

_OLDEST_FOR_SERVICE = (3, 11)


def why_no_service() -> str | None:
    """Goes on from the name of what needs the service. None if this Python can run it."""
    if sys.version_info[:2] >= _OLDEST_FOR_SERVICE:
        return None
    needed, own = (".".join(map(str, it[:2])) for it in (_OLDEST_FOR_SERVICE, sys.version_info))
    return (
        f"needs Python {needed} or newer, and this is {own}; run `batchwell serve` in an "
        "environment of its own, and give the loader its address"
    )
