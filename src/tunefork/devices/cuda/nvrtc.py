"""NVIDIA's compiler as a library. It makes machine code, since its PTX may be newer than the driver can read."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from tunefork.errors import DeviceError

if sys.platform == "win32":
    LIBRARY, _BUILTINS, _WHEEL, _TOOLKIT = "nvrtc64_130_0.dll", "nvrtc-builtins64_13*.dll", "bin/x86_64", "bin/x64"
else:
    LIBRARY, _BUILTINS, _WHEEL, _TOOLKIT = "libnvrtc.so.13", "libnvrtc-builtins.so.13.*", "lib", "lib64"

OLDEST_ARCHITECTURE = 75  # that NVRTC 13 compiles for
# Few built-in headers to parse, no second copy in the driver's cache, and only errors in the log. Subnormals are
# zeros and quotients may be off by two bits, as in the other APIs, which saves a few instructions for each.
OPTIONS = ("--minimal", "--no-cache", "--disable-warnings", "--ftz=true", "--prec-div=false", "--prec-sqrt=false")

SIGNATURES: Mapping[str, Sequence[Any]] = {
    "nvrtcVersion": [POINTER(c_int), POINTER(c_int)],
    "nvrtcGetNumSupportedArchs": [POINTER(c_int)],
    "nvrtcGetSupportedArchs": [POINTER(c_int)],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)],
    "nvrtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "nvrtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetProgramLog": [c_void_p, c_char_p],
    "nvrtcGetCUBINSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetCUBIN": [c_void_p, c_char_p],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
}


class Nvrtc:
    """Several threads may compile at once."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        for name, signature in SIGNATURES.items():
            getattr(library, name).argtypes = signature
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", known := (c_int * count.value)())
        self.version, self._architectures = f"{major.value}.{minor.value}", list[int](known)

    def architecture_for(self, capability: int) -> int:
        """Machine code also runs on the later members of its generation, as sm_80's does on sm_89."""
        if fitting := [each for each in self._architectures if each // 10 == capability // 10 and each <= capability]:
            return max(fitting)
        raise DeviceError(f"NVRTC {self.version} does not know sm_{capability}, so update nvidia-cuda-nvrtc with pip")

    def compile(self, name: str, text: str, architecture: int, options: Sequence[str] = OPTIONS) -> tuple[bytes, str]:
        """The cubin, and what the compiler had to say."""
        program, flags = c_void_p(), [flag.encode() for flag in (f"--gpu-architecture=sm_{architecture}", *options)]
        self._call("nvrtcCreateProgram", byref(program), text.encode(), b"kernel.cu", 0, None, None)
        try:
            result = self._library.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags))
            log = self._output("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if result:
                raise DeviceError(f"NVRTC gave error {result} for the kernel {name}: {' '.join(log.split()):.400}")
            return self._output("nvrtcGetCUBIN", program), log
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, getter: str, program: c_void_p) -> bytes:
        self._call(f"{getter}Size", program, byref(size := c_size_t()))
        self._call(getter, program, output := ctypes.create_string_buffer(size.value))
        return output.raw

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{name} gave error {result}")


@functools.cache
def load() -> Nvrtc:
    for path in _places():
        with suppress(OSError):
            library = ctypes.CDLL(str(path))
            for builtins in path.parent.glob(_BUILTINS) if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))  # it opens this by name when it compiles, and may not look beside itself
            return Nvrtc(library)
    raise DeviceError("NVIDIA's compiler NVRTC 13 is missing, so run: pip install 'tunefork[cuda]'")


def _places() -> Iterator[Path]:
    """The wheel, then wherever the system's loader looks, then a toolkit."""
    yield from (Path(folder, "nvidia/cu13", _WHEEL, LIBRARY).absolute() for folder in sys.path if folder)
    yield Path(LIBRARY)
    for toolkit in filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]):
        yield Path(toolkit, _TOOLKIT, LIBRARY).absolute()
