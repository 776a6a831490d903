"""What there is to tune in a plan: each distinct kernel, cut loose from the model."""

from collections import Counter
from dataclasses import dataclass, replace

from tunefork.devices.cpu.executor import GENERATING_SHAPES
from tunefork.devices.cpu.lowering import Lowering
from tunefork.kernels.cpu.kernel import Kernel
from tunefork.kernels.cpu.tables import MOST_ROWS
from tunefork.ops.nodes import Attention, CacheWrite, Input, MatMul, Op, Quantize
from tunefork.ops.plan import Plan
from tunefork.quant.kv import KvCodec

DEPTH = 4096  # attention is tuned at this many positions

_SHARE_OF_WORK = {1: 0.45, 2: 0.04, 8: 0.06, MOST_ROWS: 0.45}  # of an agent's time, roughly, by row class


@dataclass(frozen=True)
class Problem:
    kernel: Kernel  # untuned
    op: MatMul | Attention  # reads nothing but `Input`s
    codec: KvCodec
    rows: int
    importance: float  # its estimated share of a session's time

    @property
    def title(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows > 1)}"
        if isinstance(self.op, Attention):
            return f"attention {self.codec} {self.op.width // self.op.cache.head_dim}x{self.op.cache.head_dim}, {rows}"
        return f"{'gated ' * bool(self.op.gate)}matmul {self.op.weight.type} {self.op.width}x{self.op.x.width}, {rows}"

    def least_seconds(self, limits: dict[str, float]) -> float:
        integer = self.codec.integer if isinstance(self.op, Attention) else self.op.weight.type.quantized
        rate = limits["integer_rate" if integer else "float_rate"]
        return max(self.bytes_read / limits["bandwidth"], self.multiplies / rate)

    @property
    def bytes_read(self) -> int:
        if isinstance(self.op, Attention):
            return self.op.cache.heads * DEPTH // 32 * self.codec.tile_bytes(self.op.cache.head_dim)
        return len(self.op.weights) * self.op.width * self.op.weight.type.row_bytes(self.op.x.width)

    @property
    def multiplies(self) -> int:
        if isinstance(self.op, Attention):
            return self.rows * self.op.width * (2 * DEPTH - self.rows + 1)
        return self.rows * len(self.op.weights) * self.op.width * self.op.x.width


def find_problems(plan: Plan, codec: KvCodec) -> list[Problem]:
    """The most important first."""
    calls, problems = Lowering(plan, codec).calls, dict[Kernel, Problem]()
    importance = Counter[Kernel]()
    tunable = [call for call in calls if isinstance(call.op, MatMul | Attention) and call.kernel.space]
    counts = Counter((call.kernel, call.count) for call in tunable)
    for shape in GENERATING_SHAPES:
        costs = Counter[Kernel]()
        for call in {(call.kernel, call.count): call for call in tunable}.values():
            assert isinstance(call.op, MatMul | Attention)
            kernel, rows = call.variant(shape), shape.wanted if call.count == "any_wanted" else shape.rows
            timed_rows = (64 if shape.prefill else 1) if isinstance(call.op, Attention) else rows
            problem = problems.setdefault(kernel, Problem(kernel, _isolated(call.op), codec, timed_rows, 0.0))
            costs[kernel] += counts[call.kernel, call.count] * max(
                problem.bytes_read * 8, problem.multiplies * rows // problem.rows
            )
        for kernel, cost in costs.items():
            importance[kernel] += round(1e6 * _SHARE_OF_WORK[shape.rows] * cost / costs.total())
    return [replace(problems[kernel], importance=(1 + parts) / 1e6) for kernel, parts in importance.most_common()]


def _isolated(op: MatMul | Attention) -> MatMul | Attention:
    def fresh(op: Op) -> dict[str, Op]:
        return {name: Input(name, source.width) for name, source in op.inputs.items()}

    if isinstance(op, Attention):
        cache: CacheWrite = op.cache.reading(fresh(op.cache))
        return op.reading(fresh(op) | {"cache": cache} | ({"angles": cache.angles} if cache.angles else {}))
    inputs = fresh(op)
    return op.reading(inputs | {"x": Quantize(inputs["x"])} if op.weight.type.quantized else inputs)
