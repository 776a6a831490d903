"""CUDA's matrix units, on operands that a warp holds in registers, and the halves that go into them.

Lane 4 g + t holds words of rows g and g + 8 of the left operand, and of row g of the right one. Which columns those
are does not matter, so long as lanes with one t agree. So operands can come from memory as they lie.
"""

from collections.abc import Sequence

from tunefork.lang.simt.builder import Builder
from tunefork.lang.simt.values import Operand, Value

WARP = 32

_BOTH = 0x10001
_UNIT = 1024  # from here to 2048, a half's last bit is worth 1, so that its low bits are a code
_UNIT_BITS = 0x6400


class Fragment:
    """Sums of 16 rows of the left operand by 8 of the right: floats of halves, or integers of signed bytes."""

    def __init__(self, k: Builder, *, integer: bool = False) -> None:
        self._k = k
        self.sums = [[k.variable(0 if integer else 0.0) for _ in range(2)] for _ in range(2)]
        """For rows g and g + 8, by the right operand's rows 2 t and 2 t + 1."""

    def add(self, upper: Sequence[Value], lower: Sequence[Value], right: Sequence[Value]) -> None:
        """The products of an even number of words from each row."""
        sums = [total.place for row in self.sums for total in row]
        for n in range(0, len(right), 2):
            operands = *sums, upper[n], lower[n], upper[n + 1], lower[n + 1], *right[n : n + 2]
            self._k.trace.state(f"multiply({', '.join(map(str, operands))});")


def code_pairs(word: Value, bits: int, zeros: Value) -> list[Value]:
    """A word's unsigned codes as halves, less their `zero_pair`: each of its low half, beside that of its high half."""
    codes = (word >> shift & ((1 << bits) - 1) * _BOTH | _UNIT_BITS * _BOTH for shift in range(0, 16, bits))
    return [pair.apply("subtract_halves", zeros) for pair in codes]


def zero_pair(k: Builder, low: Operand, high: Operand) -> Value:
    """Of whole numbers below 1024."""
    if isinstance(low, Value) or isinstance(high, Value):
        return (k.constant(low) + float(_UNIT)).beside(k.constant(high) + float(_UNIT))
    return k.constant((_UNIT_BITS + int(low)) | (_UNIT_BITS + int(high)) << 16)


def scaled(halves: Value, scales: Value, offsets: Value) -> Value:
    return halves.apply("scale_halves", scales, offsets)


def interleaved(first: Value, second: Value) -> list[Value]:
    """The low 16 bits of both in one word, and the high ones in another."""
    return [first.apply("permute_bytes", second, selector) for selector in (0x5410, 0x7632)]
