"""Asks for a passage back, word for word, as an agent does when it rewrites a file."""

from difflib import SequenceMatcher

from tunefork.bench.quality.subject import Subject
from tunefork.chat.conversation import Json
from tunefork.errors import RequestError
from tunefork.progress import progress

_REQUEST = "Repeat the text below word for word, from its first word to its last. Write nothing else.\n\n"


def measure(subject: Subject, text: str, words: int) -> Json:
    """The score is difflib's ratio of the two lists of words, so words that are dropped and added both count."""
    wanted = text.split(maxsplit=words)[:words]
    if len(wanted) < words:
        raise RequestError(f"the text has {len(wanted)} words, and the passage needs {words}")
    passage = " ".join(wanted)
    with progress("Repeating", 1):
        room = subject.count(passage) * 5 // 4 + 32
        reply = str(
            subject.chat([{"role": "user", "content": _REQUEST + passage}], max_tokens=room).get("content") or ""
        )
    matcher = SequenceMatcher(None, wanted, reply.split(), autojunk=False)
    return {"score": matcher.ratio(), "longest_run": matcher.find_longest_match().size, "text": reply}
