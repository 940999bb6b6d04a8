"""Matrix products."""

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import product
from brograph.ir.node import Node
from brograph.ir.primitives import indexed, products
from brograph.ops.array.quantized import is_direct, is_direct_stack, times_indexed, times_transpose, weight_node
from brograph.ops.support.broadcasting import aligned_to, common_length, expand, joint_shape, restate, shaped_as
from brograph.ops.support.complex_arithmetic import bilinear
from brograph.ops.support.operands import (
    TensorLike,
    as_node,
    common_dtype,
    float_node,
    integer_node,
    require_rank,
    rounded,
)
from brograph.ops.support.positions import checked_positions
from brograph.tensor.backlog import watched
from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.tensor import Tensor


def _right_side(x: Node, dtype: DType) -> Node:
    """The kernel widens a 16-bit right side as it reads, which halves the memory that a weight streams."""
    return x if dtypes.computed_in(x.dtype) == dtype else build.convert(x, dtype)


def _times(left: Node, right: Node) -> Node:
    if left.dtype not in dtypes.INTEGERS:
        return products.matmul(left, right)
    rows, columns = (
        build.reshape(left, (*left.shape, 1)),
        build.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:])),
    )
    return build.reshape(build.reduce(rows * columns, "add", [-2]), (*left.shape[:-1], right.shape[-1]))


def _side(name: str, x: TensorLike) -> Node:
    node = weight_node("matmul", name, x) if isinstance(x, QuantizedTensor) else as_node("matmul", x)
    if node.dtype == dtypes.bool_:
        raise TypeError(f"matmul: {name} must be a tensor of numbers, but got bool")
    return node


def _product(op: str, left: Node, right: Node, mismatch: str) -> Node:
    """`left @ right`, for a `right` of at least two axes."""
    depth = common_length(left.shape[-1], right.shape[-2], mismatch)
    columns = right.shape[-1]
    left = restate(left, (*left.shape[:-1], depth))
    right = restate(right, (*right.shape[:-2], depth, columns))
    if right.ndim == 2:
        rows = build.reshape(left, (product(left.shape[:-1]), depth))
        return build.reshape(bilinear(_times, rows, right), (*left.shape[:-1], columns))
    batch = joint_shape(op, [left, right], "the leading axes", matrices=True)
    own_rows = left.shape[-2:-1]
    result = bilinear(_times, expand(left, (*batch, product(own_rows), depth)), expand(right, (*batch, depth, columns)))
    return build.reshape(result, (*batch, *own_rows, columns))


def _quantized_product(left: Node, weight: QuantizedTensor, mismatch: str) -> Node:
    """`left @ weight.T`."""
    depth = common_length(left.shape[-1], weight.shape[1], mismatch)
    rows = build.reshape(restate(left, (*left.shape[:-1], depth)), (product(left.shape[:-1]), depth))
    return build.reshape(times_transpose(rows, weight), (*left.shape[:-1], weight.shape[0]))


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast, and a 1-d operand is a vector. One operand may be quantised."""
    if isinstance(x1, QuantizedTensor) and isinstance(x2, QuantizedTensor):
        raise TypeError("matmul: only one operand may be quantised: call dequantize on the other")
    left, right = _side("x1", x1), _side("x2", x2)
    require_rank("matmul", "x1", left, 1)
    require_rank("matmul", "x2", right, 1)
    plain = [node for node, given in ((left, x1), (right, x2)) if not isinstance(given, QuantizedTensor)]
    if len(plain) == 1 and plain[0].dtype not in dtypes.FLOATS:
        raise TypeError(
            f"matmul: beside a quantised operand the other must be a float tensor, but got {plain[0].dtype}"
        )
    dtype = common_dtype("matmul", plain)
    wide = dtypes.computed_in(dtype)
    mismatch = f"matmul: the inner lengths must be equal, but got shapes {left.shape} and {right.shape}"
    matrix = right if right.ndim > 1 else build.reshape(right, (right.size, 1))
    if is_direct(x1, dtype):
        result = build.transpose(_quantized_product(build.transpose(build.widen(matrix)), x1, mismatch))
    elif dtype == dtypes.complex64:
        result = _product("matmul", left, matrix, mismatch)
    else:
        result = _product("matmul", build.convert(left, wide), _right_side(matrix, wide), mismatch)
    return watched(rounded(result if right.ndim > 1 else build.reshape(result, result.shape[:-1]), dtype))


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike = None) -> Tensor:
    """`x @ weight.mT + bias` in the dtype of `x`, for a float or quantised `weight` of `(out, in)`."""
    node, matrix = float_node("linear", "x", x), weight_node("linear", "weight", weight)
    mismatch = f"linear: x must be (..., in) and weight (out, in), but got shapes {node.shape} and {matrix.shape}"
    if node.ndim < 1 or matrix.ndim != 2:
        raise ValueError(mismatch)
    left = build.widen(node)
    if is_direct(weight, left.dtype):
        result = _quantized_product(left, weight, mismatch)
    else:
        result = _product("linear", left, build.transpose(_right_side(matrix, left.dtype)), mismatch)
    if bias is not None:
        offsets = shaped_as("linear", "bias", float_node("linear", "bias", bias), matrix.shape[:1])
        result = result + build.broadcast(build.convert(offsets, left.dtype), result.shape)
    return watched(rounded(result, node.dtype))


def indexed_linear(x: TensorLike, weight: TensorLike, indices: TensorLike) -> Tensor:
    """`linear` of each row of `x`, `(..., in)`, with the matrix `weight[index]`, as in a mixture of experts.

    `weight` is a float or quantised stack `(count, out, in)`, and `indices` broadcast to the leading axes of `x`. No
    matrix is copied, and neighbouring rows of one index share the reading of theirs, so sort many rows by index first.
    A quantised stack is decoded at each call unless it has a block format and `out` is a multiple of 64.
    """
    op = "indexed_linear"
    node, stack = float_node(op, "x", x), weight_node(op, "weight", weight)
    mismatch = f"{op}: x must be (..., in) and weight (count, out, in), but got shapes {node.shape} and {stack.shape}"
    if node.ndim < 1 or stack.ndim != 3 or not isinstance(stack.shape[0], int) or not stack.shape[0]:
        raise ValueError(mismatch)
    leading, depth = node.shape[:-1], common_length(node.shape[-1], stack.shape[2], mismatch)
    chosen = checked_positions(op, integer_node(op, "indices", indices), stack.shape[0])
    chosen = build.reshape(build.broadcast(aligned_to(op, "indices", chosen, leading), leading), (product(leading),))
    rows = build.reshape(restate(build.widen(node), (*leading, depth)), (product(leading), depth))
    if is_direct_stack(weight, rows.dtype):
        result = times_indexed(rows, weight, chosen)
    else:
        matrices = restate(_right_side(stack, rows.dtype), (*stack.shape[:2], depth))
        result = indexed.indexed_matmul(rows, build.transpose(matrices), chosen)
    return watched(rounded(build.reshape(result, (*leading, stack.shape[1])), node.dtype))
