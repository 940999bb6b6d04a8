"""The exact product of unsigned and signed bytes. It is `matmul` on quads: four neighbours of the depth in 32 bits."""

import functools
import operator
from collections.abc import Container
from typing import Any

import numpy as np

from brograph.ir import build
from brograph.ir.dtypes import DType, int32, uint8
from brograph.ir.indexing import strided_view
from brograph.ir.lengths import Shape, ceil_div
from brograph.ir.node import Array, Kind, Node, Primitive, WeightUse, elementwise
from brograph.ir.primitives.elementwise import bitcast
from brograph.ir.primitives.products import product_flops
from brograph.ir.primitives.rules import expect, expect_dtype, no_gradient

# x86 without VNNI adds the first two products of a quad, and the last two, in 16 bits. That cannot saturate if each two
# weights add up to at most `_LARGEST_PAIR`, and of trained weights nearly every quad has an order in which they do.
PAIRINGS = ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2))
_LARGEST_PAIR = 128
# So many columns share an order.
PAIRED_COLUMNS = 32
CODES = 256


def looks_up_codes(node: Node, stored: Container[Node] | None = None) -> bool:
    """Whether it gathers by `uint8` codes from one table with a byte for each, which is done in registers.

    If it is known which nodes are `stored`, the table must be one, and the widened codes none.
    """
    if node.name != "gather" or node.dtype != uint8:
        return False
    (table, positions), axis = node.operands, node.attributes.axis
    if positions.name != "convert" or positions.operands[0].dtype != uint8 or table.shape[axis] != CODES:
        return False
    base, (_, strides, offset) = strided_view(table, stored or ())
    is_ready = stored is None or (base in stored and positions not in stored)
    others = (stride for each, stride in enumerate(strides) if each != axis and table.shape[each] != 1)
    return is_ready and (strides[axis], offset) == (1, 0) and all(stride == 0 for stride in others)


def _type(_: Any, left: Node, quads: Node, totals: Node, pairings: Node) -> tuple[Shape, DType]:
    expect_dtype("byte_matmul", [uint8], left, pairings)
    expect_dtype("byte_matmul", [int32], quads, totals)
    expect(left.ndim == quads.ndim >= 2, "byte_matmul", "needs matrices", left, quads)
    *batch, depth, columns = quads.shape
    wanted = [
        (*batch, left.shape[-2], 4 * depth),
        (*batch, 1, columns),
        (*batch, ceil_div(columns, PAIRED_COLUMNS), depth),
    ]
    operands = left, totals, pairings
    expect([each.shape for each in operands] == wanted, "byte_matmul", f"needs the shapes {wanted}", *operands)
    return (*left.shape[:-1], columns), int32


def _reference(_: Any, left: Array, quads: Array, *_summaries: Array) -> Array:
    right = np.ascontiguousarray(quads.mT).view(np.int8).mT
    return (left.astype(np.float64) @ right).astype(np.int64)


def byte_product(left: Node, right: Node) -> Node:
    """`uint8 (..., m, k)` times `int8 (..., k, n)`, for a `k` that is a multiple of 4."""
    *batch, depth, columns = right.shape
    members = [build.narrow(right, right.ndim - 2, first, depth // 4, 4) for first in range(4)]
    moved = (build.convert(bitcast(each, dtype=uint8), int32) << 8 * place for place, each in enumerate(members))
    quads = functools.reduce(operator.or_, moved)
    wide = [build.convert(each, int32) for each in members]
    pairings = None
    for number, order in reversed(list(enumerate(PAIRINGS))):
        first, second = (elementwise("abs", wide[a] + wide[b]) for a, b in (order[:2], order[2:]))
        pairs = build.pad(elementwise("maximum", first, second), -1, 0, -columns % PAIRED_COLUMNS)
        blocks = build.reshape(pairs, (*batch, depth // 4, pairs.shape[-1] // PAIRED_COLUMNS, PAIRED_COLUMNS))
        largest = build.reshape(build.reduce(blocks, "maximum", [-1]), blocks.shape[:-1])
        pairings = build.where(largest <= _LARGEST_PAIR, number, pairings or build.full_like(largest, len(PAIRINGS)))
    assert pairings is not None
    totals = build.reduce(build.convert(right, int32), "add", [-2])
    return byte_matmul(left, quads, totals, build.convert(build.transpose(pairings), uint8))


def _samples(draw: Any) -> list[Node]:
    def product(*shape: int, largest: int) -> Node:
        *batch, rows, depth, columns = shape
        return byte_product(
            draw((*batch, rows, depth), "uint8", 0, 255), draw((*batch, depth, columns), "int8", -largest, largest)
        )

    return [product(7, 40, 70, largest=72), product(2, 5, 12, 9, largest=127)]


# After the two sides come what some instructions need to know of the right: the sum of each column, and for each quad
# of `PAIRED_COLUMNS` columns the number of an order in `PAIRINGS` that is safe, or else a larger one.
byte_matmul: Primitive = Primitive(
    "byte_matmul",
    Kind.KERNEL,
    _type,
    _reference,
    samples=_samples,
    gradient=no_gradient,
    group="matmul",
    has_epilogue=True,
    flops=product_flops,
    strided=(True, False),
    weights=WeightUse.PACKED,
)
