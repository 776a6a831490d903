"""Reads single-turn cases in the format of the Berkeley Function Calling Leaderboard.

A file has a JSON object a line. Its answers are in the file of the same name in `possible_answer`, beside it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefork.bench.documents import read_json_lines
from tunefork.bench.quality.texts import MOST_BYTES
from tunefork.chat.conversation import Json
from tunefork.errors import RequestError

Allowed = dict[str, list[Any]]  # each argument's right values. An empty string among them lets it be left out

_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_OTHER_RULES = re.compile(r"java|multi_turn|memory|web_search|exec_|rest_|sql_")


@dataclass(frozen=True)
class Case:
    id: str
    messages: list[Json]
    functions: dict[str, Json]  # by the names that OpenAI's API allows
    expected: list[tuple[str, Allowed]] | None  # None if any call will do

    @property
    def tools(self) -> list[Json]:
        return [
            {"type": "function", "function": function | {"name": name, "parameters": _schema(function["parameters"])}}
            for name, function in self.functions.items()
        ]


def read_cases(path: Path) -> list[Case]:
    answers_path = path.parent / "possible_answer" / path.name
    entries = list(_entries(path))
    answers = {entry["id"]: entry for _, entry in _entries(answers_path)} if answers_path.exists() else {}
    cases = []
    for number, entry in entries:
        where, name = f"{path}, line {number}", entry["id"].lower()
        if _OTHER_RULES.match(name.removeprefix("simple_")):
            raise RequestError(f"{where}: {entry['id']!r:.60} is not a single-turn case with Python's types")
        if "relevance" not in name and entry["id"] not in answers:
            raise RequestError(f"{where}: {answers_path} has no answer for {entry['id']!r:.60}")
        try:
            cases.append(_case(entry, answers.get(entry["id"])))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise RequestError(f"{where}: this case or its answer is not in BFCL's format: {fault}") from None
    if not cases:
        raise RequestError(f"{path} has no cases")
    return cases


def _case(entry: Json, answer: Json | None) -> Case:
    (turn,) = entry["question"]
    messages = [{"role": message["role"], "content": message["content"]} for message in turn]
    functions = {_plain(function["name"]): function for function in entry["function"]}
    for function in functions.values():
        _schema(function["parameters"])
    if answer is None:
        return Case(entry["id"], messages, functions, [] if "irrelevance" in entry["id"].lower() else None)
    expected = [(_plain(name), allowed) for call in answer["ground_truth"] for name, allowed in call.items()]
    for name, allowed in expected:
        if name not in functions:
            raise ValueError(f"the answer calls {name!r:.60}, which the case does not offer")
        if not all(isinstance(values, list) for values in allowed.values()):
            raise ValueError("each argument needs a list of right values")
    return Case(entry["id"], messages, functions, expected)


def _entries(path: Path) -> Iterator[tuple[int, Json]]:
    for number, entry in read_json_lines(path, MOST_BYTES):
        if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
            raise RequestError(f"{path}, line {number}: each line must be an object with an `id`")
        yield number, entry


def _plain(name: str) -> str:
    return name.replace(".", "_")


def _schema(described: Json) -> Json:
    """BFCL names some types as Python does."""
    kind = described.get("type", "any").lower()
    schema = described | {"type": _SCHEMA_TYPES.get(kind, kind)}
    if "properties" in described:
        schema["properties"] = {name: _schema(inner) for name, inner in described["properties"].items()}
    if "items" in described:
        schema["items"] = _schema(described["items"])
    if not all(isinstance(name, str) for name in described.get("required", ())):
        raise ValueError("`required` must be a list of names")
    return schema
