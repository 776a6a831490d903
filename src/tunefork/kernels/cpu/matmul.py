"""Implements `MatMul`, for every tensor type and row count."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tunefork.kernels.cpu import products
from tunefork.kernels.cpu.formats import FORMATS, FloatFormat, IntegerFormat, packed_rows
from tunefork.kernels.cpu.kernel import Kernel, round_up
from tunefork.kernels.cpu.rows import SPARE_ROWS, load_block, row_stride, store_block
from tunefork.kernels.cpu.tables import MOST_ROWS
from tunefork.lang import maths
from tunefork.lang.builder import Builder, Cell
from tunefork.lang.values import FLOATS, I64, LANES, LINE, VECTOR, Index, Pointer, Value
from tunefork.quant.activations import BLOCK
from tunefork.quant.types import TensorType

ROW_CLASSES = (1, 2, 8, MOST_ROWS)  # each variant is tuned for steps of up to so many rows


@dataclass(frozen=True)
class MatMulKernel(Kernel):
    """An item is a strip of outputs, for all rows. Its sums gather in scratch, and then are finished and stored.

    A few rows are bound by memory, and decode the weights in registers as they stream past. Many rows are bound by
    arithmetic, and first decode a panel of the strip into scratch, once for all of them.
    """

    type: TensorType
    outputs: int
    columns: int
    row_class: int
    gated: bool = False
    residual: bool = False
    quantize: bool = False

    strip: int = BLOCK  # outputs in an item
    tiles: int = 1  # weight tiles that are in registers together
    rows: int = 1  # and input rows
    panel: int = 0  # columns decoded at a time, or 0 to decode in registers
    ahead: int = 0  # how many bytes ahead weights are prefetched

    def with_defaults(self) -> Self:
        if not self.type.quantized:
            return replace(self, tiles=4 if self.row_class == 1 else 2, rows=min(self.row_class, 4), ahead=2048)
        if self.row_class == MOST_ROWS:
            return replace(self, tiles=2, rows=4, panel=512)
        return replace(self, rows=min(self.row_class, 4), ahead=2048)

    @property
    def space(self) -> dict[str, tuple[int, ...]]:
        many = self.row_class == MOST_ROWS
        space = {
            "tiles": (1, 2, 4),
            "rows": (3, 4, 5, 6, 8) if many else tuple(count for count in (1, 2, 4) if count <= self.row_class),
            "strip": (32, 64, 128),
        }
        if many and self.type.quantized:
            return space | {"panel": (256, 512, 1024, 2048)}
        return space | {"ahead": (512, 1024, 2048, 4096, 8192)}

    @property
    def legal(self) -> bool:
        return packed_rows(self.outputs) % self.strip == 0 and self.tiles * self.rows <= 12

    @property
    def items(self) -> int:
        return packed_rows(self.outputs) // self.strip

    @property
    def scratch_bytes(self) -> int:
        return self._sums_bytes + self.strip // LANES * self._staged_tile_bytes

    @property
    def _matrices(self) -> int:
        return 1 + self.gated

    @property
    def _sums_stride(self) -> int:
        return 4 * self.strip

    @property
    def _sums_bytes(self) -> int:
        return self._matrices * (self.row_class + SPARE_ROWS) * self._sums_stride

    @property
    def _tile_bytes(self) -> int:
        return LANES * self.type.row_bytes(self.columns)

    @property
    def _staged_tile_bytes(self) -> int:
        form = FORMATS[self.type]
        return self.panel // BLOCK * products.staged(form).block_bytes if isinstance(form, IntegerFormat) else 0

    def generate(self, k: Builder) -> None:
        count_cell, x, out, residual = k.arguments(4)  # then the weight, and the gate if there is one
        count, form, matrix_sums = count_cell.load(I64), FORMATS[self.type], self._sums_bytes // self._matrices
        with k.loop(self._matrices) as matrix:
            strip = k.table.follow(8 * (4 + matrix)) + k.item * (self.strip // LANES * self._tile_bytes)
            sums = k.scratch + matrix * matrix_sums
            with k.loop(count * self._sums_stride, step=VECTOR) as offset:
                sums.store(k.floats(), offset)
            if self.panel and isinstance(form, IntegerFormat):
                self._by_panels(k, form, strip, x, count, sums)
            else:
                self._in_registers(k, form, strip, x, count, sums)

        with k.loop(count) as row, k.loop(self.strip // BLOCK) as index:
            sums, block = k.scratch + row * self._sums_stride, k.item * (self.strip // BLOCK) + index
            y = load_block(sums, index)
            if self.gated:
                y = [maths.silu(k, gate) * up for gate, up in zip(load_block(sums + matrix_sums, index), y)]
            if self.residual:
                y = [a + b for a, b in zip(load_block(residual + row * row_stride(self.outputs), block), y)]
            store_block(k, out + row * row_stride(self.outputs, self.quantize), block, y, self.quantize)

    def _in_registers(
        self, k: Builder, form: FloatFormat | IntegerFormat, strip: Pointer, x: Pointer, count: Value, sums: Pointer
    ) -> None:
        def prefetch(tiles: Pointer, block: Value, _: Pointer) -> None:
            """One sweep in address order, however many tiles are read side by side."""
            step = self.tiles * form.block_bytes
            k.prefetch(tiles + block * step + ((self.tiles - 1) * self._tile_bytes + self.ahead), step)

        with k.loop(count, step=self.rows) as row:
            self._sweep(k, form, strip, self._tile_bytes, self.columns // form.columns, x, row, sums, prefetch)

    def _by_panels(
        self, k: Builder, form: IntegerFormat, strip: Pointer, x: Pointer, count: Value, sums: Pointer
    ) -> None:
        staged, panel = products.staged(form), k.scratch + self._sums_bytes
        blocks, per_panel, growth = self.columns // form.columns, self.panel // form.columns, form.columns // BLOCK
        # The next strip arrives a few lines at a time, and all of it during a step of half the most rows.
        strip_bytes, fetched = self.strip // LANES * self._tile_bytes, k.variable(0)
        lines = round_up(self.strip * self.type.row_bytes(self.panel) * self.rows // (MOST_ROWS // 2), LINE)

        def prefetch(_: Pointer, __: Value, inputs: Pointer) -> None:
            """The next rows, which this thread may not have seen since the last strip."""
            for row in range(self.rows, 2 * self.rows):
                k.prefetch(inputs + row * row_stride(self.columns, True), LINE)

        with k.loop(blocks, step=per_panel) as first:
            length = (blocks - first).min(per_panel)
            with k.loop(self.strip // LANES) as tile, k.loop(length) as block:
                source = strip + tile * self._tile_bytes + (first + block) * form.block_bytes
                products.stage(
                    k, form, source, panel + tile * self._staged_tile_bytes + block * growth * staged.block_bytes
                )
            with k.loop(count, step=self.rows) as row:
                k.prefetch(strip + strip_bytes + fetched.value, lines)
                fetched.value = (fetched.value + lines).min(strip_bytes)
                inputs = x + first * products.input_bytes(form)
                self._sweep(k, staged, panel, self._staged_tile_bytes, length * growth, inputs, row, sums, prefetch)

    def _sweep(
        self,
        k: Builder,
        form: FloatFormat | IntegerFormat,
        strip: Pointer,
        tile_bytes: int,
        blocks: Index,
        x: Pointer,
        row: Value,
        sums: Pointer,
        prefetch: Callable[[Pointer, Value, Pointer], None],
    ) -> None:
        """Add the products of a register tile of rows with the whole strip to their sums."""
        stride = row_stride(self.columns, self.type.quantized)
        with k.loop(self.strip // LANES, step=self.tiles) as tile:
            corner, tiles = sums + row * self._sums_stride + tile * VECTOR, strip + tile * tile_bytes
            cells = [
                [corner + (r * self._sums_stride + t * VECTOR) for t in range(self.tiles)] for r in range(self.rows)
            ]
            crowded = self.type.quantized and self.tiles * self.rows > 4  # integer sums need the registers more
            totals = [[Cell(cell) if crowded else k.variable(cell.load(FLOATS)) for cell in row] for row in cells]
            with k.loop(blocks) as block:
                weights, inputs = (
                    tiles + block * form.block_bytes,
                    x + row * stride + block * products.input_bytes(form),
                )
                prefetch(tiles, block, inputs)
                products.accumulate(
                    k,
                    form,
                    [weights + t * tile_bytes for t in range(self.tiles)],
                    [inputs + r * stride for r in range(self.rows)],
                    totals,
                )
            for row_cells, row_totals in zip(cells, totals):
                for cell, total in zip(row_cells, row_totals):
                    cell.store(total.value)
