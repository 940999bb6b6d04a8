"""Elementwise ops. Operands promote and broadcast, and any of them may be a Python scalar."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Sym
from brograph.ir.node import Float, Node, Operand
from brograph.ir.primitives import composites, elementwise as pointwise
from brograph.ir.primitives.leaves import Full, full_
from brograph.ir.requirements import larger, smaller
from brograph.ops.support import complex_arithmetic
from brograph.ops.support.arguments import DTypeLike, as_dtype, as_scalar
from brograph.ops.support.broadcasting import expand, joint_shape
from brograph.ops.support.operands import (
    TensorLike,
    as_node,
    as_operand,
    bool_node,
    common_dtype,
    computable,
    float_dtype,
    rounded,
    scalar_node,
)
from brograph.ops.support.shortcuts import binary_shortcut, unary_shortcut
from brograph.tensor.backlog import watched
from brograph.tensor.devices import require_cpu
from brograph.tensor.dim import wrap_length
from brograph.tensor.lazy import pace
from brograph.tensor.tensor import Tensor


class _Takes(NamedTuple):
    """The dtypes that an op accepts, after promotion."""

    description: str
    allowed: Collection[DType]
    # Whether bools and integers become float32.
    fractional: bool = False
    # Whether the result is bool, and so does not limit the precision that the operands are compared in.
    compares: bool = False


_ANY = _Takes("any", dtypes.ALL)
_COMPARED = _Takes("any", dtypes.ALL, compares=True)
REALS = _Takes("any", dtypes.ALL, fractional=True)
NUMBERS = _Takes("integer or float", dtypes.INTEGERS | dtypes.INEXACT)
_INTEGERS = _Takes("integer", dtypes.INTEGERS)
_BITS = _Takes("integer or bool", pointwise.BITS)
_BOOLS = _Takes("bool", [dtypes.bool_])
_UNROUNDED = (dtypes.float32, dtypes.bool_)


def comparison_dtype(dtype: DType, operands: Sequence[Operand]) -> DType:
    """The promoted `dtype`, unless it is a float that would make neighbours among the operands' integers equal."""
    integers = [each.dtype for each in operands if isinstance(each, Node) and each.dtype in dtypes.INTEGERS]
    if dtype not in dtypes.FLOATS or not integers:
        return dtype
    return dtypes.promote(dtype, dtypes.exact_float(integers[0]))


def prepared(op: str, takes: _Takes, values: Sequence[TensorLike]) -> tuple[list[Node], DType]:
    """The operands, of one shape and ready to compute on, and the dtype that they promote to."""
    operands = [as_operand(op, value) for value in values]
    dtype = common_dtype(op, operands)
    if dtype not in takes.allowed:
        raise TypeError(f"{op}: needs {takes.description} operands, but got {dtype}")
    if takes.fractional:
        dtype = float_dtype(dtype)
    if takes.compares:
        dtype = comparison_dtype(dtype, operands)
    shape = joint_shape(op, [operand for operand in operands if isinstance(operand, Node)])

    def ready(operand: Operand) -> Node:
        stays_real = dtype == dtypes.complex64 and not (isinstance(operand, Node) and operand.dtype == dtype)
        return expand(computable(op, operand, dtypes.float32 if stays_real else dtype, shape), shape)

    return list(map(ready, operands)), dtype


def _already_prepared(takes: _Takes, values: Sequence[TensorLike]) -> list[Node] | None:
    """A shortcut for the usual case: `float32` tensors of one shape, and small Python numbers."""
    like = values[0] if type(values[0]) is Tensor else values[-1]
    if type(like) is not Tensor or dtypes.float32 not in takes.allowed:
        return None
    nodes, shape = [], like._value.shape
    for value in values:
        kind = type(value)
        if kind is Tensor:
            node = value._value
            if type(node) is not Node:
                node = value._node
            if node.dtype is not dtypes.float32 or node.shape != shape:
                return None
        elif kind is float or (kind is int and value.bit_length() <= 53):
            node = Node(full_, (), Full(Float(value), shape, dtypes.float32), shape, dtypes.float32, None)
        else:
            return None
        nodes.append(node)
    return nodes


def apply(op: str, takes: _Takes, function: Callable[..., Node], *values: TensorLike) -> Tensor:
    """`function` of the promoted and broadcast operands, rounded once."""
    if nodes := _already_prepared(takes, values):
        result = function(*nodes)
        if result.dtype in _UNROUNDED and result.serial < pace.watch_from:
            return Tensor(result)
        return watched(Tensor(result) if result.dtype in _UNROUNDED else rounded(result, dtypes.float32))
    nodes, dtype = prepared(op, takes, values)
    if dtype == dtypes.complex64:
        return watched(Tensor(complex_arithmetic.RULES[op](*nodes)))
    result = function(*nodes)
    return watched(Tensor(result) if result.dtype == dtypes.bool_ else rounded(result, dtype))


@binary_shortcut(pointwise.add)
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`. Integers wrap."""
    return apply("add", NUMBERS, pointwise.add, x1, x2)


@binary_shortcut(pointwise.subtract)
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`. Integers wrap."""
    return apply("subtract", NUMBERS, pointwise.subtract, x1, x2)


@binary_shortcut(pointwise.multiply)
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`. Integers wrap."""
    return apply("multiply", NUMBERS, pointwise.multiply, x1, x2)


@binary_shortcut(pointwise.divide)
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`. Integers give `float32`."""
    return apply("divide", REALS, pointwise.divide, x1, x2)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`, rounded down. Integer division by zero gives 0."""
    return apply("floor_divide", NUMBERS, pointwise.floor_divide, x1, x2)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`. An integer modulo zero is 0."""
    return apply("remainder", NUMBERS, pointwise.remainder, x1, x2)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`. A negative base needs a whole exponent. An integer result drops its fraction."""
    # Squares and cubes are most of the powers in models, and a general power costs dozens of products.
    exponent = as_scalar(x2)
    if exponent == 2:
        return apply("pow", NUMBERS, lambda x, _: x * x, x1, x2)
    if exponent == 3:
        return apply("pow", NUMBERS, lambda x, _: x * x * x, x1, x2)
    return apply("pow", NUMBERS, pointwise.power, x1, x2)


def _extreme(op: str, of_nodes: Callable[..., Node], of_lengths: Callable[..., Length], *values: TensorLike) -> Any:
    scalars = [as_scalar(value) for value in values]
    if all(type(scalar) in (int, Sym) for scalar in scalars):
        return wrap_length(of_lengths(*scalars))
    return apply(op, _ANY, of_nodes, *values)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The larger of each pair, or NaN if either is. Of two lengths (ints or Dims) it gives a length."""
    return _extreme("maximum", pointwise.maximum, larger, x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The smaller of each pair, or NaN if either is. Of two lengths (ints or Dims) it gives a length."""
    return _extreme("minimum", pointwise.minimum, smaller, x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 == x2`."""
    return apply("equal", _COMPARED, pointwise.equal, x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 != x2`."""
    return apply("not_equal", _COMPARED, pointwise.not_equal, x1, x2)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 < x2`."""
    return apply("less", _COMPARED, pointwise.less, x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 <= x2`."""
    return apply("less_equal", _COMPARED, pointwise.less_equal, x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 > x2`."""
    return apply("greater", _COMPARED, Node.__gt__, x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >= x2`."""
    return apply("greater_equal", _COMPARED, Node.__ge__, x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`, of bools."""
    return apply("logical_and", _BOOLS, pointwise.bitwise_and, x1, x2)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`, of bools."""
    return apply("logical_or", _BOOLS, pointwise.bitwise_or, x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`, of bools."""
    return apply("logical_xor", _BOOLS, pointwise.bitwise_xor, x1, x2)


def logical_not(x: TensorLike, /) -> Tensor:
    """`~x`, of bools."""
    return apply("logical_not", _BOOLS, pointwise.bitwise_not, x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`."""
    return apply("bitwise_and", _BITS, pointwise.bitwise_and, x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`."""
    return apply("bitwise_or", _BITS, pointwise.bitwise_or, x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply("bitwise_xor", _BITS, pointwise.bitwise_xor, x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`."""
    return apply("bitwise_invert", _BITS, pointwise.bitwise_not, x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`. A shift that is negative, or as large as the dtype is wide, shifts every bit out."""
    return apply("bitwise_left_shift", _INTEGERS, pointwise.shift_left, x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign."""
    return apply("bitwise_right_shift", _INTEGERS, pointwise.shift_right, x1, x2)


def positive(x: TensorLike, /) -> Tensor:
    """`+x`."""
    return apply("positive", NUMBERS, lambda x: x, x)


@unary_shortcut(pointwise.negative)
def negative(x: TensorLike, /) -> Tensor:
    """`-x`."""
    return apply("negative", NUMBERS, pointwise.negative, x)


@unary_shortcut(pointwise.abs_)
def abs(x: TensorLike, /) -> Tensor:
    """The magnitude, which for a complex `x` is `float32`. At 0 the gradient is 0."""
    return apply("abs", NUMBERS, pointwise.abs_, x)


def square(x: TensorLike, /) -> Tensor:
    """`x * x`."""
    return apply("square", NUMBERS, lambda x: x * x, x)


@unary_shortcut(pointwise.sqrt)
def sqrt(x: TensorLike, /) -> Tensor:
    """The square root."""
    return apply("sqrt", REALS, pointwise.sqrt, x)


def rsqrt(x: TensorLike, /) -> Tensor:
    """`1 / sqrt(x)`."""
    return apply("rsqrt", REALS, lambda x: 1 / pointwise.sqrt(x), x)


@unary_shortcut(pointwise.exp)
def exp(x: TensorLike, /) -> Tensor:
    """`e ** x`."""
    return apply("exp", REALS, pointwise.exp, x)


@unary_shortcut(pointwise.expm1)
def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return apply("expm1", REALS, pointwise.expm1, x)


@unary_shortcut(pointwise.log)
def log(x: TensorLike, /) -> Tensor:
    """The natural logarithm."""
    return apply("log", REALS, pointwise.log, x)


@unary_shortcut(pointwise.log1p)
def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return apply("log1p", REALS, pointwise.log1p, x)


@unary_shortcut(pointwise.sin)
def sin(x: TensorLike, /) -> Tensor:
    """The sine, of radians."""
    return apply("sin", REALS, pointwise.sin, x)


@unary_shortcut(pointwise.cos)
def cos(x: TensorLike, /) -> Tensor:
    """The cosine, of radians."""
    return apply("cos", REALS, pointwise.cos, x)


@unary_shortcut(pointwise.tan)
def tan(x: TensorLike, /) -> Tensor:
    """The tangent, of radians."""
    return apply("tan", REALS, pointwise.tan, x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point `(x2, x1)`, from -pi to pi. At the origin the gradient is 0."""
    return apply("atan2", REALS, pointwise.atan2, x1, x2)


@unary_shortcut(pointwise.tanh)
def tanh(x: TensorLike, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", REALS, pointwise.tanh, x)


@unary_shortcut(pointwise.erf)
def erf(x: TensorLike, /) -> Tensor:
    """The error function."""
    return apply("erf", REALS, pointwise.erf, x)


def isnan(x: TensorLike, /) -> Tensor:
    """Where `x` is NaN."""
    return apply("isnan", _ANY, lambda x: pointwise.not_equal(x, x), x)


def isinf(x: TensorLike, /) -> Tensor:
    """Where `x` is infinite."""
    return apply("isinf", REALS, lambda x: pointwise.abs_(x) >= np.inf, x)


def isfinite(x: TensorLike, /) -> Tensor:
    """Where `x` is neither NaN nor infinite."""
    return apply("isfinite", REALS, lambda x: pointwise.abs_(x) < np.inf, x)


def _to_whole(op: str, function: Callable[[Node], Node], x: TensorLike) -> Tensor:
    return apply(op, NUMBERS, lambda x: function(x) if x.dtype in dtypes.FLOATS else x, x)


def floor(x: TensorLike, /) -> Tensor:
    """Rounds down, in the dtype of `x`."""
    return _to_whole("floor", pointwise.floor, x)


def ceil(x: TensorLike, /) -> Tensor:
    """Rounds up, in the dtype of `x`."""
    return _to_whole("ceil", pointwise.ceil, x)


def trunc(x: TensorLike, /) -> Tensor:
    """Rounds toward zero, in the dtype of `x`."""
    return _to_whole("trunc", pointwise.trunc, x)


def round(x: TensorLike, /, *, straight_through: bool = False) -> Tensor:
    """Rounds to the nearest whole number, halves to the even one. `straight_through` passes the gradient on."""
    if straight_through:
        if (node := as_node("round", x)).dtype == dtypes.complex64:
            return Tensor(composites.straight_through(node, round(x)._node))
        return _to_whole("round", lambda x: composites.straight_through(x, pointwise.round_(x)), x)
    return _to_whole("round", pointwise.round_, x)


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Raises `x` to `min` and then lowers it to `max`. A float `x` keeps its dtype, and any other promotes."""
    node = as_node("clip", x)
    steps = [step for step in ((composites.clip_below, min), (composites.clip_above, max)) if step[1] is not None]
    (result, *bounds), dtype = prepared("clip", NUMBERS, [Tensor(node), *(bound for _, bound in steps)])
    for (primitive, _), bound in zip(steps, bounds, strict=True):
        result = primitive(result, bound)
    return rounded(result, node.dtype if node.dtype in dtypes.FLOATS else dtype)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where the bool `condition` holds, and `x2` elsewhere."""
    mask = bool_node("where", "the condition", condition)
    operands = [as_operand("where", x1), as_operand("where", x2)]
    dtype = common_dtype("where", operands)
    shape = joint_shape("where", [each for each in (mask, *operands) if isinstance(each, Node)])

    def branch(operand: Operand) -> Node:
        if isinstance(operand, Node):
            return expand(build.convert(operand, dtype), shape)
        return scalar_node("where", operand, shape, dtype)

    return Tensor(pointwise.where(expand(mask, shape), *map(branch, operands)))


def astype(x: TensorLike, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Converts. Floats round to the nearest float and toward zero to an integer. To bool is `x != 0`.

    A complex tensor converts only to bool. `copy` changes nothing, since tensors are immutable.
    """
    require_cpu("astype", device)
    return Tensor(build.convert(as_node("astype", x), as_dtype("astype", dtype)))


def bitcast(x: TensorLike, dtype: DTypeLike, /) -> Tensor:
    """Reads the bits of each element as `dtype`, which must be as wide. Neither type may be bool or complex."""
    node, wanted = as_node("bitcast", x), as_dtype("bitcast", dtype)
    if node.dtype.itemsize != wanted.itemsize or {node.dtype.kind, wanted.kind} & {"b", "c"}:
        raise TypeError(f"bitcast: needs two real types of one width, but got {node.dtype} and {wanted}")
    return Tensor(pointwise.bitcast(node, dtype=wanted))


def stop_gradient(x: TensorLike, /) -> Tensor:
    """The value of `x`, as a constant when differentiating."""
    return Tensor(composites.stop_gradient(as_node("stop_gradient", x)))
