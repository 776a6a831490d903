"""The commented contract that a user starts from."""

import json
import re
from pathlib import Path

from tunefork.bench.contract import HARNESS
from tunefork.bench.inputs import describe_machine
from tunefork.errors import ResourceError


def write_starter(path: Path) -> None:
    values, text = describe_machine() | {"harness": HARNESS}, Path(__file__).with_suffix(".yaml").read_text("utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(re.sub(r"@(\w+)@", lambda found: json.dumps(values[found[1]]), text))
    except OSError as error:
        raise ResourceError(f"cannot create {path}: {error.strerror}") from None
