"""Ops that make complex numbers and take them apart.

The gradient of a real loss `L` with respect to a complex `z` is `dL/d(real z) + i * dL/d(imag z)`, as in PyTorch.
"""

from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ir.primitives import elementwise as pointwise
from brograph.ir.primitives.complex import complex_, parts
from brograph.ops.array.elementwise import NUMBERS, REALS, apply, prepared
from brograph.ops.support.operands import TensorLike, as_node
from brograph.tensor.tensor import Tensor


def _from_parts(re: Node, im: Node) -> Tensor:
    return Tensor(complex_(build.convert(re, dtypes.float32), build.convert(im, dtypes.float32)))


def complex(real: TensorLike, imag: TensorLike) -> Tensor:
    """`real + i * imag` as `complex64`, from two real tensors that broadcast."""
    return _from_parts(*prepared("complex", REALS, [real, imag])[0])


def polar(abs: TensorLike, angle: TensorLike) -> Tensor:
    """`abs * (cos(angle) + i * sin(angle))`, from two real tensors that broadcast. `abs` may be negative."""
    (radius, phase), _ = prepared("polar", REALS, [abs, angle])
    return _from_parts(radius * pointwise.cos(phase), radius * pointwise.sin(phase))


def real(x: TensorLike, /) -> Tensor:
    """The real part of a complex tensor, as `float32`. A real tensor is returned as it is."""
    return apply("real", NUMBERS, lambda x: x, x)


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part of a complex tensor, as `float32`. A real tensor is refused."""
    node = as_node("imag", x)
    if node.dtype != dtypes.complex64:
        raise TypeError(f"imag: x must be a complex tensor, but got {node.dtype}")
    return Tensor(parts(node)[1])


def conj(x: TensorLike, /) -> Tensor:
    """The complex conjugate. A real tensor is returned as it is."""
    return apply("conj", NUMBERS, lambda x: x, x)


def _angle(re: Node, im: Node) -> Node:
    at_origin = pointwise.is_zero(re) & pointwise.is_zero(im)
    return pointwise.atan2(build.where(at_origin, 0, im), build.where(at_origin, 1, re))


def angle(x: TensorLike, /) -> Tensor:
    """`atan2(imag, real)`, from -pi to pi. A real `x` has imaginary part 0. At 0 the value and the gradient are 0."""
    node = as_node("angle", x)
    if node.dtype == dtypes.complex64:
        return Tensor(_angle(*parts(node)))
    return apply("angle", REALS, lambda re: _angle(re, build.full_like(re, 0)), Tensor(node))
