"""Puts each engine through the chosen tasks, compares it with the first, and keeps the results in a file."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from tunefork import home
from tunefork.bench import engines
from tunefork.bench.quality import calling, likelihood, repeating, retrieval
from tunefork.bench.quality.bfcl import Case
from tunefork.bench.quality.haystacks import MOST_NEEDLES
from tunefork.bench.quality.subject import Subject, UnknownError
from tunefork.chat.conversation import Json
from tunefork.errors import RequestError, check_integer
from tunefork.progress import say
from tunefork.version import __version__

VERSION = 1
TASKS = ("retrieval", "perplexity", "calling", "repeating")

_REQUEST_SECONDS = 3600  # a long prompt on a slow machine


@dataclass(frozen=True)
class Settings:
    tasks: Sequence[str]
    tokens: int
    haystacks: int
    questions: int
    seed: int
    chunks: int
    chunk_tokens: int
    words: int
    parallel: int

    def __post_init__(self) -> None:
        if unknown := [task for task in self.tasks or [""] if task not in TASKS]:
            raise RequestError(f"there is no task {unknown[0]!r:.40}; the tasks are {', '.join(TASKS)}")
        check_integer("--tokens", self.tokens, 128, 2**22)
        check_integer("--haystacks", self.haystacks, 1, 1000)
        check_integer("--questions", self.questions, self.haystacks, self.haystacks * MOST_NEEDLES)
        check_integer("--chunks", self.chunks, 1, 1000)
        check_integer("--chunk-tokens", self.chunk_tokens, 4, 2**20)
        check_integer("--words", self.words, 1, 20_000)
        check_integer("--parallel", self.parallel, 1, 64)


class Run:
    def __init__(self, settings: Settings, text: str, cases: Mapping[str, Sequence[Case]], path: Path) -> None:
        self._settings, self._text, self._cases, self._path = settings, text, cases, path
        self._logs: dict[str, list[likelihood.Logs | None]] = {}  # too many to store
        self.results: dict[str, Json] = {}  # by engine and task
        self._save()

    def measure(self, name: str, server: engines.Server, model: str | None) -> None:
        """The file is written after each task, so an interrupted run keeps what it has."""
        with server.client(_REQUEST_SECONDS) as http:
            subject = Subject(http, model, self._settings.parallel)
            say(f"{name}: {subject.model}")
            result = self.results[name] = {"model": subject.model}
            for task in self._settings.tasks:
                try:
                    result[task] = self._task(task, name, subject)
                except UnknownError as error:
                    result[task] = {"unknown": str(error)}
                self._compare(task, name)
                self._save()

    def _task(self, task: str, name: str, subject: Subject) -> Json:
        settings = self._settings
        if task == "retrieval":
            return retrieval.measure(subject, settings.tokens, settings.haystacks, settings.questions, settings.seed)
        if task == "perplexity":
            summary, self._logs[name] = likelihood.measure(subject, self._text, settings.chunks, settings.chunk_tokens)
            return summary
        if task == "calling":
            return calling.measure(subject, self._cases)
        return repeating.measure(subject, self._text, settings.words)

    def _compare(self, task: str, name: str) -> None:
        first = next(iter(self.results))
        baseline, other = self.results[first][task], self.results[name][task]
        if name == first or "unknown" in baseline or "unknown" in other:
            return
        if task == "retrieval":
            other |= retrieval.compare(baseline, other)
        elif task == "perplexity" and baseline["tokens_sha256"] == other["tokens_sha256"]:
            other |= likelihood.compare(self._logs[first], self._logs[name])

    def _save(self) -> None:
        text = hashlib.sha256(self._text.encode(errors="replace")).hexdigest()
        head = {"kind": "quality", "tunefork": __version__, "settings": asdict(self._settings), "text_sha256": text}
        home.write_json(self._path, VERSION, head | {"engines": self.results})


@contextmanager
def own_server(model: str, options: Sequence[str], log: Path) -> Iterator[engines.Server]:
    """It leaves no prompts on disk, and loads no second model to draft with."""
    port, key = engines.free_port(), secrets.token_hex(16)
    command = ["tunefork", "serve", *options, "--disk-cache", "off", "--draft", "lookup", "--host", "127.0.0.1"]
    say(f"Starting tunefork with {' '.join(options)}. Its log is {log}.")
    url, environment = f"http://127.0.0.1:{port}", {"TUNEFORK_API_KEY": key}
    with engines.started(
        [*command, "--port", str(port), "--", model], url, log, environment=environment, key=key
    ) as it:
        yield it
