"""Products, diagonals and norms."""

import math

from brograph.ir import build, dtypes, lengths
from brograph.ir.primitives import composites
from brograph.ir.requirements import require_equal
from brograph.ops.array import reductions
from brograph.ops.array.elementwise import where
from brograph.ops.array.shapes import broadcast_to, stack
from brograph.ops.linalg.factorisations import svdvals
from brograph.ops.linalg.lapack import real_dtype
from brograph.ops.linalg.solving import identity_like, inv
from brograph.ops.support.arguments import Axes, DTypeLike, as_axes, as_axis, as_float, as_int, refusing_as
from brograph.ops.support.operands import TensorLike, as_node, float_dtype, require_rank, rounded
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The product of each element of one vector with each of another."""
    first, second = (Tensor(as_node("linalg.outer", x)) for x in (x1, x2))
    if (first.ndim, second.ndim) != (1, 1):
        raise ValueError(f"linalg.outer: needs two vectors, but got shapes {first.shape} and {second.shape}")
    with refusing_as("linalg.outer"):
        return first[:, None] * second


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along `axis`. The other axes broadcast."""
    op = "linalg.cross"
    nodes = [as_node(op, x1), as_node(op, x2)]
    first, second = (Tensor(build.move_axis(node, as_axis(op, axis, node.ndim), -1)) for node in nodes)
    for each in (first, second):
        require_equal(
            each._node.shape[-1],
            3,
            f"{op}: axis {axis} must have 3 elements, but got shapes {nodes[0].shape} and {nodes[1].shape}",
        )
    with refusing_as(op):
        terms = [first[..., i] * second[..., j] - first[..., j] * second[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(terms, axis=axis)


def _diagonal(op: str, x: TensorLike, offset: int) -> Tensor:
    node, offset = as_node(op, x), as_int(op, "offset", offset)
    require_rank(op, "x", node, 2)
    *batch, rows, columns = node.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = lengths.maximum(lengths.minimum(rows - row, columns - column), 0)
    along = build.positions((count,), 0)
    places = along if count == 0 else (along + row) * columns + (along + column)
    return Tensor(select(build.reshape(node, (*batch, rows * columns)), places, len(batch)))


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix, or that `offset` places above it."""
    return _diagonal("linalg.diagonal", x, offset)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The `sum` of each matrix's `diagonal`."""
    return reductions.sum(_diagonal("linalg.trace", x, offset), axis=-1, dtype=dtype)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """The product of `n` of each square matrix, or for a negative `n` of its inverse."""
    op = "linalg.matrix_power"
    node, n = as_node(op, x), as_int(op, "n", n)
    require_rank(op, "x", node, 2)
    require_equal(node.shape[-2], node.shape[-1], f"{op}: needs square matrices, but got shape {node.shape}")
    result = base = inv(Tensor(node)) if n < 0 else Tensor(node)
    if n == 0:
        return broadcast_to(identity_like(base), base.shape)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _sizes(op: str, x: TensorLike) -> tuple[Tensor, dtypes.DType]:
    """The magnitudes in the dtype to compute in, and the dtype of a norm."""
    node = as_node(op, x)
    dtype = float_dtype(node.dtype)
    return abs(Tensor(build.convert(node, dtypes.computed_in(dtype)))), real_dtype(dtype)


def _norm(sizes: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    """The axes stay."""
    if order == 0:
        return (sizes != 0).astype(sizes.dtype).sum(axes, keepdims=True)
    if order == 1:
        return sizes.sum(axes, keepdims=True)
    extreme = build.reduce(sizes._node, "maximum" if order > 0 else "minimum", axes)
    extreme = build.where(extreme < 0, 0, extreme)
    if math.isinf(order):
        return Tensor(extreme)
    # Relative to the element that counts most, no power overflows or vanishes.
    unit = Tensor(composites.stop_gradient(extreme))
    unit = where((unit > 0) & (unit < math.inf), unit, 1)
    total = ((sizes / unit) ** order).sum(axes, keepdims=True)
    return unit * (Tensor(composites.root(total._node, order)) if order > 0 else total ** (1 / order))


def _finished(norm: Tensor, dtype: dtypes.DType, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return rounded(norm._node if keepdims else reductions.without_axes(norm._node, axes), dtype)


def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. An `ord` of 0 counts what is not zero, and `inf` takes an extreme."""
    op = "linalg.vector_norm"
    sizes, dtype = _sizes(op, x)
    axes = as_axes(op, axis, sizes.ndim)
    return _finished(_norm(sizes, axes, as_float(op, "ord", ord)), dtype, axes, keepdims)


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """For `ord` 1, `inf` and 2: the largest sum of a column's magnitudes, that of a row's, and singular value.

    Their negatives give the smallest. `"fro"` is the Euclidean norm of the elements, and `"nuc"` the sum of the
    singular values.
    """
    op = "linalg.matrix_norm"
    sizes, dtype = _sizes(op, x)
    require_rank(op, "x", sizes._node, 2)
    rows, columns = axes = sizes.ndim - 2, sizes.ndim - 1
    if ord == "fro":
        return _finished(_norm(sizes, axes, 2), dtype, axes, keepdims)
    if ord in ("nuc", 2, -2):
        candidates = svdvals(x)[..., None].astype(sizes.dtype)
    elif ord in (1, -1, math.inf, -math.inf):
        candidates = sizes.sum(rows if ord in (1, -1) else columns, keepdims=True)
    else:
        raise ValueError(f"{op}: ord must be 'fro', 'nuc', or 1, 2 or inf with either sign, but got {ord!r}")
    order = 1 if isinstance(ord, str) else math.copysign(math.inf, ord)
    return _finished(_norm(candidates, axes, order), dtype, axes, keepdims)
