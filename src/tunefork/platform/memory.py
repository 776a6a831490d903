"""Memory straight from the OS. It is committed when first touched, and goes back when its array is dropped."""

import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tunefork.errors import ResourceError
from tunefork.platform import cgroups

Bytes = NDArray[np.uint8]

HUGE_PAGE = 2**21


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def available() -> int:
    headroom = cgroups.memory_headroom()
    free: int = psutil.virtual_memory().available
    return free if headroom is None else min(free, headroom)


def total() -> int:
    return min(psutil.virtual_memory().total, cgroups.memory_limit() or sys.maxsize)


def require(size: int, purpose: str) -> None:
    if size > (free := available()):
        raise ResourceError(
            f"not enough memory for {purpose}: {size >> 20} MiB are needed and {free >> 20} MiB are free"
        )


def allocate(size: int, *, huge: bool = False) -> Bytes:
    """Zeroed and page-aligned. Ask for huge pages only for memory that will all be used."""
    slack = HUGE_PAGE if huge else 1
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size + slack)
        else:
            region = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise ResourceError(f"not enough memory: the system refused {size >> 20} MiB more") from None
    _advise(region, "MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE")
    memory = np.frombuffer(region, np.uint8)
    return memory[-address(memory) % slack :][:size]


def release(data: Bytes) -> None:
    """Give the whole pages in a part of an allocation back, where the OS can. Their content is lost."""
    if sys.platform != "win32":
        base: Any = data
        while isinstance(base.base, np.ndarray):
            base = base.base
        first = address(data) - address(base)
        start, end = first + -first % mmap.PAGESIZE, (first + len(data)) // mmap.PAGESIZE * mmap.PAGESIZE
        if len(data) and start < end:
            base.base.obj.madvise(mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, start, end - start)


def map_file(path: Path, resident: int) -> Bytes:
    """Read-only, and shared between processes. The first `resident` bytes are read in now, not in mid-reply."""
    try:
        with path.open("rb") as file:
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ResourceError(f"cannot map {path} into memory: {error.strerror}") from None
    _advise(region, "MADV_HUGEPAGE", 0, resident)
    data = np.frombuffer(region, np.uint8)
    data[: resident : 2**16].max(initial=0)  # systems bring in at least this much around each page that is touched
    return data


def drop_cached(path: Path) -> None:
    """Tell the OS that its cached copy of a file is no longer of use."""
    if sys.platform == "linux":
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _advise(region: mmap.mmap, advice: str, *start_and_length: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            region.madvise(getattr(mmap, advice), *start_and_length)
