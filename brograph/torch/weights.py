"""Parameters that a program takes as weights, which are packed and folded once and not at each call."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from brograph.ir.buffer import Buffer
from brograph.torch import memory

T = TypeVar("T")

# For each parameter, its stamp and its buffer. All the graphs of a model share the buffer, and so its packed forms.
_buffers: Any = WeakIdKeyDictionary()


def _stamp(tensor: torch.Tensor) -> Hashable:
    """It shows most changes, which `freeze` need not."""
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version


def _buffer(tensor: torch.Tensor, stamp: Hashable, dense: torch.Tensor) -> Buffer:
    key = stamp, dense.shape, dense.dtype, tensor.stride()
    if (found := _buffers.get(tensor)) is None or found[0] != key:
        found = _buffers[tensor] = key, Buffer(np.asarray(memory.owned(dense)), reusable=True)
    return found[1]


class ByWeights(Generic[T]):
    """What `load` makes of each set of weights, for as long as they live. Instances of a class share one graph."""

    def __init__(self, load: Callable[[list[Buffer]], T]) -> None:
        self._load = load
        self._loaded: dict[tuple[int, ...], tuple[Any, T, list[Any]]] = {}

    def get(self, tensors: Sequence[torch.Tensor], dense: Callable[[], Sequence[torch.Tensor]]) -> T:
        key, stamps = tuple(map(id, tensors)), list(map(_stamp, tensors))
        found = self._loaded.get(key)
        if found is None or found[0] != stamps:
            loaded = self._loaded
            watchers = [weakref.ref(tensor, lambda _: loaded.pop(key, None)) for tensor in tensors]
            found = loaded[key] = stamps, self._load(list(map(_buffer, tensors, stamps, dense()))), watchers
        return found[1]
