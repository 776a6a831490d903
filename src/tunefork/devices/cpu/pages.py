"""The memory behind KV pages, or behind slots of recurrent state. It is committed as sequences grow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunefork.platform import memory
from tunefork.platform.memory import Bytes

_SLAB_BYTES = 32 << 20  # pages come in slabs, so that neighbours are adjacent and huge pages are filled


class PageMemory:
    def __init__(self, page_bytes: int, purpose: str) -> None:
        self.page_bytes, self._purpose = page_bytes, purpose
        self.slabs: list[Bytes] = []
        self._addresses = np.empty(0, np.uint64)  # by page id

    def addresses(self, pages: Sequence[int]) -> NDArray[np.uint64]:
        """It refuses ids that were never reserved."""
        return self._addresses[np.array(pages, np.uint64)]

    def reserve(self, pages: int) -> None:
        """Make page ids below `pages` valid."""
        if (missing := pages - len(self._addresses)) <= 0:
            return
        memory.require(missing * self.page_bytes, self._purpose)
        count = max(missing, _SLAB_BYTES // max(self.page_bytes, 2**16))
        self.slabs.append(slab := memory.allocate(count * self.page_bytes, huge=True))
        fresh = memory.address(slab) + self.page_bytes * np.arange(count, dtype=np.uint64)
        self._addresses = np.concatenate([self._addresses, fresh])
