"""Ops that make tensors from nothing but numbers."""

import math
from typing import Any

from brograph.ir import build, dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, elementwise, full as filled
from brograph.ir.primitives import leaves
from brograph.ir.primitives.complex import complex_, parts
from brograph.ir.requirements import require_at_most
from brograph.ops.support.arguments import (
    DTypeLike,
    LengthLike,
    ShapeLike,
    as_count,
    as_dtype,
    as_float,
    as_length,
    as_scalar,
    as_shape,
)
from brograph.ops.support.operands import (
    TensorLike,
    as_node,
    as_operand,
    common_dtype,
    computable,
    default_dtype,
    integer_node,
    parameter,
    require_fits,
    rounded,
    scalar_node,
)
from brograph.ops.support.positions import checked_positions
from brograph.tensor.devices import require_cpu
from brograph.tensor.tensor import Tensor, asarray
from brograph.transforms.measures import positive_part


def _filled(
    op: str, shape: Shape, value: TensorLike, dtype: DTypeLike | None, device: str | None, default: DType | None = None
) -> Tensor:
    require_cpu(op, device)
    operand = as_operand(op, value)
    if default is None:
        default = operand.dtype if isinstance(operand, Node) else default_dtype(operand)
    chosen = as_dtype(op, dtype, default)
    if isinstance(operand, Node):
        return Tensor(build.broadcast(parameter(op, "fill_value", value, chosen), shape))
    return Tensor(scalar_node(op, operand, shape, chosen))


def _filled_like(op: str, x: TensorLike, value: TensorLike, dtype: DTypeLike | None, device: str | None) -> Tensor:
    node = as_node(op, x)
    return _filled(op, node.shape, value, dtype, device, node.dtype)


def zeros(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All zeros, `float32` by default."""
    return _filled("zeros", as_shape("zeros", shape), 0.0, dtype, device)


def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """All ones, `float32` by default."""
    return _filled("ones", as_shape("ones", shape), 1.0, dtype, device)


def full(
    shape: ShapeLike, fill_value: TensorLike, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """One scalar everywhere, by default as `bool`, `int64` or `float32`, according to its kind."""
    return _filled("full", as_shape("full", shape), fill_value, dtype, device)


def zeros_like(x: TensorLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Zeros of the shape of `x`, and by default of its dtype."""
    return _filled_like("zeros_like", x, 0, dtype, device)


def ones_like(x: TensorLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Ones of the shape of `x`, and by default of its dtype."""
    return _filled_like("ones_like", x, 1, dtype, device)


def full_like(
    x: TensorLike, /, fill_value: TensorLike, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """One scalar in the shape of `x`, and by default in its dtype."""
    return _filled_like("full_like", x, fill_value, dtype, device)


def empty(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Zeros, which cost nothing until they are stored."""
    return _filled("empty", as_shape("empty", shape), 0.0, dtype, device)


def empty_like(x: TensorLike, /, *, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """`empty` in the shape of `x`, and by default in its dtype."""
    return _filled_like("empty_like", x, 0, dtype, device)


def from_dlpack(x: TensorLike, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """`asarray` of a DLPack producer. It copies unless `copy=False`."""
    require_cpu("from_dlpack", device)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack: needs an object with __dlpack__, but got {type(x).__name__}")
    return asarray(x, copy=copy)


def eye(
    n_rows: LengthLike,
    n_cols: LengthLike | None = None,
    /,
    *,
    k: LengthLike = 0,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """A matrix of zeros with ones on diagonal `k`, counted upwards. By default it is square and `float32`."""
    require_cpu("eye", device)
    shape = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    diagonal = elementwise("equal", build.positions(shape, 1), build.positions(shape, 0) + as_length("eye", "k", k))
    return rounded(diagonal, as_dtype("eye", dtype, dtypes.float32))


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: LengthLike,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced floats, `float32` by default, from `start` up to and with `endpoint` including `stop`."""
    require_cpu("linspace", device)
    chosen = as_dtype("linspace", dtype, dtypes.float32)
    ends = [as_operand("linspace", each) for each in (start, stop)]
    if chosen == dtypes.complex64 or (dtype is None and common_dtype("linspace", ends) == dtypes.complex64):
        pairs = zip(*(parts(computable("linspace", each, dtypes.complex64)) for each in ends), strict=True)
        return Tensor(complex_(*(linspace(Tensor(a), Tensor(b), num, endpoint=endpoint)._node for a, b in pairs)))
    if chosen not in dtypes.FLOATS:
        raise TypeError(f"linspace: dtype must be a float, but got {chosen}")
    count = as_count("linspace", "num", num)
    first = parameter("linspace", "start", start, dtypes.float64)
    last = parameter("linspace", "stop", stop, dtypes.float64)
    steps, index = lengths.maximum(count - 1 if endpoint else count, 1), leaves.iota(length=count)
    values = build.convert(index, dtypes.float64) * ((last - first) / steps) + first
    return rounded(build.where(index < steps, values, last), chosen)


def one_hot(x: TensorLike, /, num_classes: LengthLike, *, dtype: DTypeLike | None = None) -> Tensor:
    """For each integer, a new last axis with a 1 at that place in `[0, num_classes)`. By default it is `int64`."""
    count = as_count("one_hot", "num_classes", num_classes)
    classes = checked_positions("one_hot", integer_node("one_hot", "x", x), count, from_end=False)
    is_own = elementwise(
        "equal", build.reshape(classes, (*classes.shape, 1)), build.positions((*classes.shape, count), -1)
    )
    return rounded(is_own, as_dtype("one_hot", dtype, dtypes.int64))


def arange(
    start: LengthLike | float,
    /,
    stop: LengthLike | float | None = None,
    step: int | float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """From `start` up to `stop`, or from 0 up to `start`. By default `float32` if any is a float, else `int64`."""
    require_cpu("arange", device)
    if stop is None:
        start, stop = 0, start
    if any(isinstance(value, Tensor) for value in (start, stop, step)):
        return _measured_range(start, stop, step, dtype)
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


def _measured_range(start: Any, stop: Any, step: Any, dtype: DTypeLike | None) -> Tensor:
    """Of 0-d tensors, whose values decide the length."""
    given = [
        asarray(value, dtype=dtypes.float64 if isinstance(value, float) else None) for value in (start, stop, step)
    ]
    if any(each.ndim or each.dtype not in (*dtypes.INTEGERS, *dtypes.FLOATS) for each in given):
        raise TypeError(
            f"arange: takes numbers or 0-d tensors of them, but got {[each._type_text() for each in given]}"
        )
    fractional = any(each.dtype in dtypes.FLOATS for each in given)
    chosen = as_dtype("arange", dtype, dtypes.float32 if fractional else dtypes.int64)
    if chosen == dtypes.bool_:
        raise TypeError("arange: dtype must be an integer or a float, but got bool")
    first, limit, stride = (build.convert(each._node, dtypes.float64 if fractional else dtypes.int64) for each in given)
    span = limit if as_scalar(start) == 0 else limit - first
    is_stuck = elementwise("equal", stride, 0)
    if fractional:
        steps = elementwise("ceil", span / stride)
        is_stuck = is_stuck | ~(elementwise("abs", steps) < 2.0**62)
        count = build.convert(steps, dtypes.int64)
    else:
        count = span if as_scalar(step) == 1 else -(-span // stride)
    refusal = "arange: step must not be 0, and start, stop and step must be finite"
    require_at_most(positive_part(build.where(is_stuck, filled(1, (), dtypes.int64), 0)), 0, refusal)
    return rounded(build.convert(leaves.iota(length=positive_part(count)), stride.dtype) * stride + first, chosen)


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
