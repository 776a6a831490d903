"""Takes secrets out of what is stored. The same text always gives the same result, so that prefixes stay shared."""

import os
import re
from collections.abc import Iterable
from typing import Any

STAND_IN = "REDACTED"
_SHORTEST = 8  # shorter values are settings, or keys such as "dummy" that guard nothing
_NAME = r"(?:(?:api|access|private)[_-]?key|secret|token(?!s|iz)|passw(?:or)?d|credential|authorization)"
_ASSIGNED = rf"""(?:{_NAME}\w{{0,20}}(?:\\*["'])? ?[=:] ?|--[\w-]{{0,20}}{_NAME} )"""
_SECRET_NAME = re.compile(rf"{_NAME}|_key$", re.IGNORECASE)
_PATTERNS = [  # the first group stays
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----)(?:[\w+/=\s:,]|\\[nr]|-(?!----))+",
        r"()\b(?:sk|pk|rk|gh[pousr]|github_pat|glpat|xox[a-z]|hf|npm|pypi)[_-](?=[a-z_-]{0,12}[A-Z0-9])[\w-]{16,}",
        r"()\b(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35})",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"(?i)(\b(?:bearer|authorization: basic) )[\w+/=.~-]{12,}",
        r"""(://[^\s/:@"\\]{0,100}:)[^\s/@"\\]{1,200}(?=@)""",
        rf"""(?i)({_ASSIGNED}\\*["'])[^\s"'\\]{{6,}}""",
        rf"""(?i)({_ASSIGNED})[^\s"'\\,;{{}}\[\]]{{6,}}""",
    )
]


def redacted(value: Any, known: Iterable[str] = ()) -> Any:
    """A value for JSON without the `known` secrets, those of the environment, or anything that looks like one."""
    named = (text for name, text in os.environ.items() if _SECRET_NAME.search(name))
    return _without(value, sorted({text for text in (*known, *named) if len(text) >= _SHORTEST}, key=len, reverse=True))


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        hidden = {key for key, each in value.items() if isinstance(each, str) and _SECRET_NAME.search(key)}
        return {key: STAND_IN if key in hidden else _without(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        flags = (isinstance(x, str) and x.startswith("--") and "=" not in x and _SECRET_NAME.search(x) for x in value)
        return [STAND_IN if hide else _without(each, secrets) for each, hide in zip(value, [False, *flags])]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, STAND_IN)
        for pattern in _PATTERNS:  # a number stays one, since it may stand in JSON
            value = pattern.sub(
                lambda found: found[1] + ("0" if found[0][len(found[1]) :].isdigit() else STAND_IN), value
            )
    return value
