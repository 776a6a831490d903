"""The memory behind KV pages, or behind slots of recurrent state. It is committed as sequences grow."""

import numpy as np

from tunefork.platform import memory
from tunefork.platform.memory import Bytes

_SLAB_BYTES = 32 << 20  # pages come in slabs, so that neighbours are adjacent and huge pages are filled


class PageMemory:
    def __init__(self, page_bytes: int, purpose: str) -> None:
        self.page_bytes, self._purpose = page_bytes, purpose
        self.slabs: list[Bytes] = []
        self.addresses = np.empty(0, np.uint64)  # by page id

    def reserve(self, pages: int) -> None:
        """Make page ids below `pages` valid."""
        if (missing := pages - len(self.addresses)) <= 0:
            return
        memory.require(missing * self.page_bytes, self._purpose)
        count = max(missing, _SLAB_BYTES // max(self.page_bytes, 2**16))
        self.slabs.append(slab := memory.allocate(count * self.page_bytes, huge=True))
        fresh = memory.address(slab) + self.page_bytes * np.arange(count, dtype=np.uint64)
        self.addresses = np.concatenate([self.addresses, fresh])
