"""Arithmetic, comparisons, casts and activations."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.folding import cast_known, clip_bounds
from brograph.onnx.registry import Raw, converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import Known, OnnxValue, as_tensor, is_float, require_choice, scalar_of, widened

_UNARY: dict[str, Callable[..., Tensor]] = {
    "Not": bg.logical_not,
    "BitwiseNot": bg.bitwise_invert,
    "Neg": bg.negative,
    "Abs": bg.abs,
    "Sign": bg.sign,
    "Ceil": bg.ceil,
    "Floor": bg.floor,
    "Round": bg.round,
    "Reciprocal": bg.reciprocal,
    "Sqrt": bg.sqrt,
    "Erf": bg.erf,
    "Exp": bg.exp,
    "Expm1": bg.expm1,
    "Log": bg.log,
    "Log1p": bg.log1p,
    "Sin": bg.sin,
    "Cos": bg.cos,
    "Tan": bg.tan,
    "Asin": bg.asin,
    "Acos": bg.acos,
    "Atan": bg.atan,
    "Sinh": bg.sinh,
    "Cosh": bg.cosh,
    "Tanh": bg.tanh,
    "Asinh": bg.asinh,
    "Acosh": bg.acosh,
    "Atanh": bg.atanh,
    "Sigmoid": bg.sigmoid,
    "Softplus": bg.softplus,
    "IsNaN": bg.isnan,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": bg.add,
    "Sub": bg.subtract,
    "Mul": bg.multiply,
    "Equal": bg.equal,
    "Less": bg.less,
    "LessOrEqual": bg.less_equal,
    "Greater": bg.greater,
    "GreaterOrEqual": bg.greater_equal,
    "And": bg.logical_and,
    "Or": bg.logical_or,
    "Xor": bg.logical_xor,
    "BitwiseAnd": bg.bitwise_and,
    "BitwiseOr": bg.bitwise_or,
    "BitwiseXor": bg.bitwise_xor,
}
# Those that recurrent and fused layers may name in an attribute.
ACTIVATIONS = "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Elu", "LeakyRelu", "ThresholdedRelu", "HardSigmoid"


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b)


for _op, _function in _UNARY.items():
    converts(_op)(_unary(_function))
for _op, _function in _BINARY.items():
    converts(_op)(_binary(_function))

converts("Where")(lambda condition, a, b: bg.where(condition, a, b))
converts("Max")(lambda *inputs: functools.reduce(bg.maximum, inputs))
converts("Min")(lambda *inputs: functools.reduce(bg.minimum, inputs))
converts("Sum")(lambda *inputs: functools.reduce(bg.add, inputs))
converts("Mean")(lambda *inputs: functools.reduce(bg.add, inputs) / len(inputs))

converts("Relu")(lambda x: bg.relu(x) if is_float(x.dtype) else bg.maximum(x, 0))
converts("LeakyRelu")(lambda x, *, alpha=0.01: bg.leaky_relu(x, negative_slope=alpha))
converts("PRelu")(lambda x, slope: bg.where(x < 0, x * slope, x))
converts("ThresholdedRelu")(lambda x, *, alpha=1.0: bg.where(x > alpha, x, 0))
converts("Elu")(lambda x, *, alpha=1.0: bg.elu(x, alpha=alpha))
converts("Selu")(lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * bg.elu(x, alpha=alpha))
converts("Gelu")(lambda x, *, approximate="none": bg.gelu(x, approximate=approximate))
converts("Swish")(lambda x, *, alpha=1.0: bg.silu(x) if alpha == 1 else x * bg.sigmoid(alpha * x))
converts("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: bg.clip(x * alpha + beta, 0, 1))
converts("HardSwish")(lambda x: x * bg.clip(x * (1 / 6) + 0.5, 0, 1))
converts("Softsign")(lambda x: x / (1 + abs(x)))


@converts("Identity")
def identity(x: Raw) -> OnnxValue:
    return x


@converts("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each.reshape(()) if isinstance(each, Tensor) else each for each in clip_bounds(x.dtype, min, max))
    return bg.clip(x, low, high)


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """ONNX's definition as a function holds only for a positive `alpha`."""
    return bg.where(x < 0, alpha * bg.expm1(bg.minimum(widened(x), 0) / alpha), widened(x)).astype(x.dtype)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """ONNX's definition as a function would cut the attributes to integers, if `x` holds those."""
    wide = widened(x) if is_float(x.dtype) else x.astype(bg.float64)
    return bg.where(wide < -lambd, wide + bias, bg.where(wide > lambd, wide - bias, 0)).astype(x.dtype)


@converts("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@converts("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return a / b
    # ONNX rounds toward zero, and `//` rounds down.
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


@converts("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    if not is_float(a.dtype):
        return a - divide(a, b) * b
    return bg.copysign(abs(a) % abs(b), a)


@converts("Pow")
def power(x: Tensor, exponent: Raw) -> Tensor:
    number = scalar_of(exponent)
    # An integer that float32 cannot hold would lose its parity, and the power its sign.
    if number is not None and abs(number) <= 2**24 and exponent.ndim <= x.ndim and is_float(x.dtype):
        return bg.pow(widened(x), number).astype(x.dtype)
    y = as_tensor(exponent)
    if is_float(x.dtype) == is_float(y.dtype):
        x_wide = widened(x) if is_float(x.dtype) else x.astype(bg.int64)
        return bg.pow(x_wide, y.astype(x_wide.dtype)).astype(x.dtype)
    return bg.pow(x.astype(bg.float64), y.astype(bg.float64)).astype(x.dtype)


@converts("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return bg.isinf(x) & bg.where(x < 0, bool(detect_negative), bool(detect_positive))


# `saturate` and `round_mode` concern only the 8-bit floats.
@converts("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_of(to))


@converts("CastLike")
def cast_like(x: Raw, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> OnnxValue:
    if isinstance(x, Known):
        with contextlib.suppress(TypeError):
            return cast_known(x, like.dtype)
    return as_tensor(x).astype(like.dtype)


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    bits = bg.bitcast(x.astype(bg.uint8) if x.dtype == bg.bool else x, bg.uint8 if dtype == bg.bool else dtype)
    return bits.astype(dtype)
