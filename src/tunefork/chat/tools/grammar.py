"""Builds grammars in llguidance's form of Lark. Every method returns an expression."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial

from tunefork.chat.conversation import Json
from tunefork.chat.tools import schemas

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"  # capped, or a model could spend its whole reply on blank lines

_MOST_MEMBERS = 64  # the bits of a rule's parameter
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

Member = Callable[[str, object], str]  # from the expression for a key, and its value's schema


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(options: Iterable[str]) -> str:
    if not (distinct := list(dict.fromkeys(options))):
        raise ValueError("no value fits the schema")
    return f"({' | '.join(distinct)})"


class Grammar:
    def __init__(self) -> None:
        self.root: Json = {}  # the schema that references point into
        self.lenient = False  # whether to skip keywords that may not be enforceable
        self._rules: list[str] = []
        self._names: dict[object, str] = {}

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, key: object, body: Callable[[], str], *, lazy: bool = False, terminal: bool = False) -> str:
        """One rule for each key, whose body may refer to it."""
        if key not in self._names:
            name = self._names[key] = f"{'T' if terminal else 'r'}{len(self._names)}"
            self._rules.append(f"{name}{'[lazy]' * lazy}: {body()}")
        return self._names[key]

    def until(self, end: str) -> str:
        return self.rule(("until", end), lambda: f"{ANY} {quoted(end)}", lazy=True)

    def json(self, schema: object) -> str:
        whole: Json = {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            whole = schemas.relocated(whole | {"$defs": {"root": self.root}}, "#/$defs/root")
        options = _ONE_LINE | {"lenient": self.lenient, "coerce_one_of": self.lenient}
        body = f"%json {json.dumps(whole | {'x-guidance': options})}"
        return self.rule(body, lambda: body)

    def raw(self, schema: Json, end: str, without: str = "") -> str:
        """A string with no quotes or escapes, and then `end`. It holds neither `end` nor `without`."""
        if "enum" in schema:
            return either(quoted(value + end) for value in schema["enum"])
        if not (limits := self._limits(schema)) and not without:
            return self.until(end)
        limits += [ANY, f"~({ANY} {quoted(without or end)} {ANY})"]
        body = f"({' & '.join(limits)}) {quoted(end)}"
        return self.rule(body, lambda: body, terminal=True)

    def is_free(self, schema: Json) -> bool:
        return schema["type"] == "string" and "enum" not in schema and not self._limits(schema)

    def members(self, schema: object, member: Member, separator: str = "") -> str:
        """The properties of an object in any order, each at most once, and the required ones all there."""
        objects = [branch for branch in schemas.branches(schema, self.root) if branch["type"] == "object"]
        return either(self._members(branch, member, separator) for branch in objects)

    def _members(self, schema: Json, member: Member, separator: str) -> str:
        required, known = schemas.required(schema), schemas.properties(schema)
        if not known and "properties" not in schema and schema.get("additionalProperties") is not False:
            one = member(r"/[\w.-]+/", schema.get("additionalProperties", True))
            return f"({one} ({separator} {one})*)?"
        if len(required) > _MOST_MEMBERS:
            raise ValueError(f"more than {_MOST_MEMBERS} required properties")
        names = [name for name in dict.fromkeys([*required, *known]) if known[name] is not False][:_MOST_MEMBERS]
        if not (items := [self.rule(object(), partial(member, quoted(name), known[name])) for name in names]):
            return '""'
        rest = f"m{len(self._names)}"
        self._names[rest] = rest
        more = [f"{separator} {item} {rest}::set_bit({n}) %if bit_clear({n})" for n, item in enumerate(items)]
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self._rules.append(f"{rest}::_ : " + "\n  | ".join([done, *more]))
        return either(f"{item} {rest}::{1 << n:#x}" for n, item in enumerate(items)) + "?" * (not required)

    def _limits(self, schema: Json) -> list[str]:
        least, most = (schema.get(key) if type(schema.get(key)) is int else None for key in ("minLength", "maxLength"))
        limits = [f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"] if least or most is not None else []
        if isinstance(pattern := schema.get("pattern"), str) and not self.lenient:
            inner = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
            before, after = ("" if anchored else "(?s:.*)" for anchored in (inner[:1] == "^", _ends_anchored(inner)))
            limits.append(f"/{before}(?:{inner[not before : len(inner) - (not after)]}){after}/")
        return limits


def _ends_anchored(pattern: str) -> bool:
    return re.search(r"(?<!\\)(?:\\\\)*\$\Z", pattern) is not None
