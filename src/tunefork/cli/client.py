"""Calls a running server."""

import json
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from tunefork.cli.options import HOST, PORT
from tunefork.errors import RequestError, ResourceError

_SECONDS = 60  # a server answers between steps


class NoServerError(ResourceError):
    """Nothing listens at the address."""


def origin(url: str) -> str:
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    if not base.lower().startswith(("http://", "https://")):
        raise RequestError(f"--url must start with http:// or https://, not {url!r:.80}")
    try:
        if not urlsplit(base).hostname or urlsplit(base).port == 0:
            raise ValueError("it needs a host, and any port but 0")
    except ValueError as error:
        raise RequestError(f"--url is not valid: {error}") from None
    return base


def address_flags(url: str) -> list[str]:
    """For `serve`, to listen at this origin."""
    host, port = urlsplit(url).hostname, urlsplit(url).port or 80
    return ["--host", str(host)] * (host != HOST) + ["--port", str(port)] * (port != PORT)


def call(url: str, api_key: str | None, method: str, path: str, body: object = None) -> Any:
    """Neither a proxy nor a redirect is followed, so that the key goes only to the address that the user gave."""
    base = origin(url)
    opener = urllib.request.OpenerDirector()
    for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    headers = {"Authorization": f"Bearer {api_key}".encode().decode("latin-1")} if api_key else {}
    try:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(base + path, data, headers, method=method)
        with opener.open(request, timeout=_SECONDS) as response:
            status, content = response.status, response.read()
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", None) or type(error).__name__
        raise NoServerError(f"no server answers at {base}: {cause}. Start one with `tunefork serve`.") from None
    with suppress(ValueError, LookupError, TypeError):
        answer = json.loads(content)
        if status == 200 and response.headers["Server"] == "tunefork":
            return answer
        fault = f"the server at {base} answered {status}: {answer['error']['message']:.300}"
        raise ResourceError(fault)
    raise ResourceError(f"what answers at {base} is not a tunefork server (status {status})")
