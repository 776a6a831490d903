"""How packed weights hold codes of 3, 5 and 6 bits, so that they take half of the instructions that GGUF's order does.

A *quad* is four codes, one to a byte. Most quads lie whole in a word. The others are the xor of a few shifted words,
with no mask but the last: packing chooses the spare bits of those words to cancel whatever else the shifts bring along.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

Value: TypeAlias = Any  # words, in either kernel language

_EACH_BYTE = 0x01010101


class Term(NamedTuple):
    word: int
    shift: int
    owns: int  # the code's bits that are set through this word. No earlier quad reads the places that they come from.


@dataclass(frozen=True)
class OddCodes:
    bits: int
    quads: Sequence[Sequence[Term]]  # that fill a few words exactly; a longer field repeats the pattern

    @property
    def _words(self) -> int:
        return len(self.quads) * self.bits // 8

    def quad(self, word_at: Callable[[int], Value], offset: int, number: int) -> Value:
        """Of a field that starts at this byte."""
        group, terms = number // len(self.quads), self.quads[number % len(self.quads)]
        return self._joined(terms, [word_at(offset + 4 * (group * self._words + term.word)) for term in terms])

    def pack(self, quads: Sequence[Value]) -> list[Value]:
        words = [quads[0].like(0)] * (len(quads) * self.bits // 8)
        for number, codes in enumerate(quads):
            first, terms = number // len(self.quads) * self._words, self.quads[number % len(self.quads)]
            wrong = codes ^ self._joined(terms, [words[first + term.word] for term in terms])
            for word, shift, owns in terms:
                words[first + word] ^= (wrong & owns * _EACH_BYTE) << shift
        return words

    def _joined(self, terms: Sequence[Term], words: Sequence[Value]) -> Value:
        shifted = (word >> term.shift for word, term in zip(words, terms))
        return reduce(operator.xor, shifted) & ((1 << self.bits) - 1) * _EACH_BYTE


THREE_BITS = OddCodes(
    3,
    [
        *([Term(word, shift, 0b111)] for word in range(3) for shift in (0, 3)),
        [Term(0, 5, 0b110), Term(1, 7, 0b001)],
        [Term(2, 5, 0b110), Term(1, 6, 0b001)],
    ],
)
FIVE_BITS = OddCodes(
    5,
    [
        *([Term(word, 0, 0b11111)] for word in (0, 1)),
        [Term(0, 3, 0b11100), Term(1, 6, 0b00011)],
        *([Term(word, 0, 0b11111)] for word in (2, 3)),
        [Term(2, 3, 0b11100), Term(3, 6, 0b00011)],
        [Term(4, 0, 0b11111)],
        [Term(4, 3, 0b11100), Term(1, 4, 0b00010), Term(3, 5, 0b00001)],
    ],
)
SIX_BITS = OddCodes(
    6,
    [
        *([Term(word, 0, 0b111111)] for word in range(3)),
        [Term(0, 2, 0b110000), Term(1, 4, 0b001100), Term(2, 6, 0b000011)],
    ],
)
