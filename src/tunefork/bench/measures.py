"""The figures of one trial. Each is None unless the engine or the OS gave all that it needs."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from tunefork.bench.intervals import percentile
from tunefork.bench.receipts import Trial, Turn

Unit = Literal["s", "tokens/s", "share", "bytes", "tokens", "J", "°C", "MHz"]


@dataclass(frozen=True)
class Measure:
    title: str
    unit: Unit
    of: Callable[[Trial], float | None]


def _total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed or not listed else sum(filter(None, listed))


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _sum(trial: Trial, name: str) -> float | None:
    return _total(getattr(turn, name) for turn in trial.turns)


def _per_turn(name: str) -> Callable[[Trial], float | None]:
    return lambda trial: _over(_sum(trial, name), len(trial.turns))


def _latency(share: float) -> Callable[[Trial], float | None]:
    return lambda trial: percentile([turn.seconds for turn in trial.turns], share) if trial.turns else None


def _computed(turn: Turn) -> int | None:
    return None if turn.prompt_tokens is None or turn.cached_tokens is None else turn.prompt_tokens - turn.cached_tokens


def _decode_rate(trial: Trial) -> float | None:
    """The first token of a reply comes from its prefill."""
    return _over(_total(turn.reply_tokens and turn.reply_tokens - 1 for turn in trial.turns), _sum(trial, "decode"))


def _saved(trial: Trial) -> float | None:
    """An estimate on the low side: the cached tokens, at the best prefill speed that any turn had."""
    speeds = (_over(_computed(turn), turn.prefill or turn.first_output) for turn in trial.turns)
    return _over(_sum(trial, "cached_tokens"), max(filter(None, speeds), default=None))


def _resume(trial: Trial) -> float | None:
    waits = [turn.first_output for turn in trial.turns if turn.index and turn.first_output is not None]
    return statistics.median(waits) if waits else None


def peak_memory(trial: Trial) -> int | None:
    return max((size for _, size in trial.footprint.memory), default=None)


def _reclaimed(trial: Trial) -> float | None:
    peak, settled = peak_memory(trial), trial.footprint.settled_memory
    return None if peak is None or settled is None else max(0, peak - settled)


def _working_set(trial: Trial) -> float | None:
    return _total({turn.conversation: turn.prompt_tokens for turn in trial.turns}.values())


MEASURES = {
    "seconds": Measure("Whole workload", "s", lambda trial: trial.seconds),
    "p50_turn": Measure("Median turn", "s", _latency(0.5)),
    "p95_turn": Measure("95th percentile turn", "s", _latency(0.95)),
    "first_output": Measure("First output, mean", "s", _per_turn("first_output")),
    "resume": Measure("Time to resume, median", "s", _resume),
    "queue": Measure("Queue, per turn", "s", _per_turn("queue")),
    "prefill": Measure("Prefill, per turn", "s", _per_turn("prefill")),
    "decode": Measure("Decode, per turn", "s", _per_turn("decode")),
    "tool": Measure("Tool, per turn", "s", _per_turn("tool")),
    "prefill_rate": Measure(
        "Prefill, each session", "tokens/s", lambda x: _over(_total(map(_computed, x.turns)), _sum(x, "prefill"))
    ),
    "decode_rate": Measure("Decode, each session", "tokens/s", _decode_rate),
    "prompt_tokens": Measure("Prompts", "tokens", lambda trial: _sum(trial, "prompt_tokens")),
    "reply_tokens": Measure("Replies", "tokens", lambda trial: _sum(trial, "reply_tokens")),
    "hit_rate": Measure("Cache hit rate", "share", lambda x: _over(_sum(x, "cached_tokens"), _sum(x, "prompt_tokens"))),
    "capacity": Measure("Cache capacity", "tokens", lambda trial: trial.facts.cache_tokens),
    "working_set": Measure("Conversations, unshared", "tokens", _working_set),
    "saved": Measure("Latency saved by the cache, estimated", "s", _saved),
    "peak_memory": Measure("Peak memory", "bytes", peak_memory),
    "reclaimed_memory": Measure("Memory reclaimed", "bytes", _reclaimed),
    "energy": Measure("CPU energy", "J", lambda trial: trial.footprint.joules),
    "temperature": Measure("Highest temperature", "°C", lambda trial: trial.footprint.celsius),
    "clock": Measure("Mean CPU clock", "MHz", lambda trial: trial.footprint.megahertz),
    "start": Measure("Start until ready", "s", lambda trial: trial.start_seconds),
}
