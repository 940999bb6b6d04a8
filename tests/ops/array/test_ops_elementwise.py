import math
import operator

import numpy as np
import pytest
from op_harness import ALL, FLOATS, INTEGERS, assert_matches, check, draw

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


GELUS = {
    "none": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": lambda x: x * sigmoid(1.702 * x),
}
OF_NUMBERS = ["positive", "negative", "abs", "square", "floor", "ceil", "trunc", "round"]
OF_REALS = {
    **{name: getattr(np, name) for name in ["sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh"]},
    "rsqrt": lambda x: x**-0.5,
    "erf": erf,
}
ACTIVATIONS = {
    "relu": (bg.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (bg.sigmoid, sigmoid),
    "silu": (bg.silu, lambda x: x * sigmoid(x)),
    "softplus": (bg.softplus, lambda x: np.logaddexp(0, x)),
    "leaky_relu": (lambda x: bg.leaky_relu(x, negative_slope=0.2), lambda x: np.where(x > 0, x, 0.2 * x)),
    "elu": (lambda x: bg.elu(x, alpha=0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x))),
    **{f"gelu {kind}": (lambda x, kind=kind: bg.gelu(x, approximate=kind), GELUS[kind]) for kind in GELUS},
}
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BINARY = [
    *((name, INTEGERS + FLOATS) for name in ["add", "subtract", "multiply", "floor_divide", "remainder"]),
    *((name, FLOATS) for name in ["divide", "atan2", "pow"]),
    *((name, ALL) for name in ["maximum", "minimum", *COMPARISONS]),
    *((name, ["bool"]) for name in ["logical_and", "logical_or", "logical_xor"]),
    *((name, ["bool", *INTEGERS]) for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]),
    *((name, INTEGERS) for name in ["bitwise_left_shift", "bitwise_right_shift"]),
]


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_unary_ops_keep_the_dtype(name):
    for dtype in INTEGERS + FLOATS:
        check(getattr(bg, name), getattr(np, name), draw((3, 7), dtype, -100, 100))


@pytest.mark.parametrize("name", OF_REALS)
def test_real_functions_turn_integers_into_float32(name):
    for dtype in FLOATS:
        check(getattr(bg, name), OF_REALS[name], draw((3, 7), dtype))
    check(getattr(bg, name), lambda x: OF_REALS[name](x.astype(float)), draw((7,), "int16"), dtype="float32")


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_classification(name):
    for dtype in FLOATS:
        check(getattr(bg, name), getattr(np, name), np.array([0, np.nan, np.inf, -np.inf, 6e4], dtype), dtype="bool")
    check(getattr(bg, name), getattr(np, name), np.array([0, 2**63 - 1]), dtype="bool")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    for dtype in FLOATS:
        check(*ACTIVATIONS[name], draw((3, 7), dtype))
        check(*ACTIVATIONS[name], np.array([-1e4, -90, 0, 90, 1e4, np.nan], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gated_activations_activate_opposite_halves(dtype):
    x = draw((6, 10), dtype)
    check(bg.swiglu, lambda x: x[:, :5] * sigmoid(x[:, :5]) * x[:, 5:], x)
    check(lambda x: bg.geglu(x, axis=0, approximate="tanh"), lambda x: x[:3] * GELUS["tanh"](x[3:]), x)


def test_snake_floors_its_divisor():
    x, alpha = draw((2, 4, 5)), draw((4,))
    beta = np.array([0.5, 0, -1e-12, -2], "float32")
    floored = np.array([0.5, 1e-9, -1e-9, -2])[:, None]
    check(bg.snake, lambda x, alpha: x + np.sin(alpha[:, None] * x) ** 2 / alpha[:, None], x, alpha)
    wide = x.astype("float64")
    check(bg.snake, lambda x, alpha, _: x + np.sin(alpha[:, None] * x) ** 2 / floored, wide, alpha, beta)


@pytest.mark.parametrize(("name", "dtypes"), BINARY, ids=[name for name, _ in BINARY])
def test_binary_ops_broadcast(name, dtypes):
    for dtype in dtypes:
        for shapes in [((3, 1, 7), (5, 1)), ((), (4,)), ((0, 3), (1, 3))]:
            operands = (draw(shape, dtype, seed=seed) for seed, shape in enumerate(shapes))
            check(getattr(bg, name), getattr(np, name), *operands, dtype="bool" if name in COMPARISONS else dtype)


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_take_scalars_and_arrays_on_either_side(name):
    function = getattr(operator, name)
    x, y = draw((9,), "int32", 1, 6), draw((9,), "int32", 1, 6, seed=1)
    dtype = "float32" if name == "truediv" else function(x, y).dtype.name
    for other in (y, 3, np.int64(3)):
        assert_matches(function(bg.asarray(x), other), function(x, other), dtype)
        assert_matches(function(other, bg.asarray(x)), function(other, x), dtype)


def test_unary_operators():
    for function in (operator.neg, operator.pos, operator.abs, operator.invert):
        check(function, function, draw((9,), "int16"))
    for function in (operator.invert, bg.logical_not):
        check(function, np.logical_not, draw((9,), "bool"))


def test_operators_leave_foreign_types_alone():
    x = bg.ones(3)
    assert operator.eq(x, None) is False
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "1"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int8", "uint8", "int16"),
        ("uint32", "int8", "int64"),
        ("bool", "uint8", "uint8"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float64", "float64"),
        ("uint8", 1, "uint8"),
        ("uint8", True, "uint8"),
        ("bool", 1, "int64"),
        ("int64", 1.0, "float32"),
        ("float16", 1.0, "float16"),
        ("float16", np.float64(1), "float16"),
        ("float64", 1, "float64"),
    ],
)
def test_promotion(first, second, expected):
    x = bg.ones(2, dtype=first)
    y = bg.ones(2, dtype=second) if isinstance(second, str) else second
    assert_matches(x + y, [2, 2], expected)
    assert_matches(y + x, [2, 2], expected)
    assert_matches(bg.where([True, False], x, y), [1, 1], expected)


def test_scalars_adopt_the_dtype():
    assert (bg.asarray(0.1, dtype="float16") == 0.1).item()
    assert (bg.asarray(0.1, dtype="float32") == 0.1).item()
    assert (bg.zeros((), dtype="float64") + 0.1).item() == 0.1
    assert (bg.zeros((), dtype="uint64") + (2**64 - 1)).item() == 2**64 - 1
    assert_matches(bg.asarray(np.uint8([128])) / 256, [0.5], "float32")
    assert_matches(bg.where([True, False], 1, 2.5), [1, 2.5], "float32")


@pytest.mark.parametrize("exponent", [0, 1, 2, 2.0, 3, 4, -1, 0.5])
def test_scalar_powers(exponent):
    check(lambda x: x**exponent, lambda x: x**exponent, np.float32([-2.5, -0.0, 0.3, 7, np.inf, np.nan]))


def test_integer_powers():
    assert_matches(bg.asarray([-2, 1, 3]) ** 2.0, [4, 1, 9], "float32")
    assert_matches(bg.asarray([-1, 1, 3]) ** -3, [-1, 1, 0], "int64")


def test_round_takes_halves_to_even():
    for straight_through in (False, True):
        x = bg.asarray([0.5, 1.5, 2.5, -0.5, np.inf])
        assert_matches(bg.round(x, straight_through=straight_through), [0, 2, 2, 0, np.inf], "float32")


def test_clip():
    for dtype in INTEGERS + FLOATS:
        check(bg.clip, np.clip, draw((3, 5), dtype), draw((5,), dtype, seed=1), draw((3, 1), dtype, seed=2))
    x = bg.asarray([-2.0, np.nan, 2.0])
    assert_matches(bg.clip(x), [-2, np.nan, 2], "float32")
    assert_matches(bg.clip(x, max=1), [-2, np.nan, 1], "float32")
    assert_matches(bg.clip(x, 1, -1), [-1, np.nan, -1], "float32")
    assert_matches(bg.clip(x, min=np.nan), [np.nan] * 3, "float32")
    assert_matches(bg.clip(x, np.zeros(3)), [0, np.nan, 2], "float32")
    assert_matches(bg.clip(bg.arange(3), 0.5), [0.5, 1, 2], "float32")


@pytest.mark.parametrize("source", ALL)
def test_astype_where_and_stop_gradient_take_every_dtype(source):
    x = draw((9,), source, 0, 100)
    for target in ALL:
        assert_matches(bg.astype(x, target), x.astype("float64").astype(target), target)
    check(lambda x, mask: bg.where(mask, x, False), lambda x, mask: x * mask, x, draw((2, 1), "bool"))
    check(bg.stop_gradient, lambda x: x, x)
