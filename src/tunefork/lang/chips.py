"""The operations whose best form depends on the chip. `Portable` defines them in plain IR; a chip overrides some."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tunefork.lang.values import (
    BYTES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    Pointer,
    Value,
    constant,
    intrinsic,
    vector,
)

ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits of the sum
LARGEST_HALF = 65504.0


class Portable:
    def __init__(self, builder: Any, has_fma: bool) -> None:
        self._builder, self._has_fma = builder, has_fma

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a * b + c. Without the instruction it rounds twice, since LLVM would call the C library."""
        return intrinsic(self._builder, "llvm.fma.v8f32", FLOATS, a, b, c) if self._has_fma else a * b + c

    def round(self, x: Value) -> Value:
        """The nearest integers, ties to even, for magnitudes under 2**22. NaN gives some integer."""
        return (x + ROUNDER).view(INTS) - x.like(ROUNDER).view(INTS)

    def from_half(self, bits: Value) -> Value:
        """Eight IEEE halves, given as 16-bit integers, as floats."""
        wide = bits.to(INTS, signed=False)
        magnitude = wide & 0x7FFF
        normal = (magnitude << 13) + (magnitude >= 0x7C00).pick(wide.like(224 << 23), 112 << 23)
        subnormal = (magnitude.to(FLOATS) * 2.0**-24).view(INTS)
        return ((magnitude < 0x400).pick(subnormal, normal) | (wide & 0x8000) << 16).view(FLOATS)

    def to_half(self, x: Value) -> Value:
        """Floats as the bits of the nearest finite halves. NaN stays NaN."""
        magnitude = abs(x).min(LARGEST_HALF)
        bits = magnitude.view(INTS)
        normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
        rounded = (magnitude < 2.0**-14).pick(self.round(magnitude * 2.0**24), normal)
        return (x.equals(x).pick(rounded, 0x7E00) | x.view(INTS) >> 16 & 0x8000).to(vector(I16))

    def narrow(self, parts: list[Value]) -> Value:
        """Four vectors of integers from -128 to 127 as one vector of bytes, in order."""
        a, b, c, d = (part.to(vector(I8)) for part in parts)
        return a.shuffle(range(2 * LANES), b).shuffle(range(4 * LANES), c.shuffle(range(2 * LANES), d))

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        """For each byte, which is from 0 to 15, that entry of a table of bytes."""
        indices = nibbles.view(BYTES)
        entries = [indices.like(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            entries = [(indices & bit).equals(0).pick(a, b) for a, b in zip(entries[::2], entries[1::2])]
        return entries[0].view(INTS)

    def repeat(self, quad: Pointer) -> Value:
        """The four bytes at an address, in every lane."""
        return quad.broadcast().view(INTS)

    def multiply(self, unsigned: Value, signed: Value) -> Value:
        """Four byte products in each lane, as a narrow sum that only `extend` and `total` can read.

        Narrow sums are what makes this fast, so the caller must keep a promise. In each lane, take the first two
        products as one half and the last two as the other. Each half must fit in 16 signed bits, and so must its
        sum over a whole chain of `extend`s. On the way, that sum may wrap.
        """
        a, b = unsigned.view(SHORTS), signed.view(SHORTS)
        return ((a & 0xFF) * (b << 8).shift_signed(8) + (a >> 8) * b.shift_signed(8)).view(INTS)

    def multiply_signed(self, left: Value, right: Value) -> Value:
        """`multiply` for two signed operands. `right` never holds -128."""
        a, b = left.view(SHORTS), right.view(SHORTS)
        even = (a << 8).shift_signed(8) * (b << 8).shift_signed(8)
        return (even + a.shift_signed(8) * b.shift_signed(8)).view(INTS)

    def extend(self, narrow: Value, more: Value) -> Value:
        return self.pin(narrow.view(SHORTS) + more.view(SHORTS)).view(INTS)

    def total(self, narrow: Value) -> Value:
        return (narrow << 16).shift_signed(16) + narrow.shift_signed(16)

    def pin(self, x: Value) -> Value:
        """The same value, computed in the order written. LLVM would otherwise reorder sums into register spills."""
        return x

    def pause(self) -> None:
        """Tell the core that this thread is only waiting."""

    @contextmanager
    def flushing_to_zero(self, cell: Pointer) -> Iterator[None]:
        """Treat subnormal floats as zero inside the block. `cell` is eight bytes of the thread's own memory."""
        yield


class Arm64(Portable):
    def pause(self) -> None:
        intrinsic(self._builder, "llvm.aarch64.isb", ir.VoidType(), constant(self._builder, I32, 15))

    @contextmanager
    def flushing_to_zero(self, cell: Pointer) -> Iterator[None]:
        before = intrinsic(self._builder, "llvm.aarch64.get.fpcr", I64)
        intrinsic(self._builder, "llvm.aarch64.set.fpcr", ir.VoidType(), before.like(1 << 24))
        yield
        intrinsic(self._builder, "llvm.aarch64.set.fpcr", ir.VoidType(), before)


class X64(Portable):
    def pause(self) -> None:
        intrinsic(self._builder, "llvm.x86.sse2.pause", ir.VoidType())

    @contextmanager
    def flushing_to_zero(self, cell: Pointer) -> Iterator[None]:
        intrinsic(self._builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), cell)
        cell.store(constant(self._builder, I32, 0x9FC0), 4)  # no traps, round to nearest, FTZ and DAZ
        intrinsic(self._builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cell + 4)
        yield
        intrinsic(self._builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cell)


class Avx2(X64):
    def round(self, x: Value) -> Value:
        return intrinsic(self._builder, "llvm.x86.avx.cvt.ps2dq.256", INTS, x)

    def from_half(self, bits: Value) -> Value:
        return Value(self._builder, self._builder.fpext(bits.view(vector(ir.HalfType())).node, FLOATS))

    def to_half(self, x: Value) -> Value:
        finite = x.clamp(-LARGEST_HALF, LARGEST_HALF)
        return Value(self._builder, self._builder.fptrunc(finite.node, vector(ir.HalfType()))).view(vector(I16))

    def narrow(self, parts: list[Value]) -> Value:
        low, high = (intrinsic(self._builder, "llvm.x86.avx2.packssdw", SHORTS, *parts[i : i + 2]) for i in (0, 2))
        packed = intrinsic(self._builder, "llvm.x86.avx2.packsswb", BYTES, low, high)
        return packed.view(INTS).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(BYTES)  # packs work within 128-bit halves

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        entries = constant(self._builder, BYTES, [*table, *table])
        return intrinsic(self._builder, "llvm.x86.avx2.pshuf.b", BYTES, entries, nibbles.view(BYTES)).view(INTS)

    def repeat(self, quad: Pointer) -> Value:
        """Kept as a float broadcast, which on AMD's cores is only a load. The integer one also takes a vector unit."""
        return self.pin(quad.broadcast()).view(INTS)

    def multiply(self, unsigned: Value, signed: Value) -> Value:
        halves = intrinsic(self._builder, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, unsigned.view(BYTES), signed.view(BYTES))
        return self.pin(halves).view(INTS)

    def multiply_signed(self, left: Value, right: Value) -> Value:
        left, right = left.view(BYTES), right.view(BYTES)
        return self.multiply(left.max(-left), intrinsic(self._builder, "llvm.x86.avx2.psign.b", BYTES, right, left))

    def total(self, narrow: Value) -> Value:
        halves = narrow.view(SHORTS)
        return intrinsic(self._builder, "llvm.x86.avx2.pmadd.wd", INTS, halves, halves.like(1))

    def pin(self, x: Value) -> Value:
        return Value(self._builder, self._builder.asm(ir.FunctionType(x.type, [x.type]), "", "=x,0", [x.node], True))
