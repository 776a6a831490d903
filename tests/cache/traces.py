"""Seeded traces of agents' requests, on which eviction is judged. They are a yardstick: fit none to a policy."""

import heapq
import itertools
import random
from typing import NamedTuple

REQUESTS = 600


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    awaits_tool: bool


class World:
    def __init__(self, seed):
        self.rng, self._systems = random.Random(seed), {}

    def text(self, least, most):
        return self.rng.choices(range(50_000), k=self.rng.randint(least, most))

    def conversation(self, agent):
        """An agent's system text, and a task."""
        if agent not in self._systems:
            self._systems[agent] = self.text(1000, 3000)
        return self._systems[agent] + self.text(200, 1500)

    def turn(self, history, awaits_tool):
        history += self.text(50, 600)
        turn = Turn(history.copy(), self.text(30, 200), awaits_tool)
        history += turn.reply
        return turn

    def one_off(self):
        return Turn(self.text(500, 3000), self.text(10, 50), False)


def pipeline(world):
    """Five roles hand a task round, now and then skipping one. A finished task starts them all anew."""
    while True:
        histories = [world.conversation(role) for role in range(5)]
        for _ in range(world.rng.randint(4, 12)):
            for history in histories:
                if world.rng.random() < 0.9:
                    yield world.turn(history, False)
                if world.rng.random() < 0.1:
                    yield world.one_off()


def tool_loops(world):
    """Six sessions of two agents. Tools answer in seconds, users in minutes or never, with side requests between."""
    due = [(world.rng.random(), seat, world.conversation(seat % 2)) for seat in range(6)]
    heapq.heapify(due)
    while True:
        now, seat, history = heapq.heappop(due)
        calls = world.rng.random() < 0.8
        yield world.turn(history, calls)
        if (not calls and world.rng.random() < 0.5) or len(history) > 14_000:
            history = world.conversation(seat % 2)
        heapq.heappush(due, (now + (world.rng.uniform(1, 20) if calls else world.rng.uniform(30, 200)), seat, history))
        if world.rng.random() < 0.2:
            yield world.one_off()


def subagents(world):
    """Two leads take turns to wait for helpers, which live for a few tool calls and never come back."""
    leads = [world.conversation("lead") for _ in range(2)]
    for seat in itertools.cycle(range(2)):
        if len(leads[seat]) > 12_000:
            leads[seat] = world.conversation("lead")
        yield world.turn(leads[seat], True)
        helpers = [world.conversation(world.rng.choice(["search", "test"])) for _ in range(world.rng.randint(1, 3))]
        for left in reversed(range(world.rng.randint(2, 5))):
            for helper in helpers:
                yield world.turn(helper, left > 0)


def no_pattern(world):
    """Any of eight conversations comes next, and the tool flag means nothing."""
    histories = [world.conversation(seat % 4) for seat in range(8)]
    while True:
        seat = world.rng.randrange(8)
        if world.rng.random() < 0.08:
            histories[seat] = world.conversation(seat % 4)
        yield world.turn(histories[seat], world.rng.random() < 0.5)


def recency_only(world):
    """The more recent a conversation, the likelier it comes next. Nothing suits LRU better."""
    stack = [world.conversation(seat % 4) for seat in range(10)]
    while True:
        history = stack.pop(world.rng.choices(range(10), [0.7**rank for rank in range(10)])[0])
        stack.insert(0, world.conversation(world.rng.randrange(4)) if world.rng.random() < 0.08 else history)
        yield world.turn(stack[0], world.rng.random() < 0.5)


TRACES = {trace.__name__: trace for trace in (pipeline, tool_loops, subagents, no_pattern, recency_only)}


def turns(name, seed):
    return list(itertools.islice(TRACES[name](World(seed)), REQUESTS))
