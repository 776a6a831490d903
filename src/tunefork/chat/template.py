"""A conversation to token ids, through the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tunefork.chat.sandbox import MAX_TEMPLATE_LENGTH, SandboxedTemplate
from tunefork.chat.tokenizer import Tokenizer
from tunefork.errors import RequestError
from tunefork.weights.checkpoint import Checkpoint

TEMPLATE_KEY = "tokenizer.chat_template"
TOOL_TEMPLATE_KEY = "tokenizer.chat_template.tool_use"
MAX_NESTING = 128

# Some templates build a control token from the role, so roles are not free text.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SECRET = str(10**24 + secrets.randbelow(10**24))
_MASKED = re.compile(_SECRET + "[0-9]{9}")

Json = Mapping[str, Any]


class ChatTemplate:
    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, override: Path | None = None) -> Self:
        """The model's template, or the one in the file `override`.

        The model's own is compiled on first use, so that a missing or broken one does not stop completions.
        """
        ids = {
            name: checkpoint.metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKEN_VARIABLES.items()
        }
        tokens = {name: tokenizer.spelling(token_id) for name, token_id in ids.items()}
        if override is not None:
            return cls(tokenizer, tokens, _read_template(override))
        sources = (checkpoint.setting(key, str, "") for key in (TEMPLATE_KEY, TOOL_TEMPLATE_KEY))
        return cls(tokenizer, tokens, *sources)

    def __init__(
        self, tokenizer: Tokenizer, tokens: Mapping[str, str], template: SandboxedTemplate | str, for_tools: str = ""
    ) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        self._templates = {False: template, True: for_tools or template}  # by whether there are tools
        self._control_starts = {name[:end] for name in tokenizer.controls for end in range(1, len(name))}

    def encode(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> list[int]:
        """The prompt for the assistant's next turn. Only the template itself can make control tokens."""
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message")
        if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
            raise RequestError("tools must be a list of objects")
        template = self._compiled(with_tools=bool(tools))
        if tools and "tools" not in template.variables:
            raise RequestError(
                "this model's chat template has no place for tools. Leave them out, or give one with --chat-template."
            )

        mask = _Mask(self._tokenizer, self._control_starts)
        prompt = template.render(
            messages=[mask.message(_checked(message, index)) for index, message in enumerate(messages)],
            tools=mask.value(tools or None),
            documents=None,
            add_generation_prompt=True,
            **self._tokens,
        )
        parts = self._tokenizer.split_controls(prompt)
        ids = self._tokenizer.encode_parts(mask.remove(part) if isinstance(part, str) else part for part in parts)
        if not ids:
            raise RequestError("the chat template made an empty prompt of the conversation")
        return ids

    def _compiled(self, with_tools: bool) -> SandboxedTemplate:
        template = self._templates[with_tools]
        if not template:
            raise RequestError("this model has no chat template. Give one with --chat-template FILE.")
        if isinstance(template, str):
            try:
                template = self._templates[with_tools] = SandboxedTemplate(template, "this model's chat template")
            except RequestError as error:
                raise RequestError(f"{str(error).rstrip('.')}. Give another with --chat-template FILE.") from None
        return template


class _Mask:
    """Hides control spellings in a request while the template runs.

    Each becomes a secret number and an index. Digits pass unchanged through trimming, case changes and JSON.
    """

    def __init__(self, tokenizer: Tokenizer, control_starts: set[str]) -> None:
        self._tokenizer, self._control_starts = tokenizer, control_starts
        self._longest = max(map(len, tokenizer.controls), default=0)
        self._hidden: dict[str, str] = {}

    def message(self, message: Json) -> Json:
        """Also hide half a spelling at the end of the content, which the next message could complete."""
        masked: dict[str, Any] = self.value(message)
        content = masked["content"]
        end = len(content.rstrip())
        for start in range(max(0, end - self._longest), end):
            if content[start:end] in self._control_starts:
                masked["content"] = content[:start] + self._hide(content[start:end]) + content[end:]
                break
        return masked

    def value(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise RequestError(f"messages and tools can be nested at most {MAX_NESTING} levels deep")
        if isinstance(value, str):
            parts = self._tokenizer.split_controls(value)
            return "".join(p if isinstance(p, str) else self._hide(self._tokenizer.spelling(p)) for p in parts)
        if isinstance(value, Mapping):
            return {self.value(str(key)): self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise RequestError(f"messages and tools can hold only JSON values, not {type(value).__name__}")

    def remove(self, text: str) -> str:
        return _MASKED.sub(lambda match: self._hidden.get(match[0], match[0]), text)

    def _hide(self, text: str) -> str:
        number = f"{_SECRET}{len(self._hidden):09}"
        self._hidden[number] = text
        return number


def _checked(message: object, index: int) -> Json:
    """The message with its content as one string. Null, absent and empty content are equal."""
    if not isinstance(message, Mapping):
        raise RequestError(f"messages[{index}] must be an object with a role and content")
    if message.get("role") not in _ROLES:
        raise RequestError(f"messages[{index}].role is {message.get('role')!r:.40}, not one of {', '.join(_ROLES)}")
    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if content is not None and not isinstance(content, str):
        raise RequestError(f"messages[{index}].content must be a string or a list of text parts")
    return {**message, "content": content or ""}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _read_template(path: Path) -> SandboxedTemplate:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_LENGTH + 1)
    except OSError as error:
        raise RequestError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RequestError(f"the chat template {path} is not UTF-8 text") from None
    template = SandboxedTemplate(source, f"the chat template {path}")
    if "messages" not in template.variables:
        raise RequestError(f"{path} is not a chat template: it never uses `messages`")
    return template
