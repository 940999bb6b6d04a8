"""A program runs on PyTorch's own OpenMP threads, which would otherwise spin for milliseconds against brograph's."""

import ctypes
import functools

import torch

from brograph.compiler.options import THREADS
from brograph.runtime.runner import Lent


@functools.cache
def _gomp_parallel() -> int | None:
    """In the runtime that PyTorch is linked to. Those of LLVM and Intel have it too, on Linux."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _team(count: int) -> int:
    if count == 1 or (parallel := _gomp_parallel()) is None:
        return count
    team = Lent(count)
    team.parallel = parallel
    return team


def threads(chosen: int | None) -> int:
    """As many as PyTorch has, unless an option says otherwise."""
    return _team(chosen or (THREADS.get() if THREADS.is_set() else torch.get_num_threads()))
