"""Memory between pages that cannot be touched, so that a stray access ends the process instead of going unseen."""

import contextlib
import ctypes
import math
import mmap
import sys
from unittest import mock

import numpy as np

from brograph.runtime import results, runner
from brograph.system.recent import Recent
from brograph.tensor import lazy

_PROT_NONE, _PAGE_NOACCESS = 0, 1


def _forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, _PROT_NONE) == 0


def poisoned(shape, dtype, at_end=True):
    """An array with all bits set, which is NaN for floats, whose last (or first) byte borders on a guard page."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 255
    for offset in (0, mmap.PAGESIZE + room):
        _forbid_page(memory.ctypes.data + offset)
    return np.ndarray(shape, dtype, memory, mmap.PAGESIZE + (room - size if at_end else 0))


def guarded(array, at_end=True):
    copy = poisoned(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


@contextlib.contextmanager
def guarded_runtime(at_end=True):
    """Poisons and guards the arena and the scratch memory, and the outputs of what is first called inside the block."""
    with (
        mock.patch.object(lazy, "_shortcuts", Recent(0)),
        mock.patch.object(runner, "_idle", []),
        mock.patch.object(runner, "_aligned", lambda size: poisoned((size,), np.uint8, at_end)),
        mock.patch.object(results, "_ALIGNED_BYTES", 0),
        mock.patch.object(results, "aligned_empty", lambda shape, dtype: poisoned(shape, dtype, at_end)),
    ):
        yield
