"""A recorded trace, in JSON Lines: a header with the version, and then a line for each turn."""

import copy
from pathlib import Path
from typing import Literal

from pydantic import Field

from tunefork.bench.cases import Expect
from tunefork.bench.documents import Json, Record, checked, read_json_lines
from tunefork.errors import RequestError

VERSION = "agent-inference.trace/v1"
MOST_BYTES = 512 << 20

Route = Literal["/v1/chat/completions", "/v1/responses", "/v1/messages"]


class _Header(Record):
    version: Literal["agent-inference.trace/v1"]
    agent: str = ""


class RecordedTurn(Record):
    path: Route = "/v1/chat/completions"
    pause_seconds: float = Field(default=0, ge=0, le=10**7)  # before it
    request: Json
    reply_tokens: int = Field(default=0, ge=0)
    expect: Expect | None = None

    def replayed(self, mark: str, session: int, least_reply: int) -> Json:
        """`mark` opens the tools and the system text, either of which may come first. Sessions part after them."""
        body = copy.deepcopy(self.request)
        history = next((x for x in (body.get("messages"), body.get("input")) if isinstance(x, list)), [])
        history = [message for message in history if isinstance(message, dict)]
        for tool in body["tools"][:1] if isinstance(body.get("tools"), list) else ():
            _prepend(tool.get("function", tool) if isinstance(tool, dict) else {}, "description", mark)
        if opening := next((key for key in ("system", "instructions", "input") if _has_text(body, key)), None):
            _prepend(body, opening, mark)
        elif history:
            _prepend(history[0], "content", mark)
        _prepend(next((x for x in history if x.get("role") == "user"), {}), "content", f"Session {session + 1}. ")
        limit = "max_output_tokens" if self.path == "/v1/responses" else "max_tokens"
        body.pop("max_completion_tokens", None)
        return body | {limit: max(least_reply, 2 * self.reply_tokens)}


def _has_text(body: Json, key: str) -> bool:
    return isinstance(body.get(key), str) or (key == "system" and bool(body.get(key)))


def _prepend(holder: object, key: str, text: str) -> None:
    """Of several parts, to the first that is not Claude Code's billing line, which engines drop by its start."""
    if isinstance(holder, dict) and isinstance(content := holder.get(key), str):
        holder[key] = text + content
    elif isinstance(holder, dict) and isinstance(content, list):
        parts = (x for x in content if isinstance(x, dict) and not str(x.get("text")).startswith("x-anthropic-"))
        _prepend(next(parts, None), "text", text)


def read_trace(path: Path) -> list[RecordedTurn]:
    turns, header = [], None
    for number, written in read_json_lines(path, MOST_BYTES):
        if header is None:
            header = checked(written, _Header, path, {(): number})
        else:
            turns.append(checked(written, RecordedTurn, path, {(): number}))
    if not turns:
        raise RequestError(f"{path} has no turns")
    return turns
