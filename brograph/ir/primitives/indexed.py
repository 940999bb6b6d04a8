"""Products in which an index chooses each row's matrix from a stack, as a mixture of experts does.

Each has the operands of the plain product, with the stack for its matrix, and then the `int64` indices. As with
`gather`, ops put a `check` in front of those. A quantised stack is its matrices' panels, one matrix after the other.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Backward, Batch, Gradients, Node, Primitive, elementwise, full
from brograph.ir.primitives import composites, leaves, products, quantized
from brograph.ir.primitives.rules import as_more_rows, expect, expect_dtype, no_gradient
from brograph.ir.primitives.views import clamp_positions
from brograph.ir.quantized.storage import PANEL, ROW_MULTIPLE
from brograph.ir.sliding import merge_axes


def entries(attributes: Any, stack: Shape) -> tuple[Any, Any]:
    """How many matrices a stack of this shape holds, and the shape of one."""
    if not attributes:
        return stack[0], stack[1:]
    panels = attributes.rows // PANEL
    return stack[0] // panels, (panels, *stack[1:])


def _indexed(plain: Primitive, **rules: Any) -> Primitive:
    name = f"indexed_{plain.name}"

    def infer(attributes: Any, x: Node, stack: Node, *others: Node) -> tuple[Shape, DType]:
        *factors, indices = others
        rows = getattr(attributes, "rows", ROW_MULTIPLE)
        expect(stack.ndim == 3 and rows > 0 and rows % ROW_MULTIPLE == 0, name, "needs a stack of matrices", stack)
        count, entry = entries(attributes, stack.shape)
        shape, dtype = plain.infer(attributes, x, full(0, entry, stack.dtype), *factors)
        expect_dtype(name, [dtypes.int64], indices)
        fits = indices.shape == shape[:1] and isinstance(count, int) and count > 0
        expect(fits, name, "needs an index for each row, and a fixed number of matrices", indices, stack)
        return shape, dtype

    def reference(attributes: Any, x: Array, stack: Array, *others: Array) -> Array:
        *factors, indices = others
        count, entry = entries(attributes, stack.shape)
        chosen = clamp_positions(indices, count)
        matrices = stack[: count * entry[0]].reshape(count, *entry) if attributes else stack
        result = np.empty((len(x), attributes.rows if attributes else entry[-1]), np.float64)
        assert plain.reference is not None
        for number in np.unique(chosen):
            rows = chosen == number
            result[rows] = plain.reference(attributes, x[rows], matrices[number], *(each[rows] for each in factors))
        return result

    return replace(
        plain, name=name, infer=infer, reference=reference, is_indexed=True, **{"batch": as_more_rows(1), **rules}
    )


def _float_gradient(step: Backward) -> Gradients:
    (x, stack, indices), g = step.operands, step.cotangent
    by_x = indexed_matmul(g, build.transpose(stack), indices)
    if not step.wanted[1]:
        return by_x, None, None
    count = stack.shape[0]
    is_its_own = elementwise("equal", build.positions((count, 1, 1), 0), build.reshape(indices, (1, indices.size, 1)))
    rows, pulls = (build.where(is_its_own, build.reshape(each, (1, *each.shape)), 0) for each in (x, g))
    return by_x, build.convert(products.matmul(build.transpose(rows), pulls), stack.dtype), None


def _float_batch(step: Batch) -> Node:
    if not step.is_batched[1]:
        return as_more_rows(1)(step)
    x, stacks, indices = step.all_batched()
    # Each example's matrices follow those of the one before.
    count = stacks.shape[1]
    inside = build.where((indices >= 0) & (indices < count), indices, count - 1)
    operands = x, stacks, inside + build.positions(indices.shape, 0) * count
    return build.reshape(indexed_matmul(*(merge_axes(each, 0) for each in operands)), step.shape)


def _quantized_gradient(step: Backward) -> Gradients:
    (x, packed, indices), (format, rows) = step.operands, step.attributes
    count, _ = entries(step.attributes, packed.shape)
    decoded = quantized.decoded_rows(packed, leaves.iota(length=count * rows), format=format, rows=count * rows)
    stack = build.reshape(build.narrow(decoded, 1, 0, x.shape[1]), (count, rows, x.shape[1]))
    return indexed_matmul(step.cotangent, stack, indices), None, None


def _integer_product(x: Node, packed: Node, indices: Node, format: str, rows: Length) -> Node:
    codes, *factors = quantized.rounded_rows(x, format)
    return indexed_integer_matmul(codes, packed, *factors, indices, format=format, rows=rows)


def indexed_product_with_rounding(x: Node, packed: Node, indices: Node, *, format: str, rows: Length) -> Node:
    """`indexed_quantized_matmul` in integers. The gradient passes through the rounding."""
    exact = indexed_quantized_matmul(x, packed, indices, format=format, rows=rows)
    return composites.straight_through(exact, _integer_product(x, packed, indices, format, rows))


def _quantized_operands(draw: Any, format: str, rows: int) -> tuple[Node, Node, Node]:
    x = draw((rows, 256), low=-0.01, high=0.01)
    return x, quantized.draw_matrix(draw, format, 3 * ROW_MULTIPLE, 256), draw((rows,), "int64", 0, 2)


indexed_matmul: Primitive = _indexed(
    products.matmul,
    samples=lambda draw: [
        indexed_matmul(draw((13, 7)), draw((3, 7, 53)), draw((13,), "int64", 0, 2)),
        indexed_matmul(draw((2, 40)), build.transpose(draw((5, 19, 40), "float16")), draw((2,), "int64", 0, 4)),
    ],
    gradient=_float_gradient,
    batch=_float_batch,
    strided=(False, False),
)
indexed_quantized_matmul: Primitive = _indexed(
    quantized.quantized_matmul,
    samples=lambda draw: [
        indexed_quantized_matmul(*_quantized_operands(draw, "q5_1", 9), format="q5_1", rows=ROW_MULTIPLE)
    ],
    gradient=_quantized_gradient,
)
indexed_integer_matmul: Primitive = _indexed(
    quantized.integer_matmul,
    samples=lambda draw: [
        _integer_product(*_quantized_operands(draw, format, rows), format, ROW_MULTIPLE)
        for format, rows in (("q8_0", 1), ("q4_k", 11))
    ],
    gradient=no_gradient,
)
