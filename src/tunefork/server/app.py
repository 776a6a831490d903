"""The routes."""

import re

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tunefork.chat.conversation import Json
from tunefork.errors import TuneforkError, check_number
from tunefork.library import installed
from tunefork.server import guard
from tunefork.server.bodies import json_response, read_body
from tunefork.server.fields import Fields
from tunefork.server.metrics import CONTENT_TYPE, Metrics
from tunefork.server.protocols.chat import ChatCompletions
from tunefork.server.protocols.completions import Completions
from tunefork.server.protocols.exchange import Exchange, describe, error_body
from tunefork.server.protocols.messages import Messages, in_its_words
from tunefork.server.protocols.responses import Responses
from tunefork.server.supervisor import Supervisor
from tunefork.server.turn import EventStream, Turn, while_connected
from tunefork.server.web import files, routes

_PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")


def create_app(supervisor: Supervisor, api_key: str | None = None) -> FastAPI:
    async def check(request: Request) -> None:
        guard.check(request, api_key or None)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check)])  # its own pages would load scripts from other hosts
    metrics = Metrics()
    _add_model_routes(app, supervisor, metrics)
    _add_server_routes(app, supervisor, metrics)
    app.include_router(files.router)
    app.include_router(routes.router(supervisor, api_key or None))

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return _error(request, error.status_code, error_body(error.status_code, error.detail))

    @app.exception_handler(TuneforkError)
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return _error(request, *describe(error))

    return app


def _add_model_routes(app: FastAPI, supervisor: Supervisor, metrics: Metrics) -> None:
    def others() -> list[installed.Installed]:
        return [model for model in installed.listing() if model.name.lower() != supervisor.name.lower()]

    def named(body: Fields) -> installed.Installed | None:
        """Any name that is not an installed model's gets the served one. So none can name a file or a download."""
        name = str(body.raw("model") or supervisor.name).lower()
        return None if name == supervisor.name.lower() else next((x for x in others() if x.name.lower() == name), None)

    async def answer(request: Request) -> Response:
        body = await read_body(request)
        model = named(body)
        exchange = _PROTOCOLS[request.scope["route"].path](body, model.name if model else supervisor.name)
        turn = Turn(exchange, supervisor, metrics, model)
        first = await while_connected(request.receive, anext(turn.batches))
        if exchange.stream:
            return EventStream(turn, first)
        await turn.batches.aclose()
        assert turn.end
        return json_response(200, exchange.whole(turn.end))

    for path in _PROTOCOLS:
        app.post(path)(answer)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request)
        count = await supervisor.answer("count", Messages(body, "").conversation(), named(body))
        return json_response(200, {"input_tokens": count})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request)
        defaults = {"content": "", "add_special": False, "parse_special": True, "with_pieces": False}
        asked = {name: body.get(name, default) for name, default in defaults.items()}
        return json_response(200, {"tokens": await supervisor.answer("tokenize", asked, named(body))})

    @app.get("/v1/models")
    async def models() -> Response:
        windows = {supervisor.name: supervisor.window} | {model.name: model.context for model in others()}
        entries = [
            {"id": name, "object": "model", "type": "model", "display_name": name, "owned_by": "tunefork", "created": 0}
            | {"context_length": window, "max_input_tokens": window}
            for name, window in windows.items()
            if name
        ]
        return json_response(200, {"object": "list", "data": entries, "has_more": False})


def _add_server_routes(app: FastAPI, supervisor: Supervisor, metrics: Metrics) -> None:
    async def current_status(target: float = 0.9) -> Json:
        """Asking does not load a model, or keep one loaded."""
        engine = None
        if supervisor.state == "ok":
            async with supervisor.ask("status", target) as inbox:
                engine = await inbox.get()
        return {
            "status": supervisor.state,
            "model": supervisor.name or None,
            "power": supervisor.options["power"],
            "restarts": supervisor.restarts,
            "recent": list(metrics.recent),
            "reasons": metrics.reasons,
        } | ({"engine": engine} if isinstance(engine, dict) else {})

    @app.get("/health")
    async def health() -> Response:
        ready = supervisor.state in ("ok", "unloaded")
        return json_response(200 if ready else 503, {"status": supervisor.state, "model": supervisor.name or None})

    @app.get("/status")
    async def status(request: Request) -> Response:
        target = request.query_params.get("target", "90")
        percent = check_number("target", float(target) if _NUMBER.fullmatch(target) else target, 0, 100)
        return json_response(200, await current_status(percent / 100))

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(await current_status()), media_type=CONTENT_TYPE)

    @app.put("/power")
    async def power(request: Request) -> Response:
        percent = check_number("percent", (await read_body(request)).raw("percent"), 1, 100)
        supervisor.set_power(percent)
        return json_response(200, {"percent": percent})

    @app.put("/stop")
    async def stop() -> Response:
        supervisor.stop_asked = True
        return json_response(200, {"status": "stopping"})


def _error(request: Request, status: int, body: Json) -> Response:
    return json_response(
        status, in_its_words(status, body) if request.scope["path"].startswith("/v1/messages") else body
    )
