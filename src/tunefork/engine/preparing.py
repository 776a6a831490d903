"""From what a caller asks for to a task."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from tunefork.chat.conversation import Conversation, Json
from tunefork.chat.prompter import Opening
from tunefork.chat.tokenizer import Tokenizer
from tunefork.engine.loading import LoadedModel
from tunefork.engine.options import Options
from tunefork.engine.outputs import ChatOutput
from tunefork.engine.requests import Request
from tunefork.engine.tasks import Generation
from tunefork.errors import ContextOverflowError, RequestError
from tunefork.sampling.settings import Sampling, stop_strings

T = TypeVar("T", Options, Sampling)

_MOST_CHARACTERS_A_TOKEN = 64  # far above any real text; what is longer is refused without being tokenized


def generation(
    model: LoadedModel,
    prompt: str | Sequence[int] | Conversation,
    sampling: Mapping[str, Any],
    *,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    ignore_eos: bool = False,
    stream: bool = False,
    logprobs: int | None = None,
) -> Generation:
    stops = stop_strings(stop)
    settings, forks, output = record(Sampling, sampling, model.sampling_defaults), list[int](), None
    if isinstance(prompt, Conversation):
        start = opening(model, prompt)
        output = ChatOutput(model, prompt, start, stops)
        prompt, forks = start.ids, start.forks
    elif isinstance(prompt, str):
        check_length(model.context, len(prompt))
        prompt = model.tokenizer.encode_prompt(prompt)
    return Generation(model, Request(prompt, max_tokens, settings, stops, ignore_eos, stream, forks, logprobs), output)


def opening(model: LoadedModel, conversation: Conversation) -> Opening:
    check_length(model.context, sum(len(message.text) for message in conversation.messages))
    return model.prompter.open(conversation)


def tokenized(
    model: LoadedModel, content: str, add_special: bool, parse_special: bool, with_pieces: bool
) -> list[int] | list[Json]:
    """As llama-server's `/tokenize`: a piece is text, or its bytes if it is only a part of a character."""
    check_length(model.context, len(content))
    tokenizer = model.tokenizer
    ids = tokenizer.encode_prompt("") if add_special else []
    ids += tokenizer.encode_parts(tokenizer.split_controls(content) if parse_special else [content])
    return [{"id": token, "piece": _piece(tokenizer, token)} for token in ids] if with_pieces else ids


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    try:
        return tokenizer.piece(token).decode() or tokenizer.spelling(token)
    except UnicodeDecodeError:
        return list(tokenizer.piece(token))


def check_length(context: int, characters: int) -> None:
    if characters > max(2**20, _MOST_CHARACTERS_A_TOKEN * context):
        raise ContextOverflowError(characters, context, "characters")


def record(kind: type[T], values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> T:
    """None means the default."""
    known = [field.name for field in fields(kind)]
    if unknown := values.keys() - known:
        raise RequestError(f"unknown option {min(unknown)!r}; the options are {', '.join(known)}")
    return kind(**{**(defaults or {}), **{name: value for name, value in values.items() if value is not None}})
