"""Arithmetic on shapes and small constants, done on the host. An array here may hold symbolic lengths, as objects."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import brograph as bg
from brograph.onnx.registry import Numbers, Raw, Scalar, folds
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import SMALL, Array, Known, Ratio, is_float, is_int, is_known, is_one, objects


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    spread = np.broadcast_arrays(*arrays)
    return objects(map(function, *(each.ravel().tolist() for each in spread)), spread[0].shape)


def _is_symbolic(*arrays: Array) -> bool:
    return any(each.dtype == object for each in arrays)


def _binary(function: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    return lambda a, b: function(a, b)


for _op, _function in {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}.items():
    folds(_op)(_binary(_function))

folds("Neg")(lambda x: np.negative(x))
folds("Not")(lambda x: np.logical_not(x))
folds("Where")(lambda condition, a, b: np.where(condition, a, b))
folds("Floor")(lambda x: _each(math.floor, x) if _is_symbolic(x) else np.floor(x))
folds("Ceil")(lambda x: _each(math.ceil, x) if _is_symbolic(x) else np.ceil(x))
folds("Abs")(lambda x: _each(lambda each: bg.maximum(*_lengths(each, -each)), x) if _is_symbolic(x) else np.abs(x))
folds("Sqrt")(lambda x: np.sqrt(_concrete(x)))
folds("Reciprocal")(lambda x: np.reciprocal(_concrete(x)))


@folds("Equal")
def equal(a: Array, b: Array) -> Any:
    return _each(_same, a, b).astype(bool) if _is_symbolic(a, b) else np.equal(a, b)


def _same(a: Any, b: Any) -> bool:
    length, other = (a, b) if isinstance(a, bg.Dim) else (b, a)
    if isinstance(length, bg.Dim) and is_int(other, -1) and not is_known(lambda: length < 0):
        # PyTorch's `expand` looks for the -1 that stands for "as it is", which a computed length is not meant to be.
        length.require_at_least(0, f"the length {length} must not be negative")
    elif isinstance(length, bg.Dim) and is_int(other, 1):
        # Its `squeeze` asks this, to choose a rank.
        return is_one(length) or length == 1
    return bool(a == b)


def _concrete(x: Array) -> Array:
    if _is_symbolic(x):
        raise TypeError("the value is symbolic")
    return x


def _lengths(*elements: Any) -> tuple[Any, ...]:
    if not all(isinstance(each, int | bg.Dim) for each in elements):
        raise TypeError("not a length")
    return elements


def _toward_zero(a: Any, b: Any) -> Any:
    if b < 0:
        a, b = -a, -b
    if isinstance(b, int) and b in (0, 1):
        return a * b
    if isinstance(a, int):
        return -(-a // b) if a < 0 else a // b
    # The sign of a length such as `n - 1` is not known. The second term is 0 unless it is negative.
    try:
        return a // b if a >= 0 else -(-a // b)
    except TypeError:
        return bg.maximum(a, 0) // b - bg.maximum(-a, 0) // b


@folds("Div")
def divide(a: Raw, b: Raw) -> Known:
    if not is_float(a.dtype):
        return Known(_each(_toward_zero, a.array, b.array), a.dtype)
    if a.is_symbolic or b.is_symbolic:
        return Known(_each(_quotient, a.array, b.array), a.dtype)
    return Known(a.array / b.array)


def _quotient(a: Any, b: Any) -> Any:
    return Ratio.exactly(a) / b if isinstance(a, Ratio) or isinstance(b, Ratio) else np.float64(a) / b


@folds("Mod")
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if not _is_symbolic(a, b):
        return np.fmod(a, b) if fmod else np.mod(a, b)

    def remainder(x: Any, y: Any) -> Any:
        if isinstance(y, int) and y == 0:
            return 0
        return x - _toward_zero(x, y) * y if fmod or not y >= 0 else x % y

    if not fmod and np.less(b, 0).any():
        raise TypeError("the divisor is negative")
    return _each(lambda x, y: remainder(*_lengths(x, y)), a, b)


@folds("Pow")
def power(a: Array, b: Array) -> Array:
    if not is_float(_concrete(a).dtype):
        raise TypeError("integer powers are left to their converter")
    return np.power(a.astype(np.float64), _concrete(b).astype(np.float64)).astype(a.dtype)


def _extreme(name: str) -> Callable[..., Array]:
    def pair(a: Array, b: Array) -> Array:
        if _is_symbolic(a, b):
            return _each(lambda x, y: getattr(bg, name)(*_lengths(x, y)), a, b)
        return np.asarray(getattr(np, name)(a, b))

    return lambda *arrays: functools.reduce(pair, arrays)


folds("Max")(_extreme("maximum"))
folds("Min")(_extreme("minimum"))


def clip_bounds(dtype: np.dtype[Any], low: Any, high: Any) -> tuple[Any, Any]:
    """A bound that is left out is the last finite number, so infinities are always clipped."""
    if dtype.kind == "O" or not is_float(dtype):
        return low, high
    largest = float(ml_dtypes.finfo(dtype).max)
    return -largest if low is None else low, largest if high is None else high


@folds("Clip")
def clip(x: Array, min: Any = None, max: Any = None) -> Array:
    for name, bound in zip(("maximum", "minimum"), clip_bounds(x.dtype, min, max), strict=True):
        if bound is not None:
            limit = bound.reshape(()) if isinstance(bound, np.ndarray) else np.asarray(bound, _concrete(x).dtype)
            x = _extreme(name)(x, limit)
    return x


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    def fold(x: Array, axes: Numbers = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if not x.size or (is_float(x.dtype) and x.dtype != object):
            raise TypeError("left to the converter")
        axis = tuple(axes) if axes else () if noop_with_empty_axes else None
        return ufunc.reduce(x, axis=axis, dtype=x.dtype, keepdims=bool(keepdims))

    return fold


folds("ReduceSum")(_reduction(np.add))
folds("ReduceProd")(_reduction(np.multiply))
folds("ReduceMax")(_reduction(np.maximum))
folds("ReduceMin")(_reduction(np.minimum))


def cast_known(x: Known, dtype: np.dtype[Any]) -> Known:
    if not x.is_symbolic:
        return x.astype(dtype)
    if dtype not in (np.int32, np.int64, np.float32, np.float64):
        raise TypeError(f"a length may not fit {dtype}")

    def converted(element: Any) -> Any:
        if isinstance(element, Ratio):
            if x.dtype == np.float32 and dtype == np.float64:
                raise TypeError("the value may have been rounded")
            if x.dtype == np.float32 and not is_float(dtype):
                element.require_exact_in_float32()
            return element if is_float(dtype) else _toward_zero(element.numerator, element.denominator)
        return Ratio(element, 1, (element,)) if isinstance(element, bg.Dim) and is_float(dtype) else element

    return Known(_each(converted, x.array), dtype)


@folds("Cast")
def cast(x: Raw, *, to: int, saturate: int = 1, round_mode: str = "up") -> Known:
    return cast_known(x, dtype_of(to))


def require_small(shape: Any) -> None:
    if not math.prod(shape) <= SMALL:
        raise TypeError("too large to fold")


@folds("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Array | None = None) -> Array:
    require_small(shape)
    return np.zeros(shape, np.float32) if value is None else np.full(shape, value.reshape(()))


@folds("Expand")
def expand(x: Array, shape: Numbers) -> Array:
    require_small(shape)
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@folds("Tile")
def tile(x: Array, repeats: Numbers) -> Array:
    require_small([x.size, *repeats])
    return np.tile(x, repeats)


@folds("Range")
def range_(start: Raw, limit: Scalar, delta: Scalar, *, stash_type: int = 1) -> Array:
    steps = range(_concrete(start.array).item(), limit, delta)
    require_small([len(steps)])
    return np.array(steps, start.dtype)


@folds("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    return np.take(x, _concrete(indices), axis=axis)


@folds("ScatterND")
def scatter_nd(x: Raw, indices: Raw, updates: Raw) -> Known:
    result = x.array.astype(object)
    result[(*np.moveaxis(_concrete(indices.array), -1, 0), ...)] = updates.array
    return Known(result, x.dtype)
