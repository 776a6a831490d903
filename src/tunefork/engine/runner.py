"""Drives a model step by step, for one request at a time, reusing the previous one's prefix."""

import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from tunefork.cache.prefix import PrefixCache
from tunefork.cache.snapshots import Snapshots
from tunefork.chat.stream import TextStream
from tunefork.engine.loading import LoadedModel
from tunefork.engine.requests import Event, Finished, Request, Stepped, Timings
from tunefork.errors import ContextOverflowError, ModelError, RequestError, check_integer
from tunefork.ops.batch import Draw, Segment
from tunefork.platform import memory
from tunefork.quant.kv import Floats
from tunefork.sampling.sampler import Sampler


class Runner:
    """Requests may be interleaved or abandoned between steps. Each then recomputes what another displaced."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._snapshots = Snapshots() if model.executor.states.page_bytes else None
        self._cache, self._stepping = PrefixCache(self._snapshots), threading.Lock()
        self._owner: list[int] | None = None  # the sequence that the cache is a prefix of

    def start(self, request: Request) -> Iterator[Event]:
        """Check the request now; the work is done as its events are read."""
        prompt = self._checked(request.prompt, self.model.context - 1)
        room = self.model.context - len(prompt)
        limit = (
            room if request.max_tokens is None else min(room, check_integer("max_tokens", request.max_tokens, 1, 2**63))
        )
        sampler = Sampler(request.sampling, prompt, self.model.vocabulary, self.model.tokenizer.suppressed_ids)
        return self._generate(
            prompt, limit, sampler, TextStream(self.model.tokenizer, request.stop), request.ignore_eos
        )

    def logits(self, token_ids: Sequence[int]) -> Floats:
        tokens, executor = self._checked(token_ids, self.model.context), self.model.executor
        memory.require(4 * len(tokens) * self.model.vocabulary, f"the logits of {len(tokens)} tokens")
        result = np.empty((len(tokens), self.model.vocabulary), np.float32)
        with self._stepping:
            self._owner = None
            self._cache.keep_common([])
            for first in range(0, len(tokens), executor.most_rows):
                chunk = tokens[first : first + executor.most_rows]
                self._step(chunk, len(chunk), Draw())
                result[first : first + len(chunk)] = executor.output("logits")
        return result

    def _generate(
        self, tokens: list[int], limit: int, sampler: Sampler, text: TextStream, ignore_eos: bool
    ) -> Iterator[Event]:
        prompt_length, started = len(tokens), time.perf_counter()
        with self._stepping:
            reached = reused = self._claim(tokens)
        first_token_at, count, ended = started, 0, False
        while count < limit and not ended:
            reached, token = self._advance(tokens, reached, sampler.draw(), prompt_length - 1)
            if token is None:
                yield Stepped()
                continue
            count += 1
            first_token_at = time.perf_counter() if count == 1 else first_token_at
            tokens.append(token)
            sampler.accept(token)
            ended = not ignore_eos and token in self.model.tokenizer.stop_ids
            yield Stepped(token, "" if ended else text.push(token))
            ended |= text.stopped
        rest, prompt_ms = text.flush(), 1e3 * (first_token_at - started)
        timings = Timings(
            reused, prompt_length - reused, prompt_ms, count, 1e3 * (time.perf_counter() - first_token_at)
        )
        yield Finished("stop" if ended or text.stopped else "length", rest, timings)

    def _claim(self, tokens: list[int]) -> int:
        if self._owner is not tokens:
            self._cache.keep_common(tokens)
            self._owner = tokens
        return len(self._cache)

    def _advance(self, tokens: list[int], reached: int, draw: Draw, fork: int) -> tuple[int, int | None]:
        """Get a step further than `reached`. Returns how far that is and, at the sequence's end, the next token.

        What was displaced is recomputed without a pause, or two long prompts could undo each other for ever.
        Recurrent state is kept at `fork`, before the prompt's last token, so that the same prompt costs one token.
        """
        with self._stepping:
            start = self._claim(tokens)
            reached = max(reached, start)  # another request may have left more of this one's prefix
            token = None
            while start <= reached:
                end = start + self.model.executor.most_rows
                if self._snapshots and start == fork:
                    self._snapshots.keep_latest()
                chunk = tokens[start : min(end, fork) if self._snapshots and start < fork else end]
                start += len(chunk)
                token = self._step(chunk, int(start == len(tokens)), draw)
            return start, token

    def _step(self, tokens: list[int], wanted: int, draw: Draw) -> int | None:
        """Returns the token drawn for the last row, if that is wanted."""
        executor, pages = self.model.executor, self._cache.pages_for(len(tokens))
        owner, self._owner = self._owner, None  # if the step fails, the next one must look again at what is valid
        slots = self._snapshots.begin_step() if self._snapshots else (0, 1)
        executor.pages.reserve(len(pages))
        executor.states.reserve(1 + max(slots))
        executor.run([Segment(tokens, len(self._cache), pages, wanted, draw, slots)])
        drawn: list[int] = executor.output("token")[:, 0].tolist() if wanted else []
        if -1 in drawn:
            raise ModelError(f"{self.model.name} computed logits that are not finite; its weights may be damaged")
        self._cache.extend(tokens)
        if self._snapshots:
            self._snapshots.end_step(len(self._cache), slots[1])
        self._owner = owner
        return drawn[-1] if drawn else None

    def _checked(self, token_ids: Sequence[int], most: int) -> list[int]:
        if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Sequence | np.ndarray):
            raise RequestError(f"token ids must be a list of whole numbers, not {type(token_ids).__name__}")
        if len(token_ids) > most:
            raise ContextOverflowError(len(token_ids), self.model.context)
        if not len(token_ids):
            raise RequestError("the prompt is empty")
        top = self.model.vocabulary - 1
        return [
            token if type(token) is int and 0 <= token <= top else check_integer("a token id", token, 0, top)
            for token in token_ids
        ]
