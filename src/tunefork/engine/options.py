"""The options of `load`, `run` and `serve`, checked before anything is downloaded."""

import os
from dataclasses import dataclass

from tunefork.errors import RequestError, check_integer
from tunefork.models.family import LARGEST_CONTEXT
from tunefork.quant.kv import CODECS

MOST_THREADS = 512


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    threads: int | None = None  # by default, the least of physical cores, affinity and cgroup quota
    context: int | None = None  # by default, the model's trained window
    kv: str = "k8v4"
    draft: str = "auto"
    chat_template: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, known in (("device", ("auto", "cpu")), ("kv", tuple(CODECS)), ("draft", ("auto", "off"))):
            value = getattr(self, name)
            if not isinstance(value, str) or value.lower() not in known:
                raise RequestError(f"{name} must be one of {', '.join(known)} in this version, not {value!r:.60}")
            object.__setattr__(self, name, value.lower())
        if self.threads is not None:
            check_integer("threads", self.threads, 1, MOST_THREADS)
        if self.context is not None:
            check_integer("context", self.context, 2, LARGEST_CONTEXT)
