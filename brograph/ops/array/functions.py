"""The rarer elementwise functions: inverse and hyperbolic ones, other logarithms, and those on a float's bits."""

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites, elementwise as pointwise, functions
from brograph.ops.array.elementwise import NUMBERS, REALS, apply
from brograph.ops.support.broadcasting import expand, joint_shape
from brograph.ops.support.operands import TensorLike, as_operand, common_dtype, computable, float_dtype
from brograph.tensor.tensor import Tensor


def sinh(x: TensorLike, /) -> Tensor:
    """The hyperbolic sine."""
    return apply("sinh", REALS, functions.sinh, x)


def cosh(x: TensorLike, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply("cosh", REALS, functions.cosh, x)


def asinh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply("asinh", REALS, functions.asinh, x)


def acosh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return apply("acosh", REALS, functions.acosh, x)


def atanh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic tangent, which is NaN beyond -1 and 1."""
    return apply("atanh", REALS, functions.atanh, x)


def asin(x: TensorLike, /) -> Tensor:
    """The inverse sine, from -pi/2 to pi/2."""
    return apply("asin", REALS, functions.asin, x)


def acos(x: TensorLike, /) -> Tensor:
    """The inverse cosine, from 0 to pi."""
    return apply("acos", REALS, functions.acos, x)


def atan(x: TensorLike, /) -> Tensor:
    """The inverse tangent, from -pi/2 to pi/2."""
    return apply("atan", REALS, functions.atan, x)


def log2(x: TensorLike, /) -> Tensor:
    """The logarithm to base 2, which is exact for a power of 2."""
    return apply("log2", REALS, functions.log2, x)


def log10(x: TensorLike, /) -> Tensor:
    """The logarithm to base 10."""
    return apply("log10", REALS, functions.log10, x)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return apply("logaddexp", REALS, functions.logaddexp, x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow or underflow. Its gradient at the origin is 0."""
    return apply("hypot", REALS, functions.hypot, x1, x2)


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`."""
    return apply("reciprocal", REALS, lambda x: 1 / x, x)


def _sign(x: Node) -> Node:
    sign = build.convert(x > 0, x.dtype) - build.convert(x < 0, x.dtype)
    return build.where(pointwise.equal(x, x), sign, composites.stop_gradient(x)) if x.dtype in dtypes.FLOATS else sign


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0, 1 or NaN, in the dtype of `x`."""
    return apply("sign", NUMBERS, _sign, x)


def signbit(x: TensorLike, /) -> Tensor:
    """Where the sign bit is set, as it is in -0.0."""
    return apply("signbit", REALS, lambda x: functions.bits(x) < 0, x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign bit of `x2`. At 0 the gradient is 0."""
    return apply("copysign", REALS, lambda size, sign: functions.copysign(pointwise.abs_(size), sign), x1, x2)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`. The gradient passes to `x1` unchanged."""
    op = "nextafter"
    operands = [as_operand(op, x1), as_operand(op, x2)]
    dtype = float_dtype(common_dtype(op, operands))
    shape = joint_shape(op, [operand for operand in operands if isinstance(operand, Node)])
    start, goal = (expand(computable(op, operand, dtype, shape), shape) for operand in operands)
    # The step is taken in the bits of `dtype` itself, even if that is a storage format.
    here, there = (functions.bits(build.convert(each, dtype)) for each in (start, goal))
    moved = build.where((start < goal) ^ (here < 0), here + 1, here - 1)
    from_zero = (there & dtypes.extremes(there.dtype)[0]) | 1
    stepped = pointwise.bitcast(build.where(elementwise("equal", start, 0), from_zero, moved), dtype=dtype)
    unmoved = build.where(pointwise.equal(start, start), goal, start)
    result = build.where((start < goal) | (start > goal), build.widen(stepped), unmoved)
    return Tensor(build.convert(composites.straight_through(start, result), dtype))
