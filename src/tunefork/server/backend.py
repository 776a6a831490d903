"""What the routes need of whatever runs a model: a worker here, the replicas of a cluster, or a provider."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, Protocol

from tunefork.chat.conversation import Json
from tunefork.library.installed import Installed

State = Literal["ok", "unloaded", "loading", "restarting", "stopping"]
Command = Literal["complete", "count", "tokenize", "status", "profiles"]
Inbox = asyncio.Queue[Any]
Asking = AbstractAsyncContextManager[Inbox]  # an error is one of the answers, and the last; leaving cancels the work


class Backend(Protocol):
    name: str
    window: int
    options: dict[str, Any]
    state: State
    stop_asked: bool

    async def start(self) -> None: ...

    def others(self) -> list[Installed]:
        """The models that a request may name, besides the served one."""

    def ask(self, command: Command, argument: object, model: Installed | None = None) -> Asking: ...

    async def status(self, target: float) -> Json:
        """It has `restarts`, and `engine` or `replicas`. Asking does not load a model, or keep one loaded."""

    def set_power(self, percent: float) -> None: ...

    def refuse_all(self) -> None: ...

    async def stop(self) -> None: ...


async def only_answer(asking: Asking) -> Any:
    async with asking as inbox:
        if isinstance(answer := await inbox.get(), Exception):
            raise answer
    return answer


@asynccontextmanager
async def filled_by(work: Coroutine[Any, Any, None], inbox: Inbox) -> AsyncIterator[Inbox]:
    """An `Asking` whose answers a task of this process puts in."""

    def pass_error(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            inbox.put_nowait(error)

    task = asyncio.create_task(work)
    task.add_done_callback(pass_error)
    try:
        yield inbox
    finally:
        task.cancel()
