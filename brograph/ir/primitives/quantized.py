"""Products with a quantised matrix, and its decoding. The matrix is `uint8`, laid out as `quantization` says."""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType, float32, int8, int16, int32
from brograph.ir.lengths import Length, Shape, product, round_up
from brograph.ir.node import Array, Backward, Batch, Gradients, Kind, Node, Primitive, WeightUse, elementwise
from brograph.ir.primitives import leaves
from brograph.ir.primitives.products import matmul, product_flops
from brograph.ir.primitives.rules import as_more_rows, expect, expect_dtype, no_gradient
from brograph.ir.primitives.views import clamp_positions
from brograph.ir.quantized import storage
from brograph.ir.quantized.storage import CHUNK, PANEL, ROW_MULTIPLE, SCHEMES, Scheme


class Quantized(NamedTuple):
    format: str
    # Of the matrix, and so the columns of a product with its transpose.
    rows: int

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.format]


class Rounded(NamedTuple):
    format: str
    rows: int
    # Whether the left side is rounded to the small pairs of `integer_matmul`.
    in_pairs: bool = False

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.format]


def _depth(name: str, attributes: Quantized | Rounded, packed: Node) -> Any:
    """That of the matrix, padded to whole blocks."""
    expect(attributes.format in SCHEMES, name, f"knows no format {attributes.format!r}", packed)
    expect_dtype(name, [dtypes.uint8], packed)
    panels, size = round_up(attributes.rows, ROW_MULTIPLE) // PANEL, attributes.scheme.record.itemsize
    fits = packed.ndim == 3 and attributes.rows > 0 and packed.shape[::2] == (panels, size)
    expect(fits, name, f"needs ({panels}, blocks, {size}) bytes", packed)
    return packed.shape[1] * attributes.scheme.block


def _values(attributes: Quantized, packed: Array) -> Array:
    return storage.decode(storage.unpack(packed, attributes.scheme), attributes.scheme)[: attributes.rows]


def draw_matrix(draw: Any, format: str, rows: int, depth: int) -> Node:
    """Random bytes. Those of the scales are such that they are ordinary floats, and the same goes for 8-bit floats."""
    scheme = SCHEMES[format]
    shape = (round_up(rows, ROW_MULTIPLE) // PANEL, depth // scheme.block)
    header = scheme.record.itemsize - scheme.record["chunks"].itemsize
    chunks = draw((*shape, scheme.record["chunks"].itemsize), "uint8", 0, 80 if scheme.is_float else 255)
    low, high = (12, 18) if scheme.scale == dtypes.float16 else (56, 59)
    return build.concat([draw((*shape, header), "uint8", low, high), chunks], 2) if header else chunks


def _decoded_type(attributes: Quantized, packed: Node, positions: Node) -> tuple[Shape, DType]:
    expect_dtype("decoded_rows", [dtypes.int64], positions)
    return (*positions.shape, _depth("decoded_rows", attributes, packed)), float32


def _decoded_rows(attributes: Quantized, packed: Array, positions: Array) -> Array:
    rows = clamp_positions(positions, attributes.rows)
    panels, places = np.unique(rows // PANEL, return_inverse=True)
    values = storage.decode(storage.unpack(packed[panels], attributes.scheme), attributes.scheme)
    return values[places * PANEL + rows % PANEL]


def _batch_decoded(step: Batch) -> Node:
    if step.is_batched[0]:
        raise TypeError("vmap: cannot map over a quantised matrix")
    return decoded_rows.make(step.operands, step.attributes)


# The rows at `positions`, with their padding. As with `gather`, ops put a `check` in front.
decoded_rows: Primitive = Primitive(
    "decoded_rows",
    Kind.KERNEL,
    _decoded_type,
    _decoded_rows,
    Quantized,
    lambda draw: [
        decoded_rows(draw_matrix(draw, name, 37, 512), draw((5,), "int64", 0, 36), format=name, rows=37)
        for name in SCHEMES
    ],
    gradient=no_gradient,
    batch=_batch_decoded,
)


def _product_type(attributes: Quantized | Rounded, x: Node, packed: Node) -> tuple[Shape, DType]:
    expect_dtype("quantized_matmul", [float32], x)
    depth = _depth("quantized_matmul", attributes, packed)
    fits = x.ndim == 2 and round_up(x.shape[1], attributes.scheme.block) == depth
    expect(fits, "quantized_matmul", f"needs (m, {depth})", x)
    return (x.shape[0], attributes.rows), float32


def _product_gradient(step: Backward) -> Gradients:
    x, packed = step.operands
    format, rows = step.attributes[:2]
    matrix = decoded_rows(packed, leaves.iota(length=rows), format=format, rows=rows)
    return [matmul(step.cotangent, build.narrow(matrix, 1, 0, x.shape[1])), None]


def _flops(node: Node) -> Length:
    return product_flops(node) * (2 if node.operands[0].dtype == int16 else 1)


_PRODUCT: dict[str, Any] = dict(
    batch=as_more_rows(1), group="matmul", has_epilogue=True, flops=_flops, weights=WeightUse.ENCODED
)
# x @ matrix.T, on the decoded values.
quantized_matmul: Primitive = Primitive(
    "quantized_matmul",
    Kind.KERNEL,
    _product_type,
    lambda a, x, packed: x @ _values(a, packed)[:, : x.shape[1]].T,
    Quantized,
    lambda draw: [
        quantized_matmul(draw((3, 256), low=-0.01, high=0.01), draw_matrix(draw, name, 70, 256), format=name, rows=70)
        for name in SCHEMES
    ],
    gradient=_product_gradient,
    strided=(False,),
    **_PRODUCT,
)


def _integer_type(attributes: Quantized, codes: Node, packed: Node, *factors: Node) -> tuple[Shape, DType]:
    name, scheme = "integer_matmul", attributes.scheme
    depth = _depth(name, attributes, packed)
    expect_dtype(name, [int8, int16], codes)
    fits = codes.shape[1:] == (depth // codes.dtype.itemsize,) and not scheme.is_float
    expect(fits, name, f"needs (m, {depth}) bytes and whole numbers", codes)
    count, is_exact = codes.shape[0], len(factors) == 1 and scheme.scale is None
    wanted = [(count, 1)] if is_exact else [(count, depth // scheme.group), (count, depth // CHUNK)]
    expect([factor.shape for factor in factors] == wanted, name, f"needs factors of {wanted}", *factors)
    expect_dtype(name, [int32 if is_exact else float32], *factors)
    return (count, attributes.rows), factors[0].dtype


def _integer_matmul(attributes: Quantized, codes: Array, packed: Array, *factors: Array) -> Array:
    codes = np.ascontiguousarray(codes).view(int8)
    x = codes.astype(np.float64) if len(factors) == 1 else codes * np.repeat(factors[1].astype(np.float64), CHUNK, -1)
    result = x @ _values(attributes, packed).T
    return result.astype(np.int64) if len(factors) == 1 else result


def exact_product(codes: Node, packed: Node, rows: int) -> Node:
    """`int8` codes times the transpose of an "int8" matrix, as `int32`."""
    codes = build.pad(codes, 1, 0, round_up(codes.shape[1], CHUNK) - codes.shape[1])
    return integer_matmul(
        codes, packed, build.reduce(build.convert(codes, int32), "add", [1]), format="int8", rows=rows
    )


def _inverse(scales: Node) -> Node:
    return build.where(scales > 1e-37, 1 / scales, 0)


def _single_codes(chunks: Node) -> tuple[Node, Node, Node]:
    """The codes, what each adds to a sum, and the scales."""
    scales = build.reduce(elementwise("abs", chunks), "maximum", [2]) / 127
    levels = elementwise("round", chunks * _inverse(scales))
    return build.convert(levels, int8), build.convert(levels, int32), scales


def _paired_codes(chunks: Node) -> tuple[Node, Node, Node]:
    """The same for small pairs."""
    pair = [build.narrow(chunks, 2, start, CHUNK // 2, 2) for start in (0, 1)]
    # Halves, since the sum of two finite values may not be finite.
    first, second = (each * 0.5 for each in pair)
    # As integers sizes keep their order, with NaN above all, and their maximum is one instruction.
    sizes = [elementwise("bitcast", each, dtype=int32) & (2**31 - 1) for each in (first, second, first + second)]
    peak = build.reduce(elementwise("maximum", elementwise("maximum", *sizes[:2]), sizes[2]), "maximum", [2])
    scales = elementwise("bitcast", peak, dtype=float32) * (2 / 127)
    low, high = (build.convert(elementwise("round", each * _inverse(scales)), int32) for each in pair)
    return build.convert((low & 255) | (high << 8), int16), low + high, scales


def _suits_pairs(format: str) -> bool:
    """A whole chunk of products with 4 bits fits 16 bits as it is."""
    return SCHEMES[format].bits > 4


def rounded_rows(x: Node, format: str, in_pairs: bool | None = None) -> list[Node]:
    """The codes, sums and scales of `x` with each chunk in 8 bits. NaN or an infinity makes a chunk's results NaN."""
    in_pairs = _suits_pairs(format) if in_pairs is None else in_pairs
    x = build.pad(x, 1, 0, round_up(x.shape[1], CHUNK) - x.shape[1])
    count, chunks, groups = x.shape[0], x.shape[1] // CHUNK, SCHEMES[format].groups
    rounding = _paired_codes if in_pairs else _single_codes
    codes, terms, scales = rounding(build.reshape(x, (count, chunks, CHUNK)))
    totals = build.reduce(build.reshape(terms, (count, chunks, groups, terms.shape[2] // groups)), "add", [3])
    sums = build.convert(totals, float32) * build.reshape(scales, (*scales.shape, 1))
    return [build.reshape(each, (count, product(each.shape[1:]))) for each in (codes, sums, scales)]


def _rounded_product(attributes: Rounded, x: Node, packed: Node) -> Node:
    codes, *factors = rounded_rows(x, attributes.format, attributes.in_pairs)
    return integer_matmul(codes, packed, *factors, format=attributes.format, rows=attributes.rows)


def product_with_rounding(x: Node, packed: Node, *, format: str, rows: Length) -> Node:
    """`quantized_matmul` in integers, unless the format holds floats."""
    if SCHEMES[format].is_float:
        return quantized_matmul(x, packed, format=format, rows=rows)
    return rounded_matmul(x, packed, format=format, rows=rows, in_pairs=_suits_pairs(format))


def _integer_samples(draw: Any) -> list[Node]:
    x = build.convert(draw((7, 256), "int8", -127, 127), float32) * 1e-4
    names = [name for name, scheme in SCHEMES.items() if not scheme.is_float]
    ways = [Rounded(name, 70) for name in names] + [Rounded(name, 70, True) for name in ("q8_0", "q6_k", "iq4_nl")]
    rounded = [_rounded_product(way, x, draw_matrix(draw, way.format, 70, 256)) for way in ways]
    return [*rounded, exact_product(draw((9, 40), "int8", -128, 127), draw_matrix(draw, "int8", 70, 64), 70)]


# The same product for a left side of `int8` codes. After the matrix come either the sum of each group's values and the
# scale of each chunk, or for an exact `int32` result the sum of each row. `int16` holds *small pairs*: two codes whose
# sum is at most 128 in size, so that their products with any two bytes add up within 16 bits.
integer_matmul: Primitive = Primitive(
    "integer_matmul",
    Kind.KERNEL,
    _integer_type,
    _integer_matmul,
    Quantized,
    _integer_samples,
    gradient=no_gradient,
    **_PRODUCT,
)

# `quantized_matmul` with its left side rounded to 8 bits. The gradient passes through the rounding.
rounded_matmul: Primitive = Primitive(
    "rounded_matmul",
    Kind.COMPOSITE,
    _product_type,
    None,
    Rounded,
    None,
    _rounded_product,
    gradient=_product_gradient,
    batch=as_more_rows(1),
)
