"""Ops that combine or rank the elements along axes. `axis=None` means all axes."""

from collections.abc import Sequence

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import even_chunk, product
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import composites, elementwise as pointwise, reductions, views
from brograph.ir.primitives.complex import by_parts
from brograph.ir.requirements import require_at_most
from brograph.ops.support.arguments import Axes, DTypeLike, LengthLike, as_axes, as_axis, as_count, as_dtype, as_float
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.complex_arithmetic import running_product
from brograph.ops.support.operands import TensorLike, as_node, bool_node, float_dtype
from brograph.tensor.backlog import watched
from brograph.tensor.tensor import Tensor

# The most elements of a long row that one task searches for an extreme.
_SEARCHED = 2**13


def _arguments(op: str, x: TensorLike, axis: Axes) -> tuple[Node, tuple[int, ...]]:
    node = as_node(op, x)
    return node, as_axes(op, axis, node.ndim)


def _fractional(x: Node) -> Node:
    return build.convert(x, dtypes.exact_float(x.dtype))


def total_dtype(dtype: DType) -> DType:
    """That of a sum or a product, unless another is asked for."""
    return dtype if dtype in dtypes.INEXACT or dtype == dtypes.uint64 else dtypes.int64


def without_axes(x: Node, axes: Sequence[int]) -> Node:
    """Drops axes of length 1."""
    return build.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in axes])


def _finish(result: Node, dtype: DType, axes: Sequence[int], keepdims: bool) -> Tensor:
    result = build.convert(result, dtype)
    return watched(Tensor(result if keepdims else without_axes(result, axes)))


def _require_elements(op: str, x: Node, axes: Sequence[int]) -> None:
    for axis in axes:
        require_at_most(1, x.shape[axis], f"{op}: axis {axis} must not be empty, but got shape {x.shape}")


def _accumulate(op: str, combine: str, x: TensorLike, axis: Axes, dtype: DTypeLike | None, keepdims: bool) -> Tensor:
    node, axes = _arguments(op, x, axis)
    chosen = as_dtype(op, dtype, total_dtype(node.dtype))
    if chosen == dtypes.bool_:
        raise TypeError(f"{op}: dtype must be an integer or a float, but got bool")
    if chosen == dtypes.complex64 and combine != "add":
        beside = build.permute(build.convert(node, chosen), [*axes, *(n for n in range(node.ndim) if n not in axes)])
        factors = build.reshape(beside, (product(beside.shape[: len(axes)]), *beside.shape[len(axes) :]))
        kept = [1 if each in axes else length for each, length in enumerate(node.shape)]
        return _finish(build.reshape(running_product(factors)[0], kept), chosen, axes, keepdims)
    total = by_parts(lambda part: build.reduce(part, combine, axes), build.widen(build.convert(node, chosen)))
    return _finish(total, chosen, axes, keepdims)


def sum(x: TensorLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The sum, 0 over no elements. `x` is first converted to `dtype`, by default its own.

    For bools and integers the default is `int64`, except that `uint64` stays.
    """
    return _accumulate("sum", "add", x, axis, dtype, keepdims)


def prod(x: TensorLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The product, 1 over no elements. `dtype` is as in `sum`."""
    return _accumulate("prod", "multiply", x, axis, dtype, keepdims)


def mean(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean: `float32` for bools and integers, and NaN over no elements."""
    node, axes = _arguments("mean", x, axis)
    average = by_parts(lambda part: composites.mean(part, axes), _fractional(node))
    return _finish(average, float_dtype(node.dtype), axes, keepdims)


def logsumexp(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. It is `-inf` over no elements."""
    node, axes = _arguments("logsumexp", x, axis)
    wide = _fractional(node)
    peak = composites.stop_gradient(build.reduce(wide, "maximum", axes))
    shift = build.where(pointwise.abs_(peak) < np.inf, peak, 0)
    total = build.reduce(pointwise.exp(wide - shift), "add", axes)
    return _finish(pointwise.log(total) + shift, float_dtype(node.dtype), axes, keepdims)


def _variance(op: str, x: Node, axes: Sequence[int], correction: float) -> Node:
    x = _fractional(x)
    deviation = x - composites.mean(x, axes)
    count = product(x.shape[axis] for axis in axes)
    freedom = full(count, (), x.dtype) - as_float(op, "correction", correction)
    squares, drift = (build.reduce(terms, "add", axes) for terms in (deviation * deviation, deviation))
    # Takes out what the rounding of the mean has added, so that equal values have a variance of exactly 0.
    excess = drift / lengths.maximum(count, 1) * drift
    corrected = build.where(squares < np.inf, elementwise("maximum", squares - excess, 0), squares)
    return composites.straight_through(squares, corrected) / build.where(freedom > 0, freedom, np.nan)


def var(x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations over `count - correction`, or NaN if that is not positive."""
    node, axes = _arguments("var", x, axis)
    return _finish(_variance("var", node, axes, correction), float_dtype(node.dtype), axes, keepdims)


def std(x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    node, axes = _arguments("std", x, axis)
    return _finish(composites.root(_variance("std", node, axes, correction)), float_dtype(node.dtype), axes, keepdims)


def _extreme(op: str, combine: str, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    node, axes = _arguments(op, x, axis)
    _require_elements(op, node, axes)
    return _finish(build.reduce(build.widen(node), combine, axes), node.dtype, axes, keepdims)


def max(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if any is. An empty axis is refused."""
    return _extreme("max", "maximum", x, axis, keepdims)


def min(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if any is. An empty axis is refused."""
    return _extreme("min", "minimum", x, axis, keepdims)


def _of_nonzero(op: str, combine: str, dtype: DType, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    node, axes = _arguments(op, x, axis)
    flags = build.convert(build.convert(node, dtypes.bool_), dtype)
    return _finish(build.reduce(flags, combine, axes), dtype, axes, keepdims)


def any(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _of_nonzero("any", "maximum", dtypes.bool_, x, axis, keepdims)


def all(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _of_nonzero("all", "minimum", dtypes.bool_, x, axis, keepdims)


def count_nonzero(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return _of_nonzero("count_nonzero", "add", dtypes.int64, x, axis, keepdims)


def _extreme_position(op: str, combine: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    node = as_node(op, x)
    axes = tuple(range(node.ndim)) if axis is None else (as_axis(op, axis, node.ndim),)
    _require_elements(op, node, axes)
    kept = [length if each in axes else 1 for each, length in enumerate(node.shape)]
    positions = build.reshape(build.positions((product(kept),), 0), kept)
    values, length = build.widen(node), product(kept)

    def first_extreme(values: Node, positions: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
        wins = elementwise("equal", values, extreme := build.reduce(values, combine, axes))
        if values.dtype in dtypes.FLOATS:
            # A NaN makes the extreme NaN, which equals nothing.
            wins = wins | pointwise.not_equal(values, values)
        return extreme, build.reduce(build.where(wins, positions, length), "minimum", axes)

    is_long = axes == (node.ndim - 1,) and isinstance(length, int) and length >= 4 * _SEARCHED
    if is_long and length % (size := even_chunk(length, _SEARCHED)) == 0:
        # Threads can share the chunks of one row, and each is searched while it is in the cache.
        chunks = (build.reshape(each, (*each.shape[:-1], length // size, size)) for each in (values, positions))
        found = first_extreme(next(chunks), next(chunks), (node.ndim,))
        values, positions = (build.reshape(each, each.shape[:-1]) for each in found)
    return _finish(first_extreme(values, positions, axes)[1], dtypes.int64, axes, keepdims)


def argmax(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first NaN, or else of the first largest element, along one axis or in the flattened tensor."""
    return _extreme_position("argmax", "maximum", x, axis, keepdims)


def argmin(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first NaN, or else of the first smallest element, along one axis or in the flattened tensor."""
    return _extreme_position("argmin", "minimum", x, axis, keepdims)


def masked_mean(x: TensorLike, mask: TensorLike, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean of the elements where the bool `mask`, broadcast to `x`, holds; 0 where there are none."""
    node, axes = _arguments("masked_mean", x, axis)
    chosen = aligned_to("masked_mean", "mask", bool_node("masked_mean", "mask", mask), node.shape)
    total = build.reduce(build.where(chosen, _fractional(node), 0), "add", axes)
    # Counted on the mask's own shape, which is often far smaller.
    repeats = product(node.shape[each] for each in axes if chosen.shape[each] == 1)
    count = build.reduce(build.convert(chosen, dtypes.int64), "add", axes) * repeats
    average = total / build.convert(elementwise("maximum", count, 1), total.dtype)
    return _finish(average, float_dtype(node.dtype), axes, keepdims)


def topk(x: TensorLike, k: LengthLike, *, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values in order, and their indices. NaN is largest, and the first of equals wins."""
    node = as_node("topk", x)
    axis = as_axis("topk", axis, node.ndim)
    count = as_count("topk", "k", k)
    length = node.shape[axis]
    require_at_most(count, length, f"topk: k must be at most {length}, the length of axis {axis}, but got {count}")
    ranked = reductions.top_positions(build.move_axis(build.widen(node), axis, -1), k=count, largest=bool(largest))
    positions = build.move_axis(ranked, -1, axis)
    return watched(Tensor(views.gather(node, positions, axis=axis))), watched(Tensor(positions))
