"""Ops that make tensors from nothing but numbers."""

import math

from brograph.frontend.tensor import Tensor
from brograph.ir import build, dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node
from brograph.ir.primitives import leaves
from brograph.ops.arguments import DTypeLike, LengthLike, ShapeLike, as_dtype, as_float, as_length, as_scalar, as_shape
from brograph.ops.operands import (
    TensorLike,
    as_node,
    as_operand,
    default_dtype,
    parameter,
    require_fits,
    rounded,
    scalar_node,
)


def _filled(op: str, shape: Shape, value: TensorLike, dtype: DTypeLike | None, default: DType | None = None) -> Tensor:
    operand = as_operand(op, value)
    if default is None:
        default = operand.dtype if isinstance(operand, Node) else default_dtype(operand)
    chosen = as_dtype(op, dtype, default)
    if isinstance(operand, Node):
        return Tensor(build.broadcast(parameter(op, "fill_value", value, chosen), shape))
    return Tensor(scalar_node(op, operand, shape, chosen))


def _filled_like(op: str, x: TensorLike, value: TensorLike, dtype: DTypeLike | None) -> Tensor:
    node = as_node(op, x)
    return _filled(op, node.shape, value, dtype, node.dtype)


def zeros(shape: ShapeLike, *, dtype: DTypeLike | None = None) -> Tensor:
    """All zeros, `float32` by default."""
    return _filled("zeros", as_shape("zeros", shape), 0.0, dtype)


def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None) -> Tensor:
    """All ones, `float32` by default."""
    return _filled("ones", as_shape("ones", shape), 1.0, dtype)


def full(shape: ShapeLike, fill_value: TensorLike, *, dtype: DTypeLike | None = None) -> Tensor:
    """One scalar everywhere, by default as `bool`, `int64` or `float32`, according to its kind."""
    return _filled("full", as_shape("full", shape), fill_value, dtype)


def zeros_like(x: TensorLike, /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros of the shape of `x`, and by default of its dtype."""
    return _filled_like("zeros_like", x, 0, dtype)


def ones_like(x: TensorLike, /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Ones of the shape of `x`, and by default of its dtype."""
    return _filled_like("ones_like", x, 1, dtype)


def full_like(x: TensorLike, /, fill_value: TensorLike, *, dtype: DTypeLike | None = None) -> Tensor:
    """One scalar in the shape of `x`, and by default in its dtype."""
    return _filled_like("full_like", x, fill_value, dtype)


def arange(
    start: LengthLike | float,
    /,
    stop: LengthLike | float | None = None,
    step: int | float = 1,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """From `start` up to `stop`, or from 0 up to `start`. By default `float32` if any is a float, else `int64`."""
    if stop is None:
        start, stop = 0, start
    if as_float("arange", "step", step) == 0:
        raise ValueError("arange: step must not be 0")
    given = {"start": start, "stop": stop, "step": step}
    fractional = any(isinstance(as_scalar(value), float) for value in given.values())
    chosen = as_dtype("arange", dtype, dtypes.float32 if fractional else dtypes.int64)
    if chosen == dtypes.bool_:
        raise TypeError("arange: dtype must be an integer or a float, but got bool")
    if fractional:
        first, limit, stride = (as_float("arange", *item) for item in given.items())
        return rounded(_fractional_range(first, limit, stride, chosen), chosen)
    begin, end, increment = (as_length("arange", *item) for item in given.items())
    return rounded(_whole_range(begin, end, increment, chosen), chosen)


def _fractional_range(start: float, stop: float, step: float, dtype: DType) -> Node:
    if not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"arange: start, stop and step must be finite, but got {start}, {stop} and {step}")
    count = max(math.ceil((stop - start) / step), 0)
    if count:
        require_fits("arange", start, dtype)
        require_fits("arange", start + (count - 1) * step, dtype)
    return build.convert(leaves.iota(length=count), dtypes.float64) * step + start


def _whole_range(start: Length, stop: Length, step: Length, dtype: DType) -> Node:
    span, stride = (stop - start, step) if lengths.at_most(0, step) else (start - stop, -step)
    count = lengths.maximum(lengths.ceil_div(span, stride), 0)
    if count != 0:
        for end in (start, start + lengths.maximum(count - 1, 0) * step):
            require_fits("arange", end, dtype)
            require_fits("arange", end, dtypes.int64)
    values = leaves.iota(length=count)
    values = values if step == 1 else values * step
    return values if start == 0 else values + start
