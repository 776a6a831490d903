"""What a request does with its steps. A task is checked as it is made, on its caller's thread."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

import numpy as np

from tunefork.cache.tree import Ids, Text
from tunefork.engine.loading import LoadedModel
from tunefork.engine.outputs import Mask, Output
from tunefork.engine.requests import (
    MOST_LOGPROBS,
    MOST_SNAPSHOTS,
    Admitted,
    Event,
    Finished,
    Logprob,
    Request,
    Stepped,
    Timings,
)
from tunefork.engine.scheduler import Job
from tunefork.errors import ContextOverflowError, ModelError, RequestError, check_integer
from tunefork.ops.batch import Draw, Segment
from tunefork.platform import memory
from tunefork.sampling.sampler import Sampler

Listener = Callable[[Sequence[Event] | Exception], None]  # it is called between steps, and must not wait

_GREEDY = Draw()


@dataclass
class Tally:
    """What drafting has done for a reply."""

    drafted: int = 0
    accepted: int = 0
    saved_seconds: float = 0.0


class Task(Job, ABC):
    def __init__(self, model: LoadedModel, token_ids: Sequence[int], reply_room: int) -> None:
        super().__init__(Text(_checked(model, token_ids, reply_room)))
        self.model, self.over = model, False
        self.listener: Listener = lambda _: None

    def segment(self, count: int, wanted: int = 0, draw: Draw = _GREEDY) -> Segment:
        """For a step that computes so many of its tokens."""
        chain = self.chain
        assert chain
        done = chain.done
        return Segment(self.text.ids[done : done + count], done, chain.places, wanted, draw, chain.slots)

    @abstractmethod
    def step(self, count: int) -> Segment: ...

    @abstractmethod
    def accept(self, first: int, drawn: list[int]) -> None:
        """Take a step's outputs, which start at row `first`. Its chain has not advanced yet."""

    @abstractmethod
    def tell(self) -> None:
        """Give the listener what it should have after a step."""

    def broken(self) -> ModelError:
        return ModelError(f"{self.model.name} computed logits that are not finite; its weights may be damaged")

    def admit(self) -> None:
        """It will not be refused for a full queue or a full cache."""


class Generation(Task):
    def __init__(self, model: LoadedModel, request: Request, output: Output | None = None) -> None:
        super().__init__(model, request.prompt, reply_room=1)
        self._prompt_length = len(self.text)
        self.room = model.window - len(self.text)  # how many more tokens the reply may have
        if request.max_tokens is not None:
            self.room = min(self.room, check_integer("max_tokens", request.max_tokens, 1, 2**63))
        if len(request.snapshots) > MOST_SNAPSHOTS:
            raise RequestError(f"a request may ask for at most {MOST_SNAPSHOTS} snapshots")
        self.marks = {check_integer("a snapshot's position", at, 1, len(self.text)) for at in request.snapshots}
        self._request = request
        self._sampler = Sampler(request.sampling, self.text.ids, model.vocabulary, model.tokenizer.suppressed_ids)
        if request.logprobs is not None:
            check_integer("the number of logprobs", request.logprobs, 0, MOST_LOGPROBS)
        self._output, self._unsent = output or Output(model.tokenizer, request.stop), list[Event]()
        self.draft, self._later, self.tally = list[int](), list[Draw](), Tally()
        self.ending: Literal["stop", "length"] | None = None  # once it has its last token
        self._stepped_chain: object = None
        self._made_at, self._started_at, self._first_token_at = time.perf_counter(), 0.0, 0.0

    def admit(self) -> None:
        if self._request.stream:
            self.listener([Admitted(self._prompt_length)])

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left, and a step has been run since it started or resumed."""
        return self.left == 1 and self.chain is self._stepped_chain and len(self.text.ids) > self._prompt_length

    @property
    def reply(self) -> Ids:
        return self.text.ids[self._prompt_length :]

    def forced(self) -> list[int]:
        return self._output.forced()

    def set_draft(self, tokens: list[int]) -> None:
        """For the next step. It ends where a token could not be drawn."""
        tokens = list(takewhile(lambda token: 0 <= token < self.model.vocabulary, tokens))
        masks = self._output.masks_after(tokens)
        self.draft = tokens[: len(masks)]
        self._later = [_masked(draw, mask) for draw, mask in zip(self._sampler.draws_after(self.draft), masks)]

    def step(self, count: int) -> Segment:
        self._started_at, self._stepped_chain = self._started_at or time.perf_counter(), self.chain
        segment = self.segment(count, int(count == self.left), _masked(self._sampler.draw(), self._output.allowed))
        self.agreed, self.tentative = 0, bool(self.draft and self.model.runtime.plan.recurrent)
        if self.draft:
            assert self.chain
            segment.tokens, segment.wanted, segment.later = (
                [*segment.tokens, *self.draft],
                1 + len(self.draft),
                self._later,
            )
            if self.tentative:
                segment.tentative, segment.slots = True, self.chain.tentative_slots
        return segment

    def accept(self, first: int, drawn: list[int]) -> None:
        if not drawn:
            self._unsent += [Stepped()] * self._request.stream
            return
        self._add(drawn[0], first)
        for drafted, draw in zip(self.draft, self._later):
            # A grammar that starts in the middle of a draft was not there for the next row's draw.
            if self.ending or drafted != drawn[self.agreed] or (self._output.allowed is None) != (draw.allowed is None):
                break
            self.agreed += 1
            self._add(drawn[self.agreed], first + self.agreed)

    def tell(self) -> None:
        if self.ending:
            self._finish(cut_off=self.ending == "length")
        if self._request.stream or self.over:
            events, self._unsent = self._unsent, []
            self.listener(events)

    def _add(self, token: int, row: int) -> None:
        if token < 0:
            raise self.broken()
        request, self._first_token_at = self._request, self._first_token_at or time.perf_counter()
        self.text.ids.append(token)
        self._sampler.accept(token)
        self.room -= 1
        ended = not request.ignore_eos and token in self.model.tokenizer.stop_ids
        logprobs = () if request.logprobs is None else self._logprobs(token, row, request.logprobs)
        self._unsent.append(Stepped(token, () if ended else self._output.push(token), logprobs))
        self.ending = "stop" if ended or self._output.stopped else None if self.room else "length"

    def _finish(self, cut_off: bool) -> None:
        assert self.report
        output, reused, count = self._output, self.report.reused, len(self.text) - self._prompt_length
        rest, self.over = output.finish(cut_off=cut_off), True
        self.awaits_tool |= output.called
        moments = self._made_at, self._started_at, self._first_token_at, time.perf_counter()
        queue_ms, prompt_ms, reply_ms = (1e3 * np.diff(moments)).tolist()
        drafts = self.tally.drafted, self.tally.accepted, 1e3 * self.tally.saved_seconds
        timings = Timings(reused, self._prompt_length - reused, prompt_ms, count, reply_ms, queue_ms, *drafts)
        facts = self.report, output.stream.stop_string, output.reasoning_tokens, output.warnings
        self._unsent.append(Finished("length" if cut_off and not output.stopped else "stop", rest, timings, *facts))

    def _logprobs(self, token: int, row: int, count: int) -> list[Logprob]:
        logits, tokenizer = self.model.executor.output("logits")[row], self.model.tokenizer
        logs = logits - (peak := logits.max()) - np.log(np.exp(logits - peak).sum(dtype=np.float64))
        count = min(count, len(logs) - 1)
        likeliest = sorted(np.argpartition(-logs, count)[:count].tolist(), key=lambda n: (-logs[n], n))
        return [
            Logprob(tokenizer.piece(n) or tokenizer.spelling(n).encode(), float(logs[n])) for n in (token, *likeliest)
        ]


class Scoring(Task):
    """Gathers the logits after every token. Its listener hears no events, and that only once, at the end."""

    def __init__(self, model: LoadedModel, token_ids: Sequence[int]) -> None:
        super().__init__(model, token_ids, reply_room=0)
        memory.require(4 * len(self.text) * model.vocabulary, f"the logits of {len(self.text)} tokens")
        self.logits, self.reuses = np.empty((len(self.text), model.vocabulary), np.float32), False

    def step(self, count: int) -> Segment:
        return self.segment(count, count)

    def accept(self, first: int, drawn: list[int]) -> None:
        if -1 in drawn:
            raise self.broken()
        self.logits[self.done : self.done + len(drawn)] = self.model.executor.output("logits")[first:][: len(drawn)]
        self.over = self.left == len(drawn)

    def tell(self) -> None:
        if self.over:
            self.listener([])


def _masked(draw: Draw, allowed: Mask | None) -> Draw:
    return draw if allowed is None else replace(draw, allowed=allowed)


def _checked(model: LoadedModel, token_ids: Sequence[int], reply_room: int) -> list[int]:
    if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Sequence | np.ndarray):
        raise RequestError(f"token ids must be a list of whole numbers, not {type(token_ids).__name__}")
    if len(token_ids) + reply_room > model.context:
        raise ContextOverflowError(len(token_ids), model.context)
    if len(token_ids) + reply_room > model.most_tokens:
        raise ContextOverflowError(len(token_ids), model.most_tokens, cause=model.shortage(len(token_ids)))
    if not len(token_ids):
        raise RequestError("the prompt is empty")
    top = model.vocabulary - 1
    return [
        token if type(token) is int and 0 <= token <= top else check_integer("a token id", token, 0, top)
        for token in token_ids
    ]
