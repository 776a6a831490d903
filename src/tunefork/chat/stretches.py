"""Tokenizes a prompt stretch by stretch, and remembers the stretches, since agents send them again and again."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from tunefork.chat.tokenizer import Tokenizer

_MOST_CHARACTERS = 8 << 20
_ENTRY_CHARACTERS = 256  # what an entry costs besides


class Stretches:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._size, self._lock = tokenizer, 0, threading.Lock()
        self._known: OrderedDict[tuple[str | int, ...], array[int]] = OrderedDict()

    def encode(self, parts: Sequence[str | int]) -> tuple[list[int], list[int]]:
        """For text and control ids in turns: the ids, and where each part starts in them, and the last ends."""
        ids, starts = list[int](), [0]
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += self._between(tuple(parts[max(index - 1, 0) : index + 2]))
            starts.append(len(ids))
        return ids, starts

    def _between(self, context: tuple[str | int, ...]) -> "array[int]":
        """A stretch's ids can depend on the control tokens beside it."""
        with self._lock:
            if context in self._known:
                self._known.move_to_end(context)
                return self._known[context]
        ids = array("i", self._tokenizer.encode_parts(context))
        ids = ids[isinstance(context[0], int) : len(ids) - isinstance(context[-1], int)]
        with self._lock:
            self._size += 0 if context in self._known else _cost(context)
            self._known[context] = ids
            while self._size > _MOST_CHARACTERS:
                self._size -= _cost(self._known.popitem(last=False)[0])
        return ids


def _cost(context: tuple[str | int, ...]) -> int:
    return _ENTRY_CHARACTERS + sum(len(part) for part in context if isinstance(part, str))
