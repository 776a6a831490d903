"""The texts that a run reads."""

from pathlib import Path

from tunefork.bench import documents

MOST_BYTES = 2**26


def read_text(path: Path) -> str:
    """In any Unicode encoding, and with any line ends."""
    return documents.read_text(path, MOST_BYTES).replace("\r\n", "\n").replace("\r", "\n")


def default_text() -> str:
    """Python's language reference, which comes with Python. Its wording depends on the version."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in ("objects", "execmodel", "types", "specialnames"))
