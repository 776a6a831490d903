"""One byte budget for weights, scratch and cache, and what the rest of the machine leaves of it."""

from dataclasses import dataclass

from tunefork.errors import ResourceError
from tunefork.platform import memory
from tunefork.progress import format_bytes

_CACHE_SHARE = 0.75  # by default, of what is free beside the weights and scratch
_FLOOR = 64 << 20  # of free memory, below which the cache does not grow


@dataclass(frozen=True)
class Budget:
    total: int
    weights: int
    scratch: int
    reserve: int = 0  # with less than this to spare, the machine is low on memory

    @classmethod
    def of(cls, asked: int | None, weights: int, scratch: int) -> "Budget":
        fixed = weights + scratch
        spare = memory.available() - fixed
        if asked is not None and asked <= fixed:
            scratch_needs = f", its scratch {format_bytes(scratch)}" if scratch else ""
            raise ResourceError(
                f"--memory is {format_bytes(asked)}, but the model's weights take {format_bytes(weights)}"
                f"{scratch_needs}, and the cache needs more"
            )
        # A model that only just fits must still be able to keep its sessions.
        reserve = min(1 << 30, memory.total() // 16, spare // 8, spare - 2 * _FLOOR)
        return cls(asked or fixed + max(_FLOOR, int(_CACHE_SHARE * spare)), weights, scratch, reserve)

    @property
    def cache(self) -> int:
        return self.total - self.weights - self.scratch

    def look(self, cached: int) -> tuple[int, bool]:
        """What the cache may hold now, and whether the machine is low on memory.

        The OS counts mapped weights as free, though dropping them would make every step read the disk.
        """
        free = memory.available()
        return min(self.cache, cached + free - _FLOOR), free - self.weights < self.reserve
