"""The state through which a graph, which is pure, gets bits that are new at each call."""

import contextlib
import os
from typing import Any

import numpy as np

from brograph.ir import dtypes
from brograph.tensor.arrays import aligned_copy
from brograph.tensor.state import Count
from brograph.tensor.tensor import Tensor


class _NoLock(contextlib.nullcontext[None]):
    def acquire(self, *_: Any) -> bool:
        return True

    def release(self) -> None:
        pass


class Unkept(Count):
    """An `int64` that a trace follows, but that keeps nothing between calls. So calls do not take turns at it."""

    _shape, _dtype, _tensor, _shared, _update = (), dtypes.int64, None, False, None
    _lock: Any = _NoLock()

    def __init__(self) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value":
            super().__setattr__(name, value)


class Entropy(Unkept):
    """The system draws it whenever it is read outside a trace, as it is at the start of a call.

    No saved file, clone or forked child repeats another.
    """

    name = "entropy"

    def _current(self) -> Tensor:
        return Tensor(aligned_copy(np.frombuffer(os.urandom(8), np.int64).reshape(()), self.dtype))

    def __reduce__(self) -> Any:
        return "ENTROPY"


ENTROPY = Entropy()
