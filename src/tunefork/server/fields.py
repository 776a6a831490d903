"""Reads a request's JSON, naming the field that is wrong. Null counts as absent, and unknown fields are ignored."""

import json
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from tunefork.chat.conversation import Json
from tunefork.errors import RequestError

T = TypeVar("T")

MOST_NESTING = 100

_NAMES = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}


class Fields:
    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise RequestError(f"{path or 'the body'} must be a JSON object")
        self.values: Json = values
        self.path = path

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            content = json.loads(body)  # it takes a BOM, and lone surrogates
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None
        if is_too_deep(content):
            raise RequestError(f"the body is nested more than {MOST_NESTING} levels deep")
        return cls(content)

    def raw(self, *names: str) -> Any:
        """The first that is there, unchecked."""
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def get(self, name: str, default: T) -> T:
        """Of the default's type."""
        return default if self.raw(name) is None else self.need(name, type(default))

    def need(self, name: str, kind: type[T]) -> T:
        if type(value := self.raw(name)) is not kind:
            raise self.error(name, "is required" if value is None else f"must be {_NAMES[kind]}")
        return value

    def choice(self, name: str, options: tuple[str, ...], default: str | None = None) -> str:
        value = self.need(name, str) if default is None else self.get(name, default)
        if value.lower() not in options and value != default:
            raise self.error(name, f"is {value!r:.40}, not one of {', '.join(options)}")
        return value.lower()

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, dict[str, Any]()), self._path(name))

    def each(self, name: str) -> Iterator["Fields"]:
        return (Fields(item, f"{self._path(name)}[{index}]") for index, item in enumerate(self.get(name, list[Any]())))

    def refuse(self, **harmless: tuple[object, ...]) -> None:
        """Options that would change the reply and are not supported, with the values at which they do not."""
        for name, values in harmless.items():
            if self.raw(name) is not None and self.raw(name) not in values:
                raise self.error(name, "is not supported")

    def error(self, name: str, fault: str) -> RequestError:
        return RequestError(f"{self._path(name)} {fault}")

    def _path(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        groups = (item.values() if type(item) is dict else item if type(item) is list else () for item in level)
        if not (level := [inner for group in groups for inner in group if type(inner) in (dict, list)]):
            return False
    return True
