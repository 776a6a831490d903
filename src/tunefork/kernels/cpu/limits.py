"""Kernels that do one thing as fast as the machine can, to measure the limits that real kernels are held against."""

from dataclasses import dataclass

from tunefork.kernels.cpu.kernel import Kernel
from tunefork.lang.builder import Builder
from tunefork.lang.values import FLOATS, INTS, LANES, LINE, VECTOR

ITEM_BYTES = 2**16
_CHAINS, _ROUNDS = 12, 4096


@dataclass(frozen=True)
class ReadKernel(Kernel):
    """An item reads `ITEM_BYTES`."""

    ahead: int

    @property
    def scratch_bytes(self) -> int:
        return VECTOR

    def generate(self, k: Builder) -> None:
        (data,) = k.arguments(1)
        seen = k.variable(k.constant(INTS, 0))
        with k.loop((k.item + 1) * ITEM_BYTES, start=k.item * ITEM_BYTES, step=2 * LINE) as offset:
            k.prefetch(data + offset + self.ahead, 2 * LINE if self.ahead else 0)
            for part in range(0, 2 * LINE, VECTOR):
                seen.value ^= (data + offset).load(INTS, part)
        k.scratch.store(seen.value)


@dataclass(frozen=True)
class MultiplyKernel(Kernel):
    """An item does `multiplies` multiply-adds in registers: of bytes, or of floats."""

    integer: bool

    @property
    def multiplies(self) -> int:
        return _ROUNDS * _CHAINS * (VECTOR if self.integer else LANES)

    @property
    def scratch_bytes(self) -> int:
        return 7 * VECTOR

    def generate(self, k: Builder) -> None:
        kind = INTS if self.integer else FLOATS
        sums = [k.variable(k.constant(kind, chain)) for chain in range(_CHAINS)]
        with k.loop(_ROUNDS) as turn:
            operands = k.scratch + (turn & 1) * 4  # not the same each time, so that no product is hoisted
            lefts = [operands.broadcast(kind, n * VECTOR) for n in range(2)]
            for n, pair in enumerate(zip(sums[::2], sums[1::2])):
                right = operands.broadcast(kind, 8 + 8 * n)
                for left, total in zip(lefts, pair):
                    total.value = (k.chip.dot if self.integer else k.chip.fma)(left, right, total.value)
        k.scratch.store(sum((total.value for total in sums[1:]), sums[0].value), 6 * VECTOR)
