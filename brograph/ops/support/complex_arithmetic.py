"""What the ops do with complex numbers. A real operand stays real, which saves work."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from brograph.ir import build, dtypes
from brograph.ir.node import Node, full
from brograph.ir.primitives import complex_functions, elementwise as pointwise
from brograph.ir.primitives.complex import by_parts, complex_, parts
from brograph.ir.primitives.complex_functions import conjugate, divide, from_wide, multiply, times, wide_parts
from brograph.ir.primitives.control import make_scan
from brograph.ir.primitives.functions import hypot


def _promoted(*operands: Node) -> list[Node]:
    return [build.convert(operand, dtypes.complex64) for operand in operands]


def _equal(first: Node, second: Node) -> Node:
    (a, b), (c, d) = map(parts, _promoted(first, second))
    return pointwise.equal(a, c) & pointwise.equal(b, d)


def _sizes(z: Node) -> list[Node]:
    return [pointwise.abs_(part) for part in parts(z)]


def _sign(z: Node) -> Node:
    re, im = wide_parts(z)
    size = hypot(re, im)
    is_zero = pointwise.is_zero(size)
    return from_wide(*(build.where(is_zero, 0, part / build.where(is_zero, 1, size)) for part in (re, im)))


def bilinear(product: Callable[[Node, Node], Node], first: Node, second: Node) -> Node:
    """A `product` of real tensors, of two that may be complex."""
    if dtypes.complex64 not in (first.dtype, second.dtype):
        return product(first, second)
    if first.dtype != dtypes.complex64:
        return by_parts(partial(product, build.convert(first, dtypes.float32)), second)
    if second.dtype != dtypes.complex64:
        return by_parts(lambda part: product(part, build.convert(second, dtypes.float32)), first)
    (a, b), (c, d) = parts(first), parts(second)
    return complex_(product(a, c) - product(b, d), product(a, d) + product(b, c))


def running_product(z: Node) -> tuple[Node, Node]:
    """The product of all along the first axis, and that up to each."""

    def step(so_far: Sequence[Node], factor: Sequence[Node]) -> list[Node]:
        product = times((so_far[0], so_far[1]), wide_parts(factor[0]))
        return [*product, from_wide(*product)]

    one = [full(value, z.shape[1:], dtypes.float64) for value in (1, 0)]
    re, im, each = make_scan(step, one, [z], z.shape[0], False)
    return from_wide(re, im), each


# By the name of the op. The operands have one shape, and each is `complex64` or `float32`.
RULES: dict[str, Callable[..., Node]] = {
    **{name: partial(complex_functions.function, name) for name in complex_functions.NAMES},
    "add": lambda *operands: by_parts(pointwise.add, *_promoted(*operands)),
    "subtract": lambda *operands: by_parts(pointwise.subtract, *_promoted(*operands)),
    "multiply": multiply,
    "divide": divide,
    "reciprocal": lambda z: divide(full(1, z.shape, dtypes.float32), z),
    "square": lambda z: multiply(z, z),
    "positive": lambda z: z,
    "negative": partial(by_parts, pointwise.negative),
    "round": partial(by_parts, pointwise.round_),
    "sign": _sign,
    "abs": lambda z: hypot(*parts(z)),
    "real": lambda z: parts(z)[0],
    "conj": conjugate,
    "equal": _equal,
    "not_equal": lambda *operands: ~_equal(*operands),
    "isnan": lambda z: ~_equal(z, z),
    "isinf": lambda z: pointwise.bitwise_or(*(size >= math.inf for size in _sizes(z))),
    "isfinite": lambda z: pointwise.bitwise_and(*(size < math.inf for size in _sizes(z))),
}
