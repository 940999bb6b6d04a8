"""Running sums and products along an axis, and differences, which undo the sums."""

import operator

from brograph.ir import build, dtypes, lengths
from brograph.ir.node import Node, Primitive
from brograph.ir.primitives import running
from brograph.ir.primitives.complex import by_parts
from brograph.ir.primitives.views import replace_axis
from brograph.ops.array.reductions import total_dtype
from brograph.ops.support.arguments import DTypeLike, as_axis, as_dtype, as_int
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.complex_arithmetic import running_product
from brograph.ops.support.operands import (
    TensorLike,
    as_node,
    as_operand,
    common_dtype,
    computable,
    require_rank,
    rounded,
)
from brograph.tensor.tensor import Tensor


def _cumulative(
    op: str, primitive: Primitive, x: TensorLike, axis: int | None, dtype: DTypeLike | None, initial: int | None
) -> Tensor:
    node = as_node(op, x)
    if axis is None:
        if node.ndim > 1:
            raise ValueError(f"{op}: axis may be left out only for a 1-d tensor, but got shape {node.shape}")
        node, axis = build.reshape(node, [node.size]), 0
    axis = as_axis(op, axis, node.ndim)
    chosen = as_dtype(op, dtype, total_dtype(node.dtype))
    if chosen == dtypes.bool_:
        raise TypeError(f"{op}: dtype must be an integer or a float, but got bool")
    terms = build.widen(build.convert(node, chosen))
    if chosen == dtypes.complex64 and primitive is running.running_product:
        result = build.move_axis(running_product(build.move_axis(terms, axis, 0))[1], 0, axis)
    else:
        result = by_parts(lambda part: primitive(part, axis=axis, reverse=False), terms)
    return rounded(result if initial is None else build.pad(result, axis, 1, 0, initial), chosen)


def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The sum up to each element, kept in `float64` for floats. `dtype` is as in `sum`, and the initial value is 0."""
    return _cumulative("cumulative_sum", running.running_sum, x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The product up to each element, as in `cumulative_sum`. The initial value is 1."""
    return _cumulative("cumulative_prod", running.running_product, x, axis, dtype, 1 if include_initial else None)


def diff(
    x: TensorLike, /, *, axis: int = -1, n: int = 1, prepend: TensorLike = None, append: TensorLike = None
) -> Tensor:
    """Each element less the one before, `n` times over, once `prepend` and `append` (tensors or scalars) are joined on.

    Bools give where they change.
    """
    node = as_node("diff", x)
    require_rank("diff", "x", node, 1)
    axis = as_axis("diff", axis, node.ndim)
    if as_int("diff", "n", n) < 0:
        raise ValueError(f"diff: n must not be negative, but got {n}")
    if n == 0:
        return Tensor(node)
    given = {"prepend": prepend, "x": Tensor(node), "append": append}
    operands = {name: as_operand("diff", value) for name, value in given.items() if value is not None}
    dtype = common_dtype("diff", operands.values())

    def fitted(name: str) -> Node:
        piece = computable("diff", operands[name], dtype)
        shape = replace_axis(node.shape, axis, piece.shape[axis] if piece.ndim == node.ndim else 1)
        return shaped_as("diff", name, piece, shape) if piece.ndim else build.broadcast(piece, shape)

    result = build.concat([fitted(name) for name in operands], axis)
    for _ in range(n):
        length = result.shape[axis]
        count = lengths.maximum(length - 1, 0)
        later, earlier = (build.narrow(result, axis, start, count) for start in (length - count, 0))
        result = later ^ earlier if dtype == dtypes.bool_ else by_parts(operator.sub, later, earlier)
    return rounded(result, dtype)
