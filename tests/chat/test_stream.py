import pytest
from chat.vocabularies import byte_level, sentencepiece, write_settings
from hypothesis import given, settings
from hypothesis import strategies as st

from tunefork.chat.stream import TextStream
from tunefork.chat.tokenizer import load_tokenizer
from tunefork.errors import RequestError

TEXT = "aabé模a"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its tokens are all stretches of TEXT's bytes, so many begin or end inside a character."""
    return load_tokenizer(write_settings(tmp_path_factory.mktemp("stream") / "v.gguf", byte_level(TEXT)))


def test_holds_a_character_until_it_is_whole(tokenizer):
    stream = TextStream(tokenizer)
    assert [stream.push(token_id) for token_id in tokenizer.encode("😀!")] == ["", "", "", "😀", "!"]
    assert (stream.push(tokenizer.encode("😀")[0]), stream.flush()) == ("", "\ufffd")


def test_holds_only_what_could_become_a_stop_string(tokenizer):
    stream = TextStream(tokenizer, ["", "xyz"])
    assert [stream.push(token_id) for token_id in tokenizer.encode("1xyx2xy")] == ["1", "", "", "xy", "x2", "", ""]
    assert (stream.flush(), stream.stopped) == ("xy", False)


def test_a_reply_keeps_its_first_space(tmp_path):
    tokenizer = load_tokenizer(write_settings(tmp_path / "v.gguf", sentencepiece()))
    assert TextStream(tokenizer).push(tokenizer.encode("a")[0]) == " a"


def test_refuses_absurd_stop_strings(tokenizer):
    for stop in (["a"] * 257, ["a" * 1025]):
        with pytest.raises(RequestError, match="at most"):
            TextStream(tokenizer, stop)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(data=st.data(), stops=st.lists(st.text(TEXT + "\ufffd", min_size=1, max_size=3), max_size=3))
def test_streaming_equals_cutting_the_whole_text(tokenizer, data, stops):
    stretches_and_beyond = st.integers(261, tokenizer.size + 1)
    ids = data.draw(st.lists(stretches_and_beyond | st.sampled_from([0, *tokenizer.encode("b a")]), max_size=12))
    whole = tokenizer.decode(ids)
    expected, stopped = whole, False
    for end in range(len(whole) + 1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected, stopped = whole[: end - max(lengths)], True
            break

    stream = TextStream(tokenizer, stops)
    assert "".join(map(stream.push, ids)) + stream.flush() == expected
    assert stream.stopped == stopped
