"""Qwen 2 and 3: Llama, with biases on the projections (2) or a norm on each head (3), and perhaps experts."""

from tunefork.errors import ModelError
from tunefork.models import conversion
from tunefork.models.decoder import Decoder
from tunefork.models.family import Config, Converted, Family, Model
from tunefork.models.rope import adjacent_pairs, read_angles
from tunefork.ops.nodes import Add, Angles, Attention, Bias, CacheWrite, Gate, HeadNorm, MatMul, Op, Picks, Rope
from tunefork.weights.checkpoint import Checkpoint


def attention(file: Decoder, h: Op, layer: int, angles: Angles, *, gated: bool = False) -> Op:
    """If `gated`, each head of the query matrix is followed by the rows of its output gate.

    RoPE pairs dimensions that are half the rotated width apart. Queries and keys are reordered alike to make the
    pairs adjacent, which changes no score.
    """
    at, size, normed = f"blk.{layer}.", file.head_dim, file.architecture != "qwen2"
    order = adjacent_pairs(size, file.count("rope.dimension_count", size, size))

    def project(name: str, heads: int, picks: Picks) -> Op:
        x: Op = MatMul(h, file.weight(f"{at}{name}.weight", heads * picks.period, h.width).picked(picks))
        if file.has(bias := f"{at}{name}.bias") or not normed:
            x = Bias(x, file.weight(bias, heads * picks.period).picked(picks))
        return x

    def turned(name: str, heads: int, period: int) -> Op:
        x = project(name, heads, Picks(period, order))
        if normed:
            x = HeadNorm(x, file.weight(f"{at}{name}_norm.weight", size).picked(Picks(size, order)), file.epsilon)
        return Rope(x, angles)

    values = project("attn_v", file.kv_heads, Picks(size, range(size)))
    cache = CacheWrite(turned("attn_k", file.kv_heads, size), values, layer, size)
    x: Op = Attention(turned("attn_q", file.heads, size * (1 + gated)), cache, size**-0.5)
    if gated:
        x = Gate(x, project("attn_q", file.heads, Picks(2 * size, range(size, 2 * size))))
    return file.linear(x, at + "attn_output", h.width)


def ffn(file: Decoder, h: Op, at: str) -> Op:
    return file.experts(h, at) if file.has(at + "ffn_gate_inp.weight") else file.ffn(h, at)


def build(checkpoint: Checkpoint) -> Model:
    file = Decoder(checkpoint)
    angles, x = read_angles(file, file.head_dim), file.embed()
    for layer in range(file.layers):
        at = f"blk.{layer}."
        x = Add(x, attention(file, file.norm(x, at + "attn_norm"), layer, angles))
        x = Add(x, ffn(file, file.norm(x, at + "ffn_norm"), at))
    return file.model(x)


def convert_config(config: Config) -> Converted:
    if config.get("use_sliding_window"):
        raise ModelError("config.json: use_sliding_window is not supported")
    if "moe_intermediate_size" in config and not config.get("norm_topk_prob"):
        raise ModelError("config.json: experts without norm_topk_prob are not supported")
    return conversion.convert_settings(config)


FAMILIES = tuple(
    Family(architecture, (model_type,), build, convert_config, conversion.rename)
    for architecture, model_type in (("qwen2", "qwen2"), ("qwen3", "qwen3"), ("qwen3moe", "qwen3_moe"))
)
