"""The elementwise ops on complex numbers, as arithmetic on their parts. A real operand stays real, which saves work."""

from collections.abc import Callable
from functools import partial

from brograph.ir import build, dtypes
from brograph.ir.node import Node
from brograph.ir.primitives import elementwise as pointwise
from brograph.ir.primitives.complex import by_parts, complex_, parts
from brograph.ir.primitives.functions import hypot


def _promoted(*operands: Node) -> list[Node]:
    return [build.convert(operand, dtypes.complex64) for operand in operands]


def multiply(first: Node, second: Node) -> Node:
    if first.dtype != dtypes.complex64:
        first, second = second, first
    if second.dtype != dtypes.complex64:
        return by_parts(lambda part: part * second, first)
    (a, b), (c, d) = parts(first), parts(second)
    return complex_(a * c - b * d, a * d + b * c)


def _divide(first: Node, second: Node) -> Node:
    if second.dtype != dtypes.complex64:
        return by_parts(lambda part: part / second, first)
    # No product of two `float32` values overflows or underflows in `float64`.
    a, b, c, d = (build.convert(part, dtypes.float64) for z in _promoted(first, second) for part in parts(z))
    norm = c * c + d * d
    return complex_(*(build.convert(part / norm, dtypes.float32) for part in (a * c + b * d, b * c - a * d)))


def conjugate(z: Node) -> Node:
    re, im = parts(z)
    return complex_(re, -im)


def _equal(first: Node, second: Node) -> Node:
    (a, b), (c, d) = map(parts, _promoted(first, second))
    return pointwise.equal(a, c) & pointwise.equal(b, d)


# By the name of the op. The operands have one shape, and each is `complex64` or `float32`.
RULES: dict[str, Callable[..., Node]] = {
    "add": lambda *operands: by_parts(pointwise.add, *_promoted(*operands)),
    "subtract": lambda *operands: by_parts(pointwise.subtract, *_promoted(*operands)),
    "multiply": multiply,
    "divide": _divide,
    "square": lambda z: multiply(z, z),
    "positive": lambda z: z,
    "negative": partial(by_parts, pointwise.negative),
    "abs": lambda z: hypot(*parts(z)),
    "real": lambda z: parts(z)[0],
    "conj": conjugate,
    "equal": _equal,
    "not_equal": lambda *operands: ~_equal(*operands),
}
