"""gpt-oss: sliding and global attention in turns, with sinks; experts with a clamped gate; biases everywhere."""

import re

import numpy as np

from tunefork.errors import ModelError
from tunefork.models import conversion, family
from tunefork.models.attention import attend
from tunefork.models.decoder import Decoder
from tunefork.models.family import Config, Converted, Family, Model, Part, config_count
from tunefork.models.rope import read_angles
from tunefork.ops.nodes import CLAMP, CLAMPED_SLOPE, Add
from tunefork.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Model:
    file = Decoder(checkpoint, "clamped")
    window = file.count("attention.sliding_window", family.LARGEST_WINDOW)
    angles, x = read_angles(file, file.head_dim, whole_pairs=False), file.embed()
    for layer in range(file.layers):
        at = f"blk.{layer}."
        h, sinks = file.norm(x, at + "attn_norm"), file.weight(at + "attn_sinks.weight", file.heads)
        h = attend(file, h, layer, angles, normed=False, window=0 if layer % 2 else window, sinks=sinks)
        x = Add(x, file.linear(h, at + "attn_output", x.width, biased=True))
        h = file.norm(x, at + "post_attention_norm")
        x = Add(x, file.experts(h, file.route(h, at, biased=True), at, biased=True))
    return file.model(file.head(x))


_NAMES = conversion.NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
}
_EXPERTS = re.compile(r"model\.layers\.(\d{1,9})\.mlp\.experts\.(gate_up|down)_proj(_bias|_blocks)?")
_KINDS = ("sliding_attention", "full_attention")


def convert_config(config: Config) -> Converted:
    family.config_fixed(config, swiglu_limit=CLAMP, swiglu_alpha=CLAMPED_SLOPE)
    kinds = family.config_layers(config, lambda layer: _KINDS[layer % 2], *_KINDS)
    if any(kind != _KINDS[layer % 2] for layer, kind in enumerate(kinds)):
        raise ModelError("config.json: layer_types must be sliding and full in turns")
    settings, tensors = conversion.convert_settings(
        {**config, "moe_intermediate_size": config.get("intermediate_size")}
    )
    return settings | {"attention.sliding_window": config_count(config, "sliding_window", 128)}, tensors


def convert_tensor(name: str, shape: tuple[int, ...], config: Config) -> list[Part]:
    """Experts' gate and up rows alternate. Their matrices are transposed, unless they are MXFP4 blocks."""
    if not (found := _EXPERTS.fullmatch(name)):
        return conversion.rename(name, shape, config, _NAMES)
    layer, kinds, bias, transposed = found[1], found[2].split("_"), found[3] == "_bias", found[3] is None
    shape = (shape[0], *shape[:0:-1]) if transposed else shape
    if len(shape) != 3 - bias or shape[1] % len(kinds):
        raise ModelError(f"the tensor {name} has shape {shape}, which does not fit a stack of experts")

    def part(first: int, kind: str) -> Part:
        target, own = f"blk.{layer}.ffn_{kind}_exps", (shape[0], shape[1] // len(kinds), *shape[2:])
        if bias:
            return Part(f"{target}.bias", shape=own, change=lambda rows: rows[:, first :: len(kinds)], exact=True)
        return Part(f"{target}.weight", np.arange(first, shape[0] * shape[1], len(kinds)), own, transposed=transposed)

    return [part(first, kind) for first, kind in enumerate(kinds)]


FAMILY = Family("gpt-oss", ("gpt_oss",), build, convert_config, convert_tensor)
