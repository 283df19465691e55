"""The page at `/`: files that are served as they are."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import fastapi

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "common", "preview")},
}
_HEADERS = {
    # Trusted types make the browser refuse any string that a script would insert as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def router() -> fastapi.APIRouter:
    routes = fastapi.APIRouter()
    for route, (name, media_type) in _FILES.items():
        routes.get(route)(_sender(Path(__file__).with_name(name).read_bytes(), media_type))
    return routes


def _sender(content: bytes, media_type: str) -> Callable[[], Awaitable[fastapi.Response]]:
    async def send() -> fastapi.Response:
        return fastapi.Response(content, media_type=media_type, headers=_HEADERS)

    return send
