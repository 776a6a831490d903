"""Rotary frequencies, as GGUF and `transformers` describe them."""

import math
from collections.abc import Mapping

import numpy as np

from tunefork.errors import ModelError
from tunefork.models.family import LARGEST_HEAD, Config, Converted, Reader, config_number
from tunefork.ops.nodes import Angles

_DIVISORS = "rope_freqs.weight"


def read_angles(file: Reader, head_dim: int) -> Angles:
    turned = file.count("rope.dimension_count", head_dim, head_dim)
    file.require(head_dim % 2 == 0 and turned % 2 == 0, "RoPE needs heads of even size")
    scaling = file.text("rope.scaling.type", "linear")
    file.require(scaling in ("none", "linear"), f"RoPE scaling {scaling!r:.40} is not supported")
    base = file.positive("rope.freq_base", 10000.0)
    factor = file.positive("rope.scaling.factor", file.positive("rope.scale_linear", 1.0)) if scaling == "linear" else 1
    divisors = file.numbers(_DIVISORS, turned // 2) if file.has(_DIVISORS) else [1.0] * (turned // 2)
    frequencies = [base ** (-2 * pair / turned) / divisor / factor for pair, divisor in enumerate(divisors)]
    return Angles((*frequencies, *[0.0] * ((head_dim - turned) // 2)))


def adjacent_pairs(head_dim: int, turned: int) -> tuple[int, ...]:
    """The order of a head's dimensions that puts each of the first turned half beside its partner in the second."""
    return (*(dim + half for dim in range(turned // 2) for half in (0, turned // 2)), *range(turned, head_dim))


def convert_rope(config: Config, head_dim: int, rotated_share: float) -> Converted:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, Mapping) or head_dim > LARGEST_HEAD:
        raise ModelError(f"config.json: RoPE settings must be an object, for heads of at most {LARGEST_HEAD}")
    base = config_number({**config, **rope}, "rope_theta", 10000.0)
    head_dim = int(head_dim * min(1, config_number({**config, **rope}, "partial_rotary_factor", rotated_share)))
    settings: dict[str, int | float | str] = {"rope.freq_base": base, "rope.dimension_count": head_dim}
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return settings, {}
        case "linear":
            return settings | {"rope.scaling.type": "linear", "rope.scaling.factor": config_number(rope, "factor")}, {}
        case "llama3":  # slow pairs slow down by `factor`, fast ones stay, and those between are blended
            window = config_number(rope, "original_max_position_embeddings")
            low, high = config_number(rope, "low_freq_factor"), config_number(rope, "high_freq_factor")
            turns = window * base ** (-np.arange(0, head_dim, 2) / head_dim) / math.tau
            kept = np.interp(turns, [low, high], [0, 1])
            return settings, {_DIVISORS: (1 / (kept + (1 - kept) / config_number(rope, "factor"))).astype(np.float32)}
        case other:
            raise ModelError(f"config.json: RoPE scaling {other!r:.40} is not supported")
