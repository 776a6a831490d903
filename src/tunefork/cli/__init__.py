"""The command line: arguments and printing."""

import os
import signal
import sys

from tunefork.errors import TuneforkError
from tunefork.progress import say


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy does no heavy work here, and needs no threads
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, so that no partial file stays
    try:
        from tunefork.cli.commands import app

        app(prog_name="tunefork")
    except KeyboardInterrupt:
        sys.exit(130)
    except (TuneforkError, OSError, MemoryError) as error:
        say("error: not enough memory" if isinstance(error, MemoryError) else f"error: {error}")
        sys.exit(1)
