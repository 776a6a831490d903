"""The requests of a cell. Histories are scripted, so both engines get the same ones whatever they reply."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from tunefork.bench.cases import Expect
from tunefork.bench.client import CHAT
from tunefork.bench.contract import Cell
from tunefork.bench.documents import Json
from tunefork.bench.filler import filler
from tunefork.bench.traces import RecordedTurn

_QUESTION = "\nExplain at length what to do next."
_ACTION = "I will run the next check."
_TURN_FRAME, _PREFIX_FRAME = 26, 14  # tokens of those words, of the mark, and of a usual template


@dataclass(frozen=True)
class Step:
    conversation: int
    index: int  # of the turn in its conversation
    body: Json
    pause: float = 0.0  # after it, for the tool
    path: str = CHAT
    expect: Expect | None = None


def prompt(seed: object, tokens: int, reply_tokens: int) -> Json:
    """A request with no history. `ignore_eos` gives all engines that know it the same work."""
    messages = [{"role": "user", "content": filler(seed, tokens) + _QUESTION}]
    return {"messages": messages, "max_tokens": reply_tokens, "ignore_eos": True}


def steps(cell: Cell, salt: int, session: int, trace: list[RecordedTurn]) -> Iterator[Step]:
    """What one session sends, in order. Every prompt starts with `salt`, so no earlier trial has cached any of it."""
    if cell.recorded:
        pauses = [turn.pause_seconds for turn in trace[1:]]
        for index, (turn, pause) in enumerate(zip(trace, [*pauses, 0.0])):
            body = turn.replayed(_mark(salt), session, cell.reply_tokens)
            yield Step(session, index, body, pause, turn.path, turn.expect)
        return
    own = range(session, cell.conversations, cell.sessions)
    jitter = random.Random(f"{salt} {session}")  # or sessions that run in step would all pause together
    for index in range(cell.turns):
        for conversation in own:
            pause = cell.pause_seconds * jitter.uniform(0.5, 1.5) * (index < cell.turns - 1)
            yield Step(conversation, index, _turn(cell, salt, conversation, index), pause)
        if cell.shape == "churn" and index < cell.turns - 1:
            stranger = cell.conversations + index * cell.sessions + session
            yield Step(stranger, 0, _turn(cell, salt, stranger, 0))


def openings(cell: Cell, steps: Iterator[Step]) -> Iterator[Step]:
    """For a warm cache: each conversation's first request, as if the agent had been at work before."""
    return itertools.islice(steps, cell.conversations // cell.sessions)


def _mark(salt: int) -> str:
    return f"{salt:08d}. "


def _turn(cell: Cell, salt: int, conversation: int, index: int) -> Json:
    size = cell.prefix_tokens - _PREFIX_FRAME
    shares = {"identical": size, "partial": size // 2, "churn": size * (conversation < cell.conversations)}
    shared = shares.get(cell.shape, 0)
    prefix = filter(None, (filler(salt, shared), filler((salt, conversation), size - shared)))
    messages = [{"role": "system", "content": _mark(salt) + " ".join(prefix)}]
    for turn in range(index + 1):
        result = filler((salt, conversation, turn), cell.turn_tokens - _TURN_FRAME)
        messages += [{"role": "assistant", "content": _ACTION}] * (turn > 0)
        messages += [{"role": "user", "content": result + _QUESTION}]
    return {"messages": messages, "max_tokens": cell.reply_tokens, "ignore_eos": True}
