"""Kernels that do one thing as fast as the machine can, to measure the limits that real kernels are held against."""

from dataclasses import dataclass

from tunefork.kernels.cpu.kernel import Kernel
from tunefork.lang.builder import Builder
from tunefork.lang.values import F32, I32, INTS, LANES, LINE, VECTOR, Value, vector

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
                k.prefetch(line + self.ahead if self.ahead else None, LINE, far=True)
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
        return 8 * VECTOR

    def generate(self, k: Builder) -> None:
        pairs = k.chip.pairs if self.integer or k.chip.pairs == "tiles" else ""
        lanes, chains = LANES * (2 if pairs == "tiles" else 1), 12 if k.chip.accumulates else _CHAINS
        floats, ints = vector(F32, lanes), vector(I32, lanes)

        def multiply_add(total: Value, left: Value, right: Value) -> Value:
            if not self.integer:
                return k.chip.fma(left, right, total)
            total, left, right = (x.view(ints) for x in (total, left, right))
            if pairs == "rows":
                return k.chip.multiply_add_rows(total, left, right.halves()[0]).view(floats)
            return k.chip.multiply_add(total, left, right).view(floats)

        sums = [k.variable(k.constant(floats, chain)) for chain in range(chains)]
        with k.loop(_ROUNDS * _CHAINS // chains // (2 if pairs else 1)) as turn:
            operands = k.scratch + (turn & 1) * 4  # not the same each time, so that no product is hoisted
            right = [operands.broadcast(8 * n).spread(lanes) for n in range(3)]
            for first in range(0, chains, len(right)):
                group = sums[first:][: len(right)]
                left = k.chip.repeat(operands + (24 + 8 * first)).spread(lanes).view(floats)
                if self.integer and not k.chip.accumulates:
                    for total, products in zip(group, [k.chip.multiply(left, x) for x in right]):
                        total.value = k.chip.extend(total.value, products).view(floats)
                else:
                    for total, x in zip(group, right):
                        total.value = multiply_add(total.value, left, x)
        k.scratch.store(sum((total.value for total in sums[1:]), sums[0].value), 6 * VECTOR)
