"""Texts for retrieval, after RULER's task with many keys: numbers under two-word keys, hidden in filler."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

from tunefork.errors import RequestError

_ADJECTIVES = """amber ancient bitter black blue bold brave bright broken calm clever cold crimson curly damp dark dusty
eager early empty faint fancy fierce frozen gentle giant golden green happy heavy hidden hollow humble hungry iron jolly
lazy little lonely loud lucky mighty narrow noble orange pale polite proud purple quick quiet rapid rough round royal
rusty secret sharp silver sleepy smooth sweet tall wild"""
_NOUNS = """anchor apple arrow badger banner barrel basket beetle bottle bridge button cabin camel candle canyon carpet
castle cherry compass crown dolphin dragon drum eagle engine falcon feather forest fountain garden glacier guitar hammer
harbor helmet island jacket kettle ladder lantern lemon lion magnet meadow mirror monkey needle ocean parrot pencil
piano pillow planet rabbit ribbon rocket saddle spider temple tiger tower violin wagon whale"""
_FILLER = (
    "The rain stopped before noon.",
    "A train left the station on time.",
    "Someone swept the steps of the hall.",
    "The shops opened as they always do.",
    "Nothing new came in the post.",
    "The road was busy for an hour.",
    "Bread was baked and sold.",
    "Then the evening came.",
)
_OPENING = "The text below lists the codes of some lockers. Remember them, because you will be asked for one.\n\n"
_QUESTION = "\n\nThat is the end of the text. Here is one of its lines again, word for word.\nThe code for {key} is"
_SPARE_TOKENS = 80  # for the question and its answer

MOST_NEEDLES = 1000


@dataclass(frozen=True)
class Needle:
    key: str
    code: str
    depth: float  # from 0 at the start of the text to 1 at its end


@dataclass(frozen=True)
class Haystack:
    text: str
    needles: list[Needle]

    def question(self, needle: Needle) -> str:
        """It ends where the code would start. All of a haystack's questions share its text as their prefix."""
        return self.text + _QUESTION.format(key=needle.key)


def haystack(seed: int, needles: int, tokens: int, count: Callable[[str], int]) -> Haystack:
    """Needles lie at even steps, and a question with its answer fits in `tokens`. `count` gives a text's tokens."""
    draw = random.Random(seed)
    keys = draw.sample([f"{a} {b}" for a, b in itertools.product(_ADJECTIVES.split(), _NOUNS.split())], needles)
    codes = map(str, draw.sample(range(10**6, 10**7), needles))
    hidden = [Needle(key, code, (index + 0.5) / needles) for index, (key, code) in enumerate(zip(keys, codes))]
    lines = [f"The code for {needle.key} is {needle.code}.\n" for needle in hidden]
    least = count(_OPENING + "".join(lines)) + _SPARE_TOKENS
    if least > tokens:
        raise RequestError(
            f"{needles} needles need {least} tokens, not {tokens}; use more haystacks or fewer questions"
        )
    filler = [sentence + "\n" for sentence in _FILLER] * ((tokens - least) // count("\n".join(_FILLER) + "\n"))
    draw.shuffle(filler)
    for index in reversed(range(needles)):
        filler.insert(int(hidden[index].depth * (len(filler) - (needles - 1 - index))), lines[index])
    return Haystack(_OPENING + "".join(filler).rstrip(), hidden)
