"""What the runner takes and yields: plain data, with no notion of chat or HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunefork.cache.report import CacheReport
from tunefork.chat.conversation import Part
from tunefork.sampling.settings import Sampling

MOST_SNAPSHOTS, MOST_LOGPROBS = 8, 20


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to what the context and the memory budget leave
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    stream: bool = True  # if not, all events come at the end
    snapshots: Sequence[int] = ()  # where later prompts may fork, such as the end of the system text
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each drawn one


@dataclass(frozen=True)
class Timings:
    """With llama-server's names. The first token of a reply comes out of the prompt's time."""

    cache_n: int  # prompt tokens that were reused
    prompt_n: int  # and computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    queue_ms: float = 0.0  # before its first step, with any read from disk
    draft_n: int = 0  # tokens that were drafted
    draft_n_accepted: int = 0
    draft_saved_ms: float = 0.0  # against plain steps at their estimated cost; it may be negative


@dataclass(frozen=True)
class Admitted:
    """A streaming request has its place, and will not be refused for want of one."""

    prompt_tokens: int


@dataclass(frozen=True)
class Logprob:
    """By the model's own logits, before any bias, penalty, grammar or temperature."""

    piece: bytes
    logprob: float


@dataclass(slots=True)
class Stepped:
    """One step is over. During a prompt, it has no token."""

    token: int | None = None
    parts: Sequence[Part] = ()
    logprobs: Sequence[Logprob] = ()  # the token's, and then those of the likeliest


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length"]
    parts: Sequence[Part]  # what was held back in case it began a stop string or a marker
    timings: Timings
    cache: CacheReport | None  # a hosted model gives none
    stop_string: str = ""
    reasoning_tokens: int = 0
    warnings: Sequence[str] = ()


Event = Admitted | Stepped | Finished
