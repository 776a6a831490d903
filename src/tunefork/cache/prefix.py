"""The one sequence whose KV is kept. A new prompt reuses what it has in common with it."""

from collections.abc import Sequence

from tunefork.cache.snapshots import Snapshots
from tunefork.quant.kv import PAGE


class PrefixCache:
    def __init__(self, snapshots: Snapshots | None = None) -> None:
        """With recurrent state, a prefix can be resumed only where there is a snapshot."""
        self._tokens: list[int] = []
        self._snapshots = snapshots

    def __len__(self) -> int:
        return len(self._tokens)

    def keep_common(self, tokens: Sequence[int]) -> int:
        """Forget what differs from `tokens`, and their last one, whose logits are needed. Returns what is left."""
        common = 0
        for cached, token in zip(self._tokens, tokens[:-1]):
            if cached != token:
                break
            common += 1
        common = self._snapshots.rewind(common) if self._snapshots else common
        del self._tokens[common:]
        return common

    def pages_for(self, more: int) -> range:
        """The page ids that hold the cached tokens and `more`."""
        return range(-(-(len(self._tokens) + more) // PAGE))

    def extend(self, tokens: Sequence[int]) -> None:
        """Call this once their state is written."""
        self._tokens += tokens
