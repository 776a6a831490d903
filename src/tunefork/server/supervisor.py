"""Keeps the engine in a worker process: restarts it when it dies, and lets it go while nobody needs it."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from tunefork.chat.conversation import Json
from tunefork.engine import wire
from tunefork.errors import RequestError, ResourceError, TuneforkError
from tunefork.library import installed
from tunefork.library.installed import Installed
from tunefork.platform import processes
from tunefork.progress import say
from tunefork.server.backend import Command, Inbox, State, only_answer

_UNLOAD_AFTER = 3  # times the idle time, and at least `_LEAST_LOADED` seconds
_LEAST_LOADED, _LONGEST_BACKOFF, _STOPPING_SECONDS = 5.0, 30.0, 30.0
_SWITCH_LOOK_SECONDS = 0.05


class Supervisor:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        """With an empty `model`, none is served until one is chosen."""
        self.name, self.window, self.options, self.restarts = model, 0, options, 0  # of the served model
        self._given, self._served, self._switching = model, model, asyncio.Lock()
        self.state: State = "loading" if model else "unloaded"
        self.stop_asked = False
        self._model, self._numbers = model, itertools.count(wire.LOADED + 1)
        self._inboxes: dict[int, Inbox] = {}
        self._unsent: list[bytes] = []  # while no worker is ready
        self._process: asyncio.subprocess.Process | None = None
        self._needed, self._last_used = asyncio.Event(), time.monotonic()

    async def start(self) -> None:
        """The first load's error is the user's to see, and is not retried."""
        if self._served:
            say(await self._load())
        self._given_name, self._life = self.name, asyncio.create_task(self._supervise())

    @asynccontextmanager
    async def ask(self, command: Command, argument: object, model: Installed | None = None) -> AsyncIterator[Inbox]:
        """Yields where the answers arrive. An error is one of them, and the last. Leaving cancels the work."""
        if command != "status":
            if not model and not self._served:
                raise RequestError("no model is served yet; choose one in the app, or name one from /v1/models")
            await self._turn_to(model.path if model else self._served)
        if self.state == "stopping":
            raise ResourceError("the server is stopping")
        number = next(self._numbers)
        inbox = self._inboxes[number] = Inbox()
        self._send(number, command, argument)
        self._needed.set()
        try:
            yield inbox
        finally:
            if self._inboxes.pop(number, None) is not None:
                self._send(number, "cancel", None)
            if command != "status":
                self._last_used = time.monotonic()

    async def answer(self, command: Command, argument: object = None, model: Installed | None = None) -> Any:
        """For a command that has only one."""
        return await only_answer(self.ask(command, argument, model))

    def others(self) -> list[Installed]:
        return [model for model in installed.listing() if model.name.lower() != self.name.lower()]

    async def status(self, target: float) -> Json:
        engine = None
        if self.state == "ok":
            async with self.ask("status", target) as inbox:
                engine = await inbox.get()
        return {"restarts": self.restarts} | ({"engine": engine} if isinstance(engine, dict) else {})

    async def choose(self, model: str) -> None:
        """Serve this model from now on. If it cannot be loaded, the earlier one stays."""
        model = self._given if model == self._given_name else model
        await self._turn_to(model)
        await self.answer("status", 1.0)
        self._served, (self.name, self.window) = model, self._loaded

    async def serve_none(self) -> None:
        self._served, self.name, self.window = "", "", 0
        await self.unload()

    async def unload(self) -> None:
        """Once the requests in flight are done. The next one loads the model anew."""
        async with self._switching:
            while self._inboxes or self.state == "loading":
                await asyncio.sleep(_SWITCH_LOOK_SECONDS)
            if self.state == "ok":
                await self.stop("unloaded")

    def set_power(self, percent: float) -> None:
        self.options["power"] = percent
        self._send(0, "power", percent)

    def refuse_all(self) -> None:
        self._life.cancel()
        self._fail_all("the server is stopping")
        self._dismiss("stopping")

    async def stop(self, state: State = "stopping") -> None:
        self._dismiss(state)
        if self._process:
            try:
                await asyncio.wait_for(self._process.wait(), _STOPPING_SECONDS)
            except TimeoutError:
                self._process.kill()
                await self._process.wait()

    async def _turn_to(self, model: str) -> None:
        """One model is loaded at a time, so each has the whole budget. Requests get their models in order."""
        async with self._switching:
            while model != self._model and self.state != "stopping":
                if self._inboxes or self.state == "loading":
                    await asyncio.sleep(_SWITCH_LOOK_SECONDS)
                else:
                    self._model = model
                    self._dismiss("unloaded" if self.state == "ok" else self.state)

    def _dismiss(self, state: State) -> None:
        """A worker that is ready saves its sessions first. One that is loading takes its input's end as the sign."""
        if self.state == "ok":
            self._send(0, "stop", None)
        elif self.state == "loading" and self._process and self._process.stdin:
            self._process.stdin.close()
        self.state = state

    async def _supervise(self) -> None:
        backoff = 0.0
        if not self._served:
            await self._revive(backoff)
        while True:
            started = time.monotonic()
            if await self._relay():
                if self.state == "ok":
                    say("Nobody has used the model for a while, so it is unloaded until the next request.")
                await self.stop("unloaded")
                await self._reading
            else:
                self.state, self.restarts = "restarting", self.restarts + 1
                self._fail_all("the engine stopped unexpectedly and is restarting; try again")
                await self.stop("restarting")
                say(f"The engine ended with status {self._process and self._process.returncode}; restarting it.")
                backoff = _longer(backoff) if time.monotonic() - started < _LEAST_LOADED else 0.0
                await asyncio.sleep(backoff)
            backoff = await self._revive(backoff)

    async def _revive(self, backoff: float) -> float:
        """Load a model as soon as one is needed. Returns the backoff that this has come to."""
        while True:
            while self.state == "unloaded" and not self._inboxes:
                self._needed.clear()
                await self._needed.wait()
            if await self._reload():
                return backoff
            if self._served:
                await asyncio.sleep(backoff := _longer(backoff))

    async def _reload(self) -> bool:
        try:
            await self._load()
        except (TuneforkError, OSError, MemoryError) as error:
            self.state, self._model = "restarting" if self._served else "unloaded", self._served
            say(f"The engine cannot start: {error}")
            self._fail_all(f"the engine cannot start: {error}")
            return False
        return True

    async def _load(self) -> str:
        self.state = "loading"
        self._process = await processes.start_piped("tunefork.engine.worker:main")
        assert self._process.stdin
        given = self._given in ("", self._model)
        options = self.options if given else self.options | {"context": None, "chat_template": None}
        self._process.stdin.write(wire.encode((self._model, options)))
        answer = await self._receive()
        if answer is None or isinstance(answer[1], Exception):
            self.state, status = "restarting", await self._process.wait()
            raise answer[1] if answer else ResourceError(f"the engine ended with status {status} while it was loading")
        self.state, self._last_used, (name, summary, window) = "ok", time.monotonic(), answer[1]
        self._loaded = name, window
        if self._model == self._served:
            self.name, self.window = name, window
        self._process.stdin.writelines([*self._unsent, wire.encode((0, "power", self.options["power"]))])
        self._unsent.clear()
        return str(summary)

    async def _relay(self) -> bool:
        """Pass answers on until the worker dies, or is not needed. Returns whether it is the latter."""
        self._reading = asyncio.create_task(self._pass_answers())
        patience = max(_UNLOAD_AFTER * self.options["idle"], _LEAST_LOADED)
        while self._inboxes or time.monotonic() - self._last_used < patience:
            if (await asyncio.wait([self._reading], timeout=patience / 10))[0]:
                return self.state == "unloaded"
        return True

    async def _pass_answers(self) -> None:
        while answer := await self._receive():
            if (inbox := self._inboxes.get(answer[0])) is not None:
                inbox.put_nowait(answer[1])

    async def _receive(self) -> Any:
        assert self._process and self._process.stdout
        return await wire.receive(self._process.stdout)

    def _send(self, number: int, command: str, argument: object) -> None:
        message = wire.encode((number, command, argument))
        if self.state == "ok" and self._process and self._process.stdin:
            self._process.stdin.write(message)
        elif command != "power":  # a new worker is told that anyway
            self._unsent.append(message)

    def _fail_all(self, reason: str) -> None:
        self._unsent.clear()
        while self._inboxes:
            self._inboxes.popitem()[1].put_nowait(ResourceError(reason))


def _longer(backoff: float) -> float:
    return min(max(2 * backoff, 0.25), _LONGEST_BACKOFF)
