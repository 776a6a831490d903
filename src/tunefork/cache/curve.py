"""The hit rate that prompts' pages would have had under LRU at every capacity, from their stack distances."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tunefork.cache.tree import Text
from tunefork.quant.kv import PAGE

MOST_PAGES = 2**15
_FADING = 0.999  # for each prompt, so that the curve follows the workload


class HitCurve:
    def __init__(self) -> None:
        self._stamps: dict[bytes, int] = {}  # of each page's last use, the oldest first
        self._order = np.empty(0, np.int64)  # the same stamps, for ranking
        self._hits, self._pages, self._next = np.zeros(MOST_PAGES), 0.0, 0  # hits are by distance

    def use(self, text: Text, length: int, *, counted: bool) -> None:
        """Touch the whole pages among the first `length` tokens, the first one last: it is of use the longest."""
        keys = [text.key(pages) for pages in range(length // PAGE, 0, -1)]
        ranks = np.searchsorted(self._order, [self._stamps.pop(key) for key in keys if key in self._stamps])
        if counted:
            self._hits *= _FADING
            self._hits[len(self._order) - 1 - ranks] += 1
            self._pages = self._pages * _FADING + len(keys)
        fresh, self._next = range(self._next, self._next + len(keys)), self._next + len(keys)
        self._stamps.update(zip(keys, fresh))
        self._order = np.append(np.delete(self._order, ranks), np.array(fresh, np.int64))[-MOST_PAGES:]
        for key in list(islice(self._stamps, len(self._stamps) - len(self._order))):
            del self._stamps[key]

    def rates(self) -> NDArray[np.float64]:
        """By capacity in pages, from 0 to where more no longer helps."""
        return np.append(0, np.trim_zeros(self._hits, "b").cumsum() / (self._pages or 1))

    def least_capacity(self, target: float) -> int | None:
        """In pages, or None if no capacity reaches that hit rate."""
        rates = self.rates()
        return pages if (pages := int(np.searchsorted(rates, target - 1e-9))) < len(rates) else None
