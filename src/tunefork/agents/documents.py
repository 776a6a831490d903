"""Users' settings files, edited so that comments, other keys, line endings and a byte order mark stay."""

import codecs
import copy
import io
from abc import ABC, abstractmethod
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from tunefork.agents.jsonc import JsonDocument
from tunefork.errors import RequestError

Keys = tuple[str, ...]

MOST_BYTES = 1 << 20


class _Tree(ABC):
    """A format whose library keeps the layout while its tree is changed."""

    tree: Any

    @property
    @abstractmethod
    def text(self) -> str: ...

    def put(self, path: Keys, value: Any) -> None:
        reduce(getitem, path[:-1], self.tree)[path[-1]] = value

    def remove(self, path: Keys) -> None:
        del reduce(getitem, path[:-1], self.tree)[path[-1]]


class _Toml(_Tree):
    def __init__(self, text: str) -> None:
        self.tree = tomlkit.parse(text)

    @property
    def text(self) -> str:
        return tomlkit.dumps(self.tree)

    def data(self) -> Any:
        return self.tree.unwrap()


class _Yaml(_Tree):
    def __init__(self, text: str) -> None:
        self._yaml = YAML()
        self._yaml.preserve_quotes, self._yaml.width = True, 2**20
        self._yaml.explicit_start = text.lstrip().startswith("---")
        self.tree, indent, dash = load_yaml_guess_indent(text, yaml=self._yaml)
        self._yaml.indent(mapping=(indent or 2) - (dash or 0) or 2, sequence=indent or 2, offset=dash or 0)
        self._comments = ""  # of a file that holds nothing else
        if self.tree is None:
            self.tree, self._comments = {}, text + "\n" * (text[-1:] not in ("", "\n"))
            self._yaml.explicit_start = False

    @property
    def text(self) -> str:
        self._yaml.dump(self.tree, stream := io.StringIO())
        return self._comments + stream.getvalue()

    def data(self) -> Any:
        return YAML(typ="safe", pure=True).load(self.text)


class Document:
    def __init__(self, path: Path, content: bytes) -> None:
        kind: Any = {".toml": _Toml, ".yml": _Yaml, ".yaml": _Yaml}.get(path.suffix.lower(), JsonDocument)
        self._bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        self._newline = "\r\n" if 0 < content.count(b"\r\n") == content.count(b"\n") else "\n"
        try:
            if len(content) > MOST_BYTES:
                raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
            self._format: Any = kind(content.decode("utf-8-sig").replace(self._newline, "\n"))
            self.data = self._format.data()
            if not isinstance(self.data, dict):
                raise ValueError("it does not hold keys and values")
        except (ValueError, YAMLError, RecursionError, tomlkit.exceptions.TOMLKitError) as error:
            cause = " ".join(str(error).split())[:200]
            raise RequestError(f"cannot read {path}, so it is left as it is: {cause}") from None

    @property
    def content(self) -> bytes:
        text: str = self._format.text
        return self._bom + text.replace("\n", self._newline).encode()

    def depth(self, path: Keys) -> int:
        """How many of the keys are there, each inside the one before."""
        node = self.data
        for depth, key in enumerate(path):
            if not isinstance(node, dict) or key not in node:
                return depth
            node = node[key]
        return len(path)

    def get(self, path: Keys) -> Any:
        return reduce(getitem, path, self.data)

    def put(self, path: Keys, value: Any) -> None:
        self._format.put(path, copy.deepcopy(value))
        self.get(path[:-1])[path[-1]] = copy.deepcopy(value)

    def remove(self, path: Keys) -> None:
        self._format.remove(path)
        del self.get(path[:-1])[path[-1]]
