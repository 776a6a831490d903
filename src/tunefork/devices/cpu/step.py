"""Checks a batch and writes it into the tables that kernels read. No index reaches them except through here."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tunefork.devices.cpu.lowering import Count, Shape
from tunefork.devices.cpu.pages import PageMemory
from tunefork.errors import RequestError
from tunefork.kernels.cpu import tables
from tunefork.kernels.cpu.matmul import ROW_CLASSES
from tunefork.kernels.cpu.tables import MOST_ROWS, MOST_SLOTS
from tunefork.ops.batch import Draw, Segment
from tunefork.platform import memory
from tunefork.quant.kv import PAGE, SPAN

_UNIT_ROWS = 16  # rows that read a span together. A segment no longer than this is shared out by span instead.
_WORD = 2**64


class Step:
    def __init__(self, pages: PageMemory, vocabulary: int, logits: int) -> None:
        """Tokens must be below `vocabulary`, and adjusted ones below `logits`."""
        self._pages, self._vocabulary, self._logits = pages, vocabulary, logits
        self._counts = np.zeros(len(get_args(Count)), np.int64)
        self._rows = np.zeros(MOST_ROWS, tables.ROW.dtype)
        self._wanted = np.zeros(MOST_ROWS, tables.WANTED.dtype)
        self._units = np.zeros(MOST_SLOTS, tables.UNIT.dtype)
        self._borrowed: list[NDArray[Any]] = []  # arrays that the tables point into
        self.addresses = {name: memory.address(self._counts) + 8 * n for n, name in enumerate(get_args(Count))}
        for name, table in (("row_table", self._rows), ("wanted_table", self._wanted), ("unit_table", self._units)):
            self.addresses[name] = memory.address(table)
        self.counts = {"rows": 0, "wanted": 0}

    def fill(self, batch: Sequence[Segment]) -> Shape:
        count = sum(len(segment.tokens) for segment in batch)
        if not 0 < count <= MOST_ROWS:
            raise ValueError(f"a step takes from 1 to {MOST_ROWS} rows, not {count}")
        self._borrowed.clear()
        rows: list[tuple[int, ...]] = []
        units: list[tuple[int, ...]] = []
        wanted: list[tuple[float, ...]] = []
        slot = 0
        for segment in batch:
            self._check(segment)
            first, length, spans = len(rows), len(segment.tokens), -(-segment.end // SPAN)
            pages = self._borrow(self._page_addresses(segment))
            parts = min(spans, MOST_SLOTS // count) if length <= _UNIT_ROWS else 1
            rows += [
                (token, segment.start + n, slot + n * parts, parts, pages) for n, token in enumerate(segment.tokens)
            ]
            for n in range(0, length, _UNIT_ROWS):
                size = min(_UNIT_ROWS, length - n)
                end = -(-(segment.start + n + size) // SPAN)
                # Only the first part may hold several spans: folding is ordered, and not associative.
                ends = range(end - parts + 1, end + 1)
                units += [(first + n, size, e - 1 if p else 0, e, slot + n + p) for p, e in enumerate(ends)]
            wanted += [
                self._draw(first + n, segment.start + n, segment.draw) for n in range(length - segment.wanted, length)
            ]
            slot += length * parts
        self._rows[:count], self._units[: len(units)], self._wanted[: len(wanted)] = rows, units, wanted
        self._counts[:] = count, len(wanted), len(units), 1, bool(wanted)
        self.counts = {"rows": count, "wanted": len(wanted)}
        return Shape(_row_class(count), _row_class(len(wanted)), any(len(segment.tokens) > 2 for segment in batch))

    def _check(self, segment: Segment) -> None:
        if not (segment.tokens and segment.start >= 0 and 0 <= segment.wanted <= len(segment.tokens)):
            raise ValueError("a segment needs tokens, a position from 0, and no more wanted rows than rows")
        if min(segment.tokens) < 0 or max(segment.tokens) >= self._vocabulary:
            raise RequestError(f"token ids must be from 0 to {self._vocabulary - 1}")

    def _page_addresses(self, segment: Segment) -> NDArray[np.uint64]:
        needed = -(-segment.end // PAGE) if self._pages.page_bytes else 0
        ids = np.array(segment.pages[:needed], np.uint64)  # refuses negative ids
        if len(ids) < needed:
            raise ValueError(f"{segment.end} positions need {needed} pages, not {len(ids)}")
        return self._pages.addresses[ids]  # refuses ids that were never reserved

    def _draw(self, row: int, position: int, draw: Draw) -> tuple[float, ...]:
        adjusted, pointer = len(draw.adjustments), 0
        if adjusted:
            adjustments = np.array(draw.adjustments, tables.ADJUSTED.dtype)
            if adjustments["token"].min() < 0 or adjustments["token"].max() >= self._logits:
                raise RequestError(f"adjusted token ids must be from 0 to {self._logits - 1}")
            pointer = self._borrow(adjustments)
        random = _scramble(_scramble(draw.seed) + position)
        return row, draw.temperature, min(draw.top_k, self._logits), draw.top_p, draw.min_p, adjusted, pointer, random

    def _borrow(self, array: NDArray[Any]) -> int:
        self._borrowed.append(array)
        return memory.address(array)


def _row_class(rows: int) -> int:
    return next(limit for limit in ROW_CLASSES if rows <= limit)


def _scramble(x: int) -> int:
    """SplitMix64's output function: nearby numbers give unrelated bits."""
    x = (x + 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31
