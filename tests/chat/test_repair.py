from chat.publishers import prompter, spelled
from hypothesis import given
from hypothesis import strategies as st

from tunefork.chat.conversation import Call, Conversation, Message
from tunefork.chat.repair import NO_RESULT, repair

IDS = st.sampled_from(["", "a", "b"])
CALLS = st.lists(st.builds(Call, st.just("f"), st.just({}), IDS), max_size=3).map(tuple)
TEXTS = st.sampled_from(["", " "]) | st.uuids().map(str)
HISTORIES = st.lists(
    st.builds(Message, st.sampled_from(["system", "user", "tool"]), TEXTS, call_id=IDS)
    | st.builds(Message, st.just("assistant"), TEXTS, calls=CALLS),
    max_size=9,
)


@given(HISTORIES, st.booleans())
def test_any_history_becomes_a_strict_one_and_loses_no_text(history, parallel):
    repaired, owed = repair(history, parallel=parallel), []
    for before, message in zip([None, *repaired], repaired):
        assert message.role != "system" or before is None
        assert message.role == "tool" or (not owed and (before is None or before.role != message.role))
        assert message.role != "tool" or message.call_id == owed.pop(0)
        owed += [call.id for call in message.calls] * (message.role == "assistant")
        assert parallel or len(message.calls) < 2
    assert not owed
    prompt = spelled(prompter("hermes_json").open(Conversation(history)).ids)
    assert all(prompt.count(message.text) == 1 for message in history if message.text.strip())


def test_results_follow_their_calls_and_late_system_text_stays_in_place():
    calls = (Call("f", {}, "a"), Call("g", {}, "b"))
    history = [
        Message("system", "x-anthropic-billing-header: cch=1;\nBe brief."),
        Message("user", "Go."),
        Message("assistant", calls=calls),
        Message("system", "Later."),
        Message("tool", "B", call_id="b"),
        Message("tool", "C", call_id="c"),
    ]
    assert [(message.role, message.text) for message in repair(history)] == [
        ("system", "Be brief."),
        ("user", "Go."),
        ("assistant", ""),
        ("tool", NO_RESULT),
        ("tool", "B"),
        ("user", "<system>\nLater.\n</system>\n\n<tool_result>\nC\n</tool_result>"),
    ]
