"""Norms. Their statistics cost nothing unless something reads them."""

from collections.abc import Sequence
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import laid_along, wanted, widened
from brograph.torch.registry import converts

Parameter = Tensor | None


def _statistics(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axis=tuple(axes), keepdims=True)
    return mean, bg.square(x - mean).mean(axis=tuple(axes), keepdims=True)


def _gradients(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """For the cotangent `g` of standardised values: that of `x`, and those values."""
    y = (x - mean) * scale
    return (g - g.mean(axis=axes, keepdims=True) - y * (g * y).mean(axis=axes, keepdims=True)) * scale, y


def _affine(y: Tensor, weight: Parameter, bias: Parameter = None) -> Tensor:
    y = y if weight is None else y * weight.astype(y.dtype)
    return y if bias is None else y + bias.astype(y.dtype)


def _by_channel(x: Tensor, *parameters: Parameter) -> list[Any]:
    return [None if each is None else laid_along(each.astype(widened(x).dtype), 1, x.ndim) for each in parameters]


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@converts("native_layer_norm")
def layer_norm(x: Tensor, shape: Sequence[Any], weight: Parameter, bias: Parameter, eps: float) -> list[Tensor]:
    x = widened(x)
    mean, variance = _statistics(x, range(x.ndim - len(shape), x.ndim))
    scale = bg.rsqrt(variance + eps)
    return [_affine((x - mean) * scale, weight, bias), mean, scale]


@converts("native_layer_norm_backward")
def layer_norm_backward(
    g: Tensor, x: Tensor, shape: Sequence[Any], mean: Tensor, scale: Tensor, weight: Parameter, _bias: Any, mask: Any
) -> list[Any]:
    g, x, first = widened(g), widened(x), x.ndim - len(shape)
    by_x, y = _gradients(_affine(g, weight), x, widened(mean), widened(scale), tuple(range(first, x.ndim)))
    return wanted([by_x, *(each.sum(axis=tuple(range(first))) for each in (g * y, g))], mask)


def _in_groups(x: Tensor, groups: int) -> tuple[Tensor, tuple[int, ...]]:
    runs = widened(x).reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return runs, tuple(range(2, runs.ndim))


@converts("native_group_norm")
def group_norm(x: Tensor, weight: Parameter, bias: Parameter, *settings: Any) -> list[Tensor]:
    *_, groups, eps = settings
    runs, axes = _in_groups(x, groups)
    mean, variance = _statistics(runs, axes)
    scale = bg.rsqrt(variance + eps)
    y = _affine(((runs - mean) * scale).reshape(x.shape), *_by_channel(x, weight, bias))
    return [y, mean.reshape(runs.shape[:2]), scale.reshape(runs.shape[:2])]


@converts("native_group_norm_backward")
def group_norm_backward(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Parameter, *settings: Any) -> Any:
    *_, groups, mask = settings
    g, (runs, axes) = widened(g), _in_groups(x, groups)
    mean, scale = (widened(each).reshape((*runs.shape[:2], *[1] * len(axes))) for each in (mean, scale))
    by_x, y = _gradients(_affine(g, *_by_channel(x, weight)).reshape(runs.shape), runs, mean, scale, axes)
    return wanted(
        [by_x.reshape(x.shape), *(each.sum(axis=_other_axes(x)) for each in (g * y.reshape(x.shape), g))], mask
    )


@converts("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor,
    weight: Parameter,
    bias: Parameter,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    """The result, the batch's mean and scale, and the new running statistics."""
    if not training:
        nothing = bg.zeros((0,))
        return [bg.batch_norm(x, means, variances, weight, bias, eps=eps), nothing, nothing, means, variances]
    x = widened(x)
    mean, variance = _statistics(x, _other_axes(x))
    scale = bg.rsqrt(variance + eps)
    y = _affine((x - mean) * scale, *_by_channel(x, weight, bias))
    mean, variance, scale = (each.reshape(x.shape[1:2]) for each in (mean, variance, scale))
    if means is not None:
        count = bg.asarray(x.size // x.shape[1], dtype=x.dtype)
        means = widened(means) * (1 - momentum) + mean * momentum
        variances = widened(variances) * (1 - momentum) + variance * (count / (count - 1)) * momentum
    return [y, mean, scale, means, variances]


@converts("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, *settings: float) -> Any:
    return batch_norm(x, weight, bias, means, variances, False, *settings)[:3]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Tensor, weight: Parameter, bias: Parameter, *settings: Any) -> list[Tensor]:
    return batch_norm(x, weight, bias, None, None, *settings)[:3]


@converts("native_batch_norm_backward")
def batch_norm_backward(
    g: Tensor,
    x: Tensor,
    weight: Parameter,
    means: Any,
    variances: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Any]:
    g, x, axes = widened(g), widened(x), _other_axes(x)
    mean, scale = _by_channel(x, *((mean, scale) if training else (means, bg.rsqrt(widened(variances) + eps))))
    y = (x - mean) * scale
    by_weight, by_bias = (each.sum(axis=axes, keepdims=True) for each in (g * y, g))
    if training:
        count = bg.asarray(x.size // x.shape[1], dtype=x.dtype)
        g = g - by_bias / count - y * (by_weight / count)
    by_x = g * _affine(scale, *_by_channel(x, weight))
    return wanted([by_x, by_weight.reshape(x.shape[1:2]), by_bias.reshape(x.shape[1:2])], mask)


@converts("_weight_norm_interface_backward")
def weight_norm_backward(g: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int) -> list[Tensor]:
    g, direction, size, norms = map(widened, (g, direction, size, norms))
    axes = tuple(axis for axis in range(g.ndim) if axis != dim)
    by_size = (g * direction).sum(axis=axes, keepdims=True) / norms
    return [size / norms * (g - direction * by_size / norms), by_size]
