"""The Jinja dialect that publishers write chat templates in. Templates come with models, so they run sandboxed."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tunefork.errors import RequestError

MAX_TEMPLATE_LENGTH = 2**20
MAX_PROMPT_LENGTH = 2**26


class SandboxedTemplate:
    def __init__(self, source: str, title: str) -> None:
        """Compile a template. `title` is what messages call it."""
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise RequestError(f"{title} is longer than the limit of {MAX_TEMPLATE_LENGTH} characters")
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = environment.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self._template = environment.from_string(tree)
        except Exception as error:  # deep nesting fails in Python's own compiler
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise RequestError(f"{title} is not valid Jinja{line}: {_one_line(error)}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, length = [], 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_PROMPT_LENGTH:
                    raise TemplateError(f"the prompt is longer than the limit of {MAX_PROMPT_LENGTH} characters")
        except Exception as error:  # a template's expressions can raise anything
            raise RequestError(f"the chat template refused the conversation: {_one_line(error)}") from None
        return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
