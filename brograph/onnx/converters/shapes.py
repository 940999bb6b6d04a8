"""Ops that make tensors or rearrange their elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import Call, Counts, Numbers, Raw, Scalar, Scalars, converts, converts_and_folds
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import (
    Array,
    Known,
    along,
    as_tensor,
    checked_axis,
    is_float,
    is_int,
    is_known,
    is_one,
    namespace,
    require_at_least,
    require_choice,
)

# Exporters write "to the end" as the largest int32 or int64. ONNX Runtime reads it so going backward too.
_ENDS = 2**31 - 1, 2**63 - 1
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_BLOCK_ORDERS = {"DCR": "hwc", "CRD": "chw"}


def _has_tensor(scalars: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) for each in scalars)


@converts("Shape")
def shape_of(x: Raw, *, start: int = 0, end: int | None = None) -> Known:
    return Known(np.fromiter(x.shape[start:end], object), "int64")


@converts("Size")
def size_of(x: Raw) -> Known:
    return Known(math.prod(x.shape), "int64")


@converts_and_folds("Reshape")
def reshape(x: Any, shape: Scalars, *, allowzero: int = 0) -> Any:
    def copied(axis: int, length: Any) -> Any:
        if isinstance(length, Tensor) and not allowzero and axis < x.ndim:
            return bg.where(length == 0, x.shape[axis], length)
        return x.shape[axis] if is_int(length, 0) and not allowzero else length

    shape = [copied(*each) for each in enumerate(shape)]
    if _has_tensor(shape) and not any(is_int(length, -1) for length in shape):
        rest = x.size // bg.maximum(abs(math.prod(shape)), 1)
        shape = [bg.where(length == -1, rest, length) if isinstance(length, Tensor) else length for length in shape]
    return x.reshape(shape)


@converts_and_folds("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for {x.ndim} axes")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts_and_folds("Squeeze")
def squeeze(x: Any, axes: Numbers = None, *, call: Call) -> Any:
    if not axes:
        axes = [axis for axis, length in enumerate(x.shape) if is_one(length)]
        for length in (each for each in x.shape if isinstance(each, bg.Dim) and not is_one(each)):
            # The axis stays, which is right for any length but 1.
            problem = f"{call.node}: it names no axes, so it would drop the one of length {length} where that is 1"
            advice = "give that length as 1 in compile, or call the model itself"
            require_at_least(bg.maximum(length - 1, 1 - length), 1, f"{problem}: {advice}")
    return namespace(x).squeeze(x, tuple(axes))


@converts_and_folds("Unsqueeze")
def unsqueeze(x: Any, axes: Numbers) -> Any:
    ndim = x.ndim + len(axes)
    added = {checked_axis(axis, ndim) for axis in axes}
    if len(added) != len(axes):
        raise ValueError(f"each axis may be given once, but got {axes}")
    lengths = iter(x.shape)
    return x.reshape([1 if axis in added else next(lengths) for axis in range(ndim)])


@converts_and_folds("Transpose")
def transpose(x: Any, *, perm: list[int] | None = None) -> Any:
    return x.T if perm is None else namespace(x).permute_dims(x, perm)


@converts_and_folds("Concat")
def concat(*inputs: Any, axis: int) -> Any:
    # Exporters start a KV cache as an empty vector, whatever the rank of what is joined to it.
    pieces = [each for each in inputs if not (each.ndim == 1 and is_int(each.size, 0))] or list(inputs)
    return pieces[0] if len(pieces) == 1 else namespace(pieces[0]).concat(pieces, axis=axis)


@converts_and_folds("Split")
def split(x: Any, split: Counts = None, *, call: Call, axis: int = 0, num_outputs: int = 0) -> tuple[Any, ...]:
    axis = checked_axis(axis, x.ndim)
    length = x.shape[axis]
    if not split:
        count = len(call.node.outputs)
        if call.node.opset < 18:
            require_at_least(-(length % count), 0, f"{call.node}: cannot cut {length} into {count} equal parts")
        if num_outputs not in (0, count):
            raise ValueError(f"num_outputs is {num_outputs}, but it has {count} outputs")
        size = (length + count - 1) // count
        split = [*[size] * (count - 1), length - size * (count - 1)]
    if isinstance(x, Tensor):
        return bg.split(x, split, axis=axis)
    if sum(split) != length or min(split) < 0:
        raise ValueError(f"the sizes must add up to the length {length}, but got {split}")
    return tuple(x[along(axis, slice(sum(split[:number]), sum(split[: number + 1])))] for number in range(len(split)))


def _bounded(start: Any, end: Any, step: int, length: Any) -> slice:
    """ONNX's slice in terms of Python's."""
    if isinstance(end, int) and end in _ENDS:
        end = None
    if step < 0 and not is_known(lambda: start >= 0):
        # Going backward, ONNX moves a start that lies before the axis on to its first element.
        is_negative = is_known(lambda: start < 0)
        start = length - bg.minimum(-start, length) if is_negative else bg.maximum(start, -length)
    if isinstance(length, int):
        return slice(start, end, step)

    def bound(index: Any, is_start: bool) -> Any:
        """No axis is as long as these, which a minimum would not know."""
        if not isinstance(index, int) or abs(index) < min(_ENDS):
            return index
        return None if (index > 0) == (is_start == (step < 0)) else length if index > 0 else 0

    return slice(bound(start, True), bound(end, False), step)


def _stepped(start: Any, end: Any, step: Any, length: Any) -> Tensor:
    """The positions of a slice that may go backward, and depends on data."""
    start, end, step = (bg.asarray(each).astype(bg.int64) for each in (start, end, step))
    backward = (step < 0).astype(bg.int64)
    first = bg.minimum(bg.maximum(bg.where(start < 0, start + length, start), 0), length - backward)
    last = bg.minimum(bg.maximum(bg.where(end < 0, end + length, end), -backward), length - backward)
    return bg.arange(first, bg.where((step < 0) & ((end == _ENDS[0]) | (end == _ENDS[1])), -1, last), step)


@converts_and_folds("Slice")
def slice_(x: Any, starts: Scalars, ends: Scalars, axes: Numbers = None, steps: Scalars = None) -> Any:
    if axes and len({checked_axis(axis, x.ndim) for axis in axes}) < len(axes):
        raise ValueError(f"each axis may be given once, but got {axes}")
    key = [slice(None)] * x.ndim
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        axis = checked_axis(axis, x.ndim)
        if isinstance(step, int) and not _has_tensor([start, end]):
            key[axis] = _bounded(start, end, step, x.shape[axis])
        elif isinstance(step, int) and step > 0:
            key[axis] = slice(start, end, step)
        elif isinstance(x, Tensor):
            x = bg.take(x, _stepped(start, end, step, x.shape[axis]), axis=axis)
        else:
            raise TypeError("the step is symbolic")
    return x[(*key, ...)]


@converts("Expand")
def expand(x: Tensor, shape: Counts) -> Tensor:
    return bg.broadcast_arrays(x, bg.zeros(shape, dtype=bg.bool))[0]


@converts("Tile")
def tile(x: Tensor, repeats: Counts) -> Tensor:
    if len(repeats) != x.ndim:
        raise ValueError(f"needs a count for each of {x.ndim} axes, but got {repeats}")
    return bg.tile(x, repeats)


def pad_last_axes(
    x: Tensor, before: Sequence[Any], after: Sequence[Any], mode: str = "constant", value: Any = 0
) -> Tensor:
    widths = [width for pair in zip(reversed(before), reversed(after), strict=True) for width in pair]
    if any(isinstance(width, int) and width < 0 for width in widths):
        # Padding comes first, so that a crop may reach into what was added at the other end.
        x = bg.pad(x, [bg.maximum(width, 0) for width in widths], value=value)
        widths = [bg.minimum(width, 0) for width in widths]
    return x if all(is_int(width, 0) for width in widths) else bg.pad(x, widths, mode=mode, value=value)


@converts("Pad")
def pad(
    x: Tensor, pads: Scalars, fill: Raw = None, axes: Numbers = None, *, mode: str = "constant", value: float = 0.0
) -> Tensor:
    require_choice("the mode", mode, _PAD_MODES)
    axes = range(x.ndim) if axes is None else axes
    pads = [bg.measure(each) if isinstance(each, Tensor) else each for each in pads]
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[checked_axis(axis, x.ndim)], after[axis] = first, last
    if mode != "constant":
        # Only the constant mode crops.
        x = pad_last_axes(x, [bg.minimum(w, 0) for w in before], [bg.minimum(w, 0) for w in after])
        return pad_last_axes(x, [bg.maximum(w, 0) for w in before], [bg.maximum(w, 0) for w in after], _PAD_MODES[mode])
    if fill is None or is_int(math.prod(fill.shape), 0):
        return pad_last_axes(x, before, after, value=value or 0)
    if isinstance(fill, Known) and not fill.is_symbolic:
        return pad_last_axes(x, before, after, value=fill.array.item())
    inside = pad_last_axes(bg.ones(x.shape, dtype=bg.bool), before, after)
    return bg.where(inside, pad_last_axes(x, before, after), as_tensor(fill).reshape(()))


@converts("ConstantOfShape")
def constant_of_shape(shape: Counts, *, value: Array | None = None) -> Tensor:
    return bg.zeros(shape) if value is None else bg.full(shape, value.item(), dtype=value.dtype)


@converts("Range")
def range_(start: Raw, limit: Scalar, delta: Scalar, *, call: Call, stash_type: int = 1) -> Tensor:
    numbers = [*call.scalars(start), limit, delta]
    if len(numbers) != 3:
        raise ValueError(f"needs one number to start from, but got {len(numbers) - 2}")
    if is_float(start.dtype) and any(isinstance(each, bg.Dim) for each in numbers):
        numbers = [int(each) if isinstance(each, float) and each.is_integer() else each for each in numbers]
        if any(isinstance(each, float) for each in numbers):
            numbers = [bg.asarray(each, dtype=start.dtype) for each in numbers]
    if isinstance(delta, bg.Dim):
        numbers[2] = bg.asarray(numbers[2])
    return bg.arange(numbers[0], numbers[1], numbers[2], dtype=start.dtype)


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (bg.arange(rows)[:, None] + k == bg.arange(columns)).astype(dtype_of(dtype) if dtype else x.dtype)


@converts("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = bg.arange(x.shape[-1]) - bg.arange(x.shape[-2])[:, None]
    limit = 0 if k is None else k.reshape(())
    return bg.where(diagonal >= limit if upper else diagonal <= limit, x, bg.zeros((), dtype=x.dtype))


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice("the mode", mode, _BLOCK_ORDERS)
    return bg.pixel_shuffle(x, blocksize, order=_BLOCK_ORDERS[mode])


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice("the mode", mode, _BLOCK_ORDERS)
    return bg.pixel_unshuffle(x, blocksize, order=_BLOCK_ORDERS[mode])
