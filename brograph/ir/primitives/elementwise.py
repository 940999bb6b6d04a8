"""Elementwise primitives. Their operands all have the shape of the result; `codegen.instructions` emits them."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import INTEGERS, WIDE_FLOATS, DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Kind, Node, Primitive
from brograph.ir.primitives.rules import expect, expect_dtype

NUMBERS = INTEGERS | WIDE_FLOATS
BITS = INTEGERS | {dtypes.bool_}
ORDERED = NUMBERS | BITS


def _shared_shape(name: str, first: Node, *others: Node) -> Shape:
    for other in others:
        if other.shape != first.shape:
            expect(False, name, "operands must share a shape", first, other)
    return first.shape


def _define(
    name: str,
    arity: int,
    allowed: Collection[DType],
    function: Callable[..., Any],
    cost: int = 1,
    result: DType | None = None,
) -> Primitive:
    def infer(_: Any, *operands: Node) -> tuple[Shape, DType]:
        if len(operands) != arity:
            raise ValueError(f"{name}: takes {arity} operands, but got {len(operands)}")
        expect_dtype(name, allowed, *operands)
        return _shared_shape(name, *operands), operands[0].dtype if result is None else result

    def samples(draw: Any) -> list[Node]:
        chosen = [dtype for dtype in dtypes.BY_NAME.values() if dtype in allowed]
        return [primitive(*(draw((37,), dtype) for _ in range(arity))) for dtype in chosen]

    primitive = Primitive(name, Kind.ELEMENTWISE, infer, lambda _, *xs: function(*xs), samples=samples, cost=cost)
    return primitive


def _in_float64(function: Callable[..., Any]) -> Callable[..., Array]:
    """Makes a reference accurate to its last bit in `float32`."""
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs)), np.float64).astype(xs[0].dtype)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype in WIDE_FLOATS:
        return _in_float64(np.power)(base, exponent)
    # NumPy refuses negative exponents. A kernel cannot, so it drops the fraction of the true result.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _gelu(x: Array) -> Array:
    probability = np.asarray(np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)), float) / 2
    return np.where(x == -np.inf, -0.0, x * probability)


add = _define("add", 2, NUMBERS, np.add)
subtract = _define("subtract", 2, NUMBERS, np.subtract)
multiply = _define("multiply", 2, NUMBERS, np.multiply)
divide = _define("divide", 2, WIDE_FLOATS, np.divide, cost=8)
floor_divide = _define("floor_divide", 2, NUMBERS, np.floor_divide, cost=30)
remainder = _define("remainder", 2, NUMBERS, np.remainder, cost=30)
power = _define("power", 2, NUMBERS, _power, cost=60)
maximum = _define("maximum", 2, ORDERED, np.maximum)
minimum = _define("minimum", 2, ORDERED, np.minimum)
negative = _define("negative", 1, NUMBERS, np.negative)
abs_ = _define("abs", 1, NUMBERS, np.abs)
sqrt = _define("sqrt", 1, WIDE_FLOATS, np.sqrt, cost=8)
floor = _define("floor", 1, WIDE_FLOATS, np.floor)
ceil = _define("ceil", 1, WIDE_FLOATS, np.ceil)
trunc = _define("trunc", 1, WIDE_FLOATS, np.trunc)
round_ = _define("round", 1, WIDE_FLOATS, np.rint)

equal = _define("equal", 2, ORDERED, np.equal, result=dtypes.bool_)
not_equal = _define("not_equal", 2, ORDERED, np.not_equal, result=dtypes.bool_)
less = _define("less", 2, ORDERED, np.less, result=dtypes.bool_)
less_equal = _define("less_equal", 2, ORDERED, np.less_equal, result=dtypes.bool_)
bitwise_and = _define("bitwise_and", 2, BITS, np.bitwise_and)
bitwise_or = _define("bitwise_or", 2, BITS, np.bitwise_or)
bitwise_xor = _define("bitwise_xor", 2, BITS, np.bitwise_xor)
bitwise_not = _define("bitwise_not", 1, BITS, np.invert)
shift_left = _define("shift_left", 2, INTEGERS, np.left_shift)
shift_right = _define("shift_right", 2, INTEGERS, np.right_shift)

exp = _define("exp", 1, WIDE_FLOATS, _in_float64(np.exp), cost=12)
# For softmax: defined for x <= 0 only, and free to give 0 where the result would be below 2e-38.
exp_nonpositive = _define("exp_nonpositive", 1, WIDE_FLOATS, _in_float64(np.exp), cost=10)
expm1 = _define("expm1", 1, WIDE_FLOATS, _in_float64(np.expm1), cost=20)
log = _define("log", 1, WIDE_FLOATS, _in_float64(np.log), cost=20)
log1p = _define("log1p", 1, WIDE_FLOATS, _in_float64(np.log1p), cost=25)
tanh = _define("tanh", 1, WIDE_FLOATS, _in_float64(np.tanh), cost=25)
erf = _define("erf", 1, WIDE_FLOATS, _in_float64(np.frompyfunc(math.erf, 1, 1)), cost=25)
sigmoid = _define("sigmoid", 1, WIDE_FLOATS, _in_float64(lambda x: np.exp(-np.logaddexp(0, -x))), cost=20)
gelu = _define("gelu", 1, WIDE_FLOATS, _in_float64(_gelu), cost=20)
sin = _define("sin", 1, WIDE_FLOATS, _in_float64(np.sin), cost=30)
cos = _define("cos", 1, WIDE_FLOATS, _in_float64(np.cos), cost=30)
tan = _define("tan", 1, WIDE_FLOATS, _in_float64(np.tan), cost=100)
atan2 = _define("atan2", 2, WIDE_FLOATS, _in_float64(np.arctan2), cost=100)

# A buffer of its own with the same contents: what an update writes into, and what makes an output out of an input.
copy = _define("copy", 1, dtypes.ALL, np.copy, cost=0)


def _where_type(_: Any, condition: Node, chosen: Node, otherwise: Node) -> tuple[Shape, DType]:
    expect_dtype("where", [dtypes.bool_], condition)
    expect_dtype("where", dtypes.ALL, chosen, otherwise)
    return _shared_shape("where", condition, chosen, otherwise), chosen.dtype


where = Primitive(
    "where",
    Kind.ELEMENTWISE,
    _where_type,
    lambda _, *operands: np.where(*operands),
    samples=lambda draw: [where(draw((37,), "bool"), draw((37,), t), draw((37,), t)) for t in ("float32", "bfloat16")],
)


class ToDType(NamedTuple):
    dtype: DType


def _convert(attributes: ToDType, x: Array) -> Array:
    if attributes.dtype != dtypes.bfloat16 or x.dtype.itemsize < 4 or x.dtype == dtypes.float32:
        return (x.astype(np.float32) if x.dtype in dtypes.HALVES else x).astype(attributes.dtype)
    # ml_dtypes rounds twice, through float32. Rounding that first step to odd makes the two act as one.
    exact = x.astype(np.longdouble)
    near = exact.astype(np.float32)
    toward_zero = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, np.float32(0)), near)
    return (toward_zero.view(np.uint32) | (toward_zero != exact)).view(np.float32).astype(dtypes.bfloat16)


convert = Primitive(
    "convert",
    Kind.ELEMENTWISE,
    lambda a, x: (x.shape, a.dtype),
    _convert,
    ToDType,
    lambda draw: [convert(draw((37,), low=0, high=99), dtype=dtype) for dtype in dtypes.BY_NAME.values()],
)


def _bitcast_type(attributes: ToDType, x: Node) -> tuple[Shape, DType]:
    fits = x.dtype.itemsize == attributes.dtype.itemsize and dtypes.bool_ not in (x.dtype, attributes.dtype)
    expect(fits, "bitcast", f"needs a number as wide as {attributes.dtype}", x)
    return x.shape, attributes.dtype


bitcast = Primitive(
    "bitcast",
    Kind.ELEMENTWISE,
    _bitcast_type,
    lambda a, x: x.view(a.dtype),
    ToDType,
    lambda draw: [bitcast(draw((37,)), dtype=dtypes.int32)],
    cost=0,
)


class Check(NamedTuple):
    # "{value}" stands for the offending value, and "{limit}" for `limit`.
    message: str
    limit: Any = 0

    def error(self, value: int, limit: int) -> IndexError:
        return IndexError(self.message.replace("{value}", str(value)).replace("{limit}", str(limit)))


def _check_type(_: Check, value: Node, valid: Node) -> tuple[Shape, DType]:
    expect_dtype("check", [dtypes.int64], value)
    expect_dtype("check", [dtypes.bool_], valid)
    return _shared_shape("check", value, valid), value.dtype


def _check(attributes: Check, value: Array, valid: Array) -> Array:
    if not valid.all():
        raise attributes.error(int(value[~valid].flat[0]), attributes.limit)
    return value


# Gives its first operand, or raises IndexError if its second is anywhere false.
check = Primitive(
    "check",
    Kind.ELEMENTWISE,
    _check_type,
    _check,
    Check,
    lambda draw: [check(x, x < 9, message="{value} is too large") for x in [draw((37,), "int64")]],
)
