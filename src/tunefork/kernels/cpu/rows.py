"""How rows of activations lie in memory.

A row is floats, or quantized blocks: a scale; the scaled sums of the codes, over the block and over each half of it;
then 32 signed codes. Rows are padded, so kernels read and write whole blocks and mask only where padding would count.
"""

from collections.abc import Sequence

from tunefork.kernels.cpu.kernel import round_up
from tunefork.lang import maths
from tunefork.lang.builder import Builder
from tunefork.lang.values import FLOATS, LANES, LINE, VECTOR, Index, Pointer, Value
from tunefork.quant.activations import BLOCK, LARGEST_CODE, TINY

SCALE, SUM, HALF_SUMS, CODES = 0, 4, 8, 16
QUANTIZED_BLOCK_BYTES = CODES + BLOCK
SPARE_ROWS = 8  # a tile of rows may read this far beyond the last one


def block_bytes(quantized: bool) -> int:
    return QUANTIZED_BLOCK_BYTES if quantized else 4 * BLOCK


def block_count(width: int) -> int:
    return -(-width // BLOCK)


def row_stride(width: int, quantized: bool = False) -> int:
    """One line more than the row needs keeps neighbouring rows out of the same cache sets."""
    return round_up(block_count(width) * block_bytes(quantized), LINE) + LINE


def load_vectors(source: Pointer, count: int) -> list[Value]:
    return [source.load(FLOATS, index * VECTOR) for index in range(count)]


def store_vectors(target: Pointer, vectors: Sequence[Value]) -> None:
    for index, vector in enumerate(vectors):
        target.store(vector, index * VECTOR)


def load_block(row: Pointer, block: Index) -> list[Value]:
    return load_vectors(row + block * block_bytes(False), BLOCK // LANES)


def store_block(k: Builder, row: Pointer, block: Index, vectors: Sequence[Value], quantized: bool) -> None:
    target = row + block * block_bytes(quantized)
    if not quantized:
        store_vectors(target, vectors)
        return
    peak = maths.largest(*map(abs, vectors))
    scale = k.floats(TINY).max(peak * (1 / LARGEST_CODE))  # in this order, a NaN survives
    inverse = 1.0 / scale
    codes = [k.chip.round(x * inverse) for x in vectors]
    low, high = maths.total(*codes[:2]), maths.total(*codes[2:])
    target.store(scale.lane(0), SCALE)
    for offset, total in ((SUM, low + high), (HALF_SUMS, low), (HALF_SUMS + 4, high)):
        target.store((total.to(FLOATS) * scale).lane(0), offset)
    target.store(k.chip.narrow(codes), CODES)
