"""One byte budget for weights, scratch and cache, and what the rest of the machine leaves of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunefork.devices.shares import CACHE_SHARE
from tunefork.errors import ResourceError
from tunefork.platform import memory
from tunefork.progress import format_bytes

_FLOOR = 64 << 20  # of free memory, below which the cache does not grow


@dataclass(frozen=True)
class Part:
    """What one of several devices holds."""

    weights: int
    scratch: int
    share: float  # of the cache
    room: int | None = None  # for that, on a GPU
    in_host: bool = True  # whether its memory is the machine's own
    copied: int = 0  # of a CPU's weights, those that were read in and not mapped


@dataclass(frozen=True)
class Budget:
    total: int
    weights: int
    scratch: int
    reserve: int = 0  # with less than this to spare, the machine is low on memory
    uploaded: int = 0  # of the weights, those that are not mapped, as on GPUs
    host_share: float = 1.0  # of the cache, what lies in the machine's own memory
    processes: int = 0  # Python, LLVM, the tokenizer and a server, which count only while experts stream
    beyond: int = 0  # the room that streamed experts have beyond the cache's, which a GPU may cut short
    counted_share: float = 1.0  # of the cache, what comes out of their room

    @classmethod
    def of(cls, asked: int | None, weights: int, scratch: int, taken: float = CACHE_SHARE) -> "Budget":
        """Unless a size is asked for, the cache gets the share `taken` of what is free beside the rest."""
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
        return cls(asked or fixed + max(_FLOOR, int(taken * spare)), weights, scratch, reserve)

    @classmethod
    def across(cls, asked: int | None, parts: Sequence[Part], taken: float = CACHE_SHARE) -> "Budget":
        """Each block has a part on every device, so the cache is full when any of them is."""
        weights, scratch = sum(part.weights for part in parts), sum(part.scratch for part in parts)
        mapped = sum(part.weights - part.copied for part in parts if part.room is None)
        host = cls.of(None, mapped, sum(part.scratch for part in parts if part.in_host), taken)
        host_share = sum(part.share for part in parts if part.in_host)
        limits = [part.room / part.share for part in parts if part.room is not None and part.share]
        room, share = (host.cache, host_share) if asked is None else (cls.of(asked, weights, scratch).cache, 1.0)
        cache = max(0, int(min([*limits, room / share] if share else limits, default=room)))
        total = weights + scratch + cache
        return cls(total, weights, scratch, host.reserve, weights - mapped, host_share, 0, room - cache, share)

    @property
    def cache(self) -> int:
        return self.total - self.weights - self.scratch - self.processes

    def counted(self, cached: int) -> int:
        return int(cached * self.counted_share)

    def look_for_experts(self, held: int, cached: int) -> int:
        """What streamed experts and the cache may hold together now. It stops short of making the machine low."""
        spare = memory.available() - (self.weights - self.uploaded) - max(self.reserve, _FLOOR) - _FLOOR // 4
        return min(self.cache + self.beyond, held + self.counted(cached) + spare)

    def look(self, cached: int, yielding: int = 0) -> tuple[int, bool]:
        """What the cache may hold now, and whether the machine is low on memory.

        The OS counts mapped weights as free, though dropping them would make every step read the disk.
        Streamed experts hold `yielding` bytes, which are as good as free.
        """
        free = memory.available() + yielding
        room = min(self.cache, cached + int((free - _FLOOR) / self.host_share)) if self.host_share else self.cache
        return room, free - (self.weights - self.uploaded) < self.reserve
