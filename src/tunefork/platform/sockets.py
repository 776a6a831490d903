"""A listening socket, and an event loop to serve it."""

import asyncio
import ipaddress
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

_OPEN_FILES = 4096  # macOS starts a process with 256, which is fewer than the requests that may wait


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listener(family: int, kind: int, protocol: int) -> socket.socket:
    """It can take a port that a stopped server has just left, and no other program can take the port from it."""
    made = socket.socket(family, kind, protocol)
    if sys.platform == "win32":
        made.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # for its connections; asyncio does it elsewhere
    else:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return made


if sys.platform == "win32":
    _CLIENT_LEFT = (64, 1236, 10053, 10054, 10057)  # Windows' codes for a connection that was reset or aborted

    class _Proactor(asyncio.IocpProactor):
        """asyncio closes the listening socket for good if one client leaves just before it is accepted."""

        def accept(self, listener: socket.socket) -> "asyncio.Future[Any]":
            return asyncio.ensure_future(self._accept_one_that_stays(listener))

        async def _accept_one_that_stays(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in _CLIENT_LEFT:
                        raise

    def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "winerror", None) not in _CLIENT_LEFT:
            loop.default_exception_handler(context)

    def run(server: Coroutine[Any, Any, None]) -> None:
        with asyncio.Runner(loop_factory=lambda: asyncio.ProactorEventLoop(_Proactor())) as runner:
            runner.get_loop().set_exception_handler(_report)
            runner.run(server)

else:
    import resource

    def run(server: Coroutine[Any, Any, None]) -> None:
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= allowed < _OPEN_FILES:
            with suppress(ValueError, OSError):  # the hard limit is lower
                resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, most))
        asyncio.run(server)
