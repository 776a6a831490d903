"""The routes."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing, suppress

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tunefork.engine.reply import Reply
from tunefork.errors import TuneforkError, check_number
from tunefork.server import turn
from tunefork.server.completions import Completion, Json, describe, error_body, parse_object, parse_request
from tunefork.server.metrics import CONTENT_TYPE, Metrics
from tunefork.server.supervisor import Supervisor

MOST_BODY_BYTES = 32 << 20
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")


def create_app(supervisor: Supervisor, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from other hosts
    metrics = Metrics()

    async def current_status(target: float = 0.9) -> Json:
        """Asking does not load a model, or keep one loaded."""
        engine = None
        if supervisor.state == "ok":
            async with supervisor.ask("status", target) as inbox:
                engine = await inbox.get()
        return {
            "status": supervisor.state,
            "model": supervisor.name,
            "power": supervisor.options["power"],
            "restarts": supervisor.restarts,
            "recent": list(metrics.recent),
        } | ({"engine": engine} if isinstance(engine, dict) else {})

    @app.get("/health")
    async def health() -> Response:
        ready = supervisor.state in ("ok", "unloaded")
        return _json(200 if ready else 503, {"status": supervisor.state, "model": supervisor.name})

    @app.get("/status")
    async def status(request: Request) -> Response:
        _check_key(request, api_key)
        target = request.query_params.get("target", "90")
        percent = check_number("target", float(target) if _NUMBER.fullmatch(target) else target, 0, 100)
        return _json(200, await current_status(percent / 100))

    @app.get("/metrics")
    async def prometheus(request: Request) -> Response:
        _check_key(request, api_key)
        return Response(metrics.render(await current_status()), media_type=CONTENT_TYPE)

    @app.put("/power")  # a web page cannot send a PUT to another origin unasked
    async def power(request: Request) -> Response:
        _check_key(request, api_key)
        percent = check_number("percent", parse_object(await _body(request)).get("percent"), 1, 100)
        supervisor.set_power(percent)
        return _json(200, {"percent": percent})

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        _check_key(request, api_key)
        asked, reply, completion = parse_request(await _body(request)), Reply(), Completion(supervisor.name)
        pieces = turn.pieces(supervisor, metrics, asked.arguments(), reply)
        await _while_connected(request.receive, anext(pieces))
        if asked.stream:
            usage_chunk = bool(asked.stream_options and asked.stream_options.include_usage)
            return _EventStream(_events(pieces, reply, completion, usage_chunk), pieces)
        await pieces.aclose()  # without streaming, the first piece is the whole reply
        return _json(200, completion.totals(reply) | completion.piece(reply.text, reply.finish_reason))

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return _json(error.status_code, error_body(error.status_code, error.detail))

    @app.exception_handler(TuneforkError)
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return _json(*describe(error))

    return app


async def _while_connected(receive: Receive, work: Awaitable[object]) -> None:
    working = asyncio.ensure_future(work)
    watcher = asyncio.ensure_future(receive())  # with the body read, only a disconnect can come
    try:
        await asyncio.wait([working, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    working.result()


class _EventStream(StreamingResponse):
    """It ends the work as soon as the client leaves, and not at the next event."""

    def __init__(self, events: AsyncIterator[str], source: AsyncGenerator[str]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            with suppress(ClientDisconnect, OSError):
                await _while_connected(receive, self.stream_response(send))


async def _events(
    pieces: AsyncGenerator[str], reply: Reply, completion: Completion, usage_chunk: bool
) -> AsyncIterator[str]:
    try:
        async for piece in pieces:
            yield _event(completion.piece(piece)) if piece else ": working\n\n"
    except Exception as error:  # the status is sent already, so the failure becomes an event
        yield _event(describe(error)[1])
        return
    totals, last = completion.totals(reply), completion.piece("", reply.finish_reason)
    yield _event(last) + _event(totals) if usage_chunk else _event(totals | last)
    yield "data: [DONE]\n\n"


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _json(status: int, body: Json) -> Response:
    return Response(json.dumps(body), status, {"Retry-After": "1"} if status == 503 else None, "application/json")


def _check_key(request: Request, api_key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if api_key and not (
        scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), api_key.encode())
    ):
        raise HTTPException(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'")


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MOST_BODY_BYTES >> 20} MiB")
    return bytes(body)
