"""Means with confidence intervals from Student's t, since a benchmark has few repeats."""

import math
import statistics
from collections.abc import Sequence

from tunefork.bench.receipts import Estimate


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank, so that it is always a value that was measured."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def mean(values: Sequence[float], confidence: float) -> Estimate:
    centre = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(centre)
    reach = student(confidence, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(centre, centre - reach, centre + reach)


def ratio(pairs: Sequence[tuple[float, float]], confidence: float) -> Estimate:
    """The geometric mean of each pair's own ratio, which cancels what slows a machine for longer than a pair."""
    logs = mean([math.log(first / second) for first, second in pairs], confidence)
    low, high = (None if bound is None else math.exp(min(bound, 700)) for bound in (logs.low, logs.high))
    return Estimate(math.exp(logs.value), low, high)


def student(confidence: float, freedom: int) -> float:
    """The t within which that share lies. With t = √freedom·tan(angle), the density is cos(angle)^(freedom - 1)."""

    def share_within(angle: float) -> float:
        sine, cosine = math.sin(angle), math.cos(angle)
        area, whole = (angle, math.pi / 2) if freedom % 2 else (sine, 1.0)
        for power in range(3 - freedom % 2, freedom, 2):  # the reduction formula, two powers at a time
            area, whole = (cosine ** (power - 1) * sine + (power - 1) * area) / power, (power - 1) * whole / power
        return area / whole

    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if share_within(middle) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)
