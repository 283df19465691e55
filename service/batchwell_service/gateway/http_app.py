"""The gateway's HTTP routes."""

import asyncio
import contextlib
import io
import json
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from batchwell import __version__
from batchwell.wire.errors import Error, InvalidInput, NotFound, Unavailable
from batchwell.wire.http import STATUS_OF_CODE
from batchwell.wire.messages import COLUMN_MEDIA_TYPE, FRAMES_MEDIA_TYPE, MAX_REQUEST_BYTES, Request
from batchwell_service.gateway import page, parsing
from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import Gateway
from batchwell_service.gateway.metrics import exposition
from batchwell_service.gateway.stream import Stream


def create_app(gateway: Gateway, access: Access) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Batchwell", version=__version__, openapi_url=None)

    async def authorize(request: fastapi.Request) -> None:
        access.authorize(request.headers.items())

    async def check_site(request: fastapi.Request) -> None:
        if not access.token:
            access.sites.check(request.headers.items())

    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])

    @app.exception_handler(Error)
    async def refuse(_: fastapi.Request, error: Error) -> Response:
        body = {"error": {"code": error.code, "message": str(error)}}
        return JSONResponse(body, STATUS_OF_CODE[error.code])

    @app.exception_handler(404)
    async def refuse_route(request: fastapi.Request, _: Exception) -> Response:
        """In the gateway's own words, since a client waits a proxy's 404 out."""
        route = request.scope["path"][:100]
        message = f"{route!r} is not a Batchwell gateway's route; check the path in the address"
        return await refuse(request, NotFound(message))

    @app.get("/healthz")
    async def alive() -> Any:
        return {"status": "ok"}

    @app.get("/readyz")
    async def ready(request: fastapi.Request) -> Any:
        if problem := gateway.why_not_ready:
            # A load balancer may probe under any name, and needs no reason.
            may_know = access.token or access.sites.admits(request.headers.items())
            raise Unavailable(problem if may_know else "the gateway is not ready")
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        text = exposition(await gateway.figures())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    @guarded.get("/v1/pipelines")
    async def pipelines() -> Any:
        return {"pipelines": gateway.pipelines()}

    @guarded.get("/v1/status")
    async def status() -> Any:
        return _json(await gateway.whole_status())

    @guarded.get("/v1/preview")
    async def preview(pipeline: str = "", seed: str = "0") -> Response:
        if not (seed.isascii() and seed.isdecimal() and len(seed) < 20):
            raise InvalidInput("seed must be a whole number of up to 19 digits")
        return _json(await gateway.preview(pipeline, int(seed)))

    @guarded.post("/v1/report")
    async def report(request: fastapi.Request) -> Response:
        gateway.report(parsing.report_from_json(await _body(request)))
        return _json({})

    @guarded.post("/v1/reload")
    async def reload(id: str = "") -> Response:
        return _json(await gateway.reload(id))

    @guarded.post("/v1/describe")
    async def describe(request: fastapi.Request) -> Any:
        return vars(await gateway.describe(await _read(request)))

    @guarded.post("/v1/column")
    async def column(request: fastapi.Request) -> Response:
        return Response(await gateway.column(await _read(request)), media_type=COLUMN_MEDIA_TYPE)

    @guarded.post("/v1/stream")
    async def stream(request: fastapi.Request) -> Response:
        return _FrameResponse(await gateway.open(await _read(request)))

    app.include_router(guarded)
    # The page holds no data, and is what asks for the token.
    app.include_router(page.router(), dependencies=[fastapi.Depends(check_site)])
    return app


def _json(value: Any) -> Response:
    """Far quicker than FastAPI's encoder, and it bears file names that are not UTF-8."""
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(json.dumps(value), media_type="application/json", headers=headers)


async def _read(request: fastapi.Request) -> Request:
    return await asyncio.to_thread(parsing.request_from_json, await _body(request))


async def _body(request: fastapi.Request) -> bytes:
    body = io.BytesIO()
    with contextlib.suppress(ClientDisconnect):
        async for chunk in request.stream():
            body.write(chunk)
            if body.tell() > MAX_REQUEST_BYTES:
                raise InvalidInput("the request is over the limit of 32 MiB; shorten subset")
    return body.getvalue()


class _FrameResponse(Response):
    """Unlike StreamingResponse, it frees its stream at once, however the connection ends."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._send(send)), asyncio.create_task(_disconnect(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stream.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, send: Send) -> None:
        headers = [
            (b"content-type", FRAMES_MEDIA_TYPE.encode()),
            (b"cache-control", b"no-store, no-transform"),
            (b"x-accel-buffering", b"no"),  # or nginx would read far ahead, onto its disk
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with contextlib.aclosing(self._stream.frames()) as frames:
            async for frame in frames:
                await send({"type": "http.response.body", "body": frame, "more_body": True})
        await send({"type": "http.response.body"})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
