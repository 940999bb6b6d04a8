"""The factorisations into orthonormal columns, and what follows from singular values."""

import functools
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.node import Array, Node, full
from brograph.ops.array import complex as complexes
from brograph.ops.array.creation import eye
from brograph.ops.array.elementwise import stop_gradient, where
from brograph.ops.array.namespace import finfo
from brograph.ops.array.shapes import tril
from brograph.ops.linalg.lapack import adjoint, as_matrices, lapack, real_dtype, with_rule
from brograph.ops.linalg.solving import identity_like, solve
from brograph.ops.support.arguments import require_choice
from brograph.ops.support.broadcasting import aligned_to, restate
from brograph.ops.support.operands import TensorLike, as_node, rounded
from brograph.tensor.tensor import Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _skew_over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """How vectors turn into each other: `x` less its adjoint, over the differences of their values."""
    is_diagonal = eye(x.shape[-1], dtype=dtypes.bool_)
    return where(is_diagonal, 0, (x - adjoint(x)) / where(is_diagonal, 1, values[..., None, :] - values[..., None]))


def _eigh_gradient(cotangents: Any, results: Any, _: Any) -> list[Tensor]:
    (by_values, by_vectors), (values, vectors), terms = cotangents, results, []
    if by_values is not None:
        terms.append(vectors * by_values[..., None, :])
    if by_vectors is not None:
        terms.append(vectors @ _skew_over_gaps(adjoint(vectors) @ by_vectors, values) / 2)
    return [_total(terms) @ adjoint(vectors)]


def eigh(x: TensorLike, /) -> EighResult:
    """The ascending `eigenvalues` of each Hermitian matrix, and as columns its `eigenvectors`.

    It reads only the lower triangle. Vectors whose values are equal have no finite gradient.
    """
    matrices, dtype = as_matrices("linalg.eigh", x, is_square=True)
    types = (matrices.shape[:-1], real_dtype(matrices.dtype)), (matrices.shape, matrices.dtype)
    values, vectors = lapack("linalg.eigh", np.linalg.eigh, [matrices], types, _eigh_gradient)
    return EighResult(rounded(values, real_dtype(dtype)), rounded(vectors, dtype))


def _eigvalsh_gradient(cotangents: Any, _: Any, operands: Any) -> list[Tensor]:
    return _eigh_gradient([*cotangents, None], eigh(operands[0]), operands)


def eigvalsh(x: TensorLike, /) -> Tensor:
    """The `eigenvalues` of `eigh` alone, which is quicker."""
    matrices, dtype = as_matrices("linalg.eigvalsh", x, is_square=True)
    types = [(matrices.shape[:-1], real_dtype(matrices.dtype))]
    return rounded(
        lapack("linalg.eigvalsh", np.linalg.eigvalsh, [matrices], types, _eigvalsh_gradient)[0], real_dtype(dtype)
    )


def _other_columns(columns: Array) -> Array:
    return np.linalg.qr(columns, "complete").Q[..., columns.shape[-1] :]


def _no_gradient(*_: Any) -> Any:
    raise TypeError(
        "cannot differentiate the vectors that only complete a basis, since any others would do: pass "
        "full_matrices=False to svd, or mode='reduced' to qr"
    )


def _completed(op: str, columns: Node) -> Node:
    """A square of orthonormal columns that starts with these."""
    *batch, rows, count = columns.shape
    if rows == count:
        return columns
    (others,) = lapack(op, _other_columns, [columns], [((*batch, rows, rows - count), columns.dtype)], _no_gradient)
    return build.concat([columns, others], -1)


def _qr_gradient(cotangents: Any, results: Any, _: Any) -> list[Tensor]:
    q, r = results
    by_q, by_r = (
        Tensor(build.full_like(x._node, 0)) if g is None else g for g, x in zip(cotangents, results, strict=True)
    )
    inner = tril(r @ adjoint(by_r) - adjoint(by_q) @ q) * (1 - identity_like(r) / 2)
    return [adjoint(solve(r, adjoint(by_q + q @ (inner + adjoint(inner)))))]


def qr(x: TensorLike, /, *, mode: str = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangle `R` whose product is `x`. With `"complete"`, `Q` is square."""
    op = "linalg.qr"
    require_choice(op, "mode", mode, ("reduced", "complete"))
    matrices, dtype = as_matrices(op, x)
    *batch, rows, columns = matrices.shape
    count = lengths.minimum(rows, columns)
    types = [((*batch, each, count), matrices.dtype) for each in (rows, count)]
    q, r = lapack(op, np.linalg.qr, [build.narrow(matrices, -1, 0, count)], types, _qr_gradient)
    if count != columns:
        rest = adjoint(Tensor(q)) @ Tensor(build.narrow(matrices, -1, count, columns - count))
        r = build.concat([r, rest._node], -1)
    if mode == "complete":
        q, r = _completed(op, q), build.pad(r, -2, 0, rows - count)
    return QRResult(rounded(q, dtype), rounded(r, dtype))


def _svd_gradient(cotangents: Any, results: Any, _: Any) -> list[Tensor]:
    (by_u, by_s, by_vh), (u, s, vh), terms = cotangents, results, []
    row = s[..., None, :]

    def turning(vectors: Tensor, pull: Tensor) -> Tensor:
        """The gradient that `pull` gives through the left vectors, less its last factor."""
        inner = adjoint(vectors) @ pull
        within = _skew_over_gaps(inner, s * s) * row
        if inner.dtype == dtypes.complex64:
            # A left and a right vector may change their phases together. Each takes half of the difference.
            within = within + identity_like(inner) * complexes.complex(0, complexes.imag(inner) / (2 * row))
        is_square = vectors._node.shape[-2] == vectors._node.shape[-1]
        return vectors @ within if is_square else vectors @ within + (pull - vectors @ inner) / row

    if by_s is not None:
        terms.append((u * by_s[..., None, :]) @ vh)
    if by_u is not None:
        terms.append(turning(u, by_u) @ vh)
    if by_vh is not None:
        terms.append(u @ adjoint(turning(adjoint(vh), adjoint(by_vh))))
    return [_total(terms)]


_reduced_svd = functools.partial(np.linalg.svd, full_matrices=False)


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """Orthonormal columns `U`, descending singular values `S` and orthonormal rows `Vh`, whose product is `x`.

    With `full_matrices`, `U` and `Vh` are square. Vectors whose values are equal have no finite gradient.
    """
    op = "linalg.svd"
    matrices, dtype = as_matrices(op, x)
    *batch, rows, columns = matrices.shape
    count, wide = lengths.minimum(rows, columns), matrices.dtype
    types = ((*batch, rows, count), wide), ((*batch, count), real_dtype(wide)), ((*batch, count, columns), wide)
    u, s, vh = lapack(op, _reduced_svd, [matrices], types, _svd_gradient)
    if full_matrices:
        u, vh = _completed(op, u), build.transpose(_completed(op, build.transpose(vh)))
    return SVDResult(rounded(u, dtype), rounded(s, real_dtype(dtype)), rounded(vh, dtype))


def _svdvals_gradient(cotangents: Any, _: Any, operands: Any) -> list[Tensor]:
    return _svd_gradient([None, *cotangents, None], svd(operands[0], full_matrices=False), operands)


def svdvals(x: TensorLike, /) -> Tensor:
    """The `S` of `svd` alone, which is quicker."""
    matrices, dtype = as_matrices("linalg.svdvals", x)
    types = [((*matrices.shape[:-2], lengths.minimum(*matrices.shape[-2:])), real_dtype(matrices.dtype))]
    return rounded(
        lapack("linalg.svdvals", np.linalg.svdvals, [matrices], types, _svdvals_gradient)[0], real_dtype(dtype)
    )


def _tolerances(op: str, rtol: TensorLike, matrices: Node, dtype: DType) -> Node:
    """One for each matrix, on an axis of its own."""
    if rtol is None:
        given = full(lengths.maximum(*matrices.shape[-2:]), (), dtypes.float64) * finfo(dtype).eps
    else:
        given = as_node(op, rtol)
    batch = matrices.shape[:-2]
    each = build.broadcast(aligned_to(op, "rtol", build.convert(given, real_dtype(matrices.dtype)), batch), batch)
    return build.reshape(each, (*batch, 1))


def _count(values: Tensor, tolerances: Node) -> Tensor:
    """Which of the descending singular values are not taken for zeros."""
    return values > Tensor(build.reduce(values._node, "maximum", [-1]) * tolerances)


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """How many singular values are above `rtol` times the largest. By default that is `eps` times the longer side."""
    op = "linalg.matrix_rank"
    matrices, dtype = as_matrices(op, x)
    return _count(svdvals(Tensor(matrices)), _tolerances(op, rtol, matrices, dtype)).sum(axis=-1)


def _pseudoinverse(matrices: Node, tolerances: Node) -> list[Node]:
    u, s, vh = svd(stop_gradient(Tensor(matrices)), full_matrices=False)
    inverse = (adjoint(vh) * where(_count(s, tolerances), 1 / s, 0)[..., None, :]) @ adjoint(u)
    return [restate(inverse._node, build.transpose(matrices).shape)]


def _pinv_gradient(cotangents: Any, results: Any, operands: Any) -> list[Tensor]:
    """It holds where the rank stays the same, and does not need distinct singular values."""
    (g,), (inverse,), (x, tolerances) = cotangents, results, operands
    back = adjoint(inverse)
    left, right = adjoint(g) @ inverse @ back, back @ inverse @ adjoint(g)
    by_x = left - x @ (inverse @ left) + right - (right @ inverse) @ x - back @ g @ back
    return [by_x, Tensor(build.full_like(tolerances._node, 0))]


def pinv(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """The Moore-Penrose inverse, from the singular values that `matrix_rank` counts."""
    op = "linalg.pinv"
    matrices, dtype = as_matrices(op, x)
    return rounded(
        with_rule(op, _pseudoinverse, [matrices, _tolerances(op, rtol, matrices, dtype)], _pinv_gradient)[0], dtype
    )
