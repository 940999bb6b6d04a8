"""The matrix product."""

from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, at_most
from brograph.ir.node import Batch, Kind, Node, Primitive, WeightUse, with_leading_axis
from brograph.ir.primitives.rules import expect, expect_dtype, partials

# With no more columns than this, an example's product would leave lanes idle.
_FEW_COLUMNS = 15


def _matmul_type(_: Any, left: Node, right: Node) -> tuple[Shape, DType]:
    expect_dtype("matmul", dtypes.WIDE_FLOATS, left)
    if dtypes.computed_in(right.dtype) != left.dtype:
        expect_dtype("matmul", dtypes.WIDE_FLOATS, left, right)
    fits = left.ndim == right.ndim >= 2 and left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    expect(fits, "matmul", "needs (..., m, k) and (..., k, n)", left, right)
    return (*left.shape[:-1], right.shape[-1]), left.dtype


def product_flops(node: Node) -> Length:
    return 2 * node.size * node.operands[0].shape[-1]


def _product_laid_out_as(operand: Node, left: Node, right: Node) -> Node:
    """`left @ right`, as the cotangent of `operand`.

    If that is a transposed view, so is the result. The two transpositions then cancel, and the gradient of a weight is
    computed in the weight's own layout.
    """
    axes = getattr(operand.attributes, "axes", ()) if operand.name == "permute" else ()
    if axes and axes[-2] == operand.ndim - 1:
        return build.transpose(matmul(build.transpose(build.widen(right)), build.transpose(left)))
    return matmul(left, right)


def _matmul_by_left(g: Node, _: Node, left: Node, right: Node) -> Node:
    return _product_laid_out_as(left, g, build.transpose(right))


def _matmul_by_right(g: Node, _: Node, left: Node, right: Node) -> Node:
    return build.convert(_product_laid_out_as(right, build.transpose(left), g), right.dtype)


def _times_shared(lefts: Node, right: Node) -> Node:
    """One product, whose rows are those of all the examples along the first axis."""
    beside = build.move_axis(lefts, 0, -3)
    *batch, size, rows, depth = beside.shape
    result = matmul(build.reshape(beside, (*batch, size * rows, depth)), right)
    return build.move_axis(build.reshape(result, (*batch, size, rows, right.shape[-1])), -3, 0)


def _batch(step: Batch) -> Node:
    left, right = step.operands
    if not step.is_batched[1]:
        return _times_shared(left, right)
    if not step.is_batched[0] and at_most(right.shape[-1], _FEW_COLUMNS):
        return build.transpose(_times_shared(build.transpose(build.widen(right)), build.transpose(left)))
    return with_leading_axis(step)


# Leading axes are equal, not broadcast. Beside a float32 left side, the right may be a 16-bit float.
matmul: Primitive = Primitive(
    "matmul",
    Kind.KERNEL,
    _matmul_type,
    lambda _, left, right: np.matmul(left, right.astype(left.dtype, copy=False)),
    samples=lambda draw: [
        matmul(draw((13, 7)), draw((7, 53))),
        matmul(draw((2, 3, 5), "float64"), draw((2, 5, 19), "float64")),
        matmul(draw((3, 5)), draw((5, 19), "bfloat16")),
        matmul(build.transpose(draw((7, 13))), build.transpose(draw((19, 7)))),
    ],
    gradient=partials(_matmul_by_left, _matmul_by_right),
    batch=_batch,
    has_epilogue=True,
    flops=product_flops,
    strided=(True, False),
    weights=WeightUse.PACKED,
)


def is_product(node: Node) -> bool:
    """Whether it is a product of any kind, such as a convolution or attention, or a loop that may hold one."""
    return node.primitive.has_epilogue or "convolution" in node.name or node.kind is Kind.EAGER
