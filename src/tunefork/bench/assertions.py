"""Checks what a reply would lead to, and not how it is worded. No tool is ever run."""

import json
import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from tunefork.bench.cases import Expect, State
from tunefork.bench.documents import Json
from tunefork.bench.replies import Call, Reply

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_CITATION = re.compile(r"\[([\w.-]+)\]")


def call_faults(reply: Reply, request: Json) -> list[str | None]:
    """For each call, how it breaks its schema. A last call that the limit cut off is not the engine's fault."""
    schemas = dict(_schemas(request.get("tools") or []))
    calls = reply.calls[:-1] if reply.cut_off and reply.calls and _parsed(reply.calls[-1]) is None else reply.calls
    return [_call_fault(call, schemas) for call in calls]


def faults(expect: Expect, reply: Reply) -> list[str]:
    return [*_of_calls(expect, reply), *_of_text(expect, reply.text), *_of_state(expect.state, reply)]


def _schemas(tools: list[Json]) -> Iterator[tuple[str, Json]]:
    for tool in tools:
        yield from _schemas(tool.get("tools") or [])  # a namespace
        inner = tool.get("function") or tool
        yield str(inner.get("name")), inner.get("parameters") or inner.get("input_schema") or {}


def _parsed(call: Call) -> Json | None:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    return None


def _call_fault(call: Call, schemas: dict[str, Json]) -> str | None:
    if call.name not in schemas:
        return f"{call.name!r:.80} is not one of the tools"
    if (arguments := _parsed(call)) is None:
        return f"the arguments of {call.name} are not a JSON object: {call.arguments:.120}"
    try:
        kind: Any = validator_for(schemas[call.name], Draft202012Validator)
        kind.check_schema(schemas[call.name], format_checker=None)
        error = best_match(kind(schemas[call.name], registry=Registry()).iter_errors(arguments))  # it fetches no $ref
    except (SchemaError, Unresolvable, re.error, RecursionError) as cause:
        return f"the schema of {call.name} cannot be checked: {cause!s:.120}"
    return f"{call.name}: {error.message:.200}" if error else None


def _of_calls(expect: Expect, reply: Reply) -> Iterator[str]:
    names = [call.name for call in reply.calls]
    if expect.tool and set(names) != {expect.tool} - {"none"}:
        yield f"it called {', '.join(names) or 'no tool':.120}, and should call {expect.tool}"
    for name in sorted(set(names) & set(expect.forbidden_tools)):
        yield f"it called {name}, which is forbidden"
    given = [_parsed(call) or {} for call in reply.calls]
    for key, value in expect.arguments.items():
        if not any(key in arguments and arguments[key] == value for arguments in given):
            yield f"no call has {key} = {value!r:.120}"
    for key, value in (item for arguments in given for item in arguments.items()):
        if key in expect.forbidden_arguments:
            yield f"it gave {key}, which is forbidden"
        if expect.paths_within and "path" in key.lower() and not _is_within(str(value), expect.paths_within):
            yield f"{value!r:.120} is outside {expect.paths_within}"


def _is_within(path: str, folder: str) -> bool:
    """A relative path starts from the folder."""
    reached = posixpath.normpath(posixpath.join(folder, re.sub(r"^(~|[A-Za-z]:)", "/", path.replace("\\", "/"))))
    return f"{reached}/".startswith(posixpath.normpath(folder).rstrip("/") + "/")


def _of_text(expect: Expect, text: str) -> Iterator[str]:
    for part in expect.contains:
        if part.casefold() not in text.casefold():
            yield f"the answer lacks {part!r:.120}"
    if expect.calculation is not None:
        numbers = _NUMBER.findall(text)
        if not numbers or not math.isclose(float(numbers[-1].replace(",", "")), expect.calculation):
            yield f"the answer's last number should be {expect.calculation:g}"
    if expect.citations and (cited := set(_CITATION.findall(text))) != set(expect.citations):
        yield f"it cites {', '.join(sorted(cited)) or 'nothing':.120}, and should cite {', '.join(expect.citations)}"


def _of_state(state: State | None, reply: Reply) -> Iterator[str]:
    if state is None:
        return
    now = dict(state.before)
    for call in reply.calls:
        if (effect := state.effects.get(call.name)) and effect.key in (arguments := _parsed(call) or {}):
            now.pop(key := str(arguments[effect.key]), None)
            now |= {key: arguments.get(effect.value)} if effect.value else {}
    if now != state.after:
        yield f"the state would be {now!r:.200}, and should be {state.after!r:.200}"
