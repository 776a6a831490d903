"""A reply, gathered from its events."""

from collections.abc import Iterable, Iterator

from tunefork.cache.report import CacheReport
from tunefork.engine.requests import Admitted, Event, Finished, Timings


class Reply:
    """A reply, finished or on its way. Iterating yields its text in pieces, as they are generated."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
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
        return (gather(self, event) for event in self._events if not isinstance(event, Admitted))


def gather(reply: Reply, event: Event) -> str:
    """Add an event to a reply. Returns its text."""
    if isinstance(event, Admitted):
        return ""
    if isinstance(event, Finished):
        reply.finish_reason, reply.timings, reply.cache = event.reason, event.timings, event.cache
    elif event.token is not None:
        reply.tokens.append(event.token)
    reply._pieces.append(event.text)
    return event.text
