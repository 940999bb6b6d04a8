"""What the converters share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor

_COMPUTED_IN = {bg.float16: bg.float32, bg.bfloat16: bg.float32, bg.bool: bg.uint8}


def computed_in(dtype: Any) -> Any:
    """As in PyTorch, an op on 16-bit floats rounds once, at its end. Bools have no arithmetic of their own."""
    return _COMPUTED_IN.get(dtype, dtype)


def widened(x: Tensor) -> Tensor:
    return x.astype(computed_in(x.dtype))


def is_float(dtype: Any) -> bool:
    return bg.isdtype(dtype, "real floating")


def as_tensor(value: Any, dtype: Any) -> Tensor:
    """A tensor, a length or a number in `dtype`. An int may wrap, and a complex number lose a part."""
    if isinstance(value, Tensor) and value.dtype == bg.complex64 and dtype not in (bg.complex64, bg.bool):
        value = bg.real(value)
    if isinstance(value, Tensor | bg.Dim):
        return bg.asarray(value, dtype=dtype)
    if bg.isdtype(dtype, ("bool", "integral")):
        value = np.array(value).astype(dtype).item()
    return bg.full((), value, dtype=dtype)


def is_number(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def scaled(x: Tensor, factor: Any) -> Tensor:
    return x if is_number(factor, 1) else x * as_tensor(factor, x.dtype)


def axis_of(dim: int, x: Tensor) -> int:
    """A 0-d tensor takes 0 and -1."""
    return dim % max(x.ndim, 1)


def axes_of(dims: int | Sequence[int] | None, x: Tensor) -> tuple[int, ...]:
    """Those that a reduction takes. An empty list means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def line(x: Tensor) -> Tensor:
    return x.reshape((x.size,))


def along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


def laid_along(values: Tensor, axis: int, rank: int) -> Tensor:
    return values.reshape([values.size if each == axis else 1 for each in range(rank)])


def positions(x: Tensor, axis: int) -> Tensor:
    return laid_along(bg.arange(x.shape[axis]), axis, x.ndim)


def per_axis(values: Sequence[Any], rank: int) -> list[Any]:
    """One value stands for all."""
    return list(values) * rank if len(values) == 1 else list(values)


def pulled_back(function: Callable[..., Any], cotangent: Any, *operands: Tensor | None) -> list[Any]:
    """The gradient of each operand, or None for None. What `function` repeats of the forward pass is merged with it."""
    _, pull_back = bg.vjp(function, *operands)
    return list(pull_back(cotangent))


def wanted(gradients: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [each if is_wanted else None for each, is_wanted in zip(gradients, mask, strict=True)]
