"""What the cache tells each request about itself."""

from dataclasses import dataclass
from typing import Literal

Reason = Literal["new text", "changed history", "evicted", "no snapshot"]


@dataclass(frozen=True)
class CacheReport:
    left_at: int  # where the prompt left the cached path
    reason: Reason  # why no more of it was reused
    reused: int  # tokens; fewer than `left_at` only for want of a snapshot
    from_disk: int  # of those
