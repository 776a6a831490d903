"""Reaches an engine at its URL, or starts it with its command and stops it again."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import psutil

from tunefork.errors import ResourceError
from tunefork.platform.sockets import is_loopback

_STOP_SECONDS = 30
_LOG_HEAD_BYTES, _LOG_TAIL_BYTES = 2**20, 2**13


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    key: str | None = None
    pid: int | None = None  # if it is known to be a process of this machine
    start_seconds: float | None = None  # if we started it

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def client(self, seconds: float) -> httpx2.Client:
        return httpx2.Client(timeout=seconds, **self._options)

    def async_client(self, seconds: float | None) -> httpx2.AsyncClient:
        """A connection for each request, so that none waits in our pool, or meets one that the server has closed."""
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx2.AsyncClient(timeout=seconds, limits=limits, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        """Neither a proxy nor a redirect is followed, so that the key goes only to the address that the user gave.

        Certificates take long to load, and plain HTTP has no use for them.
        """
        plain = self.url.lower().startswith("http://")
        return {"base_url": self.url, "headers": self.headers, "trust_env": False, "verify": not plain}


def origin(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def reach(url: str, key: str | None = None) -> Server:
    """An engine that runs already."""
    server = Server(origin(url), key)
    with server.client(30) as http:
        if obstacle := _obstacle(http):
            raise ResourceError(f"no engine is ready at {server.url}: {obstacle}")
    return Server(server.url, key, _listener(server.url))


@contextmanager
def started(
    command: Sequence[str],
    url: str,
    log: Path,
    *,
    environment: Mapping[str, str] = {},
    key: str | None = None,
    seconds: float = 1800,
) -> Iterator[Server]:
    """Run `command`, which will listen at `url`, for the length of the block. `tunefork` means this very one."""
    words = [sys.executable, "-P", "-m", *command] if command[0] == "tunefork" else list(command)
    with Server(origin(url), key).client(10) as http, log.open("wb") as output:
        with suppress(httpx2.TransportError):
            http.get("/v1/models")
            raise ResourceError(f"something answers at {url} already, so {command[0]} cannot listen there")
        begun = time.monotonic()
        try:  # in a session of its own: if Ctrl-C reached it too, its end would look like a failure
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(words, env={**os.environ, **environment}, start_new_session=True, **options)
        except (OSError, ValueError) as error:
            raise ResourceError(f"cannot start {command[0]}: {getattr(error, 'strerror', error)}") from None
        try:
            while obstacle := _obstacle(http):
                if process.poll() is not None:
                    last = log_tail(log).strip().rpartition("\n")[2]
                    raise ResourceError(f"{command[0]} ended with status {process.returncode}: {last:.300}. See {log}")
                if time.monotonic() - begun > seconds:
                    raise ResourceError(f"{command[0]} was not ready after {seconds:g} s: {obstacle}. See {log}")
                time.sleep(0.05)
            yield Server(origin(url), key, process.pid, time.monotonic() - begun)
        finally:
            _stop(process)


def family(pid: int) -> list[psutil.Process]:
    """A process and all that descend from it."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def log_head(log: Path) -> str:
    with log.open("rb") as file:
        return file.read(_LOG_HEAD_BYTES).decode(errors="replace")


def log_tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")


def _obstacle(http: httpx2.Client) -> str | None:
    """Some engines list their models while they still load them, and not all have /health."""
    try:
        if (status := http.get("/v1/models").status_code) in (401, 403):
            raise ResourceError(f"the engine at {http.base_url} answers {status}: its key is missing or wrong")
        if status != 200:
            return f"/v1/models answers {status}"
        return "/health answers 503" if http.get("/health").status_code == 503 else None
    except httpx2.HTTPError as error:
        return str(error) or type(error).__name__


def _listener(url: str) -> int | None:
    address = urlsplit(url)
    port = address.port or (443 if address.scheme == "https" else 80)
    if not is_loopback(address.hostname or ""):
        return None

    def is_it(link: Any) -> bool:
        return bool(link.status == psutil.CONN_LISTEN and link.laddr.port == port)

    with suppress(psutil.AccessDenied):
        return next((link.pid for link in psutil.net_connections("tcp") if is_it(link)), None)
    for process in psutil.process_iter():  # macOS shows the whole table only to root
        with suppress(psutil.Error):
            if any(map(is_it, process.net_connections("tcp"))):
                return process.pid
    return None


def _stop(process: "subprocess.Popen[bytes]") -> None:
    descendants = family(process.pid)[1:] if process.poll() is None else []
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        process.wait()
        for left in descendants:
            with suppress(psutil.Error):
                left.kill()
