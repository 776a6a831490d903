"""From ops to kernel calls. Calls name their memory; the executor gives it addresses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tunefork.kernels.cpu import elementwise, heads, rope
from tunefork.kernels.cpu.attention import AttentionKernel
from tunefork.kernels.cpu.formats import Matrix
from tunefork.kernels.cpu.kernel import Kernel
from tunefork.kernels.cpu.matmul import MatMulKernel
from tunefork.kernels.cpu.pack import EmbedKernel
from tunefork.kernels.cpu.rows import SPARE_ROWS, row_stride
from tunefork.kernels.cpu.sample import SampleKernel
from tunefork.kernels.cpu.tables import MOST_ROWS, MOST_SLOTS
from tunefork.ops import nodes
from tunefork.ops.nodes import Op, Weight
from tunefork.ops.plan import Plan
from tunefork.quant.kv import KvCodec

Count = Literal["rows", "wanted", "units", "any_rows", "any_wanted"]  # the last two are 0 or 1
StepTable = Literal["row_table", "wanted_table", "unit_table"]


@dataclass(frozen=True)
class Shape:
    """What picks a step's kernel variants."""

    rows: int = 1  # a row class
    wanted: int = 1  # another
    prefill: bool = False  # whether some sequence has several rows


@dataclass(frozen=True, eq=False)
class Buffer:
    size: int


Argument = Buffer | Weight | Count | StepTable | NDArray[Any] | None  # an array is a constant


@dataclass(frozen=True)
class Call:
    op: Op
    kernel: Kernel  # a tunable one is still to be specialised to the step's shape
    arguments: tuple[Argument, ...]
    writes: Buffer
    count: Count
    factor: int = 1

    def variant(self, shape: Shape) -> Kernel:
        """The untuned kernel for steps of this shape."""
        if isinstance(self.kernel, MatMulKernel):
            return replace(
                self.kernel, row_class=shape.rows if self.count == "any_rows" else shape.wanted
            ).with_defaults()
        if isinstance(self.kernel, AttentionKernel):
            return replace(self.kernel, prefill=shape.prefill).with_defaults()
        return self.kernel


def is_quantized(op: Op) -> bool:
    return op.quantize or isinstance(op, nodes.Quantize)


class Lowering:
    def __init__(self, plan: Plan, codec: KvCodec) -> None:
        self._codec = codec
        self.buffers: dict[Op, Buffer] = {}
        self.counts: dict[Op, Literal["rows", "wanted"]] = {}
        self.page_bytes = 0
        self._layers: dict[Op, NDArray[np.int64]] = {}  # each cache write's offset in a page
        self.calls: list[Call] = []
        for op in plan.ops:
            narrowed = isinstance(op, nodes.Select) or any(self.counts[x] == "wanted" for x in op.inputs.values())
            self.counts[op] = "wanted" if narrowed else "rows"
            stride = 0 if isinstance(op, nodes.CacheWrite) else row_stride(op.width, is_quantized(op))
            self.buffers[op] = Buffer((MOST_ROWS + SPARE_ROWS) * stride)
            self.calls += self._lower(op)

    def _lower(self, op: Op) -> Iterator[Call]:
        of = {name: self.buffers[source] for name, source in op.inputs.items()}
        out, count = self.buffers[op], self.counts[op]
        arguments: tuple[Argument, ...]

        def by_row(kernel: Kernel, *arguments: Argument) -> Call:
            return Call(op, kernel, (*arguments, out), out, count)

        match op:
            case nodes.Input():
                pass
            case nodes.Embed():
                yield by_row(EmbedKernel(Matrix(op.table.type, *op.table.shape)), "row_table", op.table)
            case nodes.Select():
                yield by_row(elementwise.SelectKernel(op.width), "wanted_table", of["x"])
            case nodes.Quantize():
                yield by_row(elementwise.CopyKernel(op.width, quantize=True), of["x"])
            case nodes.RmsNorm():
                yield by_row(elementwise.RmsNormKernel(op.width, op.quantize, op.epsilon), of["x"], op.weight)
            case nodes.Add():
                yield by_row(elementwise.AddKernel(op.width), of["x"], of["y"])
            case nodes.SwiGlu():
                yield by_row(elementwise.SwiGluKernel(op.width), of["gate"], of["up"])
            case nodes.Angles():
                steps = np.pad(rope.phase_steps(op.frequencies), (0, 8))
                yield by_row(rope.AnglesKernel(op.width // 2), "row_table", steps)
            case nodes.Rope():
                yield by_row(rope.RopeKernel(op.width, op.angles.width // 2), of["x"], of["angles"])
            case nodes.Sample():
                yield by_row(SampleKernel(op.logits.width), "wanted_table", of["logits"])
            case nodes.MatMul():
                assert op.x.width == op.weight.shape[1] and is_quantized(op.x) == op.weight.type.quantized
                kernel = MatMulKernel(
                    op.weight.type, op.width, op.x.width, 1, bool(op.gate), "residual" in of, op.quantize
                )
                arguments = (count, of["x"], out, of.get("residual"), op.weight, op.gate)
                yield Call(
                    op, kernel, arguments, out, "any_rows" if count == "rows" else "any_wanted", kernel.matrix.strips
                )
            case nodes.CacheWrite():
                shape = heads.Heads(self._codec, op.head_dim, op.heads)
                self._layers[op] = np.array([self.page_bytes], np.int64)
                self.page_bytes += shape.layer_bytes
                arguments = ("rows", "row_table", of["keys"], of["values"], of.get("angles"), self._layers[op])
                yield Call(op, heads.CacheWriteKernel(shape, "angles" in of), arguments, out, "rows", op.heads)
            case nodes.Attention():
                yield from self._lower_attention(op, of, out)
            case _:
                raise NotImplementedError(type(op).__name__)

    def _lower_attention(self, op: nodes.Attention, of: dict[str, Buffer], out: Buffer) -> Iterator[Call]:
        shape = heads.Heads(self._codec, op.cache.head_dim, op.cache.heads, op.width // op.cache.width)
        queries, states = Buffer(shape.queries_bytes), Buffer(MOST_SLOTS * shape.slot_bytes)
        prepare, merge = heads.QueryKernel(shape, "angles" in of, op.scale), heads.MergeKernel(shape, op.quantize)
        yield Call(op, prepare, ("rows", of["queries"], of.get("angles"), queries), queries, "rows", shape.kv_heads)
        arguments = ("units", "unit_table", "row_table", queries, states, self._layers[op.cache], of["cache"])
        yield Call(op, AttentionKernel(shape, prefill=False), arguments, states, "units", shape.kv_heads)  # type: ignore[arg-type]
        yield Call(op, merge, ("rows", "row_table", states, out), out, "rows", merge.pieces)
