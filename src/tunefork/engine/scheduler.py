"""Chooses each step's rows. It knows token counts and seconds, and no tensors."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tunefork.cache.cache import Cache, Client, Room
from tunefork.cache.tree import common_length

MOST_RUNNING = 64
PATIENCE = 60.0  # seconds that a request waits for memory before it is refused

_SECONDS_ALONE, _SECONDS_SHARED = 2.0, 0.6  # of a step: a newcomer waits for one, and other sessions for each
_ROWS_ALONE, _ROWS_SHARED = 64, 8  # the fewest prompt rows that are worth a pass over the weights
_ROWS_STREAMED = 64  # likewise when shared, if that pass reads the disk. Alone, it then takes all that it can.
_LONG_PROMPT = 1024
_DECODE_SHARE = 0.25  # of a long prompt's time, which replies get on top for steps of their own
_LEAST_SHARED = 32  # tokens that it is worth waiting for another request to compute


@dataclass(eq=False)
class Job(Client):
    arrival: int = -1
    waiting_since: float = 0.0
    admitted: bool = False  # once it is, only a lack of memory with nothing else running can refuse it
    agreed: int = 0  # of the last step's rows, those that were drafted and stand
    tentative: bool = False  # whether that step wrote to its spare slot
    leader: "tuple[Job, int] | None" = None  # it waits until that job has computed so many tokens

    @property
    def left(self) -> int:
        return len(self.text.ids) - (self.chain.done if self.chain else 0)

    @property
    def done(self) -> int:
        return self.chain.done if self.chain else 0


class Turn:
    def __init__(self) -> None:
        self.batch: list[tuple[Job, int]] = []  # with their counts of rows
        self.admitted: list[Job] = []
        self.refused: list[Job] = []


class Scheduler:
    """Memory goes by order of arrival, so the oldest job always gets on. Rows go to the shortest prompts first."""

    def __init__(
        self, cache: Cache, most_rows: int, row_seconds: float, doubling_depth: int, streams: bool = False
    ) -> None:
        """`row_seconds` is a first guess at the time of a prompt's row at depth 0. The model `streams` experts."""
        self._least_rows = (most_rows, _ROWS_STREAMED) if streams else (_ROWS_ALONE, _ROWS_SHARED)
        self.cache, self.preemptions = cache, 0
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self._most_rows, self._row_seconds, self._doubling_depth = most_rows, row_seconds, doubling_depth
        self.when_removed: Callable[[Job], None] = lambda _: None
        self._arrivals, self._now, self._owed_to_replies = itertools.count(), 0.0, 0.0

    def add(self, job: Job, now: float) -> None:
        job.arrival = next(self._arrivals) if job.arrival < 0 else job.arrival
        job.waiting_since, job.leader = now, None
        bisect.insort(self.waiting, job, key=_arrival)

    def remove(self, job: Job, now: float, *, sound: bool = True) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self.running.remove(job)
            self.cache.close(job, now, sound=sound)
            self.when_removed(job)

    def plan(self, now: float) -> Turn:
        turn, self._now = Turn(), now
        stalled = [job for job in self.running.copy() if not ((job.chain and job.chain.complete) or self._grow(job))]
        if self.waiting:
            self._admit(turn, blocked=any(job.chain for job in stalled))
        batch, prompts = turn.batch, []
        for job in self.running:
            if job.chain and not job.chain.loading and job not in stalled:
                if (left := job.left) == 1:
                    batch.append((job, 1))
                elif left:
                    prompts.append(job)
        if prompts and not (batch and self._owed_to_replies > 0 and all(job.left > _LONG_PROMPT for job in prompts)):
            batch += self._prompt_rows(prompts, len(batch)).items()
        if len(batch) > 1:  # sequences that share pages become neighbours, which lets the device read those pages once
            batch.sort(key=_order)
        return turn

    def advance(self, batch: list[tuple[Job, int]], seconds: float) -> None:
        """The step is done, and took this long with any rest that follows it."""
        rows = sum([count for _, count in batch])
        prompting = rows > len(batch)
        if prompting and rows >= _ROWS_SHARED:
            measured = seconds / sum(count * self._weight(job) for job, count in batch)
            self._row_seconds = max(measured, (measured + self._row_seconds) / 2)
        for job, count in batch:
            assert job.chain
            job.stepped, end = True, job.chain.done + count + job.agreed
            job.chain.advance(end, snapshot=end in job.marks, tentative=job.tentative)
        self._owed_to_replies = _DECODE_SHARE * seconds if prompting else self._owed_to_replies - seconds

    def _grow(self, job: Job) -> bool:
        """Under pressure, the cache first evicts. Then the youngest job is preempted, to resume from the cache."""
        while job.chain:
            if (room := self.cache.extend(job.chain)) is not Room.NONE:
                return room is Room.READY
            self.preemptions += 1
            self._requeue(self.running[-1])
        return False

    def _requeue(self, job: Job) -> None:
        self.remove(job, self._now)
        self.add(job, self._now)

    def _admit(self, turn: Turn, blocked: bool) -> None:
        for job in self.waiting.copy():
            room = Room.SOON
            if not (following := self._follows(job, look=not blocked)) and not blocked:
                if len(self.running) < MOST_RUNNING:
                    room = self.cache.open(job, partial(self._requeue, job))
                blocked = room is Room.SOON or (room is Room.NONE and bool(self.running))
            if room is Room.READY:
                self.waiting.remove(job)
                bisect.insort(self.running, job, key=_arrival)
            if room is Room.READY or following:
                turn.admitted += [] if job.admitted else [job]
                job.admitted = True
            elif not blocked or self._out_of_patience(job):
                self.waiting.remove(job)
                turn.refused.append(job)

    def _out_of_patience(self, job: Job) -> bool:
        return not job.admitted and len(self.running) < MOST_RUNNING and self._now - job.waiting_since > PATIENCE

    def _follows(self, job: Job, look: bool) -> bool:
        """Whether a running job is about to compute a part of this one's prompt."""
        if job.leader and job.leader[0].chain and job.leader[0].done < job.leader[1]:
            return True
        job.leader = None
        others = [other for other in self.running if other.left > 1] if look and job.reuses else []
        shared = {other: min(common_length(other.text.ids, job.text.ids), len(job.text) - 1) for other in others}
        if ahead := [other for other in others if other.done < shared[other]]:
            leader = max(ahead, key=shared.__getitem__)
            if shared[leader] - self.cache.match(job)[1] >= _LEAST_SHARED or (leader.chain and leader.chain.loading):
                job.leader = leader, shared[leader]
                leader.marks.add(shared[leader])
        return job.leader is not None

    def _prompt_rows(self, prompts: list[Job], decoding: int) -> dict[Job, int]:
        """The oldest prompt has a quarter of the step, so that short ones cannot starve it."""
        alone = len(self.running) == 1
        least, seconds = (self._least_rows[0], _SECONDS_ALONE) if alone else (self._least_rows[1], _SECONDS_SHARED)
        rows, free, time = dict.fromkeys(prompts, 0), self._most_rows - decoding, seconds / self._row_seconds
        time -= sum(self._weight(job) for job in self.running if job.left == 1)
        for job, share in [(prompts[0], 0.25), *((job, 1.0) for job in sorted(prompts, key=lambda job: job.left))]:
            affordable = max(int(share * time / self._weight(job)), int(share * least) - sum(rows.values()), 0)
            count = min(self._next_stop(job) - job.done - rows[job], int(share * free), affordable)
            rows[job] += count
            free, time = free - count, time - count * self._weight(job)
        return {job: count for job, count in rows.items() if count}

    def _next_stop(self, job: Job) -> int:
        marks = job.marks if self.cache.pool.state_bytes else ()
        return min([len(job.text), *(mark for mark in marks if mark > job.done)])

    def _weight(self, job: Job) -> float:
        return 1 + job.done / self._doubling_depth


def _arrival(job: Job) -> int:
    return job.arrival


def _order(entry: tuple[Job, int]) -> tuple[bool, tuple[int, ...]]:
    job, count = entry
    return count > 1, job.chain.places if job.chain else ()
