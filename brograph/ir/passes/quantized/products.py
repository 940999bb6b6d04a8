"""Gives a product with a dequantised weight a packed matrix, and the integer or the quantised kernel."""

from brograph.ir import build
from brograph.ir.dtypes import float32, int8, int32, uint8, uint32
from brograph.ir.lengths import Length, ceil_div, product
from brograph.ir.node import Node, elementwise, stretch
from brograph.ir.passes.quantized.codes import (
    Dequantized,
    constant_of,
    dequantized,
    is_weight,
    source_of,
    with_other_sign,
)
from brograph.ir.primitives.elementwise import bitcast
from brograph.ir.primitives.quantized import exact_product, integer_matmul, quantized_matmul
from brograph.ir.quantized.storage import CHUNK, PANEL, QUADS, ROW_MULTIPLE

# A sum of this many products of differences of bytes fits `int32`.
_MAX_EXACT_DEPTH = 2**31 // 383**2
# The run of a value that is the same all along an axis. As with `gcd`, it is a multiple of every other.
_WHOLE = 0


def quantized_product(node: Node) -> Node:
    if node.ndim != 2 or node.operands[1].dtype != node.dtype:
        return node
    left, right = node.operands
    weight = dequantized(build.transpose(right))
    if weight is None or not is_weight(right) or not _is_shared_by(weight, CHUNK):
        return node
    columns, depth = weight.codes.shape
    x = dequantized(left)
    if x is not None and _has_exact_product(x) and _has_exact_product(weight):
        return _exact(x, weight)
    if node.dtype != float32:
        return node
    format, packed = _packed_affine(weight)
    if x is None or x.codes.dtype != int8 or constant_of(x.zero) != 0 or depth % CHUNK or not _is_shared_by(x, CHUNK):
        return quantized_matmul(left, packed, format=format, rows=columns)
    scales = _for_each_chunk(x.scale)
    totals = build.reduce(build.convert(build.reshape(x.codes, (*scales.shape, CHUNK)), int32), "add", [2])
    sums = build.reshape(build.convert(totals, float32), scales.shape) * scales
    return integer_matmul(x.codes, packed, sums, scales, format=format, rows=columns)


def _is_shared_by(side: Dequantized, count: int) -> bool:
    """Whether each `count` codes along the last axis, or with `_WHOLE` all, have one zero point and one scale."""
    runs = _run(side.zero), _run(side.scale)
    return all(run == _WHOLE or (count != _WHOLE and run % count == 0) for run in runs)


def _run(node: Node) -> int:
    """A length such that, if the last axis is cut into runs of it, each is known to repeat one element."""
    axis, run = node.ndim - 1, _WHOLE
    while node.shape[axis] != 1 and constant_of(node) is None and source_of(node).size != 1:
        if node.name == "permute":
            axis = node.attributes.axes[axis]
        elif node.name == "reshape":
            # The operand's innermost axis that has the same stride. It is this axis, or the last part of it.
            shape, stride = node.operands[0].shape, product(node.shape[axis + 1 :])
            inner = [each for each in range(len(shape)) if shape[each] != 1 and product(shape[each + 1 :]) == stride]
            if not inner:
                return 1
            length, part = node.shape[axis], shape[inner[-1]]
            if part != length:
                if not (isinstance(part, int) and isinstance(length, int) and length % part == 0):
                    return 1
                run = part
            axis = inner[-1]
        elif node.name == "slice":
            if (node.attributes.starts[axis], node.attributes.steps[axis]) != (0, 1):
                return 1
            if run != _WHOLE and node.shape[axis] != node.operands[0].shape[axis]:
                return 1
        elif node.name not in ("broadcast", "convert"):
            return 1
        node = node.operands[0]
    return run


def _has_exact_product(side: Dequantized) -> bool:
    zero, depth = source_of(side.zero), side.codes.shape[1]
    if zero.name == "convert":
        zero = source_of(zero.operands[0])
    is_byte = zero.dtype in (int8, uint8) or constant_of(zero) in range(-128, 256)
    return is_byte and isinstance(depth, int) and depth <= _MAX_EXACT_DEPTH and _is_shared_by(side, _WHOLE)


def _exact(x: Dequantized, weight: Dequantized) -> Node:
    """The product of the codes, with the zero points and the scales applied to each result."""
    shape = x.codes.shape[0], weight.codes.shape[0]
    assert isinstance(shape[1], int)

    def signed(side: Dequantized) -> tuple[Node, Node]:
        zero = build.convert(build.narrow(side.zero, 1, 0, 1), int32)
        return (side.codes, zero) if side.codes.dtype == int8 else (with_other_sign(side.codes), zero - 128)

    def for_columns(column: Node) -> Node:
        return stretch(build.reshape(column, (1, shape[1])), shape)

    def totals(codes: Node) -> Node:
        return build.reduce(build.convert(codes, int32), "add", [1])

    (codes, zero), (weight_codes, weight_zero) = signed(x), signed(weight)
    result = exact_product(codes, _planes(with_other_sign(weight_codes), 8), shape[1])
    centred_totals = totals(weight_codes) - weight_zero * codes.shape[1]
    result = result - stretch(zero, shape) * for_columns(centred_totals)
    result = result - stretch(totals(codes), shape) * for_columns(weight_zero)
    result = build.convert(result, x.scale.dtype)
    if constant_of(x.scale) == constant_of(weight.scale) == 1:
        return result
    return result * (stretch(build.narrow(x.scale, 1, 0, 1), shape) * for_columns(build.narrow(weight.scale, 1, 0, 1)))


def _for_each_chunk(parameter: Node) -> Node:
    return build.narrow(parameter, 1, 0, ceil_div(parameter.shape[1], CHUNK), CHUNK)


def _packed_affine(weight: Dequantized) -> tuple[str, Node]:
    codes, zero, scale = weight.codes, _for_each_chunk(weight.zero), _for_each_chunk(weight.scale)
    source = source_of(codes)
    is_masked = source.name == "bitwise_and" and any(constant_of(each) in range(16) for each in source.operands)
    bits = 4 if is_masked and codes.dtype == uint8 else 8
    if bits == 4 and constant_of(weight.zero) == 8:
        # Offsets would be a sixth of what a decoder reads for each token.
        return "centred4", build.concat([_header(scale), _planes(codes, bits)], 2)
    if codes.dtype == int8:
        codes, zero = with_other_sign(codes), zero + 128
    parts = [_header(scale), _header(-zero * scale), _planes(codes, bits)]
    return f"affine{bits}", build.concat(parts, 2)


def _by_panel(matrix: Node, *inner: Length) -> Node:
    """`(panels, PANEL, *inner)`, with the rows padded as a packed matrix has them."""
    padded = build.pad(matrix, 0, 0, -matrix.shape[0] % ROW_MULTIPLE)
    return build.reshape(padded, (padded.shape[0] // PANEL, PANEL, *inner))


def _header(factors: Node) -> Node:
    """The bytes of one `float32` for each row of each block."""
    words = build.permute(_by_panel(bitcast(factors, dtype=uint32), factors.shape[1], 1), (0, 2, 1, 3))
    parts = [build.convert(elementwise("shift_right", words, shift), uint8) for shift in (0, 8, 16, 24)]
    return build.reshape(build.concat(parts, 3), (*words.shape[:2], 4 * PANEL))


def _planes(codes: Node, bits: int) -> Node:
    """The bytes of the unsigned codes of each block."""
    codes = build.pad(codes, 1, 0, -codes.shape[1] % CHUNK)
    quads = build.permute(_by_panel(codes, codes.shape[1] // CHUNK, QUADS, 4), (0, 2, 3, 1, 4))
    if bits == 4:
        low, high = (build.narrow(quads, 2, start, QUADS // 2, 2) for start in (0, 1))
        quads = low + high * 16
    return build.reshape(quads, (*quads.shape[:2], bits * PANEL * 4))
