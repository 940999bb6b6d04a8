"""Matrix products."""

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import converts
from brograph.onnx.values import is_float


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return a @ b
    # A depth of 1 must not broadcast.
    a = a.reshape((*a.shape[:-1], b.shape[0 if b.ndim == 1 else -2]))
    if b.ndim == 1:
        return bg.sum(a * b, axis=-1, dtype=a.dtype)
    return bg.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), axis=-2, dtype=a.dtype)


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + bg.broadcast_to(c if beta == 1 else c * beta, y.shape)
    return y.astype(a.dtype)


@converts("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return bg.einsum(equation, *inputs).astype(inputs[0].dtype)
