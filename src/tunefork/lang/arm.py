"""64-bit Arm chips. A vector is two of their 32 registers, and their own operations work on each half."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from llvmlite import ir

from tunefork.lang.chips import Portable
from tunefork.lang.values import BYTES, I8, I32, I64, INTS, LANES, SHORTS, Pointer, Value, constant, joined, vector

_HALF_INTS, _HALF_BYTES = vector(I32, LANES // 2), vector(I8, 2 * LANES)


class Arm64(Portable):
    def pause(self) -> None:
        self._call("llvm.aarch64.isb", ir.VoidType(), constant(self._builder, I32, 15))

    @contextmanager
    def flushing_to_zero(self, cell: Pointer) -> Iterator[None]:
        before = self._call("llvm.aarch64.get.fpcr", I64)
        self._call("llvm.aarch64.set.fpcr", ir.VoidType(), before.like(1 << 24))
        yield
        self._call("llvm.aarch64.set.fpcr", ir.VoidType(), before)


class Neon(Arm64):
    name, left_bytes, accumulates, long_multiplies, _has_halves = "neon", "signed", True, False, True

    def round(self, x: Value) -> Value:
        return joined([self._call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", _HALF_INTS, half) for half in x.halves()])[0]

    def shift_bytes(self, word: Value, distance: int) -> Value:
        """Zeros come in, so LLVM drops the mask of a high nibble."""
        return super().shift_bytes(word.view(BYTES), distance).view(INTS)

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        entries, halves = constant(self._builder, _HALF_BYTES, list(table)), nibbles.view(BYTES).halves()
        found = [self._call("llvm.aarch64.neon.tbl1.v16i8", _HALF_BYTES, entries, half) for half in halves]
        return joined(found)[0].view(INTS)

    def multiply(self, unsigned: Value, signed: Value) -> Value:
        return self.multiply_add(constant(self._builder, INTS, 0), unsigned, signed)

    def multiply_signed(self, left: Value, right: Value) -> Value:
        return self.multiply(left, right)

    def multiply_add(self, total: Value, left: Value, right: Value) -> Value:
        """With even and odd bytes apart, `smlal` gathers each half in its own 16 bits, and no pairs are left to add."""
        narrow = total.view(SHORTS)
        for first in range(2):
            a, b = (x.view(BYTES).shuffle(range(first, 4 * LANES, 2)).to(SHORTS) for x in (left, right))
            narrow = self.pin(narrow + a * b)
        return narrow.view(INTS)

    def total(self, narrow: Value) -> Value:
        halves = narrow.view(SHORTS).halves()
        return joined([self._call("llvm.aarch64.neon.saddlp.v4i32.v8i16", _HALF_INTS, half) for half in halves])[0]

    def pin(self, x: Value) -> Value:
        return joined([self._pin(half, "w") for half in x.halves()])[0]

    def anchor(self, address: Pointer) -> Pointer:
        return Pointer(self._builder, self._pin(Value(self._builder, address.node), "r").node)


class _Lane(Value):
    """One lane of a register, repeated. As the last operand of `sdot`, it costs no instruction."""


class NeonDot(Neon):
    name, wide_sums = "neon-dotprod", True

    def repeat_each(self, start: Pointer, first: int = 0) -> Iterator[Value]:
        for offset in count(first, 16):
            register = self._pin(start.load(_HALF_INTS, offset), "w")  # or LLVM may load each lane by itself
            yield from (_Lane(self._builder, register.shuffle([lane] * LANES).node) for lane in range(4))

    def multiply_add(self, total: Value, left: Value, right: Value) -> Value:
        if isinstance(left, _Lane):
            left, right = right, left
        return self._by_halves("sdot", total, left.view(BYTES).halves(), right.view(INTS).halves())

    def extend(self, narrow: Value, more: Value) -> Value:
        return narrow + more

    def total(self, narrow: Value) -> Value:
        return narrow

    def _by_halves(self, instruction: str, total: Value, lefts: Sequence[Value], rights: Sequence[Value]) -> Value:
        name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
        halves = zip(total.halves(), lefts, rights)
        sums = [self._call(name, _HALF_INTS, part, a.view(_HALF_BYTES), b.view(_HALF_BYTES)) for part, a, b in halves]
        return self.pin(joined(sums)[0])


class NeonMatrix(NeonDot):
    name, pairs = "neon-i8mm", "rows"

    def multiply_add_rows(self, total: Value, octets: Value, rows: Value) -> Value:
        return self._by_halves("smmla", total, [rows, rows], octets.view(BYTES).halves())
