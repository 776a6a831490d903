"""Function calling, judged by BFCL's rules for matching a call to its possible answers."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tunefork.bench.quality.bfcl import Allowed, Case
from tunefork.bench.quality.subject import RefusedError, Subject, UnknownError, reading
from tunefork.chat.conversation import Json
from tunefork.progress import progress

Call = tuple[str, Any]  # a name and its arguments

_REPLY_TOKENS = 1024
_TYPES = {"integer": int, "float": float, "number": float, "boolean": bool}
_TYPES |= {"array": list, "tuple": list, "dict": dict, "object": dict}
_IGNORED = re.compile(r"[ ,./\-_*^]")


def measure(subject: Subject, files: Mapping[str, Sequence[Case]]) -> Json:
    """A case that the engine refuses is failed, unless it refuses all."""
    answers: dict[str, list[Json]] = {name: [] for name in files}
    with progress("Function calling", sum(map(len, files.values()))) as advance:
        for name, cases in files.items():
            for answer in subject.each(partial(_ask, subject), cases):
                answers[name].append(answer)
                advance(1)
    if all(answer["calls"] is None for own in answers.values() for answer in own):
        raise UnknownError(answer["fault"])
    scores = {name: sum(not answer["fault"] for answer in own) / len(own) for name, own in answers.items()}
    return {"scores": scores, "answers": answers}


def _ask(subject: Subject, case: Case) -> Json:
    try:
        message = subject.chat(case.messages, max_tokens=_REPLY_TOKENS, **{"tools": case.tools} if case.tools else {})
    except RefusedError as error:
        return {"id": case.id, "calls": None, "fault": str(error)}
    with reading("calls in OpenAI's form"):
        written = [(str(x["function"]["name"]), x["function"]["arguments"]) for x in message.get("tool_calls") or ()]
    return {"id": case.id, "calls": written, "fault": fault(case, [(name, _parsed(text)) for name, text in written])}


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def fault(case: Case, calls: Sequence[Call]) -> str | None:
    """Why these calls are wrong. They may come in any order, and each expected one takes the first that matches it."""
    if case.expected is None:
        return None if calls else "no call"
    if len(calls) != len(case.expected):
        return f"{len(calls)} calls, not {len(case.expected)}"
    unmatched = list(calls)
    for name, allowed in case.expected:
        parameters = case.functions[name]["parameters"]
        faults = {
            n: _arguments_fault(call[1], allowed, parameters) for n, call in enumerate(unmatched) if call[0] == name
        }
        if all(faults.values()):
            return next(iter(faults.values()), f"no call of {name}")
        del unmatched[min(n for n, found in faults.items() if not found)]
    return None


def _arguments_fault(arguments: Any, allowed: Allowed, parameters: Json) -> str | None:
    if not isinstance(arguments, dict):
        return "the arguments are not a JSON object"
    described = parameters.get("properties", {})
    for name in [*parameters.get("required", ()), *(name for name, values in allowed.items() if "" not in values)]:
        if name not in arguments:
            return f"{name} is missing"
    for name, value in arguments.items():
        if name not in described or name not in allowed:
            return f"{name} is not expected"
        if not _matches(value, allowed[name], described[name]):
            return f"{name} is wrong"
    return None


def _matches(value: Any, allowed: list[Any], described: Json) -> bool:
    """Answers of another type than the described one are the names of variables, and must be met exactly."""
    kind = _type(described)
    if kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if (written := _written_type(allowed)) not in (None, kind):
        return type(value) in (kind, written) and value in allowed
    if type(value) is not kind:
        return False
    if kind is dict:
        return any(_dict_matches(value, option) for option in allowed)
    if isinstance(value, list):
        return _list_matches(value, allowed, _type(described.get("items", {})))
    return _loose(value) in map(_loose, allowed)


def _list_matches(items: list[Any], allowed: list[Any], kind: type) -> bool:
    lists = [option or [] for option in allowed if isinstance(option, list) or option == ""]
    if "" not in allowed and not any({*map(type, items)} <= {kind, _written_type(option)} for option in lists):
        return False
    if kind is dict:
        return any(len(items) == len(option) and all(map(_dict_matches, items, option)) for option in lists)
    return any(list(map(_loose, items)) == list(map(_loose, option)) for option in lists)


def _dict_matches(value: Any, allowed: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(allowed, dict) or value.keys() - allowed.keys():
        return False
    listed = {key: options if isinstance(options, list) else [options] for key, options in allowed.items()}
    return all(_loose(value.get(key, "")) in map(_loose, options) for key, options in listed.items())


def _type(described: Json) -> type:
    return _TYPES.get(described.get("type", "any").lower(), str)


def _written_type(options: list[Any]) -> type | None:
    return next((type(option) for option in options if option != ""), None)


def _loose(value: Any) -> Any:
    """Strings are compared without case, spaces and some punctuation."""
    return _IGNORED.sub("", value).lower().replace("'", '"') if isinstance(value, str) else value
