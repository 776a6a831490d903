"""The `f16` codec. A tile is keys as [dimension, position], then values as [position, dimension]."""

from dataclasses import dataclass

from tunefork.kernels.cpu.kv_tiles import TILE_VECTORS, Tiles
from tunefork.kernels.cpu.rows import load_vectors, store_vectors
from tunefork.lang.builder import Builder
from tunefork.lang.values import F32, FLOATS, I16, LANES, VECTOR, Index, Pointer, Value, vector
from tunefork.quant.kv import TILE

_HALVES = 2 * LANES  # bytes in a vector of halves


@dataclass(frozen=True)
class HalfTiles(Tiles):
    @property
    def query_bytes(self) -> int:
        return VECTOR + 4 * self.dims

    def write(self, k: Builder, tile: Pointer, slot: Value, key: list[Value], value: list[Value]) -> None:
        for index, part in enumerate(map(k.chip.to_half, key)):
            for lane in range(LANES):
                (tile + 2 * slot).store(part.lane(lane), 2 * TILE * (index * LANES + lane))
        for index, part in enumerate(map(k.chip.to_half, value)):
            (tile + slot * (2 * self.dims)).store(part, self.key_bytes + index * _HALVES)

    def prepare_query(self, k: Builder, target: Pointer, query: list[Value], scale: float) -> None:
        target.store(k.constant(F32, scale))
        store_vectors(target + VECTOR, query)

    def score(self, k: Builder, tile: Pointer, queries: list[Pointer], scores: list[Pointer], width: int) -> None:
        with k.loop(TILE_VECTORS, step=width) as part:
            zeros = [[k.floats()] * width for _ in queries]
            factors = [query + VECTOR for query in queries]
            for target, row in zip(scores, _products(k, factors, tile + part * _HALVES, 2 * TILE, self.dims, zeros)):
                store_vectors(target + part * VECTOR, row)

    def weigh(self, k: Builder, tile: Pointer, weights: list[Value], scales: Pointer, target: Pointer) -> None:
        store_vectors(target, weights)

    def mix(self, k: Builder, tile: Pointer, used: Value, weights: list[Pointer], sums: list[Pointer]) -> None:
        with k.loop(self.dims, step=2 * LANES) as dim:
            before = [load_vectors(row + 4 * dim, 2) for row in sums]
            after = _products(k, weights, tile + self.key_bytes + 2 * dim, 2 * self.dims, used, before)
            for target, row in zip(sums, after):
                store_vectors(target + 4 * dim, row)


def _products(
    k: Builder, factors: list[Pointer], halves: Pointer, stride: int, count: Index, initial: list[list[Value]]
) -> list[list[Value]]:
    """For each row of `factors`: its initial vectors, plus factor n times the halves at n * stride, in order of n."""
    sums = [[k.variable(value) for value in row] for row in initial]
    with k.loop(count) as n:
        start = halves + n * stride
        vectors = [k.chip.from_half(start.load(vector(I16), index * _HALVES)) for index in range(len(initial[0]))]
        for row, row_sums in zip(factors, sums):
            factor = row.broadcast(FLOATS, 4 * n)
            for value, total in zip(vectors, row_sums):
                total.value = k.chip.fma(value, factor, total.value)
    return [[total.value for total in row] for row in sums]
