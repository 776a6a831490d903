"""Publishers' templates from llama.cpp's source, small made-up twins of them, and a vocabulary that fits them all."""

import functools
import tempfile
from pathlib import Path

from chat.vocabularies import CONTROL, NORMAL, USER_DEFINED, byte_level, peer_file, write_settings

from tunefork.chat.prompter import Prompter
from tunefork.chat.template import ChatTemplate
from tunefork.chat.tokenizer import load_tokenizer

REAL = {
    "Qwen3.5-4B": "qwen_xml",
    "Qwen3-Coder": "qwen_xml",
    "Qwen-Qwen3-0.6B": "hermes_json",
    "Qwen-Qwen2.5-7B-Instruct": "hermes_json",
    "google-gemma-4-31B-it": "gemma4",
    "LFM2.5-8B-A1B": "pythonic",
    "openbmb-MiniCPM5-1B": "minicpm5",
    "openai-gpt-oss-120b": "harmony",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3_json",
    "google-gemma-2-2b-it": "generic",
}
_ANY = "{{ v if v is string else v | tojson }}"
_CDATA = '{{ "<![CDATA[" ~ v ~ "]]>" if v is string else v | tojson }}'


def _each(before, member, after):
    return before + "{% for k, v in f.arguments | items %}" + member + "{% endfor %}" + after


_CALLS = {
    "qwen_xml": _each(
        "<tool_call>\n<function={{ f.name }}>\n",
        "<parameter={{ k }}>\n" + _ANY + "\n</parameter>\n",
        "</function>\n</tool_call>",
    ),
    "hermes_json": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "gemma4": "<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>",
    "pythonic": _each(
        "<|tool_call_start|>[{{ f.name }}(",
        "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}",
        ")]<|tool_call_end|>",
    ),
    "minicpm5": _each('<function name="{{ f.name }}">', '<param name="{{ k }}">' + _CDATA + "</param>", "</function>"),
    "harmony": "<|channel|>commentary to=functions.{{ f.name }} json<|message|>{{ f.arguments | tojson }}",
    "llama3_json": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
}
_GEMMA = (
    '{% macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | items %}{{ k }}:{{ gemma(x) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for x in v %}{{ gemma(x) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NO_TOOLS_OR_SYSTEM = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('in turns') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_CONTROLS = "<|im_start|> <|im_end|> <|turn> <turn|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> "
_CONTROLS += "<|return|> <|eot_id|> <|start_header_id|> <|end_header_id|> <|tool_call_start|> <|tool_call_end|> "
_CONTROLS += "<start_of_turn> <end_of_turn> <|tool_response>"
_MARKERS = '<think> </think> <tool_call> </tool_call> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>'


def twin(dialect, thinking=False):
    """It is strict, as many real ones are: one system message, first, and then the user and the assistant in turns."""
    return (
        _GEMMA + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
        "{% if not loop.first and (m.role == 'system' or m.role == loop.previtem.role != 'tool') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}<|im_start|>{{ m.role }}\n"
        + "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}" * thinking
        + "{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}"
        + _CALLS[dialect]
        + "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
        + "<think>{{ '</think>' if enable_thinking is false }}" * thinking
    )


TWINS = {dialect: twin(dialect) for dialect in _CALLS} | {"generic": _NO_TOOLS_OR_SYSTEM}
CASES = [*REAL, *TWINS]


@functools.cache
def tokenizer():
    vocabulary, controls, markers = byte_level("name the value"), _CONTROLS.split(), _MARKERS.split()
    normal = vocabulary["tokens"][5:]
    types = [CONTROL] * len(controls) + [USER_DEFINED] * len(markers) + [NORMAL] * len(normal)
    with tempfile.TemporaryDirectory() as folder:
        settings = vocabulary | {"tokens": controls + markers + normal, "token_type": types}
        return load_tokenizer(write_settings(Path(folder, "vocabulary.gguf"), settings))


@functools.cache
def prompter(case):
    source = TWINS.get(case) or peer_file(f"templates/{case}.jinja").read_text(encoding="utf-8")
    return Prompter(ChatTemplate(tokenizer(), {"bos_token": "", "eos_token": ""}, source), tokenizer())


def spelled(ids):
    return b"".join(tokenizer().piece(n) or tokenizer().spelling(n).encode() for n in ids).decode()
