"""Llama: grouped-query attention with RoPE and a gated FFN, each behind an RMS norm."""

import re

import numpy as np

from tunefork.errors import ModelError
from tunefork.models import family
from tunefork.models.family import Config, Converted, Family, Model, Reader, Renamed, config_count, config_number
from tunefork.models.rope import convert_rope, read_angles
from tunefork.ops.nodes import Add, Attention, CacheWrite, Embed, MatMul, Op, RmsNorm, Rope, SwiGlu
from tunefork.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Model:
    file = Reader(checkpoint)
    width = file.count("embedding_length", family.LARGEST_WIDTH)
    ffn_width = file.count("feed_forward_length", family.LARGEST_WIDTH)
    heads = file.count("attention.head_count", family.MOST_HEADS)
    kv_heads = file.count("attention.head_count_kv", heads, heads)
    head_dim = file.count("attention.key_length", family.LARGEST_HEAD, width // heads)
    epsilon = file.positive("attention.layer_norm_rms_epsilon")
    vocabulary = file.rows("token_embd.weight", family.LARGEST_VOCABULARY)
    file.require(heads % kv_heads == 0, f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    file.require(not file.has("blk.0.ffn_gate_inp.weight"), "Llama with a mixture of experts is not supported")
    angles = read_angles(file, head_dim)

    def norm(x: Op, name: str) -> Op:
        return RmsNorm(x, file.weight(f"{name}.weight", width), epsilon)

    def linear(x: Op, name: str, rows: int) -> Op:
        return MatMul(x, file.weight(f"{name}.weight", rows, x.width))

    x: Op = Embed(file.weight("token_embd.weight", vocabulary, width))
    for layer in range(file.count("block_count", family.MOST_LAYERS)):
        at = f"blk.{layer}."
        h = norm(x, at + "attn_norm")
        queries = Rope(linear(h, at + "attn_q", heads * head_dim), angles)
        keys = Rope(linear(h, at + "attn_k", kv_heads * head_dim), angles)
        cache = CacheWrite(keys, linear(h, at + "attn_v", kv_heads * head_dim), layer, head_dim)
        x = Add(x, linear(Attention(queries, cache, head_dim**-0.5), at + "attn_output", width))
        h = norm(x, at + "ffn_norm")
        h = SwiGlu(linear(h, at + "ffn_gate", ffn_width), linear(h, at + "ffn_up", ffn_width))
        x = Add(x, linear(h, at + "ffn_down", width))
    logits = linear(norm(x, "output_norm"), "output" if file.has("output.weight") else "token_embd", vocabulary)
    file.finish()
    return Model(logits, file.count("context_length", family.LARGEST_CONTEXT))


_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _head_dim(config: Config) -> int:
    return config_count(
        config, "head_dim", config_count(config, "hidden_size") // config_count(config, "num_attention_heads")
    )


def convert_config(config: Config) -> Converted:
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"config.json: the activation {config['hidden_act']!r:.40} is not supported, only silu")
    heads, head_dim = config_count(config, "num_attention_heads"), _head_dim(config)
    settings, tensors = convert_rope(config, head_dim)
    settings |= {
        "block_count": config_count(config, "num_hidden_layers"),
        "context_length": config_count(config, "max_position_embeddings", 2048),
        "embedding_length": config_count(config, "hidden_size"),
        "feed_forward_length": config_count(config, "intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config_count(config, "num_key_value_heads", heads),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config_number(config, "rms_norm_eps", 1e-6),
    }
    return {f"llama.{key}": value for key, value in settings.items()}, tensors


def convert_tensor(name: str, shape: tuple[int, ...], config: Config) -> Renamed | None:
    if name.endswith("rotary_emb.inv_freq") or (name == "lm_head.weight" and config.get("tie_word_embeddings")):
        return None
    parts = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.weight", name)
    if not parts or parts[2] not in _NAMES:
        raise ModelError(f"this variant of Llama is not supported: it has the unknown tensor {name!r:.80}")
    renamed = f"blk.{parts[1]}.{_NAMES[parts[2]]}.weight" if parts[1] else f"{_NAMES[parts[2]]}.weight"
    if _NAMES[parts[2]] not in ("attn_q", "attn_k"):
        return renamed, None
    head_dim = _head_dim(config)
    if head_dim % 2 or shape[0] % head_dim:
        raise ModelError(f"the tensor {name} has {shape[0]} rows, which do not make RoPE heads of {head_dim}")
    return renamed, np.arange(shape[0]).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()  # pairs become adjacent


FAMILY = Family("llama", ("llama",), build, convert_config, convert_tensor)
