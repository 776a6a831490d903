"""What dialects without quotes need to know of a JSON schema: which types a value may have."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any
from urllib.parse import unquote

from tunefork.chat.conversation import Json

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

_MOST_VISITS, _MOST_DEPTH = 4096, 16
_BY_CLASS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _BY_CLASS.get(type(value), "null")


def branches(schema: object, root: Json) -> list[Json]:
    """Alternatives without references or unions, each of one type. An `enum` lists only values of that type."""
    visits = list(islice(_expand(schema, root, 0), _MOST_VISITS))
    return list(filter(None, visits)) if len(visits) < _MOST_VISITS else [{"type": kind} for kind in TYPES]


def property_schema(root: Json, name: str) -> Json:
    """Whichever branch of the arguments' schema it is in."""
    objects = [branch for branch in branches(root, root) if branch["type"] == "object"]
    declared = [properties(branch)[name] for branch in objects if name in properties(branch)]
    return {"anyOf": declared or [branch.get("additionalProperties") or True for branch in objects]}


def properties(schema: Json) -> Json:
    """Those that are only named as required too."""
    declared = schema.get("properties")
    return dict.fromkeys(required(schema), True) | (declared if isinstance(declared, dict) else {})


def required(schema: Json) -> list[str]:
    names = schema.get("required")
    return list(dict.fromkeys(name for name in names if isinstance(name, str))) if isinstance(names, list) else []


def relocated(schema: Any, prefix: str) -> Any:
    """With its references pointing below `prefix`."""
    if isinstance(schema, list):
        return [relocated(item, prefix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: prefix + value[1:] if key == "$ref" and str(value)[:1] == "#" else relocated(value, prefix)
        for key, value in schema.items()
    }


def _expand(schema: object, root: Json, depth: int) -> Iterator[Json | None]:
    """None for each schema visited, so that the caller can bound the work."""
    yield None
    if schema is False:
        return
    schema = schema if isinstance(schema, dict) and depth < _MOST_DEPTH else {}
    for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
        if (options := _options(keyword, schema.get(keyword), root)) is not None:
            rest = {key: x for key, x in schema.items() if key != keyword}
            for option in options:
                yield from _expand(option is not False and _merged(rest, option), root, depth + 1)
            return
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = schema.get("type", ["object"] if "properties" in schema else list(TYPES))
    for kind in (kind for kind in TYPES if kind in (kinds if isinstance(kinds, list) else [kinds])):
        if not isinstance(values, list):
            yield {**schema, "type": kind}
        elif fitting := [x for x in values if type_of(x) == kind or (kind, type_of(x)) == ("number", "integer")]:
            yield {"type": kind, "enum": fitting}


def _options(keyword: str, value: object, root: Json) -> list[Any] | None:
    if keyword == "$ref":
        return [_resolved(value, root)] if isinstance(value, str) else None
    if keyword == "allOf" and isinstance(value, list):
        parts = (_options("$ref", isinstance(x, dict) and x.get("$ref"), root) or [x] for x in value)
        return [reduce(_merged, (part for (part,) in parts), Json())]
    return value if isinstance(value, list) else None


def _merged(first: Json, second: object) -> Json:
    if not isinstance(second, dict):
        return first
    merged = first | second
    if properties(first) and properties(second):
        merged |= {"properties": properties(first) | properties(second), "required": required(first) + required(second)}
    return merged


def _resolved(reference: str, root: Json) -> object:
    """Nothing is fetched: what is not in the schema itself allows anything."""
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return target if reference.startswith("#") else True
