"""Activations. Each takes a float tensor and keeps its dtype."""

import math
from collections.abc import Callable

from brograph.ir import build
from brograph.ir.node import Node
from brograph.ir.primitives import composites, elementwise as pointwise
from brograph.ir.requirements import require_equal
from brograph.ops.layers.norms import per_channel
from brograph.ops.support.arguments import as_axis, as_float, require_choice
from brograph.ops.support.operands import TensorLike, float_node, require_rank, rounded
from brograph.ops.support.shortcuts import unary_shortcut
from brograph.tensor.tensor import Tensor

_SNAKE_FLOOR = 1e-9


def _activate(op: str, x: TensorLike, function: Callable[[Node], Node]) -> Tensor:
    node = float_node(op, "x", x)
    return rounded(function(build.widen(node)), node.dtype)


def _silu(x: Node) -> Node:
    return x * pointwise.sigmoid(x)


def _tanh_gelu(x: Node) -> Node:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * pointwise.sigmoid(x * (x * x * (slope * 0.044715) + slope))


_GELUS: dict[str, Callable[[Node], Node]] = {
    "none": pointwise.gelu,
    "tanh": _tanh_gelu,
    "sigmoid": lambda x: x * pointwise.sigmoid(x * 1.702),
}


@unary_shortcut(composites.relu)
def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`."""
    return _activate("relu", x, composites.relu)


@unary_shortcut(pointwise.sigmoid)
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _activate("sigmoid", x, pointwise.sigmoid)


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    return _activate("silu", x, _silu)


def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return _activate("softplus", x, composites.softplus)


def leaky_relu(x: TensorLike, *, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    slope = as_float("leaky_relu", "negative_slope", negative_slope)
    return _activate("leaky_relu", x, lambda x: build.where(x > 0, x, x * slope))


def elu(x: TensorLike, *, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    scale = as_float("elu", "alpha", alpha)

    def function(x: Node) -> Node:
        # The branch not taken must not overflow, or its gradient would be 0 * inf.
        positive = x > 0
        return build.where(positive, x, pointwise.expm1(build.where(positive, 0, x)) * scale)

    return _activate("elu", x, function)


def gelu(x: TensorLike, *, approximate: str = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its `"tanh"` or `"sigmoid"` (QuickGELU) approximation."""
    require_choice("gelu", "approximate", approximate, _GELUS)
    return _activate("gelu", x, _GELUS[approximate])


def _gated(op: str, x: TensorLike, axis: int, combine: Callable[[Node, Node], Node]) -> Tensor:
    node = float_node(op, "x", x)
    axis = as_axis(op, axis, node.ndim)
    length = node.shape[axis]
    require_equal(length % 2, 0, f"{op}: axis {axis} must have an even length, but got shape {node.shape}")
    first, second = (build.widen(build.narrow(node, axis, start, length // 2)) for start in (0, length // 2))
    return rounded(combine(first, second), node.dtype)


def geglu(x: TensorLike, *, axis: int = -1, approximate: str = "none") -> Tensor:
    """`a * gelu(b)`, for the first half `a` and the second half `b` of `axis`."""
    require_choice("geglu", "approximate", approximate, _GELUS)
    return _gated("geglu", x, axis, lambda a, b: a * _GELUS[approximate](b))


def swiglu(x: TensorLike, *, axis: int = -1) -> Tensor:
    """`silu(a) * b`, for the first half `a` and the second half `b` of `axis`."""
    return _gated("swiglu", x, axis, lambda a, b: _silu(a) * b)


def snake(x: TensorLike, alpha: TensorLike, beta: TensorLike = None) -> Tensor:
    """`x + sin(alpha * x)**2 / beta`, with one `alpha` and `beta` (by default `alpha`) for each index of axis 1."""

    def function(x: Node) -> Node:
        require_rank("snake", "x", x, 2)
        frequency = per_channel("snake", "alpha", alpha, x)
        divisor = frequency if beta is None else per_channel("snake", "beta", beta, x)
        floor = build.where(divisor < 0, -_SNAKE_FLOOR, build.full_like(divisor, _SNAKE_FLOOR))
        floored = build.where(pointwise.abs_(divisor) < _SNAKE_FLOOR, floor, divisor)
        wave = pointwise.sin(x * frequency)
        return x + wave * wave / composites.straight_through(divisor, floored)

    return _activate("snake", x, function)
