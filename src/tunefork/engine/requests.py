"""What the runner takes and yields: plain data, with no notion of chat or HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunefork.cache.report import CacheReport
from tunefork.sampling.settings import Sampling

MOST_SNAPSHOTS = 8


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to what the context and the memory budget leave
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    stream: bool = True  # if not, all events come at the end
    snapshots: Sequence[int] = ()  # where later prompts may fork, such as the end of the system text
    awaits_tool: bool = False  # whether the reply is likely to be a call, whose result comes back soon


@dataclass(frozen=True)
class Timings:
    """With llama-server's names. The first token of a reply comes out of the prompt's time."""

    cache_n: int  # prompt tokens that were reused
    prompt_n: int  # and computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    queue_ms: float = 0.0  # before its first step, with any read from disk


@dataclass(frozen=True)
class Admitted:
    """A streaming request has its place, and will not be refused for want of one."""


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
    cache: CacheReport


Event = Admitted | Stepped | Finished
