"""The texts that a run reads."""

import json
from pathlib import Path

from tunefork.errors import RequestError
from tunefork.progress import format_bytes

MOST_BYTES = 2**26


def read_text(path: Path) -> str:
    """In any Unicode encoding, and with any line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise RequestError(f"{path} is larger than {format_bytes(MOST_BYTES)}")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text") from None


def default_text() -> str:
    """Python's language reference, which comes with Python. Its wording depends on the version."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in ("objects", "execmodel", "types", "specialnames"))
