"""The C library's heap."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc would keep what tracing and compiling have freed, which is tens of megabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
