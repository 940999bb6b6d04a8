"""What flows along the edges of a model while its graph is being built."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

import brograph as bg

Array: TypeAlias = np.ndarray[Any, Any]
# A Tensor, a Known, a list of them or a Packed for a sequence, or None for an optional that is absent. Between nodes,
# which converters do not see, it may also be `Unrounded`.
OnnxValue: TypeAlias = Any

# Shapes, axes and pads have at most this many elements. Anything larger is data, and is left to the compiler.
SMALL = 64
_FINEST_STEP = 1024
# Every integer up to this is a float32.
_LARGEST_EXACT = 2**24
# A larger factor would soon take an ordinary length past that, as the sample rates of a resampler do.
_LARGEST_FACTOR = 16


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float that was computed from symbolic lengths, as in `floor(float(height) * 0.5)`.

    It takes only the arithmetic that floats do exactly, and one last division. The rest raises `TypeError`.
    """

    numerator: Any
    denominator: Any = 1
    # The numerators on the way to it, which `float32` rounds if they are large.
    steps: tuple[Any, ...] = ()

    @staticmethod
    def exactly(value: Any) -> "Ratio":
        if not isinstance(value, Ratio) and math.isfinite(value):
            value = Ratio(*Fraction(value).as_integer_ratio())
        step = value.denominator if isinstance(value, Ratio) else None
        if not isinstance(step, int) or _FINEST_STEP % step:
            raise TypeError(f"arithmetic with {value} rounds")
        return value

    def __add__(self, other: Any) -> "Ratio":
        a, b = Ratio.exactly(self), Ratio.exactly(other)
        step = max(a.denominator, b.denominator)
        total = a.numerator * (step // a.denominator) + b.numerator * (step // b.denominator)
        return Ratio(total, step, _steps(a, b, total))

    def __mul__(self, other: Any) -> "Ratio":
        a, b = Ratio.exactly(self), Ratio.exactly(other)
        factor = next((abs(each.numerator) for each in (a, b) if isinstance(each.numerator, int)), None)
        if factor is None or (factor > _LARGEST_FACTOR and factor.bit_count() > 1):
            raise TypeError("the product may round")
        product = a.numerator * b.numerator
        return Ratio(product, a.denominator * b.denominator, _steps(a, b, product if factor.bit_count() > 1 else 0))

    def __truediv__(self, other: Any) -> "Ratio":
        a, b = Ratio.exactly(self), Ratio.exactly(other)
        if isinstance(b.numerator, int) and b.numerator == 0:
            raise TypeError("the quotient is not finite")
        if b.numerator < 0:
            return -a / -b
        return Ratio(a.numerator * b.denominator, a.denominator * b.numerator, _steps(a, b, 0))

    def __neg__(self) -> "Ratio":
        return Ratio(-self.numerator, self.denominator, self.steps)

    def __sub__(self, other: Any) -> "Ratio":
        return self + -other

    def __rsub__(self, other: Any) -> "Ratio":
        return -self + other

    def __eq__(self, other: object) -> bool:
        return bool((self - other).numerator == 0)

    def __floor__(self) -> "Ratio":
        return Ratio(self.numerator // self.denominator, 1, self.steps)

    def __ceil__(self) -> "Ratio":
        return Ratio((self.numerator + self.denominator - 1) // self.denominator, 1, self.steps)

    __radd__, __rmul__ = __add__, __mul__

    def require_exact_in_float32(self) -> None:
        for each in self.steps:
            message = (
                f"float32 would round {each}, which decides a length: compile for fixed lengths, or call the model"
            )
            require_at_least(_LARGEST_EXACT - each, 0, message)
            require_at_least(_LARGEST_EXACT + each, 0, message)


def _steps(first: Ratio, second: Ratio, new: Any) -> tuple[Any, ...]:
    steps = (*first.steps, *second.steps, new)
    return tuple({str(each): each for each in steps if isinstance(each, bg.Dim)}.values())


def _is_symbolic(element: Any) -> bool:
    return isinstance(element, bg.Dim | Ratio)


def objects(elements: Any, shape: tuple[int, ...]) -> Array:
    return np.fromiter(elements, object).reshape(shape)


class Known:
    """A small value that needs no kernel: a constant, or arithmetic on shapes.

    If some of its elements are symbolic, `array` holds objects and `dtype` says what they stand for.
    """

    def __init__(self, array: Any, dtype: Any = None) -> None:
        self.dtype = np.dtype(array.dtype if dtype is None else dtype)
        array = objects([array], ()) if _is_symbolic(array) else np.asarray(array)
        self.is_symbolic = array.dtype == object and any(map(_is_symbolic, array.flat))
        if self.is_symbolic:
            rounded = (each if _is_symbolic(each) else self.dtype.type(each).item() for each in array.flat)
            self.array = objects(rounded, array.shape)
        else:
            self.array = array.astype(self.dtype, copy=False)
        self.shape: tuple[int, ...] = array.shape
        self.ndim: int = array.ndim
        self.size: int = array.size

    def astype(self, dtype: Any) -> "Known":
        """Of a value that is not symbolic."""
        with np.errstate(all="ignore"):
            return Known(self.array.astype(dtype))

    @cached_property
    def tensor(self) -> bg.Tensor:
        array = self.array
        if self.is_symbolic:
            elements = [self._element(each) for each in array.flat]
            return bg.reshape(bg.stack(elements) if len(elements) > 1 else elements[0], self.shape)
        # As a literal, a scalar can be seen by the passes that recognise activations and norms.
        if array.size and array.tobytes() == array.flat[0].tobytes() * array.size:
            return bg.full(self.shape, array.item(0), dtype=self.dtype)
        return bg.asarray(array)

    def _element(self, element: Any) -> bg.Tensor:
        if isinstance(element, Ratio):
            return self._element(element.numerator) / self._element(element.denominator)
        return bg.full((), element, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Packed:
    """A sequence whose length only a run knows: a row for each element, padded to the largest shape."""

    rows: bg.Tensor
    # A row for each element's own shape. None if nothing is padded.
    shapes: bg.Tensor | None
    # The only axis of the elements that is padded, if that is known.
    padded_axis: int | None = None


def is_sequence(value: OnnxValue) -> bool:
    return isinstance(value, list | Packed)


def constant(array: Array, copy: bool = True) -> OnnxValue:
    if array.size <= SMALL:
        return Known(np.array(array))
    if array.ndim == 1 and array.dtype in (np.int8, np.uint8) and array.min() == array.max():
        # Zero points that the passes can see to be 0 cost nothing.
        return bg.full(array.shape, array.item(0), dtype=array.dtype)
    return bg.asarray(array, copy=copy)


def as_tensor(value: OnnxValue) -> Any:
    """`value` with tensors in place of what is known."""
    if isinstance(value, list):
        return [as_tensor(each) for each in value]
    return value.tensor if isinstance(value, Known) else value


def scalar_of(value: OnnxValue) -> Any:
    """The Python number that `value` holds, if it is a constant with one element."""
    is_scalar = isinstance(value, Known) and not value.is_symbolic and value.array.size == 1
    return value.array.item() if is_scalar else None


def is_int(length: Any, value: int) -> bool:
    """Whether a length is plainly `value`. A symbolic one never is."""
    return isinstance(length, int) and length == value


def is_known(comparison: Callable[[], Any]) -> bool:
    """Whether a comparison of lengths holds for all their values."""
    try:
        return bool(comparison())
    except TypeError:
        return False


def is_one(length: Any) -> bool:
    """Whether a length is 1, where that decides a rank. That of `x[-1:]` is then required to be."""
    if not isinstance(length, bg.Dim) or not is_known(lambda: length <= 1):
        return is_int(length, 1)
    length.require_at_least(1, f"a rank depends on whether {length} is 1, so that axis must not be empty")
    return True


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they are equal for every value of their symbolic lengths. `==` would raise where they may not be."""
    return len(first) == len(second) and all(is_int(a - b, 0) for a, b in zip(first, second, strict=True))


def named_lengths(shape: Sequence[Any]) -> list[int | str]:
    return [length if isinstance(length, int) else bg.Symbol(str(length)) for length in shape]


def is_float(dtype: Any) -> bool:
    return np.dtype(dtype).kind not in "biu"


def widened(x: bg.Tensor) -> bg.Tensor:
    """`x` in at least `float32`, so that an op made of several rounds only once."""
    return x if x.dtype == bg.float64 else x.astype(bg.float32)


def namespace(x: Any) -> Any:
    """The Array API module for `x`. With it, one converter both builds a graph and folds what is known."""
    return np if isinstance(x, np.ndarray) else bg


def checked_axis(axis: int, ndim: int) -> int:
    if isinstance(axis, float):
        raise TypeError(f"an axis must be an integer, but got {axis}")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def require_at_least(length: Any, least: int, message: str) -> None:
    """Raises `ValueError` now or, for a symbolic length, at each call where it is smaller."""
    if isinstance(length, bg.Dim):
        length.require_at_least(least, message)
    elif length < least:
        raise ValueError(message)


def require_true(flag: bg.Tensor, message: str) -> None:
    """Raises `ValueError` now or, if only a run can tell, at each call where the 0-d `flag` is false."""
    require_at_least(bg.measure(bg.where(flag, 1, 0)), 1, message)


def as_count(value: Any) -> Any:
    """One of `Scalars` as a length, which must not be negative."""
    return bg.zeros((value, 0)).shape[0] if isinstance(value, bg.Tensor) else value


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}")


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to a non-negative `axis`."""
    return (*[slice(None)] * axis, key, ...)


def laid_along(vector: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along `axis` of a tensor with `ndim` axes."""
    return vector.reshape((vector.size, *[1] * (ndim - checked_axis(axis, ndim) - 1)))
