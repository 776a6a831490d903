"""How long the rest of a run will take: from the speeds at the first loads, and then from the pairs that are done."""

import json

from tunefork.bench.contract import Cell
from tunefork.bench.inputs import Setup
from tunefork.bench.receipts import Trial

_CHARACTERS_A_TOKEN = 4
_RESTART_SECONDS = 5.0  # at most, once any tuning is done


class Pace:
    def __init__(self, setup: Setup, first_loads: dict[str, Trial], pairs: list[tuple[Cell, bool]]) -> None:
        """Each pair is its cell, and whether it has the cases too."""
        self._pairs, self._spent = pairs, list[float]()
        self._guesses = {x: sum(_guess(setup, load, *x) for load in first_loads.values()) for x in set(pairs)}

    def advance(self, seconds: float) -> None:
        self._spent.append(seconds)

    @property
    def left(self) -> float:
        """A pair like an earlier one takes as long. Other guesses are off by as much as the earlier ones were."""
        done, waiting = self._pairs[: len(self._spent)], self._pairs[len(self._spent) :]
        error = sum(self._spent) / sum(self._guesses[pair] for pair in done) if done else 1.0
        known = dict(zip(done, self._spent))
        return sum(known.get(pair, error * self._guesses[pair]) for pair in waiting)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _guess(setup: Setup, load: Trial, cell: Cell, with_cases: bool) -> float:
    read, written, paused = _work(setup, cell)
    for case in setup.cases if with_cases else ():
        filled = setup.contract.model.context_limit * (case.context == "barely_fits")
        read, written = read + filled + len(json.dumps(case.request())) / _CHARACTERS_A_TOKEN, written + case.max_tokens
    start = load.start_seconds or 0.0
    seconds = setup.contract.replay.settle_seconds + (start if cell.state == "fresh" else min(start, _RESTART_SECONDS))
    for turn in load.turns:
        waited = turn.first_output or turn.seconds
        seconds += read * waited / (turn.prompt_tokens or 160) + written * (turn.seconds - waited) / 16
    return max(seconds + paused, 0.01)


def _work(setup: Setup, cell: Cell) -> tuple[float, float, float]:
    """Tokens to read, steps of decoding, and seconds of pauses, for an engine that batches fairly and shares little."""
    batched = cell.sessions**0.5
    if trace := setup.trace(cell):
        read = max(len(json.dumps(turn.request)) for turn in trace) / _CHARACTERS_A_TOKEN
        return read * batched, sum(x.reply_tokens for x in trace) * batched, sum(x.pause_seconds for x in trace)
    rounds, strangers = cell.conversations // cell.sessions, (cell.turns - 1) * (cell.shape == "churn")
    prefixes = {"identical": batched, "partial": (batched + cell.sessions) / 2}.get(cell.shape, cell.conversations)
    turns = cell.turns * rounds + strangers
    read = (prefixes + strangers * cell.sessions) * cell.prefix_tokens + turns * cell.sessions * cell.turn_tokens
    return read, turns * cell.reply_tokens * batched, (cell.turns - 1) * rounds * cell.pause_seconds
