"""Reading a file straight into our own memory, so that the OS keeps no second copy."""

import errno
import mmap
import os
import sys
from contextlib import suppress
from io import RawIOBase
from pathlib import Path

from tunefork.platform import files, windows

ALIGNMENT = 4096  # of every offset, length and target


class UncachedFile:
    """For one thread at a time. Where the file system refuses, reads go through the cache and `direct` is false."""

    _file: RawIOBase

    def __init__(self, path: Path) -> None:
        try:
            self._file, self.direct = open(path, "rb", 0, opener=_open_direct), True  # noqa: SIM115
        except OSError:
            self._file, self.direct = files.open_shared(path).detach(), False
            if sys.platform == "linux":
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, offset: int, target: memoryview) -> None:
        """Fill the target, or raise an `OSError`."""
        done = 0
        while done < len(target):
            if not (count := self._read_some(offset + done, target[done:])):
                raise OSError(errno.EIO, f"the file ends {len(target) - done} bytes early")
            done += count
        if sys.platform == "linux" and not self.direct:
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), offset, done, os.POSIX_FADV_DONTNEED)

    def stamp(self) -> tuple[int, int]:
        """It changes when the file is written to."""
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def close(self) -> None:
        self._file.close()

    def _read_some(self, offset: int, target: memoryview) -> int | None:
        if sys.platform == "linux":
            return os.preadv(self._file.fileno(), [target], offset)
        self._file.seek(offset)
        return self._file.readinto(target)


def _open_direct(path: str, flags: int) -> int:
    if sys.platform == "win32":
        descriptor = windows.open_shared(os.fspath(path), create=False, cached=False)
    else:
        descriptor = os.open(path, flags | getattr(os, "O_DIRECT", 0))
    try:
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        with open(descriptor, "rb", 0, closefd=False) as file, mmap.mmap(-1, ALIGNMENT) as page:
            file.readinto(page)  # some file systems refuse only now, as do disks with larger sectors
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
