"""Asks for every needle of a few haystacks. A haystack is read once, if the engine caches prefixes."""

from dataclasses import asdict
from functools import partial

from tunefork.bench.quality.haystacks import Haystack, Needle, haystack
from tunefork.bench.quality.subject import Subject, reading
from tunefork.chat.conversation import Json
from tunefork.progress import progress

BANDS = 5  # of depth

_ANSWER_TOKENS = 12


def measure(subject: Subject, tokens: int, haystacks: int, questions: int, seed: int) -> Json:
    answers = []
    with progress("Retrieval", questions) as advance:
        for index in range(haystacks):
            stack = haystack(seed + index, len(range(index, questions, haystacks)), tokens, subject.count)
            for answer in subject.each(partial(_ask, subject, stack), stack.needles):
                answers.append(answer)
                advance(1)
    bands = [[answer for answer in answers if int(answer["depth"] * BANDS) == band] for band in range(BANDS)]
    longest = max((answer["prompt_tokens"] for answer in answers if answer["prompt_tokens"]), default=None)
    return {"score": _score(answers), "by_depth": list(map(_score, bands)), "tokens": longest, "answers": answers}


def compare(baseline: Json, other: Json) -> Json:
    """The questions that only one of two engines got right. Where they are few, equal scores are no accident."""
    pairs = [(first["right"], second["right"]) for first, second in zip(baseline["answers"], other["answers"])]
    return {"lost": pairs.count((True, False)), "gained": pairs.count((False, True))}


def _ask(subject: Subject, stack: Haystack, needle: Needle) -> Json:
    """As in RULER, an answer is right if it holds the code."""
    reply = subject.complete(stack.question(needle), max_tokens=_ANSWER_TOKENS, stop=["."])
    with reading("text"):
        text, read = reply["choices"][0]["text"], int((reply.get("usage") or {}).get("prompt_tokens") or 0)
        return asdict(needle) | {"text": text, "right": needle.code in text, "prompt_tokens": read or None}


def _score(answers: list[Json]) -> float | None:
    return sum(answer["right"] for answer in answers) / len(answers) if answers else None
