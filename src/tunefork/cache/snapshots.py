"""Which slots hold a sequence's recurrent state, and after how many of its tokens."""

import itertools

EMPTY_SLOT = 0  # the state before any token: all zeros, and never written
MOST_KEPT = 4


class Snapshots:
    """The newest state is updated in place. One that is kept stays, and the next step writes to another slot."""

    def __init__(self) -> None:
        self._slots = {0: EMPTY_SLOT}  # by position, ascending
        self._kept = [0]

    def rewind(self, position: int) -> int:
        """Forget the states beyond `position`. Returns the position of the latest one that is left."""
        self._slots = {at: slot for at, slot in self._slots.items() if at <= position}
        self._kept = [at for at in self._kept if at <= position]
        return max(self._slots)

    def keep_latest(self) -> None:
        if (position := max(self._slots)) not in self._kept:
            self._kept.append(position)
        if len(self._kept) > 1 + MOST_KEPT:
            del self._slots[self._kept.pop(1)]

    def begin_step(self) -> tuple[int, int]:
        """The slots to read and to write. Until `end_step`, a state that is being overwritten counts as lost."""
        position = max(self._slots)
        if position in self._kept:
            return self._slots[position], next(slot for slot in itertools.count() if slot not in self._slots.values())
        slot = self._slots.pop(position)
        return slot, slot

    def end_step(self, position: int, slot: int) -> None:
        self._slots[position] = slot
