"""Elementwise ops. PyTorch has chosen the result's dtype, so operands are converted to it and not promoted."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import (
    as_tensor,
    computed_in,
    is_float,
    is_number,
    pulled_back,
    scaled,
    widened,
)
from brograph.torch.registry import Call, converts


def pointwise(*names: str, operands: int = 1) -> Callable[[Callable[..., Tensor]], Any]:
    """Registers a function whose first arguments are tensors in the dtype that the result is computed in."""

    def register(function: Callable[..., Tensor]) -> Any:
        def convert(*arguments: Any, call: Call, **options: Any) -> Tensor:
            dtype = computed_in(call.dtype)
            tensors = [None if each is None else as_tensor(each, dtype) for each in arguments[:operands]]
            return function(*tensors, *arguments[operands:], **options)

        converts(*names)(convert)
        return function

    return register


def _with_prims(*names: str) -> list[str]:
    return [*names, *(f"prims::{name}" for name in names)]


_UNARY = "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 reciprocal rsqrt"
for _name in (*_UNARY.split(), "sin", "sinh", "sqrt", "tan", "tanh", "trunc", "sigmoid", "silu"):
    pointwise(*_with_prims(_name))(getattr(bg, _name))
for _name in ("atan2", "copysign", "hypot", "logaddexp", "maximum", "minimum"):
    pointwise(*_with_prims(_name), operands=2)(getattr(bg, _name))
pointwise(*_with_prims("neg"), "_neg_view")(bg.negative)
pointwise(*_with_prims("mul"), operands=2)(bg.multiply)
pointwise("max.other", operands=2)(bg.maximum)
pointwise("min.other", operands=2)(bg.minimum)
pointwise(*_with_prims("exp2"))(lambda x: 2**x)
pointwise(*_with_prims("sign"))(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))
pointwise(*_with_prims("add"), operands=2)(lambda x, y, alpha=1: x + scaled(y, alpha))
pointwise(*_with_prims("sub"), operands=2)(lambda x, y, alpha=1: x - scaled(y, alpha))
pointwise("rsub", operands=2)(lambda x, y, alpha=1: y - scaled(x, alpha))
pointwise(*_with_prims("fmax"), operands=2)(lambda x, y: bg.where((y != y) | (x > y), x, y))
pointwise(*_with_prims("fmin"), operands=2)(lambda x, y: bg.where((y != y) | (x < y), x, y))
pointwise("addcmul", operands=3)(lambda x, y, z, value=1: x + scaled(y, value) * z)
pointwise("addcdiv", operands=3)(lambda x, y, z, value=1: x + scaled(y, value) / z)
pointwise("relu")(lambda x: bg.relu(x) if is_float(x.dtype) else bg.maximum(x, 0))
pointwise("leaky_relu", operands=2)(lambda x, slope: bg.where(x > 0, x, x * slope))
pointwise("gelu")(bg.gelu)
pointwise("threshold_backward", operands=3)(lambda g, x, threshold: bg.where(x <= threshold, 0, g))
pointwise("hardshrink_backward", "softshrink_backward", operands=3)(lambda g, x, edge: bg.where(abs(x) <= edge, 0, g))
converts(*_with_prims("abs"))(lambda x: x if x.dtype == bg.bool else bg.abs(x))
converts(*_with_prims("nextafter"))(lambda x, y, *, call: bg.nextafter(*(as_tensor(z, call.dtype) for z in (x, y))))
converts("isnan")(lambda x: x != x)
converts("isinf")(lambda x: bg.isinf(widened(x)))
converts(*_with_prims("signbit"))(lambda x: bg.signbit(x) if is_float(x.dtype) else widened(x) < 0)


@pointwise("gelu_backward", operands=2)
def gelu_backward(g: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return pulled_back(lambda x: bg.gelu(x, approximate=approximate), g, x)[0]


@pointwise("round", "prims::round")
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals < 0:
        return bg.round(x / 10.0**-decimals) * 10.0**-decimals
    return bg.round(x * 10.0**decimals) / 10.0**decimals if decimals else bg.round(x)


@pointwise("clamp", "hardtanh", operands=3)
def clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else bg.maximum(x, low)
    return x if high is None else bg.minimum(x, high)


pointwise("clamp_min", operands=2)(bg.maximum)
pointwise("clamp_max", operands=2)(bg.minimum)


@converts("pow", "prims::pow")
def power(base: Any, exponent: Any, *, call: Call) -> Tensor:
    """The exponents that PyTorch treats apart are exact there too."""
    x = as_tensor(base, computed_in(call.dtype))
    whole = {0: bg.ones_like, 1: bg.positive, 2: bg.square, 3: lambda x: x * x * x}
    others = {0.5: bg.sqrt, -0.5: bg.rsqrt, -1: bg.reciprocal, -2: lambda x: 1 / (x * x)} if is_float(x.dtype) else {}
    for number, function in (whole | others).items():
        if is_number(exponent, number):
            return function(x)
    return bg.pow(x, as_tensor(exponent, x.dtype))


def _division_operands(x: Any, y: Any, call: Call) -> tuple[Tensor, Tensor]:
    dtype = computed_in(call.dtype)
    is_safe = not bg.isdtype(dtype, "integral") or (isinstance(y, int) and y != 0)
    x, y = as_tensor(x, dtype), as_tensor(y, dtype)
    return x, y if is_safe else call.checked(y, y != 0, "ZeroDivisionError").astype(dtype)


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return bg.copysign(abs(x) % abs(y), x)
    left = x % y
    return bg.where((left != 0) & ((x < 0) != (y < 0)), left - y, left)


@converts("div")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, call: Call) -> Tensor:
    x, y = _division_operands(x, y, call)
    if rounding_mode == "trunc":
        return bg.trunc(x / y) if is_float(x.dtype) else (x - _truncated_remainder(x, y)) // y
    return x // y if rounding_mode == "floor" else x / y


converts("floor_divide")(lambda x, y, *, call: divide(x, y, rounding_mode="floor", call=call))
converts(*_with_prims("remainder"))(lambda x, y, *, call: bg.remainder(*_division_operands(x, y, call)))
converts(*_with_prims("fmod"))(lambda x, y, *, call: _truncated_remainder(*_division_operands(x, y, call)))


@converts("prims::div")
def divide_as_in_c(x: Any, y: Any, *, call: Call) -> Tensor:
    return divide(x, y, rounding_mode="trunc" if bg.isdtype(call.dtype, "integral") else None, call=call)


def _comparing(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Any, y: Any, *, call: Call) -> Tensor:
        kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        common = call.dtype_of(torch.result_type(*(kinds.get(type(each), each) for each in call.fakes)))
        return compare(widened(as_tensor(x, common)), widened(as_tensor(y, common)))

    return convert


def _in_dtype(combine: Callable[..., Tensor], dtype: Any = None) -> Callable[..., Tensor]:
    return lambda *operands, call: combine(*(as_tensor(each, dtype or call.dtype) for each in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converts(*_with_prims(_name))(_comparing(getattr(operator, _name)))
for _name in ("and", "or", "xor", "not"):
    _combine = getattr(operator, "invert" if _name == "not" else f"__{_name}__")
    converts(*_with_prims(f"bitwise_{_name}"), f"__{_name}__")(_in_dtype(_combine))
    converts(f"logical_{_name}")(_in_dtype(_combine, bg.bool))
converts("bitwise_left_shift", "__lshift__", "prims::shift_left")(_in_dtype(operator.lshift))
converts("bitwise_right_shift", "__rshift__", "prims::shift_right_arithmetic")(_in_dtype(operator.rshift))


@converts("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther", "prims::where")
def where(condition: Tensor, x: Any, y: Any, *, call: Call) -> Tensor:
    return bg.where(condition.astype(bg.bool), as_tensor(x, call.dtype), as_tensor(y, call.dtype))


converts("masked_fill")(lambda x, mask, value, *, call: where(mask, value, x, call=call))


@converts("clone", "alias", "alias_copy", "detach", "detach_copy", "lift_fresh", "lift_fresh_copy", "contiguous")
@converts("_to_copy", "resolve_conj", "resolve_neg", "prims::convert_element_type", "prims::clone", "prims::view_of")
def same(x: Tensor, *_: Any, call: Call) -> Tensor:
    return as_tensor(x, call.dtype)


@converts("copy")
def copy(x: Tensor, source: Any, _non_blocking: bool, *, call: Call) -> Tensor:
    value = as_tensor(source, call.dtype)
    return bg.broadcast_to(value.reshape(value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


@converts("view.dtype", "view_copy.dtype")
def view_as_dtype(x: Tensor, _dtype: Any, *, call: Call) -> Tensor:
    return bg.bitcast(x, call.dtype)


converts("complex")(bg.complex)
converts("polar")(bg.polar)
converts("_conj", "_conj_physical", "conj_physical", "prims::conj", "prims::conj_physical")(lambda x: bg.conj(x))
converts("view_as_real")(lambda x: bg.stack([bg.real(x), bg.imag(x)], axis=-1))
converts("view_as_complex")(lambda x: bg.complex(x[..., 0], x[..., 1]))
converts("prims::real")(lambda x: bg.real(x))
converts("prims::imag")(lambda x: bg.imag(x))


@converts("angle")
def angle(x: Tensor, *, call: Call) -> Tensor:
    if x.dtype == bg.complex64:
        return bg.angle(x)
    x = x.astype(call.dtype)
    return bg.where(x != x, x, (x < 0).astype(call.dtype) * math.pi)
