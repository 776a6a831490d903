"""The process that a server supervises. It reads `wire` messages on stdin, and answers on what was its stdout."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from tunefork.engine import wire
from tunefork.errors import ResourceError, TuneforkError
from tunefork.platform import console, signals


class Worker:
    def __init__(self) -> None:
        self._input, self._output = console.take_pipes()
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._helpers = ThreadPoolExecutor(4)  # a long prompt is tokenized off the engine's thread and the reader's
        self._cancellers: dict[int, Callable[[], None]] = {}  # of unfinished requests
        self._loaded = False

    def run(self) -> None:
        model, options = wire.read(self._input)
        threading.Thread(target=self._listen, daemon=True).start()
        from tunefork.engine.api import start

        try:
            self._runner, self._loaded = start(model, options), True
        except (TuneforkError, OSError, MemoryError) as error:
            self._send(wire.LOADED, error)
            return
        try:
            self._send(wire.LOADED, (self._runner.model.name, self._runner.model.summary, self._runner.model.window))
            self._runner.wait()
        finally:
            self._runner.close(ResourceError("the engine is stopping"))

    def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                number, command, argument = wire.read(self._input)
                if command == "stop":
                    self._helpers.submit(self._runner.close, ResourceError("the server is stopping"))
                elif command == "cancel":
                    with self._starting:
                        self._cancellers.pop(number, lambda: None)()
                elif command == "power":
                    self._runner.power = argument
                else:
                    self._cancellers[number] = lambda: None
                    self._helpers.submit(self._answer, number, command, argument)
        if not self._loaded:
            signals.terminate_self()  # unwind, so that no partial file stays behind
        os._exit(1)

    def _answer(self, number: int, command: str, argument: Any) -> None:
        from tunefork.engine.preparing import opening, tokenized
        from tunefork.engine.status import describe

        model = self._runner.model
        try:
            match command:
                case "complete":
                    self._generate(number, argument)
                case "count":
                    self._reply(number, len(opening(model, argument).ids))
                case "tokenize":
                    self._reply(number, tokenized(model, **argument))
                case "status":
                    self._reply(number, self._runner.ask(partial(describe, self._runner, argument)))
                case "profiles":
                    self._reply(number, list(map(asdict, model.runtime.profiles)))
        except Exception as error:  # it belongs to this request
            self._reply(number, error)

    def _generate(self, number: int, arguments: dict[str, Any]) -> None:
        from tunefork.engine.preparing import generation

        task = generation(self._runner.model, **arguments)
        task.listener = lambda events: self._reply(number, events, last=task.over)
        with self._starting:
            if number in self._cancellers:  # or it was cancelled while its prompt was prepared
                self._cancellers[number] = partial(self._runner.withdraw, task)
                self._runner.submit(task)

    def _reply(self, number: int, content: object, last: bool = True) -> None:
        if last:
            self._cancellers.pop(number, None)
        if isinstance(content, Exception) and not isinstance(content, TuneforkError | MemoryError):
            content = TuneforkError(repr(content))  # the server should not have to import its type
        self._send(number, content)

    def _send(self, number: int, content: object) -> None:
        with self._sending, suppress(OSError):  # the reader sees to a server that is gone
            self._output.write(wire.encode((number, content)))
            self._output.flush()


def main() -> None:
    signals.unwind_when_terminated()
    signals.ignore_keyboard()  # the server stops this in order
    with suppress(SystemExit):
        Worker().run()
    sys.stderr.flush()
    os._exit(0)  # the reader is blocked on a buffered file, which an orderly exit would wait for
