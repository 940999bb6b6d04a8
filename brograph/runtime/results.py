"""Makes the arrays that a call returns."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from brograph.ir.buffer import aligned_empty
from brograph.ir.dtypes import DType
from brograph.ir.lengths import evaluate
from brograph.ir.node import Array
from brograph.runtime.plan import Output

# Aligning a smaller output costs more than it saves.
_ALIGNED_BYTES = 2**14
# More than any address space, and little enough that no offset or count overflows.
_IMPOSSIBLE_BYTES = 2**60
# The least and the most of glibc's threshold, above which it maps a block apart. The most is less its own header.
_ALWAYS_KEPT_BYTES = 2**17
_MOST_KEPT_BYTES = 2**25 - 2**17

# A function, and its arguments.
Maker: TypeAlias = tuple[Callable[..., Array], tuple[int, ...], DType]


class Results:
    """The lengths of each distinct type are worked out once, since the layers of a cache share theirs."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        types = [(each.shape, each.dtype) for each in outputs]
        self._types = {each: number for number, each in enumerate(dict.fromkeys(types))}
        self._numbers = [self._types[each] for each in types]

    def makers(self, symbols: Mapping[str, int], allocate: Callable[..., Array] | None = None) -> list[Maker]:
        makers, sizes = [], []
        for lengths, dtype in self._types:
            shape = tuple([evaluate(length, symbols) for length in lengths])
            # A length is negative only in a call that a branch's requirement will refuse.
            shape = shape if min(shape, default=0) >= 0 else (0,)
            sizes.append(size := math.prod(shape) * dtype.itemsize)
            require_possible(size)
            makers.append((allocate or (aligned_empty if size >= _ALIGNED_BYTES else np.empty), shape, dtype))
        if (total := sum([sizes[number] for number in self._numbers])) > _ALWAYS_KEPT_BYTES:
            _keep_freed_pages(min(1 << total.bit_length(), _MOST_KEPT_BYTES))
        return [makers[number] for number in self._numbers]


@functools.cache
def _keep_freed_pages(size: int) -> None:
    """glibc gives the system what is freed beyond twice the largest block that it has seen freed (mallopt(3)).

    Many results together pass that, and each call would fault their pages in again. This block is never touched.
    """
    np.empty(size, np.uint8)


def require_possible(size: int) -> None:
    if size >= _IMPOSSIBLE_BYTES:
        raise MemoryError(f"a call with these lengths needs {size:,} bytes")
