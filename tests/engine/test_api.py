import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny import DATA, END_OF_TURN, LLAMA, VOCABULARY, random_tokens

import tunefork

PROMPT = random_tokens(300)
SEEDED = {"temperature": 1.0, "seed": 7, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(params=["llama", "qwen35moe"])
def engine(request):
    with tunefork.load(DATA / f"{request.param}.gguf", context=600, disk_cache="off") as engine:
        yield engine


def test_greedy_replies_follow_the_logits(engine):
    reply = engine.complete(PROMPT, temperature=0, max_tokens=12, ignore_eos=True)
    assert engine.logits(PROMPT + reply.tokens)[len(PROMPT) - 1 : -1].argmax(-1).tolist() == reply.tokens
    assert (reply.finish_reason, reply.text) == ("length", engine.tokenizer.decode(reply.tokens))


def test_penalties_follow_their_definitions(engine):
    settings = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.25, "logit_bias": {5: 3.0}}
    prompt = PROMPT[:40]
    reply = engine.complete(prompt, temperature=0, max_tokens=150, ignore_eos=True, **settings).tokens
    for done, logits in enumerate(engine.logits(prompt + reply)[len(prompt) - 1 : -1]):
        seen, counts = list(set(prompt + reply[:done])), np.bincount(reply[:done], minlength=VOCABULARY)
        logits[seen] *= np.where(logits[seen] > 0, 1 / 1.3, 1.3)
        logits[5] += 3
        assert (logits - 0.4 * (counts > 0) - 0.25 * counts).argmax() == reply[done]
    assert 1 < reply.count(5) < 100


def test_a_seed_gives_the_same_reply_cold_cached_and_streamed(engine):
    cold, cached = engine.complete(PROMPT, **SEEDED), engine.complete(PROMPT, **SEEDED)
    streamed = engine.complete(PROMPT, stream=True, **SEEDED)
    assert streamed.finish_reason is None
    assert "".join(streamed) == cold.text == cached.text
    assert (cold.timings.cache_n, cached.timings.cache_n, cached.timings.prompt_n) == (0, 299, 1)
    assert engine.complete(PROMPT, **SEEDED | {"seed": 8}).tokens != cold.tokens
    unseeded = SEEDED | {"seed": None}
    assert engine.complete(PROMPT, **unseeded).tokens != engine.complete(PROMPT, **unseeded).tokens


def test_a_next_turn_computes_only_what_is_new(engine):
    first = engine.complete(PROMPT, **SEEDED)
    assert engine.complete([*PROMPT, *first.tokens, 1, 2], max_tokens=1).timings.prompt_n == 3
    edited_reply = engine.complete([*PROMPT, first.tokens[0] ^ 1, 2], max_tokens=1)
    edited_prompt = engine.complete([*PROMPT[:130], PROMPT[130] ^ 1, *PROMPT[131:]], max_tokens=1)
    expected = (300, 130) if engine.name == "llama" else (299, 0)  # recurrent state resumes only from a snapshot
    assert (edited_reply.timings.cache_n, edited_prompt.timings.cache_n) == expected


def test_interleaved_and_concurrent_replies_do_not_mix(engine):
    prompts = [PROMPT, PROMPT[:100] + random_tokens(50, seed=1), [3]]
    alone = [engine.complete(prompt, **SEEDED).tokens for prompt in prompts]
    replies = [engine.complete(prompt, stream=True, **SEEDED) for prompt in prompts]
    while not all(reply.finish_reason for reply in replies):
        for reply in replies:
            next(reply.steps(), None)
        engine.logits([9, 9])
    assert [reply.tokens for reply in replies] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: engine.complete(prompt, **SEEDED).tokens, prompts)) == alone


def test_what_ends_a_reply(engine):
    (letter,) = engine.tokenizer.encode("x")
    ended = engine.chat([{"role": "user", "content": "Hi"}], logit_bias={END_OF_TURN: 100})
    assert (ended.tokens, ended.text, ended.finish_reason) == ([END_OF_TURN], "", "stop")
    stopped = engine.complete("Hi", logit_bias={letter: 100}, stop="xxx")
    assert (len(stopped.tokens), stopped.text, stopped.finish_reason) == (3, "", "stop")
    held = engine.complete("Hi", logit_bias={letter: 100}, stop=["xxy"], max_tokens=4)
    assert (held.text, held.finish_reason) == ("xxxx", "length")
    full = engine.complete([1] * 595, max_tokens=10**9, ignore_eos=True)
    assert (len(full.tokens), full.finish_reason) == (5, "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([VOCABULARY], {}, "from 0 to 259, not 260"),
        ([-1], {}, "not -1"),
        ([2**70], {}, "a token id"),
        ([1.0], {}, "not 1.0"),
        ([True], {}, "not True"),
        ([[1]], {}, "a token id"),
        (None, {}, "a list"),
        (b"Hi", {}, "a list"),
        ("", {}, "empty"),
        ([1] * 600, {}, "600 tokens, reply included. However, the prompt has 600 tokens"),
        pytest.param("x" * 2**21, {}, "2097152 characters", id="huge"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"temperature": "1"}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("Hi", {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        ("Hi", {"stop": [1]}, "stop"),
        ("Hi", {"temprature": 1}, "unknown option 'temprature'"),
    ],
)
def test_bad_requests_are_refused_at_once(engine, prompt, settings, message):
    with pytest.raises(tunefork.RequestError, match=message):
        engine.complete(prompt, stream=True, **settings)


def test_logits_take_a_whole_context_and_no_more(engine):
    logits = engine.logits(np.ones(600, np.int64))
    assert (logits.shape, logits.dtype) == ((600, VOCABULARY), np.float32)
    with pytest.raises(tunefork.ContextOverflowError):
        engine.logits([1] * 601)


def test_closing_or_dropping_an_engine_ends_its_threads():
    gc.collect()  # the engines of earlier tests
    before = threading.active_count()
    with tunefork.load(LLAMA, threads=3) as engine:
        assert threading.active_count() == before + 5  # two helpers, the engine's, and two for the disk
    with pytest.raises(tunefork.RequestError, match="closed"):
        engine.complete("Hi")
    tunefork.load(LLAMA, threads=3)
    gc.collect()
    assert threading.active_count() == before
