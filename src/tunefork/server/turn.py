"""One request's way through the worker, from its admission to its last event."""

import asyncio
from collections.abc import AsyncGenerator

from tunefork.engine.reply import Reply, gather
from tunefork.server.completions import Json, describe
from tunefork.server.metrics import Metrics
from tunefork.server.supervisor import Supervisor

_HEARTBEAT_SECONDS = 5.0


async def pieces(supervisor: Supervisor, metrics: Metrics, arguments: Json, reply: Reply) -> AsyncGenerator[str]:
    """The text as it comes, gathered into `reply`. The first piece says that the request is admitted.

    After that, a silence yields an empty piece. Closing the generator stops the work within a step.
    """
    outcome, heartbeat = "cancelled", None
    try:
        async with supervisor.ask("complete", arguments) as inbox:
            while reply.finish_reason is None:
                try:
                    async with asyncio.timeout_at(heartbeat):
                        events = await inbox.get()
                except TimeoutError:
                    events = None
                if isinstance(events, Exception):
                    raise events
                text = "".join(gather(reply, event) for event in events or ())
                if reply.finish_reason:
                    metrics.finished(reply)
                if text or events is None or heartbeat is None:
                    heartbeat = asyncio.get_running_loop().time() + _HEARTBEAT_SECONDS
                    yield text
    except Exception as error:
        outcome = str(describe(error)[0])
        raise
    finally:
        if reply.finish_reason is None:
            metrics.requests.labels(outcome).inc()
