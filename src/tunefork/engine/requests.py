"""What the runner takes and yields: plain data, with no notion of chat or HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunefork.sampling.settings import Sampling


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to what the context leaves
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Timings:
    """With llama-server's names. The first token of a reply comes out of the prompt's time."""

    cache_n: int  # prompt tokens that were reused
    prompt_n: int  # and computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float


@dataclass(frozen=True)
class Stepped:
    """One step is over. During a prompt, it has no token."""

    token: int | None = None
    text: str = ""


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length"]
    text: str  # what was held back in case it began a stop string
    timings: Timings


Event = Stepped | Finished
