"""A reply, gathered from its events."""

from collections.abc import Iterable, Iterator

from tunefork.cache.report import CacheReport
from tunefork.chat.conversation import Text
from tunefork.engine.requests import Admitted, Event, Finished, Stepped, Timings


class Reply:
    """A reply, finished or on its way. Iterating yields its text in pieces, as they are generated."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._events, self._pieces = iter(events), list[str]()
        self.tokens: list[int] = []
        self.finish_reason: str | None = None  # "stop" or "length", once it is finished
        self.timings: Timings | None = None
        self.cache: CacheReport | None = None

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.steps())

    def __str__(self) -> str:
        return self.text

    def steps(self) -> Iterator[str]:
        """Like iterating, but steps that add no text yield an empty piece, so that a long prompt can be given up."""
        return (self._gather(event) for event in self._events if not isinstance(event, Admitted))

    def _gather(self, event: Stepped | Finished) -> str:
        if isinstance(event, Finished):
            self.finish_reason, self.timings, self.cache = event.reason, event.timings, event.cache
        elif event.token is not None:
            self.tokens.append(event.token)
        self._pieces.append("".join(part.text for part in event.parts if isinstance(part, Text)))
        return self._pieces[-1]
