"""The routing policy, without Ray."""

import random
from collections import Counter
from itertools import cycle
from os.path import commonprefix

from hypothesis import given
from hypothesis import strategies as st

from tunefork.chat.conversation import Call, Conversation, Message, Tool
from tunefork.server.cluster import affinity
from tunefork.server.cluster.affinity import Affinity, Trail

IDLE = {"a": 0, "b": 0}


def session(name, turns, system="You are an agent. " * 200):
    messages = [Message("system", system)]
    for turn in range(turns):
        messages += [Message("user", f"{name}, step {turn}. " * 300), Message("assistant", "Done.")]
    return Conversation(messages[:-1])


def trail(*arguments):
    return Trail.of(session(*arguments))


def hit_rate(place):
    """Of six agents in shuffled order. A replica holds all the text that it has seen."""
    draws, seen, reused, total = random.Random(0), {name: [""] for name in IDLE}, 0, 0
    for turn in range(1, 7):
        for agent in draws.sample(range(6), 6):
            text = "".join(message.text for message in session(agent, turn).messages)
            held = seen[place(trail(agent, turn))]
            reused, total = reused + max(len(commonprefix([text, x])) for x in held), total + len(text)  # noqa: RUF071
            held.append(text)
    return reused / total


def test_the_hit_rate_is_near_one_engines_and_far_above_round_robins():
    policy, turns = Affinity(), cycle(IDLE)
    single, rotated = hit_rate(lambda _: "a"), hit_rate(lambda _: next(turns))
    assert hit_rate(lambda each: policy.place(each, IDLE, 0)) > 0.98 * single > single * 0.9 > rotated


def test_agents_that_share_a_system_text_spread_out_and_then_stay():
    policy = Affinity()
    homes = [policy.place(trail(agent, 1), IDLE, 0) for agent in range(6)]
    assert homes[0] == homes[1] and Counter(homes) == {"a": 3, "b": 3}
    for turn, now in [(1, 1), (2, 2), (5, 10**6)]:
        assert [policy.place(trail(agent, turn), {"a": 3, "b": 0}, now) for agent in range(6)] == homes


def test_a_session_leaves_a_replica_that_is_overloaded_or_gone_and_does_not_swing_back():
    for running in ({"a": 5, "b": 0}, {"b": 9}):
        policy = Affinity()
        assert policy.place(trail("x", 1), IDLE, 0) == policy.place(trail("x", 2), {"a": 24, "b": 20}, 0) == "a"
        assert policy.place(trail("x", 3), running, 0) == policy.place(trail("x", 4), IDLE, 0) == "b"


def test_an_edited_history_stays_with_its_prefix_and_ended_conversations_weigh_nothing():
    policy = Affinity()
    for agent in range(4):
        policy.place(trail(agent, 5), {"a": 0}, 0)
    assert policy.place(trail(0, 3), IDLE, 0) == "a"
    assert policy.place(trail("new", 1, "Another text."), IDLE, 0) == "b"
    assert policy.place(trail("later", 1), IDLE, 601) == "a"


def test_marks_skip_what_clients_change_but_not_the_tools():
    def marks(label, tools=()):
        system = Message("system", f"x-anthropic-billing-header: {label}\nHi \ud800")
        asking = Message("assistant", reasoning=label, calls=(Call("read", {}, label),))
        return Trail.of(
            Conversation([system, Message("user", "Go"), asking, Message("tool", "x", call_id=label)], tools)
        ).marks

    assert marks("one") == marks("two") and not set(marks("one")) & set(marks("one", [Tool("read", "", {})]))


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_a_longer_prompt_begins_with_the_marks_of_a_shorter(size, more):
    for make, stretch in [(lambda n: "é" * n, 1024), (lambda n: list(range(n)), 256)]:
        short, long = Trail.of(make(size)).marks, Trail.of(make(size + more)).marks
        assert long[: size // stretch] == short and len(set(long)) == (size + more) // stretch


def test_when_its_memory_is_full_it_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_MARKS", 10)
    policy, (old, new) = Affinity(), (Trail(tuple(range(start, start + 20))) for start in (0, 100))
    for each in (old, new):
        policy.place(each, {"b": 0}, 0)
    assert [policy.place(each, IDLE, 1000) for each in (Trail(new.marks[:2]), old)] == ["b", "a"]


def test_prompts_too_short_to_be_remembered_go_where_the_least_is_running():
    placer = Affinity()
    holder = placer.place(trail("one", 1), {"a": 0, "b": 0}, 0)
    running = {name: int(name != holder) for name in "ab"}
    assert placer.place(Trail.of("Hi"), running, 1) == holder
