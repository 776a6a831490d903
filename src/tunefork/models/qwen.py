"""Qwen 2 and 3: Llama, with biases on the projections (2) or a norm on each head (3), and perhaps experts."""

from tunefork.errors import ModelError
from tunefork.models import conversion
from tunefork.models.attention import attend
from tunefork.models.decoder import Decoder
from tunefork.models.family import Config, Converted, Family, Model
from tunefork.models.rope import read_angles
from tunefork.ops.nodes import Add, Op
from tunefork.weights.checkpoint import Checkpoint


def ffn(file: Decoder, h: Op, at: str) -> Op:
    return file.experts(h, file.route(h, at), at) if file.has(at + "ffn_gate_inp.weight") else file.ffn(h, at)


def build(checkpoint: Checkpoint) -> Model:
    file = Decoder(checkpoint)
    angles, x = read_angles(file, file.head_dim), file.embed()
    for layer in range(file.layers):
        at = f"blk.{layer}."
        heads = attend(file, file.norm(x, at + "attn_norm"), layer, angles, normed=file.architecture != "qwen2")
        x = Add(x, file.linear(heads, at + "attn_output", x.width))
        x = Add(x, ffn(file, file.norm(x, at + "ffn_norm"), at))
    return file.model(file.head(x))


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
