"""Matrix products."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.torch.converters.support import is_float, is_number, scaled, widened
from brograph.torch.registry import Call, converts


@converts("mm", "bmm", "mv", "dot", "matmul", "_int_mm")
def product(x: Tensor, y: Tensor, *_dtype: Any, call: Call) -> Tensor:
    """Not yet rounded, if it is of 16-bit floats. The kernel widens the right side as it reads it."""
    if is_float(x.dtype):
        return widened(x) @ y
    left, right = "...ij" if x.ndim > 1 else "j", "...jk" if y.ndim > 1 else "j"
    result = "..." + "i" * (x.ndim > 1) + "k" * (y.ndim > 1)

    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return bg.einsum(f"{left},{right}->{result}", x, y)

    if x.dtype != bg.complex64:
        return multiply(x.astype(call.dtype), y.astype(call.dtype))
    a, b, c, d = bg.real(x), bg.imag(x), bg.real(y), bg.imag(y)
    return bg.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _added(products: Tensor, addend: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0 the addend is not read, even if it is NaN."""
    products = scaled(products, alpha)
    return products if is_number(beta, 0) else products + scaled(addend.astype(products.dtype), beta)


@converts("addmm", "baddbmm", "addmv")
def add_product(addend: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1, call: Call) -> Tensor:
    return _added(product(x, y, call=call), addend, beta, alpha)


@converts("addbmm")
def add_products(addend: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1, call: Call) -> Tensor:
    return _added(product(x, y, call=call).sum(axis=0), addend, beta, alpha)


@converts("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return bg.linear(x, weight, bias)


@converts("_trilinear")
def trilinear(*arguments: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those that are summed."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    letters = string.ascii_lowercase[: tensors[0].ndim + len(lacking[0])]

    def without(axes: Sequence[int]) -> str:
        return "".join(letter for axis, letter in enumerate(letters) if axis not in axes)

    return bg.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *map(widened, tensors))


def _groups(ends: Tensor, length: Any) -> list[slice]:
    """The runs that `ends` cut an axis into. Each has a length that only the call can tell."""
    ends = bg.clip(ends.astype(bg.int64), 0, length)
    bounds = [0, *(bg.measure(bg.maximum(ends[number], 0)) for number in range(ends.shape[0]))]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


@converts("_grouped_mm")
def grouped_product(
    x: Tensor, y: Tensor, ends: Tensor | None, bias: Tensor | None = None, _dtype: Any = None, *, call: Call
) -> Tensor:
    """The products of a mixture of experts: `ends` cuts the axis that one operand has for the other's batch."""
    if bias is not None:
        raise NotImplementedError("it has a bias")
    if ends is None:
        return product(x, y, call=call)
    x = widened(x)
    if x.ndim == y.ndim:
        return bg.stack([x[:, run] @ y[run] for run in _groups(ends, x.shape[1])])
    if x.ndim == 3:
        return grouped_product(y.mT, x.mT, ends, call=call).mT
    result = bg.zeros((x.shape[0], y.shape[2]), dtype=x.dtype)
    for number, run in enumerate(_groups(ends, x.shape[0])):
        result = bg.slice_scatter(result, x[run] @ y[number], start=run.start, end=run.stop)
    return result


# What transformers calls in its place, for any dtype but `bfloat16`.
converts("transformers::grouped_mm_fallback")(grouped_product)


@converts("transformers::grouped_mm_fallback_backward")
def grouped_product_backward(x: Tensor, y: Tensor, ends: Tensor, g: Tensor, *, call: Call) -> list[Tensor]:
    return [grouped_product(g, y.mT, ends, call=call), grouped_product(x.mT, g, ends, call=call)]


def _distances(differences: Tensor, p: float) -> Tensor:
    sizes = abs(widened(differences))
    if p in (0, bg.inf):
        return bg.pad(sizes, (0, 1)).max(axis=-1) if p else (sizes != 0).sum(axis=-1)
    return bg.sqrt(bg.square(sizes).sum(axis=-1)) if p == 2 else (sizes**p).sum(axis=-1) ** (1 / p)


converts("_cdist_forward")(lambda x, y, p, _mode: _distances(x[..., None, :] - y[..., None, :, :], p))
