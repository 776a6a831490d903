"""OS waits, as addresses that generated code can call."""

import ctypes
import sys


def yield_function() -> int:
    """A function without arguments that offers the core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
