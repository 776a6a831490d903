"""Where calls must wait for each other, and which buffers can share memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tunefork.devices.cpu.lowering import Buffer, Call, Streaming
from tunefork.platform import memory
from tunefork.platform.memory import Bytes


def barriers(calls: Sequence[Call]) -> list[bool]:
    """A call waits only if it reads what was written since the last barrier, or if the one before it may halt."""
    waits, fresh, may_halt = [], set[Buffer](), False
    for call in calls:
        waits.append(may_halt or any(buffer in fresh for buffer in _buffers(call)))
        may_halt = any(isinstance(argument, Streaming) for argument in call.arguments)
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


def prompt_bytes(calls: Sequence[Call]) -> int:
    """What a prompt's steps touch. Memory that is only allocated costs nothing."""
    calls = [call for call in calls if not call.narrowed]
    placed = allocate(calls, {buffer for call in calls for buffer in _buffers(call)} - {call.writes for call in calls})
    return sum({id(data): len(data) for data in placed.values()}.values())


def _buffers(call: Call) -> list[Buffer]:
    return list(dict.fromkeys(argument for argument in (*call.arguments, call.writes) if isinstance(argument, Buffer)))
