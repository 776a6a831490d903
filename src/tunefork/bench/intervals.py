"""Means with confidence intervals from Student's t, since a benchmark has few repeats."""

import math
import statistics
from collections.abc import Sequence

from tunefork.bench.receipts import Estimate


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank, so that it is always a value that was measured."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def mean(values: Sequence[float], confidence: float) -> Estimate:
    """Of amounts, which are never negative. It is geometric unless one is zero, since noise multiplies a time."""
    if len(values) == 1:
        return Estimate(values[0])
    if len(set(values)) == 1:
        return Estimate(values[0], values[0], values[0])
    points = [math.log(value) for value in values] if all(values) else values
    centre = statistics.fmean(points)
    reach = student(confidence, len(points) - 1) * statistics.stdev(points) / math.sqrt(len(points))
    marks = centre, centre - reach, centre + reach
    return Estimate(*(math.exp(min(mark, 700)) if all(values) else max(mark, 0) for mark in marks))


def ratio(pairs: Sequence[tuple[float, float]], confidence: float) -> Estimate:
    """Taken pair by pair, it cancels whatever slows a machine for longer than a pair."""
    return mean([first / second for first, second in pairs], confidence)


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
