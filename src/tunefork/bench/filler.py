"""Text of a known length in tokens, without a tokenizer: each of these words is one token in the usual vocabularies."""

import random

_WORDS = """
    time year people way day man thing world life hand part child place work week case point number group problem
    fact water room area money story month book job word side kind head house service friend power hour game line
    end member law car city name team minute idea body back level office door health person art history party result
    change morning reason research moment air force table field paper light river road green small large early long
    open clear simple
""".split()  # noqa: SIM905
_SENTENCE = 12  # tokens, with the full stop


def filler(seed: object, tokens: int) -> str:
    words = random.Random(str(seed)).choices(_WORDS, k=max(tokens, 0))
    return "".join("." if count % _SENTENCE == 0 else f" {word}" for count, word in enumerate(words, 1)).strip()
