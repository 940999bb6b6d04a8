"""Normalisation. The result has the shape and dtype of `x`, and parameters may be of another float dtype."""

import math
from collections.abc import Callable

from brograph.ir import build, lengths
from brograph.ir.lengths import product
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites, elementwise as pointwise
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ops.support.arguments import ShapeLike, as_axis, as_float, as_int, as_shape
from brograph.ops.support.broadcasting import align, shaped_as
from brograph.ops.support.operands import TensorLike, float_node, parameter, require_rank, rounded
from brograph.tensor.tensor import Tensor


def per_channel(op: str, name: str, value: TensorLike, x: Node) -> Node:
    """A `(C,)` parameter, in the dtype of `x` and laid along its axis 1."""
    channels = x.shape[1]
    node = shaped_as(op, name, float_node(op, name, value), (channels,))
    return build.reshape(build.convert(node, x.dtype), replace_axis((1,) * x.ndim, 1, channels))


def _affine(y: Node, weight: TensorLike, bias: TensorLike, prepare: Callable[[str, TensorLike], Node]) -> Node:
    y = y if weight is None else y * prepare("weight", weight)
    return y if bias is None else y + prepare("bias", bias)


def _trailing_norm(
    op: str, x: TensorLike, shape: ShapeLike, weight: TensorLike, bias: TensorLike, eps: float, centered: bool
) -> Tensor:
    node = float_node(op, "x", x)
    wanted = as_shape(op, shape)
    problem = f"{op}: normalized_shape must be one or more trailing axes of {node.shape}, but got {wanted}"
    if not 0 < len(wanted) <= node.ndim:
        raise ValueError(problem)
    trailing = node.shape[-len(wanted) :]
    for actual, length in zip(trailing, wanted, strict=True):
        require_equal(actual, length, problem)
    wide = build.widen(node)

    def prepare(name: str, value: TensorLike) -> Node:
        return align(build.convert(shaped_as(op, name, float_node(op, name, value), trailing), wide.dtype), wide.shape)

    axes = tuple(range(node.ndim - len(wanted), node.ndim))
    y = composites.standardize(wide, parameter(op, "eps", eps, wide.dtype), axes=axes, centered=centered)
    return rounded(_affine(y, weight, bias, prepare), node.dtype)


def layer_norm(
    x: TensorLike, normalized_shape: ShapeLike, weight: TensorLike = None, bias: TensorLike = None, *, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the trailing axes `normalized_shape`."""
    return _trailing_norm("layer_norm", x, normalized_shape, weight, bias, eps, centered=True)


def rms_norm(
    x: TensorLike, normalized_shape: ShapeLike, weight: TensorLike = None, *, eps: float | None = None
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the trailing axes `normalized_shape`. `eps` defaults to `2**-23`."""
    return _trailing_norm("rms_norm", x, normalized_shape, weight, None, 2**-23 if eps is None else eps, centered=False)


def _channels_second(op: str, x: TensorLike) -> Node:
    node = float_node(op, "x", x)
    require_rank(op, "x", node, 2)
    return node


def group_norm(
    x: TensorLike, num_groups: int, weight: TensorLike = None, bias: TensorLike = None, *, eps: float = 1e-5
) -> Tensor:
    """Standardises each of `num_groups` runs of channels of each sample of `(N, C, ...)`, then scales each channel."""
    op = "group_norm"
    node = _channels_second(op, x)
    samples, channels, *others = node.shape
    groups = as_int(op, "num_groups", num_groups)
    problem = f"{op}: num_groups must be a positive divisor of the {channels} channels, but got {groups}"
    require_at_most(1, groups, problem)
    require_equal(channels % groups, 0, problem)
    runs = build.reshape(build.widen(node), (samples, groups, channels // groups, *others))
    axes = tuple(range(2, runs.ndim))
    y = composites.standardize(runs, parameter(op, "eps", eps, runs.dtype), axes=axes, centered=True)
    y = build.reshape(y, node.shape)
    return rounded(_affine(y, weight, bias, lambda name, value: per_channel(op, name, value, y)), node.dtype)


def _scale_channels(op: str, centered: Node, variance: Node, weight: TensorLike, bias: TensorLike, eps: float) -> Node:
    scale = 1 / pointwise.sqrt(variance + parameter(op, "eps", eps, variance.dtype))
    y = centered * (scale if weight is None else scale * per_channel(op, "weight", weight, centered))
    return y if bias is None else y + per_channel(op, "bias", bias, centered)


def batch_norm(
    x: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - running_mean) / sqrt(running_var + eps) * weight + bias`, along axis 1 of `(N, C, ...)`."""
    op = "batch_norm"
    node = _channels_second(op, x)
    wide = build.widen(node)
    centered = wide - per_channel(op, "running_mean", running_mean, wide)
    variance = per_channel(op, "running_var", running_var, wide)
    return rounded(_scale_channels(op, centered, variance, weight, bias, eps), node.dtype)


def batch_norm_train(
    x: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` by the batch's own statistics, and the running mean and (unbiased) variance moved toward them."""
    op = "batch_norm_train"
    node = _channels_second(op, x)
    rate = as_float(op, "momentum", momentum)
    axes = (0, *range(2, node.ndim))
    count = product(node.shape[axis] for axis in axes)
    require_at_most(1, count, f"{op}: needs at least one value for each channel, but got shape {node.shape}")
    wide = build.widen(node)
    mean = composites.mean(wide, axes)
    centered = wide - mean
    variance = composites.mean(centered * centered, axes)

    def moved(name: str, running: TensorLike, current: Node) -> Tensor:
        old = shaped_as(op, name, float_node(op, name, running), node.shape[1:2])
        kept = build.widen(old)
        return rounded(
            kept * (1 - rate) + build.convert(build.reshape(current, old.shape), kept.dtype) * rate, old.dtype
        )

    return (
        rounded(_scale_channels(op, centered, variance, weight, bias, eps), node.dtype),
        moved("running_mean", running_mean, mean),
        moved("running_var", running_var, variance * count / lengths.maximum(count - 1, 1)),
    )


def _norm(x: Node, p: float, axis: int) -> Node:
    if p == 1:
        return build.reduce(pointwise.abs_(x), "add", [axis])
    total = build.reduce(x * x if p == 2 else elementwise("power", pointwise.abs_(x), p), "add", [axis])
    return composites.root(total, p)


def normalize(x: TensorLike, *, p: float = 2.0, axis: int = 1, eps: float = 1e-12) -> Tensor:
    """`x / max(norm, eps)`, with the `p`-norm taken along `axis`."""
    node = float_node("normalize", "x", x)
    p = as_float("normalize", "p", p)
    if not 1 <= p < math.inf:
        raise ValueError(f"normalize: p must be finite and at least 1, but got {p}")
    wide = build.widen(node)
    norm = _norm(wide, p, as_axis("normalize", axis, node.ndim))
    floor = build.full_like(norm, as_float("normalize", "eps", eps))
    return rounded(wide / composites.clip_below(norm, floor), node.dtype)
