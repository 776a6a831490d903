"""Edits JSON with comments, or JSON5, in place: all text but the changed member stays as it is."""

import json
import re
from dataclasses import dataclass
from typing import Any

import json5

_TOKEN = re.compile(
    r"""\s+|//[^\n]*|/\*.*?\*/|("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[][{}:,]|[^][{}:,\s/]+)""", re.DOTALL
)


@dataclass(frozen=True)
class _Member:
    key: str
    start: int
    value_start: int
    end: int
    comma: int | None  # the place of the one after it


class JsonDocument:
    def __init__(self, text: str) -> None:
        self.text = text if self._tokens(text, 0) else f"{text}{{\n}}\n"

    def data(self) -> Any:
        return json5.loads(self.text)

    def put(self, path: tuple[str, ...], value: Any) -> None:
        """The objects above it must be there."""
        members, close = self._object(path[:-1])
        unit = found[1] if (found := re.search(r"^([ \t]+)[\"'\w]", self.text, re.MULTILINE)) else "  "
        margin = "\n" + unit * len(path)
        written = json.dumps(value, indent=unit, ensure_ascii=False).replace("\n", margin)
        if existing := [member for member in members if member.key == path[-1]]:
            self._replace(existing[-1].value_start, existing[-1].end, written)
            return
        end = len(self.text[:close].rstrip())  # after any comment on the last member
        closing = "" if "\n" in self.text[end:close] else "\n" + unit * (len(path) - 1)
        self._replace(end, end, f"{margin}{json.dumps(path[-1])}: {written}{closing}")
        if members and members[-1].comma is None:
            self._replace(members[-1].end, members[-1].end, ",")

    def remove(self, path: tuple[str, ...]) -> None:
        members, _ = self._object(path[:-1])
        index = max(index for index, member in enumerate(members) if member.key == path[-1])
        member = members[index]
        if member.comma is not None:
            self._replace(member.comma, member.comma + 1, "")
        before = self.text[: member.start].rstrip(" \t")
        alone = before.endswith("\n") and re.match(r"[ \t]*\n", self.text[member.end :])
        self._replace(len(before) - 1 if alone else member.start, member.end, "")
        if member.comma is None and index and (comma := members[index - 1].comma) is not None:
            self._replace(comma, comma + 1, "")

    def _replace(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]

    def _object(self, path: tuple[str, ...]) -> tuple[list[_Member], int]:
        """Its members, and the place of its closing brace."""
        start = (
            next(member.value_start for member in self._object(path[:-1])[0][::-1] if member.key == path[-1])
            if path
            else 0
        )
        members, own, depth = [], list[re.Match[str]](), 0
        for token in self._tokens(self.text, start)[1:]:
            if not depth and token[1] in (",", "}"):
                if own:
                    key, comma = (
                        next(iter(json5.loads(f"{{{own[0][1]}: 0}}"))),
                        token.start() if token[1] == "," else None,
                    )
                    members.append(_Member(key, own[0].start(), own[2].start(), own[-1].end(), comma))
                if token[1] == "}":
                    return members, token.start()
                own = []
            else:
                depth += (token[1] in ("{", "[")) - (token[1] in ("}", "]"))
                own.append(token)
        raise ValueError("an object does not end")

    @staticmethod
    def _tokens(text: str, start: int) -> list[re.Match[str]]:
        return [token for token in _TOKEN.finditer(text, start) if token[1]]
