"""Checks a batch and writes it into the tables that kernels read. No index reaches them except through here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork.devices.cpu.lowering import Shape
from tunefork.devices.cpu.pages import PageMemory
from tunefork.errors import RequestError
from tunefork.kernels.cpu import tables
from tunefork.kernels.cpu.matmul import row_class
from tunefork.kernels.cpu.tables import MOST_ROWS, MOST_SLOTS
from tunefork.ops.batch import Draw, Segment
from tunefork.platform import memory
from tunefork.quant.kv import PAGE, SPAN

_UNIT_ROWS = 16  # rows that read a span together. A segment no longer than this is shared out by span instead.
_WORD = 2**64


class Step:
    def __init__(self, pages: PageMemory, states: PageMemory, vocabulary: int, logits: int) -> None:
        """Tokens must be below `vocabulary`, and adjusted ones below `logits`."""
        self._pages, self._states, self._vocabulary, self._logits = pages, states, vocabulary, logits
        self._counts = np.zeros(12, np.int64)
        self._segments = np.zeros(MOST_ROWS, tables.SEGMENT.dtype)
        self._rows = np.zeros(MOST_ROWS, tables.ROW.dtype)
        self._wanted = np.zeros(MOST_ROWS, tables.WANTED.dtype)
        self._units = np.zeros(MOST_SLOTS, tables.UNIT.dtype)
        self._borrowed: list[NDArray[Any]] = []  # arrays that the tables point into
        self._last_ids: tuple[int, ...] = ()
        self._last_table, self._last_address = np.empty(0, np.uint64), 0
        cells = {"rows": 0, "wanted": 1, "units": 2, "segments": 3, "group_of_rows": 4, "group_of_wanted": 8}
        arrays = {"row": self._rows, "wanted": self._wanted, "unit": self._units, "segment": self._segments}
        self.addresses = {name: memory.address(self._counts[index:]) for name, index in cells.items()}
        self.addresses |= {f"{name}_table": memory.address(table) for name, table in arrays.items()}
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
        for index, segment in enumerate(batch):
            self._check(segment)
            if self._states.page_bytes:
                self._segments[index] = len(rows), len(segment.tokens), *self._slot_addresses(segment)
            first, length, spans = len(rows), len(segment.tokens), -(-segment.end // SPAN)
            pages = self._page_table(segment)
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
        self._counts[:] = (count, len(wanted), len(units), len(batch), *_one_group(count), *_one_group(len(wanted)))
        self.counts = {"rows": count, "wanted": len(wanted)}
        return Shape(row_class(count), row_class(len(wanted)), any(len(segment.tokens) > 2 for segment in batch))

    def _check(self, segment: Segment) -> None:
        if not (segment.tokens and segment.start >= 0 and 0 <= segment.wanted <= len(segment.tokens)):
            raise ValueError("a segment needs tokens, a position from 0, and no more wanted rows than rows")
        if min(segment.tokens) < 0 or max(segment.tokens) >= self._vocabulary:
            raise RequestError(f"token ids must be from 0 to {self._vocabulary - 1}")

    def _page_table(self, segment: Segment) -> int:
        """The address of the segment's page addresses. A sequence that is decoding seldom needs new ones."""
        needed = -(-segment.end // PAGE) if self._pages.page_bytes else 0
        ids = tuple(segment.pages[:needed])
        if len(ids) < needed:
            raise ValueError(f"{segment.end} positions need {needed} pages, not {len(ids)}")
        if ids != self._last_ids:
            self._last_table = self._pages.addresses[np.array(ids, np.uint64)]  # refuses ids that were never reserved
            self._last_ids, self._last_address = ids, memory.address(self._last_table)
        self._borrowed.append(self._last_table)
        return self._last_address

    def _slot_addresses(self, segment: Segment) -> list[int]:
        source, target = segment.slots
        if source < 0 or target < 1 or (source == 0) != (segment.start == 0):
            raise ValueError(f"position {segment.start} cannot go from slot {source} to {target}: 0 is the empty state")
        return [int(self._states.addresses[slot]) for slot in segment.slots]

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


def _one_group(rows: int) -> tuple[int, ...]:
    return rows > 0, 0, 0, rows


def _scramble(x: int) -> int:
    """SplitMix64's output function: nearby numbers give unrelated bits."""
    x = (x + 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31
