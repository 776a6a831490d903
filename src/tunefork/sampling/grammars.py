"""Compiles what a reply must fit, with llguidance. To its grammars, a dialect's marker tokens are plain text."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tunefork.chat.conversation import Conversation, Tool
from tunefork.chat.prompter import Opening, Prompter
from tunefork.chat.tokenizer import Tokenizer
from tunefork.chat.tools.grammar import SPACE, Grammar, either, quoted
from tunefork.errors import RequestError

_KEPT = 16
_FULL, _LENIENT, _ANY = range(3)  # how much of a schema is enforced

Levels = Mapping[str, int]  # by tool


@dataclass(frozen=True)
class Compiled:
    matcher: LLMatcher  # to be copied
    from_start: bool  # if not, it applies from the inside of the first call on
    warnings: tuple[str, ...]


class _Vocabulary:
    """As llguidance wants it. One id beyond the model's stands in for a stop token that it may lack."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int], size: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, size, None
        self._markers = {name: x for name, x in markers.items() if x not in tokenizer.stop_ids and x < size}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._markers, key=len)[::-1])) or '(?!)'})")
        pieces = [b"" if token in tokenizer.stop_ids else tokenizer.piece(token) for token in range(size)] + [b""]
        for name, token in self._markers.items():
            pieces[token] = name.encode()
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._pattern.split(text)):
            ids += [self._markers[part]] if index % 2 else self._encode(part)
        return ids

    def _encode(self, text: str) -> list[int]:
        lead = "\x02" * self._tokenizer.adds_space  # it takes the space that SentencePiece puts first
        return self._tokenizer.encode(lead + text)[len(self._tokenizer.encode(lead)) :]


class Grammars:
    def __init__(self, prompter: Prompter, tokenizer: Tokenizer, size: int) -> None:
        self._prompter, self._tokenizer, self._size = prompter, tokenizer, size
        self._compiled: dict[str, Compiled] = {}
        self._lock = threading.Lock()

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        vocabulary = _Vocabulary(self._tokenizer, self._prompter.markers, self._size)
        stops = [*sorted(token for token in self._tokenizer.stop_ids if token < self._size), self._size]
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=stops)

    def compile(self, conversation: Conversation, opening: Opening) -> Compiled | None:
        tools, form = conversation.callable_tools, conversation.format
        if not tools and not form:
            return None
        from_start = conversation.must_call or form is not None
        if conversation.must_call and len(conversation.callable or ()) == 1:  # naming a tool asks for one call
            conversation = replace(conversation, parallel=False)
        facts = conversation.must_call, conversation.parallel, from_start and (opening.thinking, opening.may_think)
        key = json.dumps([facts, [vars(tool) for tool in tools], form and vars(form)])
        with self._lock:
            if key not in self._compiled:
                levels, warnings = dict[str, int](), list[str]()
                matcher = self._matcher(partial(self._start, conversation, opening if from_start else None, levels))
                if isinstance(matcher, str):
                    for tool in filter(None, [*tools, form]):
                        levels[tool.name] = self._level(tool, tool is form, warnings)
                    matcher = self._matcher(partial(self._start, conversation, opening if from_start else None, levels))
                if isinstance(matcher, str):
                    raise RequestError(f"the schemas are too complex to enforce: {matcher}")
                self._compiled = dict(list(self._compiled.items())[1 - _KEPT :])
                self._compiled[key] = Compiled(matcher, from_start, tuple(warnings))
            return self._compiled[key]

    def _start(self, conversation: Conversation, opening: Opening | None, levels: Levels, grammar: Grammar) -> str:
        dialect, options = self._prompter.dialect, []
        if tools := conversation.callable_tools:
            calls = [self._one(tool, False, levels.get(tool.name, _FULL), grammar) for tool in tools]
            call = grammar.rule("call", lambda: either(calls))
            body = f"{dialect.frame(call, conversation.parallel)} {quoted(dialect.closes)}"
            opens = quoted((*dialect.opens, *dialect.opens_first)[0])
            body += f" ({SPACE} {opens} {body})* {SPACE}" * (conversation.parallel and dialect.parallel)
            if opening is None:
                return body
            options.append(f"{opens} {body}")
        assert opening
        if (form := conversation.format) and not conversation.must_call:
            options.append(
                f"{quoted(dialect.before_text)} {self._one(form, True, levels.get(form.name, _FULL), grammar)}"
            )
        thought = ""
        if opening.thinking or opening.may_think:
            thought = f"{grammar.until(dialect.thinks[1])} {quoted(dialect.next_message) or SPACE}"
            thought = thought if opening.thinking else f"({quoted(dialect.thinks[0])} {thought})?"
        return f"{thought} {either(options)}"

    def _one(self, tool: Tool, is_format: bool, level: int, grammar: Grammar) -> str:
        tool = tool if level < _ANY else Tool(tool.name, "", {} if is_format else {"type": "object"})
        grammar.root, grammar.lenient = tool.schema, level > _FULL
        return grammar.json(tool.schema) if is_format else self._prompter.dialect.call(grammar, tool)

    def _level(self, tool: Tool, is_format: bool, warnings: list[str]) -> int:
        if not isinstance(fault := self._matcher(partial(self._one, tool, is_format, _FULL)), str):
            return _FULL
        if tool.strict:
            raise RequestError(f"the strict schema of {tool.name} cannot be enforced: {fault}")
        level = _ANY if isinstance(self._matcher(partial(self._one, tool, is_format, _LENIENT)), str) else _LENIENT
        warnings.append(f"the schema of {tool.name} is {'not' if level == _ANY else 'only partly'} enforced: {fault}")
        return level

    def _matcher(self, start: Callable[[Grammar], str]) -> LLMatcher | str:
        """Or what is wrong."""
        try:
            grammar = Grammar()
            matcher = LLMatcher(self.vocabulary, grammar.text(start(grammar)), log_level=0)
        except (ValueError, TypeError, RecursionError) as error:
            return str(error)
        return re.sub(r"^at \S+ ", "", matcher.get_error().split("\n")[0])[:300] if matcher.is_error() else matcher
