"""`complex64` is a storage format: 64 bits that kernels only move. All arithmetic is done on the `float32` parts."""

from collections.abc import Callable
from typing import Any

from brograph.ir.dtypes import DType, complex64, float32, uint32, uint64
from brograph.ir.lengths import Shape
from brograph.ir.node import Kind, Node, Primitive, full, with_leading_axis
from brograph.ir.primitives.elementwise import bitcast, convert
from brograph.ir.primitives.rules import expect, expect_dtype, partials

# The real part comes first in memory, and every target is little-endian.
_PART_BITS = 32


def _complex_type(_: Any, re: Node, im: Node) -> tuple[Shape, DType]:
    expect_dtype("complex", [float32], re, im)
    expect(re.shape == im.shape, "complex", "the parts must share a shape", re, im)
    return re.shape, complex64


def _packed(_: Any, re: Node, im: Node) -> Node:
    low, high = (convert(bitcast(part, dtype=uint32), dtype=uint64) for part in (re, im))
    return bitcast(low | (high << _PART_BITS), dtype=complex64)


complex_: Primitive = Primitive(
    "complex",
    Kind.COMPOSITE,
    _complex_type,
    None,
    samples=lambda draw: [complex_(draw((37,)), draw((37,)))],
    decompose=_packed,
    gradient=partials(lambda g, *_: parts(g)[0], lambda g, *_: parts(g)[1]),
    batch=with_leading_axis,
)


def _define_part(name: str, is_imaginary: bool) -> Primitive:
    def infer(_: Any, z: Node) -> tuple[Shape, DType]:
        expect_dtype(name, [complex64], z)
        return z.shape, float32

    def unpacked(_: Any, z: Node) -> Node:
        bits = bitcast(z, dtype=uint64)
        return bitcast(convert(bits >> _PART_BITS if is_imaginary else bits, dtype=uint32), dtype=float32)

    def gradient(g: Node, *_: Node) -> Node:
        return complex_(_zeros_like(g), g) if is_imaginary else from_real(g)

    def samples(draw: Any) -> list[Node]:
        return [primitive(draw((37,), complex64))]

    primitive = Primitive(
        name,
        Kind.COMPOSITE,
        infer,
        None,
        samples=samples,
        decompose=unpacked,
        gradient=partials(gradient),
        batch=with_leading_axis,
    )
    return primitive


real = _define_part("real", is_imaginary=False)
imag = _define_part("imag", is_imaginary=True)


def _zeros_like(x: Node) -> Node:
    return full(0, x.shape, x.dtype)


def from_real(x: Node) -> Node:
    return complex_(x, _zeros_like(x))


def parts(z: Node) -> tuple[Node, Node]:
    """The real and the imaginary part. A chain of arithmetic is not packed between its steps."""
    # Read first, since another thread may realize `z`, which takes its operands away.
    operands = z.operands
    return (operands[0], operands[1]) if z.primitive is complex_ and operands else (real(z), imag(z))


def by_parts(function: Callable[..., Node], *operands: Node) -> Node:
    """A function that is linear over the reals, of operands that are all complex or all not."""
    if operands[0].dtype != complex64:
        return function(*operands)
    return complex_(*(function(*each) for each in zip(*map(parts, operands), strict=True)))
