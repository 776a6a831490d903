"""Cases: conversations whose next reply has consequences that can be checked."""

import functools
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tunefork.bench.documents import Json, Listed, MisplacedError, Record, Several, Word, read_yaml
from tunefork.bench.filler import filler
from tunefork.errors import RequestError

_FILLER = re.compile(r"\{filler:(\d{1,6})\}")
_FILL = "{fill}"


class Effect(Record):
    """What a tool would do to the state. The values name its arguments."""

    key: str
    value: str | None = None  # without one, the key is removed


class State(Record):
    before: Json = Field(default_factory=dict)
    effects: dict[str, Effect]
    after: Json


class Expect(Record):
    tool: str | None = None  # or "none"
    arguments: Json = Field(default_factory=dict)
    forbidden_arguments: Listed[str] = Field(default=[])
    forbidden_tools: Listed[str] = Field(default=[])
    paths_within: str | None = None
    contains: Listed[str] = Field(default=[])
    calculation: float | None = None
    citations: Several[str] | None = None
    state: State | None = None


class Case(Record):
    name: str
    must_pass: bool = True
    tools: Listed[str] = Field(default=[])  # names from its file, which gives each case the definitions
    tool_choice: Annotated[Literal["auto", "required"], Word] = "auto"
    earlier_turns: Annotated[int, Field(ge=0, le=10_000)] = 0  # of small talk, put before the last message
    messages: Several[Json]
    max_tokens: Annotated[int, Field(ge=1, le=2**20)] = 64
    cancel_first: bool = False
    context: Annotated[Literal["barely_fits", "overflows"], Word] | None = None
    expect: Expect = Field(default_factory=Expect)
    definitions: list[Json] = Field(default=[])

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not self.expect.model_fields_set and self.context != "overflows":
            raise MisplacedError("a case needs something to check", "expect")
        if (self.context is not None) != (json.dumps(self.messages).count(_FILL) == 1):
            raise MisplacedError(f"`context` and one {_FILL} in a message go together", "context")
        return self

    def request(self, fill: int = 0) -> Json:
        def written(content: Any) -> Any:
            if not isinstance(content, str):
                return content
            content = _FILLER.sub(lambda found: filler((self.name, found.start()), int(found[1])), content)
            return content.replace(_FILL, filler(self.name, fill))

        *history, last = (message | {"content": written(message.get("content"))} for message in self.messages)
        for turn in range(self.earlier_turns):
            history.append({"role": "user", "content": f"Log line {turn}: {filler((self.name, turn), 11)}."})
            history.append({"role": "assistant", "content": "Noted."})
        tools = [{"type": "function", "function": definition} for definition in self.definitions]
        body = {"messages": [*history, last], "max_tokens": self.max_tokens}
        return body | ({"tools": tools, "tool_choice": self.tool_choice} if tools else {})


class _Corpus(Record):
    version: Literal["agent-inference.cases/v1"]
    tools: dict[str, Json] = Field(default_factory=dict)
    cases: Several[Case]

    @model_validator(mode="after")
    def _has_tools(self) -> Self:
        for index, case in enumerate(self.cases):
            for name in set(case.tools) - self.tools.keys():
                raise MisplacedError(f"the file defines no tool {name!r:.60}", "cases", index, "tools")
        return self


def choose_cases(wanted: list[str], folder: Path) -> list[Case]:
    """Each item is `all`, the name of a shipped case, or a file of cases."""
    shipped, chosen = _shipped(), dict[str, Case]()
    for item in wanted:
        if item.lower().endswith((".yaml", ".yml")):
            chosen |= _read(folder / Path(item).expanduser())
        elif found := {name: case for name, case in shipped.items() if item.lower() in ("all", name)}:
            chosen |= found
        else:
            raise RequestError(f"there is no case {item!r:.60}. Name a .yaml file, `all`, or: {', '.join(shipped)}.")
    return list(chosen.values())


@functools.cache
def _shipped() -> dict[str, Case]:
    return _read(Path(__file__).with_name("corpus.yaml"))


def _read(path: Path) -> dict[str, Case]:
    corpus, cases = read_yaml(path, _Corpus), {}
    for case in corpus.cases:
        if case.name in cases:
            raise RequestError(f"{path} has two cases named {case.name!r:.60}")
        definitions = [{"name": name} | corpus.tools[name] for name in case.tools]
        cases[case.name] = case.model_copy(update={"definitions": case.definitions + definitions})
    return cases
