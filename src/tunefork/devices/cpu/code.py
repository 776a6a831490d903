"""Compiled kernels, kept on disk. LLVM aborts on a damaged object, so each is checked before it is loaded."""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from llvmlite import binding

from tunefork import home, kernels, lang, quant
from tunefork.errors import ResourceError
from tunefork.kernels.cpu.kernel import Kernel
from tunefork.lang import native
from tunefork.lang.builder import Builder
from tunefork.lang.target import Target

_CHECKSUM_BYTES = 32


@functools.cache
def generator_digest() -> str:
    """Changes whenever any kernel could compile differently."""
    return hashlib.sha256(repr((binding.llvm_version_info, source_digest(kernels, lang, quant))).encode()).hexdigest()[
        :16
    ]


def source_digest(*packages: ModuleType) -> str:
    paths = [path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compile_kernel(kernel: Kernel, target: Target, symbol: str) -> bytes:
    builder = Builder(symbol, target)
    kernel.generate(builder)
    return native.compile_object(builder.finish(), target)


class CodeStore:
    """A file is the SHA-256 of its name and object code, followed by that code."""

    def __init__(self, target: Target, *, keeping: bool = True) -> None:
        self._target, self._keeping = target, keeping
        self._addresses: dict[Kernel, int] = {}
        self._unsaved: dict[Kernel, bytes] = {}

    def address(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            path = self._path(kernel)
            code = _read(path)
            if code is None:
                code = self._unsaved[kernel] = compile_kernel(kernel, self._target, path.stem)
            if self._keeping:
                self.keep(kernel)
            self._addresses[kernel] = native.load_object(path.stem, code)
        return self._addresses[kernel]

    def keep(self, kernel: Kernel) -> None:
        if code := self._unsaved.pop(kernel, None):
            path = self._path(kernel)
            with suppress(ResourceError), home.replacing(path) as partial:  # a full disk costs only a recompile
                partial.write_bytes(_checksum(path, code) + code)

    def _path(self, kernel: Kernel) -> Path:
        key = hashlib.sha256(repr((generator_digest(), self._target, kernel)).encode()).hexdigest()[:24]
        return home.folder("kernels") / f"{type(kernel).__name__}_{key}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    return code if stored[:_CHECKSUM_BYTES] == _checksum(path, code) else None
