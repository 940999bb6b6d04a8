"""PyTorch's tensors as arrays and back, with no copy: dtypes, layouts and addresses."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import brograph as bg
from brograph.torch.errors import UnsupportedError
from brograph.torch.lengths import hint

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
DTYPES = {getattr(torch, name): getattr(bg, name) for name in _NAMES.split()}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

# All of memory but the address 0. `tensor.numpy()` would forbid resizing a tensor for good, and DLPack takes five
# times as long, for each of a model's hundreds of parameters at every call.
_MEMORY = memoryview((ctypes.c_char * 2**62).from_address(1))


class Owned(np.ndarray[Any, Any]):
    """An array that keeps the tensor whose memory it is."""

    tensor: torch.Tensor


def require_supported(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise ValueError(f"brograph runs on the CPU, but a tensor is on {tensor.device}: move it with .to('cpu')")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in DTYPES:
        kind = "nested" if tensor.is_nested else tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise UnsupportedError(f"brograph has no {kind} tensors")


def _offset(tensor: torch.Tensor) -> int:
    """In `_MEMORY`."""
    if address := tensor.data_ptr():
        return address - 1
    if tensor.numel():
        raise RuntimeError(f"a tensor of the shape {tuple(tensor.shape)} has no memory: its storage was freed")
    return 0


def borrowed(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The memory of a contiguous tensor, which the caller keeps alive."""
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], _MEMORY, _offset(tensor))


def owned(tensor: torch.Tensor) -> Owned:
    """An array of the tensor's values, in its own memory and strides."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    array = Owned(tensor.shape, DTYPES[tensor.dtype], _MEMORY, _offset(tensor), strides)
    array.tensor = tensor
    return array


def allocate(shape: tuple[int, ...], dtype: Any) -> Owned:
    """Results are PyTorch's own, to write into and to resize."""
    tensor = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device="cpu")
    array = Owned(shape, dtype, _MEMORY, _offset(tensor))
    array.tensor = tensor
    return array


def copied(array: np.ndarray[Any, Any]) -> torch.Tensor:
    result = allocate(array.shape, array.dtype)
    result[...] = array
    return result.tensor


def constant(tensor: torch.Tensor) -> bg.Tensor:
    """A copy of a real tensor."""
    require_supported(tensor)
    return bg.asarray(np.asarray(owned(tensor)))


def memory_order(fake: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in, or None if its elements have gaps between them or share places."""
    shape, strides = [list(map(hint, each)) for each in (fake.shape, fake.stride())]
    long = [axis for axis, length in enumerate(shape) if length > 1]
    ordered, size = sorted(long, key=lambda axis: -strides[axis]), 1
    for axis in reversed(ordered):
        if strides[axis] != size and 0 not in shape:
            return None
        size *= shape[axis]
    # Axes of length 1 stay where they are.
    moved = dict(zip(long, ordered, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(len(shape)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def storage_of(fake: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    return fake.untyped_storage()._cdata
