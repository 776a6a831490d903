"""The routes."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunefork.engine.api import Engine
from tunefork.errors import TuneforkError
from tunefork.server.completions import Completion, Json, describe, error_body, parse_request
from tunefork.server.queue import Queue, Turn

MOST_BODY_BYTES = 32 << 20
_HEARTBEAT_SECONDS = 5.0


def create_app(engine: Engine, queue: Queue, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from other hosts

    @app.get("/health")
    async def health() -> Response:
        return _json(200, {"status": "ok", "model": engine.name})

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        _check_key(request, api_key)
        asked = parse_request(await _body(request))
        reply = await run_in_threadpool(lambda: engine.complete(**asked.arguments(), stream=True))
        turn, completion = queue.submit(reply, bool(asked.stream)), Completion(engine.name)
        if asked.stream:
            usage_chunk = bool(asked.stream_options and asked.stream_options.include_usage)
            events = _events(turn, completion, usage_chunk)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        watcher = asyncio.ensure_future(request.receive())  # with the body read, only a disconnect can come
        watcher.add_done_callback(lambda _: turn.cancel())
        try:
            async for _ in turn.pieces():
                pass
        finally:
            watcher.cancel()
        return _json(200, completion.totals(reply, turn.queue_ms) | completion.piece(reply.text, reply.finish_reason))

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return _json(error.status_code, error_body(error.status_code, error.detail))

    @app.exception_handler(TuneforkError)
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return _json(*describe(error))

    return app


async def _events(turn: Turn, completion: Completion, usage_chunk: bool) -> AsyncIterator[str]:
    try:
        async for piece in turn.pieces(_HEARTBEAT_SECONDS):
            yield _event(completion.piece(piece)) if piece else ": working\n\n"
    except Exception as error:  # the status is sent already, so the failure becomes an event
        yield _event(describe(error)[1])
        return
    finally:
        turn.cancel()
    totals, last = completion.totals(turn.reply, turn.queue_ms), completion.piece("", turn.reply.finish_reason)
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
