"""Checks a batch and writes it into the tables that kernels read. No index reaches them except through here."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork.devices.cpu.lowering import Shape
from tunefork.devices.cpu.pages import PageMemory
from tunefork.devices.cpu.schedule import Reach, Run, Schedule, Scheduled
from tunefork.errors import RequestError
from tunefork.kernels.cpu import tables
from tunefork.kernels.cpu.matmul import row_class
from tunefork.kernels.cpu.tables import MOST_ROWS
from tunefork.ops.batch import Draw, Segment
from tunefork.platform import memory
from tunefork.quant.kv import PAGE, SPAN

_WORD = 2**64
_MASK_SLACK = 32  # bytes


class Step:
    def __init__(
        self, pages: PageMemory, states: PageMemory, reaches: Iterable[Reach], vocabulary: int, logits: int
    ) -> None:
        """Tokens must be below `vocabulary`, and adjusted ones below `logits`."""
        self._pages, self._states, self._vocabulary, self._logits = pages, states, vocabulary, logits
        self._counts = np.zeros(11, np.int64)
        self._segments = np.zeros(MOST_ROWS, tables.SEGMENT.dtype)
        self._wanted = np.zeros(MOST_ROWS, tables.WANTED.dtype)
        self._schedules = {reach: Schedule(reach) for reach in reaches}
        self._borrowed: list[NDArray[Any]] = []  # arrays that the tables point into
        cells = {"rows": 0, "wanted": 1, "segments": 2, "group_of_rows": 3, "group_of_wanted": 7}
        self.addresses: dict[str | Scheduled, int] = {
            name: memory.address(self._counts[index:]) for name, index in cells.items()
        }
        for schedule in self._schedules.values():
            self.addresses.update(schedule.addresses.items())
        self.addresses["row_table"] = self.addresses[Scheduled(Reach(), "row_table")]
        self.addresses["wanted_table"] = memory.address(self._wanted)
        self.addresses["segment_table"] = memory.address(self._segments)
        self.counts = {"rows": 0, "wanted": 0}

    def fill(self, batch: Sequence[Segment]) -> Shape:
        count = sum(len(segment.tokens) for segment in batch)
        if not 0 < count <= MOST_ROWS:
            raise ValueError(f"a step takes from 1 to {MOST_ROWS} rows, not {count}")
        self._borrowed.clear()
        wanted: list[tuple[float, ...]] = []
        paged: list[Run] = []
        ringed: list[Run] = []
        row = 0
        for index, segment in enumerate(batch):
            self._check(segment)
            length, shared = len(segment.tokens), _shared_spans(batch[index - 1], segment) if index else 0
            paged.append(Run(segment.tokens, segment.start, self._page_table(segment), shared))
            if self._states.page_bytes:
                source, target = self._slot_addresses(segment)
                self._segments[index] = row, length, segment.start, source, target
                ringed.append(Run(segment.tokens, segment.start, target))
            wanted += [
                self._draw(row + n, segment.start + n, segment.draw) for n in range(length - segment.wanted, length)
            ]
            row += length
        for reach, schedule in self._schedules.items():
            runs = ringed if reach.window else paged
            schedule.fill(_wanted_runs(runs, batch) if reach.narrowed and len(wanted) < count else runs)
        self._wanted[: len(wanted)] = wanted
        self._counts[:] = (count, len(wanted), len(batch), *_one_group(count), *_one_group(len(wanted)))
        self.counts = {"rows": count, "wanted": len(wanted)}
        return Shape(row_class(count), row_class(len(wanted)), any(len(segment.tokens) > 2 for segment in batch))

    def _check(self, segment: Segment) -> None:
        if not (segment.tokens and segment.start >= 0 and 0 <= segment.wanted <= len(segment.tokens)):
            raise ValueError("a segment needs tokens, a position from 0, and no more wanted rows than rows")
        if min(segment.tokens) < 0 or max(segment.tokens) >= self._vocabulary:
            raise RequestError(f"token ids must be from 0 to {self._vocabulary - 1}")

    def _page_table(self, segment: Segment) -> int:
        """The address of the segment's page addresses."""
        needed = -(-segment.end // PAGE) if self._pages.page_bytes else 0
        if len(segment.pages) < needed:
            raise ValueError(f"{segment.end} positions need {needed} pages, not {len(segment.pages)}")
        table, address = self._pages.table(tuple(segment.pages[:needed]))
        self._borrowed.append(table)
        return address

    def _slot_addresses(self, segment: Segment) -> list[int]:
        source, target = segment.slots
        if source < 0 or target < 1 or (source == 0) != (segment.start == 0):
            raise ValueError(f"position {segment.start} cannot go from slot {source} to {target}: 0 is the empty state")
        return list(map(int, self._states.table(segment.slots)[0]))

    def _draw(self, row: int, position: int, draw: Draw) -> tuple[float, ...]:
        adjusted, pointer = len(draw.adjustments), 0
        if adjusted:
            adjustments = np.array(draw.adjustments, tables.ADJUSTED.dtype)
            if adjustments["token"].min() < 0 or adjustments["token"].max() >= self._logits:
                raise RequestError(f"adjusted token ids must be from 0 to {self._logits - 1}")
            pointer = self._borrow(adjustments)
        random = _scramble(_scramble(draw.seed) + position)
        allowed = (
            0 if draw.allowed is None else self._borrow(np.pad(draw.allowed, (0, self._mask_padding(draw.allowed))))
        )
        top_k = min(draw.top_k, self._logits)
        return row, draw.temperature, top_k, draw.top_p, draw.min_p, adjusted, pointer, random, allowed

    def _mask_padding(self, allowed: NDArray[np.uint8]) -> int:
        """Tokens that a mask does not reach are not allowed, and the kernel reads whole groups."""
        return max(0, self._logits // 8 + _MASK_SLACK - allowed.nbytes)

    def _borrow(self, array: NDArray[Any]) -> int:
        self._borrowed.append(array)
        return memory.address(array)


def _shared_spans(first: Segment, second: Segment) -> int:
    pages = min(first.start, second.start) // PAGE
    return next((n for n, (a, b) in enumerate(zip(first.pages[:pages], second.pages)) if a != b), pages) * PAGE // SPAN


def _wanted_runs(runs: list[Run], batch: Sequence[Segment]) -> list[Run]:
    narrowed, shared = [], 0
    for run, segment, before in zip(runs, batch, [None, *batch]):
        shared = run.shared if before and before.wanted else min(shared, run.shared)
        if segment.wanted:
            narrowed.append(Run(run.tokens[-segment.wanted :], segment.end - segment.wanted, run.pages, shared))
    return narrowed


def _one_group(rows: int) -> tuple[int, ...]:
    return rows > 0, 0, 0, rows


def _scramble(x: int) -> int:
    """SplitMix64's output function: nearby numbers give unrelated bits."""
    x = (x + 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31
