"""Linear algebra, as in the Array API. Matrices are the last two axes, and the leading ones are a batch.

`solve`, `inv`, `cholesky`, `det` and `slogdet` of real matrices of up to 16 rows are compiled. Every other
factorisation calls NumPy's LAPACK as an eager op, and a program that holds one cannot be saved. A matrix that is
singular, not positive definite or not finite gives results that are not finite, and no error.
"""

from brograph.ops.array.contractions import tensordot, vecdot
from brograph.ops.array.products import matmul
from brograph.ops.array.shapes import matrix_transpose
from brograph.ops.linalg.factorisations import (
    EighResult,
    QRResult,
    SVDResult,
    eigh,
    eigvalsh,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from brograph.ops.linalg.matrices import cross, diagonal, matrix_norm, matrix_power, outer, trace, vector_norm
from brograph.ops.linalg.solving import SlogdetResult, cholesky, det, inv, slogdet, solve
from brograph.system.names import publish as _publish

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
# The others are at home in `brograph` itself.
_OWN = sorted({*__all__} - {"matmul", "matrix_transpose", "tensordot", "vecdot"})
_publish(__name__, [*map(globals().get, _OWN), EighResult, QRResult, SlogdetResult, SVDResult])
