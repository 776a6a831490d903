"""The socket, and the server's life."""

import socket
from types import FrameType

import uvicorn

from tunefork.engine.api import Engine
from tunefork.errors import ResourceError
from tunefork.progress import say
from tunefork.server.app import create_app
from tunefork.server.queue import Queue


def bind(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a clash shows at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ResourceError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener


def serve(engine: Engine, listener: socket.socket, api_key: str | None) -> None:
    queue, (host, port, *_) = Queue(), listener.getsockname()
    try:
        listener.listen()
    except OSError as error:  # another server that was loading at the same time came first
        raise ResourceError(f"cannot listen on {host}:{port}: {error.strerror}") from None

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            queue.cancel_all()  # or stopping would wait for the longest reply
            super().handle_exit(sig, frame)

    say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    config = uvicorn.Config(create_app(engine, queue, api_key), log_level="warning", timeout_graceful_shutdown=10)
    try:
        Server(config).run([listener])
    finally:
        queue.cancel_all()
