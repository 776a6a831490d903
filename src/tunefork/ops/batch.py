"""What one step computes: a ragged batch of segments, each from its own sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# A logit x becomes (x / divisor if x > 0 else x * divisor) + bias.
ADJUSTMENT = np.dtype([("token", np.int32), ("divisor", np.float32), ("bias", np.float32)])


@dataclass(frozen=True)
class Draw:
    """How `Sample` picks a token. The adjustments come first, then temperature, top-k, top-p and min-p.

    Tokens that tie with the last one kept are kept too. Randomness depends only on the seed and the position.
    """

    temperature: float = 0.0  # 0 takes the likeliest token, the lowest id among equals
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    adjustments: NDArray[np.void] = field(default_factory=lambda: np.empty(0, ADJUSTMENT))
    allowed: NDArray[np.uint8] | None = None  # a bit for each token, the lowest first


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one sequence. A row sees every position up to its own."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[int]  # the sequence's page ids, from position 0
    wanted: int = 0  # how many of the last rows yield outputs; a step that wants none only fills the cache
    draw: Draw = field(default_factory=Draw)
    slots: tuple[int, int] = (0, 1)  # recurrent state is read from one and left in the other; slot 0 is the empty state

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)
