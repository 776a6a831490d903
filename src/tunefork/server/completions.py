"""The wire format of OpenAI's Completions API."""

import json
import secrets
import time
from dataclasses import asdict
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from tunefork.engine.reply import Reply
from tunefork.errors import ContextOverflowError, RequestError, ResourceError

Json = dict[str, Any]

# Options that would change the reply, with the values at which they do not. Others that are unknown are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (),
    "n_probs": (0,),
    "grammar": ("",),
    "json_schema": (),
    "response_format": ({"type": "text"},),
}


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(BaseModel):
    """Only shapes are checked here. The engine checks values, as it does for every caller."""

    model_config = ConfigDict(extra="allow", strict=True)

    prompt: Any
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None

    def arguments(self) -> Json:
        """For `engine.api.generation`."""
        arguments = {name: getattr(self, name) for name in type(self).model_fields if name != "stream_options"}
        if isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list):
            if len(self.prompt) > 1:
                raise RequestError("a batch of prompts is not supported; send one request for each")
            arguments["prompt"] = self.prompt[0]
        if not isinstance(arguments["prompt"], str | list):
            raise RequestError("prompt must be a string or a list of token ids")
        biases = (self.logit_bias or {}).items()
        return arguments | {
            "logit_bias": {int(key) if key.isdecimal() and len(key) < 10 else key: x for key, x in biases}
        }


def parse_object(body: bytes) -> Json:
    try:
        content = json.loads(body)  # unlike pydantic's parser, it takes a BOM and lone surrogates
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError("the body must be a JSON object")
    return content


def parse_request(body: bytes) -> CompletionRequest:
    content = parse_object(body)
    for name, harmless in _UNSUPPORTED.items():
        if content.get(name) is not None and content[name] not in harmless:
            raise RequestError(f"{name} is not supported")
    try:
        return CompletionRequest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{'.'.join(map(str, first['loc'])):.80}: {first['msg']}") from None


class Completion:
    """Builds the bodies of one response, whole or in chunks."""

    def __init__(self, model: str) -> None:
        identity = f"cmpl-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": "text_completion", "created": int(time.time()), "model": model}

    def piece(self, text: str, finish_reason: str | None = None) -> Json:
        return self._head | {"choices": [{"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}]}

    def totals(self, reply: Reply) -> Json:
        assert reply.timings and reply.cache
        prompt = reply.timings.cache_n + reply.timings.prompt_n
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": len(reply.tokens),
            "total_tokens": prompt + len(reply.tokens),
            "prompt_tokens_details": {"cached_tokens": reply.timings.cache_n},
        }
        return self._head | {
            "choices": [],
            "usage": usage,
            "timings": asdict(reply.timings),
            "cache": asdict(reply.cache),
        }


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def describe(error: Exception) -> tuple[int, Json]:
    status = 400 if isinstance(error, RequestError) else 503 if isinstance(error, ResourceError | MemoryError) else 500
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
    return status, error_body(status, str(error) or type(error).__name__, code)
