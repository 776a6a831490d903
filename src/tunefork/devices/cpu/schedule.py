"""How a step's attention is cut into units of work. No cut changes a bit of any result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tunefork.kernels.cpu.tables import MOST_ROWS, MOST_SLOTS, ROW, UNIT
from tunefork.platform import memory
from tunefork.quant.kv import SPAN

_UNIT_ROWS = 16  # rows that read a span together. A run no longer than this is shared out by span instead.


@dataclass(frozen=True)
class Reach:
    """Layers with the same reach share a schedule."""

    narrowed: bool = False  # whether only the wanted rows attend
    window: int = 0
    two_way: bool = False  # whether rows see to the end of their run


@dataclass(frozen=True)
class Scheduled:
    """Names one of a schedule's tables, or its count of units."""

    reach: Reach
    name: Literal["row_table", "unit_table", "units"]


class Run(NamedTuple):
    """Consecutive rows of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: int  # see `tables.ROW`
    shared: int = 0  # how many spans it has in common with the run before, all wholly behind both


class _Band(NamedTuple):
    """A short run, or a slice of a long one, and the spans that it sees."""

    rows: int
    first: int
    end: int
    short: bool
    shared: int


class Schedule:
    def __init__(self, reach: Reach) -> None:
        self._window, self._two_way = reach.window, reach.two_way
        self._rows, self._units = np.zeros(MOST_ROWS, ROW.dtype), np.zeros(MOST_SLOTS, UNIT.dtype)
        self._count, self._row_bytes = np.zeros(1, np.int64), self._rows.view(np.uint8).data
        self._bands: list[tuple[int, ...]] = []
        self._slots: list[tuple[int, int]] = []  # each row's first slot, and how many it has
        self.addresses = {
            Scheduled(reach, "row_table"): memory.address(self._rows),
            Scheduled(reach, "unit_table"): memory.address(self._units),
            Scheduled(reach, "units"): memory.address(self._count),
        }

    def fill(self, runs: Sequence[Run]) -> None:
        bands: list[tuple[int, ...]] = []
        for tokens, start, _, shared in runs:
            end = start + len(tokens)
            for first in range(start, end, _UNIT_ROWS):
                rows = _UNIT_ROWS if first + _UNIT_ROWS < end else end - first
                oldest = max(0, first + 1 - self._window) if self._window else 0
                seen = end if self._two_way else first + rows
                bands.append((rows, oldest // SPAN, -(-seen // SPAN), len(tokens) <= _UNIT_ROWS, shared))
        if bands != self._bands:  # while sequences decode, that is once in a span
            self._slots, units = _cut(list(map(_Band._make, bands)))
            self._bands, self._units[: len(units)], self._count[0] = bands, units, len(units)
        row = 0
        for tokens, position, pages, _ in runs:
            last = position + len(tokens) - 1
            for token in tokens:
                (slot, parts), ahead = self._slots[row], last - position if self._two_way else 0
                ROW.pack(self._row_bytes, row * ROW.size, token, position, slot, parts, pages, ahead)
                row, position = row + 1, position + 1


def _cut(bands: list[_Band]) -> tuple[list[tuple[int, int]], list[tuple[int, ...]]]:
    """Each row's slots, and the units. Short runs that share a span read it together, in one unit."""
    short_rows = sum(band.rows for band in bands if band.short)
    most_parts = (MOST_SLOTS - MOST_ROWS) // max(short_rows, 1)
    # Only the first part may hold several spans: folding is ordered, and not associative.
    lump = max([1, *(band.end - band.first - most_parts + 1 for band in bands if band.short)])
    slots: list[tuple[int, int]] = []
    units: list[list[int]] = []
    slot, before = 0, list[list[int]]()  # the units of the band before, by part
    for band in bands:
        ends = range(min(band.first + lump, band.end) if band.short else band.end, band.end + 1)
        own = []
        for part, end in enumerate(ends):
            if band.short and end <= band.shared and part < len(before) and before[part][1] + band.rows <= _UNIT_ROWS:
                before[part][1] += band.rows
                own.append(before[part])
            else:
                own.append([len(slots), band.rows, end - 1 if part else band.first, end, part])
                units.append(own[-1])
        slots += [(slot + n * len(ends), len(ends)) for n in range(band.rows)]
        slot, before = slot + band.rows * len(ends), own if band.short else []
    return slots, sorted(map(tuple, units), key=lambda unit: unit[-1])  # alike units in a row prefetch for each other
