"""The geometry of the report's plots, in percent of their width and height. The template draws it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork.bench.receipts import Trial, Turn

_WIDEST_RATIO = 32.0  # an interval that goes beyond it is cut at the plot's edge


@dataclass(frozen=True)
class Axis:
    """From zero to a round number."""

    end: float
    ticks: list[float]

    @classmethod
    def reaching(cls, most: float) -> "Axis":
        power = 10.0 ** math.floor(math.log10(most := max(most, 1e-3)) - 1)
        step = next(power * factor for factor in (2, 5, 10, 20) if most <= 6 * power * factor)
        count = math.ceil(most / step)
        return cls(count * step, [round(number * step, 6) for number in range(count + 1)])

    def at(self, value: float) -> float:
        return round(100 * value / self.end, 3)


@dataclass(frozen=True)
class RatioAxis:
    """Logarithmic, with 1 in its middle."""

    doublings: int

    @classmethod
    def reaching(cls, ratios: list[float]) -> "RatioAxis":
        widest = max((max(ratio, 1 / ratio) for ratio in ratios if ratio), default=1)
        return cls(max(1, math.ceil(math.log2(min(widest, _WIDEST_RATIO)))))

    @property
    def ticks(self) -> list[float]:
        return [2.0**power for power in range(-self.doublings, self.doublings + 1, 1 + self.doublings // 4)]

    def at(self, ratio: float) -> float:
        return round(50 + 50 * min(1, max(-1, math.log2(max(ratio, 1e-9)) / self.doublings)), 3)


def spans(turn: Turn) -> Iterator[tuple[str, float, float]]:
    """The kind, start and length of each of a turn's clocks. What the engine does not divide is `unknown`."""
    known = {"queue": turn.queue, "prefill": turn.prefill, "decode": turn.decode} if turn.served else {}
    rest = {"unknown" if turn.served else "failed": turn.seconds - sum(filter(None, known.values()))}
    start = turn.start
    for kind, seconds in (rest | known | {"tool": turn.tool}).items():
        if seconds and seconds > 1e-6:
            yield kind, start, seconds
            start += seconds


def memory_line(trial: Trial, time: Axis, mebibytes: Axis) -> str:
    points = ((min(time.at(moment), 100), mebibytes.at(size / 2**20)) for moment, size in trial.footprint.memory)
    return " ".join(f"{across},{100 - up:.3f}" for across, up in points)
