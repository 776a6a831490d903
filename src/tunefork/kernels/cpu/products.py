"""The arithmetic of a matmul: one block of some weight tiles, times the same columns of some rows.

This fixes the rounding for every row count and knob. Integer sums are exact within a run, and each run is then
added to its float sum in column order.
"""

from collections.abc import Iterator
from dataclasses import replace

from tunefork.kernels.cpu import rows
from tunefork.kernels.cpu.formats import Block, Field, FloatFormat, IntegerFormat, Run
from tunefork.lang.builder import Builder, Variable
from tunefork.lang.dots import DotSum
from tunefork.lang.values import FLOATS, INTS, VECTOR, Pointer
from tunefork.quant.activations import BLOCK, LARGEST_CODE

Sums = list[list[Variable]]  # by row, then by tile


def input_bytes(form: FloatFormat | IntegerFormat) -> int:
    """How much of a row one block of weights meets."""
    return 4 if isinstance(form, FloatFormat) else form.columns // BLOCK * rows.QUANTIZED_BLOCK_BYTES


def accumulate(
    k: Builder, form: FloatFormat | IntegerFormat, tiles: list[Pointer], inputs: list[Pointer], sums: Sums
) -> None:
    if isinstance(form, FloatFormat):
        weights = [form.decode(Block(k, tile)) for tile in tiles]
        for row, row_sums in zip(inputs, sums):
            x = row.broadcast(FLOATS)
            for weight, total in zip(weights, row_sums):
                total.value = k.chip.fma(weight, x, total.value)
        return
    for index, runs in enumerate(zip(*(form.decode(Block(k, tile)) for tile in tiles))):
        block, column = divmod(index * form.run, BLOCK)
        _accumulate_run(k, form, runs, [row + block * rows.QUANTIZED_BLOCK_BYTES for row in inputs], column, sums)


def _accumulate_run(
    k: Builder, form: IntegerFormat, runs: tuple[Run, ...], blocks: list[Pointer], column: int, sums: Sums
) -> None:
    dots = [[DotSum(k, form.largest * LARGEST_CODE, signed=form.signed) for _ in runs] for _ in blocks]
    for quad in range(form.run // 4):
        codes = [run.codes(quad) for run in runs]
        for block, row_dots in zip(blocks, dots):
            x = block.broadcast(INTS, rows.CODES + column + 4 * quad)
            for weights, dot in zip(codes, row_dots):
                dot.add(weights, x)
    for block, row_dots, row_sums in zip(blocks, dots, sums):
        x_scale = block.broadcast(FLOATS, rows.SCALE)
        x_sum = block.broadcast(FLOATS, rows.SUM if form.run == BLOCK else rows.HALF_SUMS + column // 4)
        for run, dot, total in zip(runs, row_dots, row_sums):
            product = dot.total().to(FLOATS)
            product = k.chip.fma(product, x_scale, x_sum * -form.zero) if form.zero else product * x_scale
            total.value = k.chip.fma(product, run.scale, total.value)
            if run.offset is not None:
                total.value = k.chip.fma(x_sum, run.offset, total.value)


def staged(form: IntegerFormat) -> IntegerFormat:
    """The format of weights that were decoded once for many rows: by run, a byte for each code, then the floats."""
    length = form.run + 4 + 4 * form.has_offset

    def run_at(block: Block, start: int) -> Run:
        offset = block.load(FLOATS, start + form.run + 4) if form.has_offset else None
        return Run(lambda quad: block.load(INTS, start + 4 * quad), block.load(FLOATS, start + form.run), offset)

    def decode(block: Block) -> Iterator[Run]:
        return (run_at(block, run * length) for run in range(BLOCK // form.run))

    return replace(form, columns=BLOCK, fields=(Field(length, 4),) * (BLOCK // form.run), decode=decode)


def stage(k: Builder, form: IntegerFormat, block: Pointer, target: Pointer) -> None:
    """Decode one block into the `staged` format."""
    for run in form.decode(Block(k, block)):
        floats = [run.scale] if run.offset is None else [run.scale, run.offset]
        vectors = [run.codes(quad) for quad in range(form.run // 4)] + floats
        rows.store_vectors(target, vectors)
        target += len(vectors) * VECTOR
