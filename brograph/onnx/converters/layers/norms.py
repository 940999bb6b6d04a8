"""Normalisation. Statistics are always taken in at least `float32`, which is what `stash_type` asks for."""

import functools
import math
from typing import Any

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.converters.reductions import euclidean_norm
from brograph.onnx.converters.shapes import pad_last_axes
from brograph.onnx.registry import Call, converts
from brograph.onnx.values import checked_axis, require_choice, same_shape, widened


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    call: Call,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axis = checked_axis(axis, x.ndim)
    shape = x.shape[axis:]
    if same_shape(scale.shape, shape) and (bias is None or same_shape(bias.shape, shape)):
        y = bg.layer_norm(x, shape, scale, bias, eps=epsilon)
    else:
        y = bg.layer_norm(x, shape, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if not call.wants(1) and not call.wants(2):
        return (y,)
    wide, axes = widened(x), tuple(range(axis, x.ndim))
    statistics = bg.mean(wide, axis=axes, keepdims=True), bg.rsqrt(bg.var(wide, axis=axes, keepdims=True) + epsilon)
    return y, *(each.astype(bg.float32) for each in statistics)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    shape = x.shape[checked_axis(axis, x.ndim) :]
    if same_shape(scale.shape, shape):
        return bg.rms_norm(x, shape, scale, eps=epsilon).astype(scale.dtype)
    return (bg.rms_norm(x, shape, eps=epsilon) * scale).astype(scale.dtype)


@converts("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    call: Call,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    def normalised(mean: Tensor, variance: Tensor) -> Tensor:
        if x.ndim == 1 or not spatial:
            return ((x - mean) * bg.rsqrt(variance + epsilon) * scale + bias).astype(x.dtype)
        return bg.batch_norm(x, mean, variance, scale, bias, eps=epsilon)

    # Before opset 14 a node trains if it has outputs for the statistics, whether or not anything reads them.
    if not (training_mode if call.node.opset >= 14 else len(call.node.outputs) > 1):
        return normalised(mean, variance)
    axes = (0, *range(2, x.ndim)) if spatial else (0,)
    current = bg.mean(widened(x), axis=axes), bg.var(widened(x), axis=axes)
    moved = [
        (old * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return normalised(*current), *moved


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    groups = x.shape[1] if isinstance(x.shape[1], int) else scale.size
    return bg.group_norm(x, groups, scale, bias, eps=epsilon)


@converts("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, call: Call, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if call.node.opset < 21:  # It had one scale and bias for each group.
        scale, bias = (bg.repeat(each, x.shape[1] // each.size) for each in (scale, bias))
    return bg.group_norm(x, num_groups, scale, bias, eps=epsilon)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_choice("p", p, (1, 2))
    wide = widened(x)
    norm = bg.sum(abs(wide), axis=axis, keepdims=True) if p == 1 else euclidean_norm(wide, axis=axis, keepdims=True)
    return bg.where(norm == 0, 0, wide / bg.where(norm == 0, 1, norm)).astype(x.dtype)


@converts("MeanVarianceNormalization")
def standardize(x: Tensor, *, axes: list[int] | None = None) -> Tensor:
    """ONNX's definition takes the variance as a difference of squares, which cancels where the mean is large."""
    over = tuple((0, 2, 3) if axes is None else axes or range(x.ndim))
    centred = widened(x) - bg.mean(widened(x), axis=over, keepdims=True)
    count = bg.asarray(math.prod(x.shape[axis] for axis in over), dtype=centred.dtype)
    return (centred / (euclidean_norm(centred, axis=over, keepdims=True) / bg.sqrt(count) + 1e-9)).astype(x.dtype)


@converts("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    limits.require_count(size, limits.MAX_TAPS, "channels in a window")
    others = [0] * (x.ndim - 2)
    squares = pad_last_axes(bg.square(widened(x)), [(size - 1) // 2, *others], [size // 2, *others])
    total = functools.reduce(bg.add, (squares[:, first : first + x.shape[1]] for first in range(size)))
    return (x / bg.pow(bias + alpha / size * total, beta)).astype(x.dtype)
