"""The ops. Each is a node that yields one row of `width` floats for every row of a step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tunefork.quant.types import TensorType


@dataclass(frozen=True)
class Weight:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # (rows, columns), or (width,)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Op:
    """Ops compare by identity. `quantize` rounds the result as `Quantize` would; only the fusion pass sets it."""

    quantize: bool = False

    @cached_property
    def inputs(self) -> dict[str, Op]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Op)}

    @cached_property
    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]

    @cached_property
    def width(self) -> int:
        """By default, that of the first input."""
        return next(iter(self.inputs.values())).width

    def reading(self, inputs: dict[str, Op]) -> Self:
        return self if inputs == self.inputs else replace(self, **inputs)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    """Rows that the caller supplies."""

    name: str
    columns: int

    @cached_property
    def width(self) -> int:
        return self.columns


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """The row of `table` for each token."""

    table: Weight

    @cached_property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class Select(Op):
    """Only the rows whose results the step wants. Everything that reads it runs on those rows."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Op):
    """Round to 8-bit blocks, the only form that quantized weights multiply."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Op):
    x: Op
    weight: Weight
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    x: Op
    y: Op


@dataclass(frozen=True, eq=False, repr=False)
class SwiGlu(Op):
    """silu(gate) * up."""

    gate: Op
    up: Op


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(Op):
    """x @ weight.T. Fused, it is multiplied by silu(x @ gate.T), or added to `residual`."""

    x: Op
    weight: Weight
    gate: Weight | None = None
    residual: Op | None = None

    @cached_property
    def width(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False, repr=False)
class Angles(Op):
    """For each frequency f, in radians a position: cos(f p) twice; after all of those, -sin(f p) and sin(f p)."""

    frequencies: tuple[float, ...]

    @cached_property
    def width(self) -> int:
        return 4 * len(self.frequencies)


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """Turn the adjacent pairs of each head by their angles. A head has as many pairs as there are frequencies."""

    x: Op
    angles: Op


@dataclass(frozen=True, eq=False, repr=False)
class CacheWrite(Op):
    """Store each row's keys and values at its position. Fused, the keys first turn by `angles`."""

    keys: Op
    values: Op
    layer: int
    head_dim: int
    angles: Op | None = None

    @property
    def heads(self) -> int:
        return self.keys.width // self.head_dim


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Causal attention over `cache`, this step's rows included. Fused, the queries first turn by `angles`."""

    queries: Op
    cache: CacheWrite
    scale: float
    angles: Op | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Op):
    """Draw a token by the row's `Draw`. The result is its id as an integer, or -1 if the logits are not finite."""

    logits: Op

    @cached_property
    def width(self) -> int:
        return 1
