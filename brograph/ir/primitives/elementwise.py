"""Elementwise primitives. Their operands all have the shape of the result; `codegen.instructions` emits them."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import INTEGERS, WIDE_FLOATS, DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Operand, Primitive, elementwise
from brograph.ir.primitives.rules import expect, expect_dtype, no_gradient, partials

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
    gradient: Callable[[Backward], Gradients] | None = None,
) -> Primitive:
    def infer(_: Any, *operands: Node) -> tuple[Shape, DType]:
        if len(operands) != arity:
            raise ValueError(f"{name}: takes {arity} operands, but got {len(operands)}")
        expect_dtype(name, allowed, *operands)
        return _shared_shape(name, *operands), operands[0].dtype if result is None else result

    def samples(draw: Any) -> list[Node]:
        chosen = [dtype for dtype in dtypes.BY_NAME.values() if dtype in allowed]
        return [primitive(*(draw((37,), dtype) for _ in range(arity))) for dtype in chosen]

    primitive = Primitive(
        name, Kind.ELEMENTWISE, infer, lambda _, *xs: function(*xs), samples=samples, cost=cost, gradient=gradient
    )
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


# In gradient rules `g` is the cotangent of the result `y`.
def unchanged(g: Node, *_: Node) -> Node:
    return g


def _negated(g: Node, *_: Node) -> Node:
    return -g


def _where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return elementwise("where", condition, chosen, otherwise)


def is_zero(x: Node) -> Node:
    return elementwise("equal", x, 0)


def _unless_beaten(g: Node, a: Node, b: Node, beaten: Node) -> Node:
    """The gradient of one operand of `maximum` or `minimum`. A tie gives each operand half."""
    return _where(beaten, 0, _where(equal(a, b), g * 0.5, g))


def _power_by_base(g: Node, _: Node, base: Node, exponent: Node) -> Node:
    # x ** 0 is flat at 0 too, where the formula would give 0 * inf.
    return g * (exponent * power(base, _where(is_zero(base) & is_zero(exponent), 0, exponent - 1)))


def _power_by_exponent(g: Node, y: Node, base: Node, _: Node) -> Node:
    return g * (y * log(_where(is_zero(base), 1, base)))


def _over_squares(x: Node, other: Node) -> Node:
    """`x / (x**2 + other**2)`, and 0 at the origin."""
    squares = x * x + other * other
    return _where(is_zero(squares), 0, x / _where(is_zero(squares), 1, squares))


def _gelu_gradient(g: Node, _: Node, x: Node) -> Node:
    density = exp_nonpositive(x * x * -0.5) * (2 * math.pi) ** -0.5
    return g * (erf(x * 0.5**0.5) * 0.5 + 0.5 + x * density)


add: Primitive = _define("add", 2, NUMBERS, np.add, gradient=partials(unchanged, unchanged))
subtract: Primitive = _define("subtract", 2, NUMBERS, np.subtract, gradient=partials(unchanged, _negated))
multiply: Primitive = _define(
    "multiply", 2, NUMBERS, np.multiply, gradient=partials(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
)
divide: Primitive = _define(
    "divide",
    2,
    WIDE_FLOATS,
    np.divide,
    cost=8,
    gradient=partials(lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
)
floor_divide: Primitive = _define("floor_divide", 2, NUMBERS, np.floor_divide, cost=30, gradient=no_gradient)
remainder: Primitive = _define(
    "remainder", 2, NUMBERS, np.remainder, cost=30, gradient=partials(unchanged, lambda g, y, a, b: -g * (a // b))
)
power: Primitive = _define("power", 2, NUMBERS, _power, cost=60, gradient=partials(_power_by_base, _power_by_exponent))
maximum: Primitive = _define(
    "maximum",
    2,
    ORDERED,
    np.maximum,
    gradient=partials(
        lambda g, y, a, b: _unless_beaten(g, a, b, a < b), lambda g, y, a, b: _unless_beaten(g, a, b, b < a)
    ),
)
minimum: Primitive = _define(
    "minimum",
    2,
    ORDERED,
    np.minimum,
    gradient=partials(
        lambda g, y, a, b: _unless_beaten(g, a, b, a > b), lambda g, y, a, b: _unless_beaten(g, a, b, b > a)
    ),
)
negative: Primitive = _define("negative", 1, NUMBERS, np.negative, gradient=partials(_negated))
abs_: Primitive = _define(
    "abs", 1, NUMBERS, np.abs, gradient=partials(lambda g, y, x: _where(is_zero(x), 0, _where(x < 0, -g, g)))
)
sqrt: Primitive = _define("sqrt", 1, WIDE_FLOATS, np.sqrt, cost=8, gradient=partials(lambda g, y, x: g / (y + y)))
floor: Primitive = _define("floor", 1, WIDE_FLOATS, np.floor, gradient=no_gradient)
ceil: Primitive = _define("ceil", 1, WIDE_FLOATS, np.ceil, gradient=no_gradient)
trunc: Primitive = _define("trunc", 1, WIDE_FLOATS, np.trunc, gradient=no_gradient)
round_: Primitive = _define("round", 1, WIDE_FLOATS, np.rint, gradient=no_gradient)

equal: Primitive = _define("equal", 2, ORDERED, np.equal, result=dtypes.bool_)
not_equal: Primitive = _define("not_equal", 2, ORDERED, np.not_equal, result=dtypes.bool_)
less: Primitive = _define("less", 2, ORDERED, np.less, result=dtypes.bool_)
less_equal: Primitive = _define("less_equal", 2, ORDERED, np.less_equal, result=dtypes.bool_)
bitwise_and: Primitive = _define("bitwise_and", 2, BITS, np.bitwise_and)
bitwise_or: Primitive = _define("bitwise_or", 2, BITS, np.bitwise_or)
bitwise_xor: Primitive = _define("bitwise_xor", 2, BITS, np.bitwise_xor)
bitwise_not: Primitive = _define("bitwise_not", 1, BITS, np.invert)
shift_left: Primitive = _define("shift_left", 2, INTEGERS, np.left_shift)
shift_right: Primitive = _define("shift_right", 2, INTEGERS, np.right_shift)

exp: Primitive = _define("exp", 1, WIDE_FLOATS, _in_float64(np.exp), cost=12, gradient=partials(lambda g, y, x: g * y))
# For softmax: defined for x <= 0 only, and free to give 0 where the result would be below 2e-38.
exp_nonpositive: Primitive = _define(
    "exp_nonpositive", 1, WIDE_FLOATS, _in_float64(np.exp), cost=10, gradient=partials(lambda g, y, x: g * y)
)
expm1: Primitive = _define(
    "expm1", 1, WIDE_FLOATS, _in_float64(np.expm1), cost=20, gradient=partials(lambda g, y, x: g * exp(x))
)
log: Primitive = _define("log", 1, WIDE_FLOATS, _in_float64(np.log), cost=20, gradient=partials(lambda g, y, x: g / x))
log1p: Primitive = _define(
    "log1p", 1, WIDE_FLOATS, _in_float64(np.log1p), cost=25, gradient=partials(lambda g, y, x: g / (1 + x))
)
tanh: Primitive = _define(
    "tanh", 1, WIDE_FLOATS, _in_float64(np.tanh), cost=25, gradient=partials(lambda g, y, x: g * (1 - y * y))
)
erf: Primitive = _define(
    "erf",
    1,
    WIDE_FLOATS,
    _in_float64(np.frompyfunc(math.erf, 1, 1)),
    cost=25,
    gradient=partials(lambda g, y, x: g * (exp_nonpositive(-(x * x)) * (2 / math.sqrt(math.pi)))),
)
sigmoid: Primitive = _define(
    "sigmoid",
    1,
    WIDE_FLOATS,
    _in_float64(lambda x: np.exp(-np.logaddexp(0, -x))),
    cost=20,
    gradient=partials(lambda g, y, x: g * (y * (1 - y))),
)
gelu: Primitive = _define("gelu", 1, WIDE_FLOATS, _in_float64(_gelu), cost=20, gradient=partials(_gelu_gradient))
sin: Primitive = _define(
    "sin", 1, WIDE_FLOATS, _in_float64(np.sin), cost=30, gradient=partials(lambda g, y, x: g * cos(x))
)
cos: Primitive = _define(
    "cos", 1, WIDE_FLOATS, _in_float64(np.cos), cost=30, gradient=partials(lambda g, y, x: -g * sin(x))
)
tan: Primitive = _define(
    "tan", 1, WIDE_FLOATS, _in_float64(np.tan), cost=100, gradient=partials(lambda g, y, x: g * (1 + y * y))
)
atan2: Primitive = _define(
    "atan2",
    2,
    WIDE_FLOATS,
    _in_float64(np.arctan2),
    cost=100,
    gradient=partials(lambda g, y, a, b: g * _over_squares(b, a), lambda g, y, a, b: -g * _over_squares(a, b)),
)

# A buffer of its own with the same contents: what an update writes into, and what makes an output out of an input.
copy: Primitive = _define("copy", 1, dtypes.ALL, np.copy, cost=0, gradient=partials(unchanged))


def _where_type(_: Any, condition: Node, chosen: Node, otherwise: Node) -> tuple[Shape, DType]:
    expect_dtype("where", [dtypes.bool_], condition)
    expect_dtype("where", dtypes.ALL, chosen, otherwise)
    return _shared_shape("where", condition, chosen, otherwise), chosen.dtype


where: Primitive = Primitive(
    "where",
    Kind.ELEMENTWISE,
    _where_type,
    lambda _, *operands: np.where(*operands),
    samples=lambda draw: [where(draw((37,), "bool"), draw((37,), t), draw((37,), t)) for t in ("float32", "bfloat16")],
    gradient=partials(None, lambda g, y, c, *_: _where(c, g, 0), lambda g, y, c, *_: _where(c, 0, g)),
)


class ToDType(NamedTuple):
    dtype: DType


def _convert_type(attributes: ToDType, x: Node) -> tuple[Shape, DType]:
    if dtypes.complex64 in (x.dtype, attributes.dtype):
        raise TypeError(f"convert: cannot turn {x.dtype} into {attributes.dtype}")
    return x.shape, attributes.dtype


def _convert(attributes: ToDType, x: Array) -> Array:
    if attributes.dtype != dtypes.bfloat16 or x.dtype.itemsize < 4 or x.dtype == dtypes.float32:
        return (x.astype(np.float32) if x.dtype in dtypes.HALVES else x).astype(attributes.dtype)
    # ml_dtypes rounds twice, through float32. Rounding that first step to odd makes the two act as one.
    if x.dtype.kind != "f" and x.dtype.itemsize == 8:
        # So does the step to float64, which cannot hold the last 11 bits of a large integer.
        lost = x & 2047
        x = np.where(np.abs(x.astype(np.float64)) < 2**52, x, (x - lost) | ((lost != 0).astype(x.dtype) << 11))
    exact = x.astype(np.float64)
    near = exact.astype(np.float32)
    toward_zero = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, np.float32(0)), near)
    return (toward_zero.view(np.uint32) | (toward_zero != exact)).view(np.float32).astype(dtypes.bfloat16)


convert: Primitive = Primitive(
    "convert",
    Kind.ELEMENTWISE,
    _convert_type,
    _convert,
    ToDType,
    lambda draw: [
        convert(draw((37,), low=0, high=99), dtype=dtype) for dtype in dtypes.BY_NAME.values() if dtype in dtypes.REAL
    ],
    gradient=partials(lambda g, y, x: convert(g, dtype=x.dtype)),
    flops=lambda _: 0,
)


def _bitcast_type(attributes: ToDType, x: Node) -> tuple[Shape, DType]:
    fits = x.dtype.itemsize == attributes.dtype.itemsize and dtypes.bool_ not in (x.dtype, attributes.dtype)
    expect(fits, "bitcast", f"needs a number as wide as {attributes.dtype}", x)
    return x.shape, attributes.dtype


bitcast: Primitive = Primitive(
    "bitcast",
    Kind.ELEMENTWISE,
    _bitcast_type,
    lambda a, x: x.view(a.dtype),
    ToDType,
    lambda draw: [bitcast(draw((37,)), dtype=dtypes.int32)],
    cost=0,
    gradient=no_gradient,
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
check: Primitive = Primitive(
    "check",
    Kind.ELEMENTWISE,
    _check_type,
    _check,
    Check,
    lambda draw: [check(x, x < 9, message="{value} is too large") for x in [draw((37,), "int64")]],
)
