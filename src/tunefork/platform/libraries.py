"""Whether a driver's library is installed. Nothing is loaded to find out, since a broken one may crash."""

import ctypes
import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

METAL = "/System/Library/Frameworks/Metal.framework/Metal"
if sys.platform == "win32":
    CUDA, VULKAN = "nvcuda.dll", "vulkan-1.dll"
else:
    CUDA, VULKAN = "libcuda.so.1", "libvulkan.so.1"


def is_installed(name: str) -> bool:
    """By the name that `ctypes.CDLL` would be given. Where the system cannot tell, the answer is yes."""
    if sys.platform == "win32":
        from ctypes.util import find_library

        return Path(os.environ["SYSTEMROOT"], "System32", name).exists() or find_library(name) is not None
    if sys.platform == "darwin":
        return find_apple(name) is not None
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError as error:  # it fails for a library that is merely not loaded too, but gives no such cause
        return os.strerror(errno.ENOENT) not in str(error)
    return True


def find_apple(path: str) -> str | None:
    """As Apple's loader would: by its search variables, then at `path`, which may be only in its shared cache."""
    variable, parts = ("DYLD_FRAMEWORK_PATH", 2) if ".framework/" in path else ("DYLD_LIBRARY_PATH", 1)
    name = Path(*Path(path).parts[-parts:])
    for folder in filter(None, os.environ.get(variable, "").split(os.pathsep)):
        if Path(folder, name).is_file():
            return str(Path(folder, name))
    with suppress(ImportError, ValueError):  # Debian's and Ubuntu's Python leave the module out
        from ctypes.macholib.dyld import dyld_find

        return dyld_find(path)
    return None
