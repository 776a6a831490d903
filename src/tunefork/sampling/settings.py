"""A request's sampling settings, checked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tunefork.errors import RequestError, check_integer, check_number

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


@dataclass(frozen=True)
class Sampling:
    """Biases and penalties apply first, then temperature, top-k, top-p and min-p."""

    temperature: float = 0.7  # 0 takes the likeliest token
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # scales down tokens that are in the prompt or the reply
    presence_penalty: float = 0.0  # subtracted from tokens that are in the reply
    frequency_penalty: float = 0.0  # likewise, for each time they are
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None draws a new one

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_integer("top_k", self.top_k, -1, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError("logit_bias must map token ids to numbers")
        for bias in self.logit_bias.values():
            check_number("a logit bias", bias, -100, 100)


def stop_strings(stop: object) -> list[str]:
    """From one, several or none. An empty one stops nothing."""
    stops = [stop] if isinstance(stop, str) else stop or ()
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise RequestError("stop must be a string or a list of strings")
    return [text for text in stops if text]


def published_defaults(metadata: Mapping[str, Any]) -> dict[str, float]:
    """What a model's file recommends, without any value that would be refused."""
    defaults = {}
    for name, key in GGUF_KEYS.items():
        with suppress(KeyError, RequestError):
            Sampling(**{name: metadata[key]})
            defaults[name] = metadata[key]
    return defaults
