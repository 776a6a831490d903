"""Small made-up vocabularies, written to GGUF by the gguf package."""

import os
from pathlib import Path

import gguf
import pytest
from tokenizers import pre_tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
PEER_MODELS = Path(os.environ.get("PEER_DIR") or Path.home() / ".cache/tunefork-peer") / "source/models"

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def peer_file(name):
    if not (PEER_MODELS / name).exists():
        pytest.skip("llama.cpp's source is not in $PEER_DIR")
    return PEER_MODELS / name


def spell(text):
    """Text as byte-level vocabularies write it."""
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def write_settings(path, settings):
    """Keys without a dot get the prefix tokenizer.ggml, and None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(
                key if "." in key else f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value)
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def byte_level(text="Hello world", **changes):
    """Every byte, and every stretch of `text`: so each word that the pre-tokenizer cuts from it is one token."""
    text = spell(text)
    stretches = {text[start:end] for start in range(len(text)) for end in range(start + 2, len(text) + 1)}
    stretches = sorted(stretches, key=lambda stretch: (len(stretch), stretch))
    normal = sorted(pre_tokenizers.ByteLevel.alphabet()) + stretches
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<thïnk>", *normal],
        "token_type": [CONTROL] * 4 + [USER_DEFINED] + [NORMAL] * len(normal),
        "merges": [f"{stretch[:cut]} {stretch[cut:]}" for stretch in stretches for cut in range(1, len(stretch))],
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | changes


def sentencepiece(**changes):
    pieces = ["bc", "ab", "▁a", "▁▁", "▁abc", "<s", *"▁abcs<>"]  # best first
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces),
        "scores": [0.0] * 259 + [-float(rank) for rank in range(len(pieces))],
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes
