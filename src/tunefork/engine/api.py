"""The Python API."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self, TypeVar

from tunefork.engine.loading import LoadedModel, load_model
from tunefork.engine.options import Options
from tunefork.engine.requests import Event, Finished, Request, Timings
from tunefork.engine.runner import Runner
from tunefork.errors import ContextOverflowError, RequestError
from tunefork.quant.kv import Floats
from tunefork.sampling.settings import Sampling

T = TypeVar("T", Options, Sampling)

_MOST_CHARACTERS_A_TOKEN = 64  # far above any real text; what is longer is refused without being tokenized


class Reply:
    """A reply, finished or on its way. Iterating yields its text in pieces, as they are generated."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._events, self._pieces = events, list[str]()
        self.tokens: list[int] = []
        self.finish_reason: str | None = None  # "stop" or "length", once it is finished
        self.timings: Timings | None = None

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.steps())

    def __str__(self) -> str:
        return self.text

    def steps(self) -> Iterator[str]:
        """Like iterating, but steps that add no text yield an empty piece, so that a long prompt can be given up."""
        for event in self._events:
            if isinstance(event, Finished):
                self.finish_reason, self.timings = event.reason, event.timings
            elif event.token is not None:
                self.tokens.append(event.token)
            self._pieces.append(event.text)
            yield event.text


class Engine:
    """A loaded model. Make one with `load`."""

    def __init__(self, model: LoadedModel) -> None:
        self.name, self.context, self.tokenizer = model.name, model.context, model.tokenizer
        self._summary = model.summary
        self._runner: Runner | None = Runner(model)
        self._close_team = weakref.finalize(self._runner, model.team.close)  # also if nobody calls `close`

    def __str__(self) -> str:
        return self._summary

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The logits after each token, as [tokens, vocabulary]."""
        return self._open().logits(token_ids)

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        stream: bool = False,
        **sampling: Any,
    ) -> Reply:
        """Continue a text or a list of token ids. With `stream`, the work is done as the reply is iterated."""
        if isinstance(prompt, str):
            self._check_length(len(prompt))
            prompt = self.tokenizer.encode_prompt(prompt)
        stops = [stop] if isinstance(stop, str) else stop or ()
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise RequestError("stop must be a string or a list of strings")
        reply = Reply(self._open().start(Request(prompt, max_tokens, _record(Sampling, sampling), stops, ignore_eos)))
        if not stream:
            list(reply)
        return reply

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> Reply:
        """Answer a conversation, rendered by the model's own template. The settings are those of `complete`."""
        if isinstance(messages, Sequence):
            self._check_length(sum(len(str(m.get("content"))) for m in messages if isinstance(m, Mapping)))
        return self.complete(self._open().model.template.encode(messages, tools), **settings)

    def close(self) -> None:
        """Stop the threads and give back the memory."""
        self._runner = None
        self._close_team()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Runner:
        if self._runner is None:
            raise RequestError("this engine is closed")
        return self._runner

    def _check_length(self, characters: int) -> None:
        if characters > max(2**20, _MOST_CHARACTERS_A_TOKEN * self.context):
            raise ContextOverflowError(characters, self.context, "characters")


def load(model: str | os.PathLike[str], **options: Any) -> Engine:
    """Load a catalog id, a hub name, a GGUF file or a safetensors folder. The options are the command line's."""
    return Engine(load_model(model, _record(Options, options)))


def _record(kind: type[T], values: dict[str, Any]) -> T:
    """None means the default."""
    known = [field.name for field in fields(kind)]
    if unknown := values.keys() - known:
        raise RequestError(f"unknown option {min(unknown)!r}; the options are {', '.join(known)}")
    return kind(**{name: value for name, value in values.items() if value is not None})
