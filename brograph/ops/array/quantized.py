"""Making quantised weights, taking them apart, and what the ops that accept one build from it."""

from typing import Any

import numpy as np

from brograph.compiler.driver import spread_empty
from brograph.compiler.options import INT8_ACTIVATIONS
from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType, float32
from brograph.ir.node import Array, Node, full
from brograph.ir.primitives import leaves
from brograph.ir.primitives.indexed import indexed_product_with_rounding, indexed_quantized_matmul
from brograph.ir.primitives.quantized import decoded_rows, product_with_rounding, quantized_matmul
from brograph.ir.quantized import blocks, packing
from brograph.ir.quantized.blocks import BLOCKS
from brograph.ir.quantized.encoders import FORMATS, ROW_LIMITS
from brograph.ir.quantized.storage import ROW_MULTIPLE, SCHEMES
from brograph.ops.support.arguments import as_dtype, as_int, as_sequence, require_choice
from brograph.ops.support.operands import TensorLike, as_node, float_node, rounded
from brograph.ops.support.positions import select
from brograph.tensor.quantized import (
    QuantizedTensor,
    from_block_bytes,
    from_row_codes,
    matrix_shape,
    packed_tensor,
    unpacked,
)
from brograph.tensor.tensor import Tensor, asarray

_CODE_DTYPES = {"int8": dtypes.int8, "fp8_e4m3": dtypes.uint8}


def quantize(w: TensorLike, format: str) -> QuantizedTensor:
    """Encodes a float tensor, which it realizes. No gradient reaches `w`.

    "int8" and "fp8_e4m3" have a scale for each index of axis 0. The GGUF formats ("q8_0", "q4_0", "q4_1", "q5_0",
    "q5_1", "iq4_nl", and "q2_k" to "q6_k") have blocks of 32 or 256 values along the last axis.
    """
    require_choice("quantize", "format", format, FORMATS)
    values = Tensor(float_node("quantize", "w", w)).realize()._node.attributes.buffer.borrow()
    _require_fit("quantize", format, values.shape)
    packed, scales = packing.encoded(values.reshape(matrix_shape(format, values.shape)), format, spread_empty)
    return QuantizedTensor(format, values.shape, packed_tensor(packed), None if scales is None else asarray(scales))


def dequantize(q: QuantizedTensor, *, dtype: Any = None) -> Tensor:
    """The values of `q`, computed in `float32` and converted to the float `dtype`."""
    _require_quantized("dequantize", q)
    wanted = as_dtype("dequantize", dtype, float32)
    if wanted not in dtypes.FLOATS:
        raise TypeError(f"dequantize: dtype must be a float, but got {wanted}")
    return rounded(_decoded(q), wanted)


def from_codes(codes: TensorLike, scales: TensorLike, format: str) -> QuantizedTensor:
    """A per-row tensor from its codes (`int8`, or `uint8` bit patterns for "fp8_e4m3") and `float32` scales."""
    op = "from_codes"
    require_choice(op, "format", format, ROW_LIMITS)
    levels, factors = _stored(op, "codes", codes, _CODE_DTYPES[format]), _stored(op, "scales", scales, float32)
    _require_fit(op, format, levels.shape)
    if factors.shape != levels.shape[:1]:
        raise ValueError(f"{op}: scales must have shape {levels.shape[:1]}, but got {factors.shape}")
    return from_row_codes(levels, factors, format)


def to_codes(q: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a per-row tensor."""
    _require_quantized("to_codes", q)
    if q._scales is None:
        raise ValueError(f"to_codes: needs a per-row format, but got {q.format!r}: use to_blocks")
    codes = np.empty(matrix_shape(q.format, q.shape), np.uint8)
    for rows, fields in unpacked(q):
        codes[rows] = fields.code[:, : codes.shape[1]] ^ SCHEMES[q.format].zero
    return asarray(codes.view(_CODE_DTYPES[q.format]).reshape(q.shape), copy=False), q._scales


def from_blocks(raw: TensorLike, format: str, shape: Any) -> QuantizedTensor:
    """A tensor of `shape`, such as `(out, in)`, from the `uint8` bytes that a GGUF file holds for it."""
    op = "from_blocks"
    require_choice(op, "format", format, BLOCKS)
    shape = tuple(as_int(op, "a length", length) for length in as_sequence(shape))
    _require_fit(op, format, shape)
    stored = _stored(op, "raw", raw, dtypes.uint8)
    rows, depth = matrix_shape(format, shape)
    if stored.size != (needed := rows * blocks.row_bytes(format, depth)):
        raise ValueError(f"{op}: shape {shape} in {format!r} needs {needed} bytes, but got {stored.size}")
    return from_block_bytes(stored, format, shape)


def to_blocks(q: QuantizedTensor) -> Tensor:
    """The bytes that a GGUF file would hold for `q`, as `uint8 (..., bytes per row)`."""
    _require_quantized("to_blocks", q)
    if q.format not in BLOCKS:
        raise ValueError(f"to_blocks: needs a block format, but got {q.format!r}: use to_codes")
    count, depth = matrix_shape(q.format, q.shape)
    raw = np.empty((count, blocks.row_bytes(q.format, depth)), np.uint8)
    for rows, fields in unpacked(q):
        raw[rows] = blocks.write_blocks(fields, q.format)
    return asarray(raw.reshape(*q.shape[:-1], raw.shape[1]), copy=False)


def _require_quantized(op: str, q: Any) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{op}: needs a QuantizedTensor, but got {type(q).__name__}")


def _require_fit(op: str, format: str, shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"{op}: a length cannot be negative, but got shape {shape}")
    if format in ROW_LIMITS and len(shape) < 2:
        raise ValueError(f"{op}: {format!r} needs at least two axes, but got shape {shape}")
    if format in BLOCKS and (not shape or shape[-1] % SCHEMES[format].block):
        block = SCHEMES[format].block
        raise ValueError(f"{op}: {format!r} needs a last axis that is a multiple of {block}, but got shape {shape}")


def _stored(op: str, name: str, value: TensorLike, dtype: DType) -> Array:
    # An array is about to be repacked, so it needs no copy.
    node = as_node(op, asarray(value, copy=False) if isinstance(value, np.ndarray) else value)
    if node.dtype != dtype:
        raise TypeError(f"{op}: {name} must be {dtype}, but got {node.dtype}")
    return Tensor(node).numpy()


def weight_node(op: str, name: str, value: TensorLike) -> Node:
    """The values of a float or quantised weight."""
    return _decoded(value) if isinstance(value, QuantizedTensor) else float_node(op, name, value)


def _decoded(q: QuantizedTensor) -> Node:
    return build.reshape(rows_at(q, leaves.iota(length=matrix_shape(q.format, q.shape)[0])), q.shape)


def rows_at(q: QuantizedTensor, positions: Node) -> Node:
    """The decoded rows of the matrix that stores `q`, at `positions` that have been checked."""
    rows, depth = matrix_shape(q.format, q.shape)
    if not q.size:
        return select(full(0, (rows, depth), float32), positions, 0)
    values = build.narrow(decoded_rows(q._packed._node, positions, format=q.format, rows=rows), -1, 0, depth)
    if q._scales is None:
        return values
    scales = build.reshape(select(q._scales._node, positions, 0), (*positions.shape, 1))
    return values * build.broadcast(scales, values.shape)


def is_direct(weight: Any, dtype: DType) -> bool:
    """Whether `times_transpose` serves for `weight` and a left side of `dtype`. Otherwise it has to be decoded."""
    is_matrix = isinstance(weight, QuantizedTensor) and weight.ndim == 2 and weight.size > 0
    return is_matrix and dtypes.computed_in(dtype) == float32


def times_transpose(x: Node, q: QuantizedTensor) -> Node:
    """`x @ q.T` for a `float32` matrix `x`, with `q` decoded in registers."""
    multiply = product_with_rounding if INT8_ACTIVATIONS.get() else quantized_matmul
    result = multiply(x, q._packed._node, format=q.format, rows=q.shape[0])
    return result if q._scales is None else result * build.broadcast(q._scales._node, result.shape)


def is_direct_stack(weight: Any, dtype: DType) -> bool:
    """As `is_direct`, for `times_indexed`. Each matrix must start at a panel, and end where a tile does."""
    is_stack = isinstance(weight, QuantizedTensor) and weight.format in BLOCKS and weight.size > 0
    return is_stack and weight.shape[1] % ROW_MULTIPLE == 0 and dtype == float32


def times_indexed(x: Node, q: QuantizedTensor, indices: Node) -> Node:
    """As `times_transpose`, with the matrix of a stack that each row's index chooses."""
    multiply = indexed_product_with_rounding if INT8_ACTIVATIONS.get() else indexed_quantized_matmul
    return multiply(x, q._packed._node, indices, format=q.format, rows=q.shape[1])
