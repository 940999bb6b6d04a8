"""Pooling. The usual 1-d and 2-d cases go to brograph's pooling ops, and the rest are built from strided slices."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.converters.indexing import positions_along
from brograph.onnx.converters.layers.windows import Windows, windows
from brograph.onnx.converters.reductions import extreme_value
from brograph.onnx.converters.shapes import pad_last_axes
from brograph.onnx.registry import Call, Counts, Ints, converts
from brograph.onnx.values import widened


def _is_plain(x: Tensor, found: Windows) -> bool:
    """Whether a pooling op of brograph's takes these windows as they are."""
    # Only "SAME" gives symbolic padding, and never too much.
    ends = zip([*found.before, *found.after], [*found.kernel] * 2, strict=True)
    fits = all(0 <= pad <= size // 2 for pad, size in ends if isinstance(pad, int))
    return fits and x.ndim <= 4 and set(found.dilations) == {1}


def _pool2d(pool: Callable[..., Any], x: Tensor, found: Windows, **options: Any) -> Tensor:
    pads = list(zip(found.before, found.after, strict=True))
    if x.ndim == 4:
        return pool(x, found.kernel, stride=found.strides, padding=pads, **options)
    y = pool(x[:, :, None], (1, *found.kernel), stride=(1, *found.strides), padding=(0, *pads), **options)
    return y[:, :, 0]


def _combined(combine: Callable[..., Tensor], padded: Tensor, found: Windows, counts: Sequence[Any]) -> Tensor:
    for axis, (size, count) in enumerate(zip(found.kernel, counts, strict=True)):
        limits.require_count(size, limits.MAX_TAPS, "taps in a window")
        padded = functools.reduce(combine, (found.tap(padded, axis, number, count) for number in range(size)))
    return padded


def _sums(x: Tensor, found: Windows, counts: Sequence[Any]) -> Tensor:
    return _combined(bg.add, pad_last_axes(x, found.before, found.reach(counts)), found, counts)


def _winners(x: Tensor, found: Windows, counts: Sequence[Any], peaks: Tensor, column_major: bool) -> Tensor:
    """The index, in all of `x`, of the first element of each window that equals its peak."""
    spatial = range(2, x.ndim)
    flat = bg.zeros(x.shape, dtype=bg.int64)
    for axis in (0, 1, *(reversed(spatial) if column_major else spatial)):
        flat = flat * x.shape[axis] + positions_along(x.shape, axis)
    padded = [pad_last_axes(each, found.before, found.reach(counts), value=fill) for each, fill in ((x, 0), (flat, -1))]
    winners = bg.full(peaks.shape, -1)
    limits.require_count(math.prod(found.kernel), limits.MAX_TAPS, "taps in a window")
    for numbers in reversed(list(itertools.product(*map(range, found.kernel)))):
        value, index = padded
        for axis, (number, count) in enumerate(zip(numbers, counts, strict=True)):
            value, index = found.tap(value, axis, number, count), found.tap(index, axis, number, count)
        winners = bg.where((index >= 0) & ((value == peaks) | (value != value)), index, winners)
    return winners


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    call: Call,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Any:
    found = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    counts = found.counts(ceil_mode)
    if _is_plain(x, found):
        peaks = _pool2d(bg.max_pool2d, x, found, ceil_mode=bool(ceil_mode))
    else:
        padded = pad_last_axes(x, found.before, found.reach(counts), value=extreme_value(x.dtype, largest=False))
        peaks = _combined(bg.maximum, padded, found, counts)
    return (peaks, _winners(x, found, counts, peaks, bool(storage_order))) if call.wants(1) else peaks


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    found = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if _is_plain(x, found):
        return _pool2d(bg.avg_pool2d, x, found, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad))
    counts, wide = found.counts(ceil_mode), widened(x)
    cells, counted = bg.ones((1, 1, *x.shape[2:]), dtype=wide.dtype), found
    if count_include_pad:
        # Do cells count that ceil_mode puts beyond the padding? Not in PyTorch, whose models must keep their results.
        # They do in ONNX's reference, which is the only authority on dilated windows.
        if set(found.dilations) != {1}:
            return (_sums(wide, found, counts) / math.prod(kernel_shape)).astype(x.dtype)
        cells = pad_last_axes(cells, found.before, found.after, value=1)
        counted = windows(cells.shape[2:], kernel_shape, strides, dilations, None)
    return (_sums(wide, found, counts) / _sums(cells, counted, counts)).astype(x.dtype)


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    found = windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return (_sums(abs(widened(x)) ** p, found, found.counts(ceil_mode)) ** (1 / p)).astype(x.dtype)


def _over_space(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x, axis=tuple(range(2, x.ndim)), keepdims=True)


converts("GlobalAveragePool")(lambda x: _over_space(bg.mean, x))
converts("GlobalMaxPool")(lambda x: _over_space(bg.max, x))
converts("GlobalLpPool")(lambda x, *, p=2: (_over_space(bg.sum, abs(widened(x)) ** p) ** (1 / p)).astype(x.dtype))


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Counts = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    found = windows(x.shape[2:], kernel_shape, strides, None, pads)
    axes = zip(found.lengths, found.strides, found.kernel, found.before, found.after, strict=True)
    shape = output_shape or (*x.shape[:2], *((n - 1) * stride + size - a - b for n, stride, size, a, b in axes))
    zeros = bg.zeros(math.prod(shape), dtype=x.dtype)
    return bg.index_copy(zeros, 0, indices.reshape((x.size,)), x.reshape((x.size,))).reshape(shape)
