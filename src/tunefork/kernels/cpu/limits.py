"""Kernels that do one thing as fast as the machine can, to measure the limits that real kernels are held against."""

from dataclasses import dataclass

from tunefork.kernels.cpu.kernel import Kernel
from tunefork.lang.builder import Builder
from tunefork.lang.values import FLOATS, INTS, LANES, LINE, VECTOR

ITEM_BYTES = 2**16
_CHAINS, _ROUNDS = 9, 4096


@dataclass(frozen=True)
class ReadKernel(Kernel):
    """An item reads `ITEM_BYTES`, in equal parts from streams that are `distance` apart."""

    streams: int
    distance: int
    ahead: int

    @property
    def scratch_bytes(self) -> int:
        return VECTOR

    def generate(self, k: Builder) -> None:
        (data,) = k.arguments(1)
        seen, part = k.variable(k.constant(INTS, 0)), ITEM_BYTES // self.streams
        with k.loop((k.item + 1) * part, start=k.item * part, step=LINE) as offset:
            for line in (data + offset + stream * self.distance for stream in range(self.streams)):
                k.prefetch(line + self.ahead if self.ahead else None, LINE)
                seen.value ^= line.load(INTS) ^ line.load(INTS, VECTOR)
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
        sums = [k.variable(k.floats(chain)) for chain in range(_CHAINS)]
        with k.loop(_ROUNDS) as turn:
            operands = k.scratch + (turn & 1) * 4  # not the same each time, so that no product is hoisted
            right = [operands.broadcast(8 * n) for n in range(3)]
            for first in range(0, _CHAINS, len(right)):
                group, left = sums[first:][: len(right)], k.chip.repeat(operands + (24 + 8 * first)).view(FLOATS)
                if self.integer:
                    for total, products in zip(group, [k.chip.multiply(left, x) for x in right]):
                        total.value = k.chip.extend(total.value, products).view(FLOATS)
                else:
                    for total, x in zip(group, right):
                        total.value = k.chip.fma(left, x, total.value)
        k.scratch.store(sum((total.value for total in sums[1:]), sums[0].value), 6 * VECTOR)
