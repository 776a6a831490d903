"""Exact dot products of bytes, which stay in narrow sums for as long as their bounds allow."""

from tunefork.lang.builder import Builder
from tunefork.lang.values import Value

_LARGEST_PARTIAL = 2**15 - 1


class DotSum:
    """Sums four byte products a lane for each `add`. No product's magnitude may exceed `bound`."""

    def __init__(self, k: Builder, bound: int, *, signed: bool = False) -> None:
        self._chip = k.chip
        self._dot = k.chip.signed_dot if signed else k.chip.dot
        self._capacity, self._count = _LARGEST_PARTIAL // (2 * bound), 0
        self._partial: Value | None = None
        self._total: Value | None = None

    def add(self, left: Value, right: Value) -> None:
        """`right` is signed; `left` is unsigned unless the sum was made with `signed`."""
        self._partial = self._dot(left, right, self._partial)
        self._count += 1
        if self._count % self._capacity == 0:
            self.total()

    def total(self) -> Value:
        if self._partial is not None:
            wide, self._partial = self._chip.total(self._partial), None
            self._total = wide if self._total is None else self._total + wide
        assert self._total is not None
        return self._total
