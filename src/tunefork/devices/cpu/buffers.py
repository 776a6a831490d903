"""Where calls must wait for each other, and which buffers can share memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tunefork.devices.cpu.lowering import Buffer, Call
from tunefork.platform import memory
from tunefork.platform.memory import Bytes


def barriers(calls: Sequence[Call]) -> list[bool]:
    """A call waits only if it reads what was written since the last barrier."""
    waits, fresh = [], set[Buffer]()
    for call in calls:
        waits.append(any(buffer in fresh for buffer in _buffers(call)))
        fresh = {call.writes} if waits[-1] else fresh | {call.writes}
    return waits


def allocate(calls: Sequence[Call], lasting: Iterable[Buffer]) -> dict[Buffer, Bytes]:
    """Memory is reused only after the barrier that follows its last use. `lasting` buffers have their own.

    So do those that hold a count: a thread that fell behind still reads it, long after the call is finished.
    """
    counts = [call.count for call in calls if isinstance(call.count, Buffer)]
    placed = {buffer: memory.allocate(buffer.size) for buffer in {*lasting, *counts}}
    last_use = {buffer: call for call in calls for buffer in _buffers(call) if buffer not in placed}
    free: defaultdict[int, list[Bytes]] = defaultdict(list)
    finished: list[Buffer] = []
    for call, waits in zip(calls, barriers(calls)):
        while waits and finished:
            free[finished[-1].size].append(placed[finished.pop()])
        if call.writes not in placed:
            size = call.writes.size
            placed[call.writes] = free[size].pop() if free[size] else memory.allocate(size)
        finished += [buffer for buffer in _buffers(call) if last_use.get(buffer) is call]
    return placed


def _buffers(call: Call) -> list[Buffer]:
    return list(dict.fromkeys(argument for argument in (*call.arguments, call.writes) if isinstance(argument, Buffer)))
