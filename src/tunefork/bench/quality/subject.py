"""The engine under test, as the few requests that the measures need. All are greedy."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx2

from tunefork.chat.conversation import Json
from tunefork.errors import ResourceError

T = TypeVar("T")
R = TypeVar("R")

_TRIES, _LONGEST_PAUSE = 5, 30.0


class UnknownError(ResourceError):
    """The engine does not give what a measure needs, so the measure is unknown."""


class RefusedError(UnknownError):
    """It answered, with an error."""


class Subject:
    def __init__(self, http: httpx2.Client, model: str | None, parallel: int) -> None:
        """`http` has the engine's origin as its base. Without a model's name, the first that it lists is asked."""
        self._http, self._parallel = http, parallel
        with reading("list of models"):
            self.model: str = model or self._call("GET", "/v1/models")["data"][0]["id"]

    def complete(self, prompt: str | Sequence[int], **options: object) -> Json:
        return self._generate("/v1/completions", prompt=prompt, **options)

    def chat(self, messages: Sequence[Json], **options: object) -> Json:
        """The reply's message, without thinking where the template allows that."""
        plainly = {"enable_thinking": False}
        reply = self._generate("/v1/chat/completions", messages=messages, chat_template_kwargs=plainly, **options)
        with reading("message"):
            return dict(reply["choices"][0]["message"])

    def tokenize(self, text: str) -> list[int]:
        """Without special tokens. llama-server names the text `content`, and vLLM `prompt`."""
        return self._tokens(text, special=False)

    def opening_tokens(self) -> list[int]:
        """What the model wants before any text: its BOS token, or nothing."""
        plain, whole = self._tokens("a", special=False), self._tokens("a", special=True)
        return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []

    def count(self, text: str) -> int:
        """An engine without `/tokenize` has to read the text to count it."""
        with suppress(UnknownError):
            return len(self.tokenize(text))
        with reading("count of tokens"):
            return int(self.complete(text, max_tokens=1)["usage"]["prompt_tokens"])

    def each(self, ask: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In order. The first goes alone, and leaves in the cache what the others share."""
        yield from map(ask, items[:1])
        pool = ThreadPoolExecutor(self._parallel)
        try:
            yield from pool.map(ask, items[1:])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _tokens(self, text: str, special: bool) -> list[int]:
        body = {"model": self.model, "content": text, "prompt": text, "parse_special": False}
        answer = self._call("POST", "/tokenize", body | {"add_special": special, "add_special_tokens": special})
        with reading("tokens"):
            return [int(token) for token in answer["tokens"]]

    def _generate(self, path: str, **body: object) -> Json:
        return self._call("POST", path, {"model": self.model, "temperature": 0, "seed": 0} | body)

    def _call(self, method: str, path: str, body: object = None) -> Json:
        for tries_left in reversed(range(_TRIES)):
            try:
                response = self._http.request(method, path, json=body)
            except httpx2.HTTPError as error:
                raise UnknownError(
                    f"{self._http.base_url} did not answer: {str(error) or type(error).__name__}"
                ) from None
            if response.status_code not in (429, 503) or not tries_left:
                break
            pause = response.headers.get("Retry-After", "")
            time.sleep(min(float(pause), _LONGEST_PAUSE) if pause.isdecimal() else 1.0)
        if response.status_code != 200:
            raise RefusedError(f"{path} answered {response.status_code}: {_complaint(response)}")
        with reading("JSON"):
            return dict(response.json())


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Around code that takes an answer apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise UnknownError(f"the engine's answer has no {what}") from None


def _complaint(response: httpx2.Response) -> str:
    text: Any = response.text
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = response.json()["error"]["message"]
    return "".join(character if character.isprintable() else " " for character in str(text)[:300])
