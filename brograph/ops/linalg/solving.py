"""Linear systems, determinants and Cholesky's factor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.bodies import Type
from brograph.ir.node import Node
from brograph.ops.array import complex as complexes
from brograph.ops.array.complex import conj
from brograph.ops.array.creation import eye
from brograph.ops.array.elementwise import stop_gradient, where
from brograph.ops.array.shapes import tril
from brograph.ops.linalg import elimination
from brograph.ops.linalg.lapack import adjoint, as_matrices, lapack, real_dtype, with_rule
from brograph.ops.support.broadcasting import common_length, common_shape, expand
from brograph.ops.support.operands import TensorLike, as_node, common_dtype, float_dtype, require_rank, rounded
from brograph.tensor.tensor import Tensor

# Of a singular matrix's largest element: what is added to its diagonal for the gradient of its determinant.
_NUDGE = {dtypes.float64: 1e-9, dtypes.complex64: 1e-4}


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _computed(name: str, operands: Sequence[Node], types: Sequence[Type], rule: Callable[..., Any]) -> list[Node]:
    if elimination.is_small(operands[0]):
        return with_rule(f"linalg.{name}", getattr(elimination, name), operands, rule)
    return lapack(f"linalg.{name}", getattr(np.linalg, name), operands, types, rule)


def identity_like(matrices: Tensor) -> Tensor:
    return eye(matrices.shape[-1], dtype=matrices.dtype)


def _solve_gradient(cotangents: Any, results: Any, operands: Any) -> list[Tensor]:
    by_sides = solve(adjoint(operands[0]), cotangents[0])
    return [-(by_sides @ adjoint(results[0])), by_sides]


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`, by elimination with pivoting. A 1-d `x2` is one vector, and else matrices."""
    op = "linalg.solve"
    matrices, sides = as_matrices(op, x1, is_square=True)[0], as_node(op, x2)
    require_rank(op, "x2", sides, 1)
    dtype, columns = float_dtype(common_dtype(op, [as_node(op, x1), sides])), sides
    if sides.ndim == 1:
        columns = build.reshape(sides, (sides.size, 1))
    mismatch = f"{op}: x2 must have as many rows as x1, but got shapes {matrices.shape} and {sides.shape}"
    rows = common_length(matrices.shape[-1], columns.shape[-2], mismatch)
    batch, wide = (
        common_shape(op, [matrices.shape[:-2], columns.shape[:-2]], "the leading axes"),
        dtypes.computed_in(dtype),
    )
    shapes = (*batch, rows, rows), (*batch, rows, columns.shape[-1])
    operands = [
        expand(build.convert(each, wide), shape) for each, shape in zip((matrices, columns), shapes, strict=True)
    ]
    (result,) = _computed("solve", operands, [(shapes[1], wide)], _solve_gradient)
    return rounded(build.reshape(result, result.shape[:-1]) if sides.ndim == 1 else result, dtype)


def inv(x: TensorLike, /) -> Tensor:
    """The inverse of each square matrix. To multiply by it, `solve` is quicker and more accurate."""
    matrices, dtype = as_matrices("linalg.inv", x, is_square=True)
    return rounded(solve(Tensor(matrices), identity_like(Tensor(matrices)))._node, dtype)


def _det_gradient(cotangents: Any, results: Any, operands: Any) -> list[Tensor]:
    """The adjugate is `det * inv`, and that of a singular matrix is the limit of its neighbours'."""
    (x,) = operands
    if 0 in x._node.shape:
        return [x]
    wide = x if x.dtype == dtypes.complex64 else x.astype(dtypes.float64)
    largest = abs(stop_gradient(wide)).max(axis=(-2, -1))
    nudge = where(det(stop_gradient(wide)) == 0, where(largest > 0, largest, 1) * _NUDGE[wide.dtype], 0)
    near = wide + nudge[..., None, None] * identity_like(wide)
    return [((cotangents[0] * conj(det(near)))[..., None, None] * adjoint(inv(near))).astype(x.dtype)]


def det(x: TensorLike, /) -> Tensor:
    """The determinant of each square matrix."""
    matrices, dtype = as_matrices("linalg.det", x, is_square=True)
    return rounded(_computed("det", [matrices], [(matrices.shape[:-2], matrices.dtype)], _det_gradient)[0], dtype)


def _slogdet_gradient(cotangents: Any, results: Any, operands: Any) -> list[Tensor]:
    (by_sign, by_size), (x,) = cotangents, operands
    factor = Tensor(build.full_like(results[1]._node, 0)) if by_size is None else by_size
    if by_sign is not None and x.dtype == dtypes.complex64:
        factor = complexes.complex(factor, complexes.imag(conj(results[0]) * by_sign))
    return [factor[..., None, None] * adjoint(inv(x))]


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The `sign` of each determinant and the logarithm of its magnitude, `logabsdet`, which do not overflow."""
    matrices, dtype = as_matrices("linalg.slogdet", x, is_square=True)
    types = [(matrices.shape[:-2], each) for each in (matrices.dtype, real_dtype(matrices.dtype))]
    sign, size = _computed("slogdet", [matrices], types, _slogdet_gradient)
    return SlogdetResult(rounded(sign, dtype), rounded(size, real_dtype(dtype)))


def _cholesky_gradient(cotangents: Any, results: Any, _: Any) -> list[Tensor]:
    upper = adjoint(results[0])
    inner = tril(upper @ cotangents[0]) * (1 - identity_like(upper) / 2)
    half = solve(upper, adjoint(solve(upper, inner)))
    return [(half + adjoint(half)) / 2]


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ conj(L.mT)` is the positive definite `x`, or with `upper` its adjoint.

    It reads only that triangle of `x`. The gradient is that among Hermitian matrices.
    """
    matrices, dtype = as_matrices("linalg.cholesky", x, is_square=True)
    if upper:
        return rounded(adjoint(cholesky(adjoint(Tensor(matrices))))._node, dtype)
    return rounded(_computed("cholesky", [matrices], [(matrices.shape, matrices.dtype)], _cholesky_gradient)[0], dtype)
