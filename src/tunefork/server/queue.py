"""Replies take turns on one thread, away from the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from tunefork.engine.api import Reply
from tunefork.errors import ResourceError

MOST_WAITING = 256


class Turn:
    """One reply's place in the queue."""

    def __init__(self, reply: Reply, streaming: bool) -> None:
        self.reply, self.queue_ms = reply, 0.0
        self._streaming, self._queued_at = streaming, time.perf_counter()
        self._loop, self._cancelled = asyncio.get_running_loop(), threading.Event()
        self._outbox: asyncio.Queue[str | Exception | None] = asyncio.Queue()

    def cancel(self) -> None:
        """Work stops within a step, and what was computed stays cached."""
        self._cancelled.set()

    async def pieces(self, heartbeat_seconds: float | None = None) -> AsyncIterator[str]:
        """The text as it comes if streaming, with an empty piece after each silence. It ends when the work does."""
        try:
            while True:
                try:
                    item = await asyncio.wait_for(self._outbox.get(), heartbeat_seconds)
                except TimeoutError:
                    item = ""
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self.cancel()

    def work(self) -> None:
        self.queue_ms = 1e3 * (time.perf_counter() - self._queued_at)
        outcome: Exception | None = None
        try:
            steps = self.reply.steps()
            while not self._cancelled.is_set() and (piece := next(steps, None)) is not None:
                if piece and self._streaming:
                    self._send(piece)
            if self.reply.finish_reason is None:
                outcome = ResourceError("the server is stopping")  # or the client left, and nobody reads this
        except Exception as error:  # it belongs to this request, and must not end the thread
            outcome = error
        self._send(outcome)

    def _send(self, item: str | Exception | None) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, item)


class Queue:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tunefork-engine")
        self._turns: set[Turn] = set()

    def submit(self, reply: Reply, streaming: bool) -> Turn:
        if len(self._turns) >= MOST_WAITING:
            raise ResourceError(f"{MOST_WAITING} requests are waiting already")
        turn = Turn(reply, streaming)
        self._turns.add(turn)
        self._thread.submit(turn.work).add_done_callback(lambda _: self._turns.discard(turn))
        return turn

    def cancel_all(self) -> None:
        for turn in self._turns.copy():
            turn.cancel()
