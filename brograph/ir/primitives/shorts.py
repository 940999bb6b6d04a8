"""Products of `float32` matrices in 16-bit integers, or *shorts*.

The depth is cut into parts. In each, a row of the left side and a column of the right are scaled to a Euclidean norm
of `NORM` and rounded. By Cauchy-Schwarz no sum of their products can then leave 32 bits.
"""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build
from brograph.ir.dtypes import HALVES, DType, float32, int32
from brograph.ir.lengths import Length, Shape, ceil_div
from brograph.ir.node import Array, Kind, Node, Primitive, WeightUse
from brograph.ir.primitives.products import product_flops
from brograph.ir.primitives.rules import expect, expect_dtype, no_gradient

# The error grows with the root of this.
PART = 512
# The root of 2^31, less what rounding can add.
NORM = 46300.0
# A norm counts as at least so many times its largest value, which then fits 16 bits.
PEAK_FACTOR = 1.4140625
# Squares are summed as they are if the largest value is between these. Otherwise the values are first multiplied.
SMALL, LARGE = 2.0**-40, 2.0**50
RAISING, LOWERING = 2.0**90, 2.0**-70
LEAST_NORM = 2.0**-70
# A scale is this share of a norm, so that it cannot overflow.
SCALE_SHARE = 2.0**-5
# A sum of products of shorts is multiplied by this, and then by the two scales.
UNIT = float(np.float32((SCALE_SHARE * NORM) ** -2))
# These bits of a norm are set. It then hardly depends on the order of its sum, and an infinite one becomes NaN.
COARSE_BITS = 0xFFFF
WIDTHS = (16, 24, 32, 48, 64)


class Shorten(NamedTuple):
    # The columns of a panel.
    width: int


class ShortMatmul(NamedTuple):
    columns: Length


def panel_rows(depth: Length) -> Length:
    return ceil_div(depth, 2) + ceil_div(depth, PART)


def _shortened_shape(shape: Shape, width: int) -> Shape:
    *batch, depth, columns = shape
    return (*batch, ceil_div(columns, width), panel_rows(depth), width)


def _shorten_type(attributes: Shorten, matrix: Node) -> tuple[Shape, DType]:
    expect_dtype("shorten", [float32, *HALVES], matrix)
    expect(matrix.ndim >= 2 and attributes.width in WIDTHS, "shorten", f"needs matrices, and one of {WIDTHS}", matrix)
    return _shortened_shape(matrix.shape, attributes.width), int32


def _rounded_rows(rows: Array) -> tuple[Array, Array]:
    """The shorts of one part, and a scale for each row."""
    peak = np.abs(rows).max(-1, keepdims=True)
    moved = np.select([peak > LARGE, (peak < SMALL) & (peak > 0)], [LOWERING, RAISING], 1).astype(float32)
    rows = rows * moved
    norm = np.sqrt(np.square(rows, dtype=np.float64).sum(-1, keepdims=True).astype(float32))
    norm = np.maximum(np.maximum(norm, peak * moved * PEAK_FACTOR), LEAST_NORM)
    norm = (norm.view(int32) | COARSE_BITS).view(float32)
    codes = np.rint(rows.astype(np.float64) * (NORM / norm))
    return np.nan_to_num(codes).astype(np.int16), norm * (SCALE_SHARE / moved)


def _shorten(attributes: Shorten, matrix: Array) -> Array:
    *batch, depth, columns = matrix.shape
    padding = [(0, 0)] * len(batch) + [(0, -columns % attributes.width), (0, 0)]
    pieces = [np.zeros((*batch, columns + padding[-2][1], 0), int32)]
    for start in range(0, depth, PART):
        codes, scales = _rounded_rows(matrix.mT[..., start : start + PART].astype(float32))
        codes = np.ascontiguousarray(np.pad(codes, [(0, 0)] * (matrix.ndim - 1) + [(0, codes.shape[-1] % 2)]))
        pieces += [np.pad(each.view(int32), padding) for each in (scales, codes)]
    whole = np.concatenate(pieces, -1)
    return whole.reshape(*batch, whole.shape[-2] // attributes.width, attributes.width, whole.shape[-1]).mT


def _matmul_type(attributes: ShortMatmul, left: Node, panels: Node) -> tuple[Shape, DType]:
    expect_dtype("short_matmul", [float32], left)
    expect_dtype("short_matmul", [int32], panels)
    width: Any = panels.shape[-1] if panels.shape else 0
    fits = left.ndim >= 2 and width in WIDTHS
    fits = fits and panels.shape == _shortened_shape((*left.shape[:-2], left.shape[-1], attributes.columns), width)
    expect(fits, "short_matmul", f"needs (..., m, k) and the panels of (..., k, {attributes.columns})", left, panels)
    return (*left.shape[:-1], attributes.columns), float32


def _matmul(attributes: Any, left: Array, panels: Array) -> Array:
    *batch, count, rows, width = panels.shape
    columns = panels.mT.reshape(*batch, count * width, rows)[..., : attributes.columns, :]
    total = np.zeros((*left.shape[:-1], attributes.columns), float32)
    for start in range(0, left.shape[-1], PART):
        codes, scales = _rounded_rows(left[..., start : start + PART])
        part = np.ascontiguousarray(columns[..., panel_rows(start) : panel_rows(start + PART)])
        sums = codes.astype(np.float64) @ part.view(np.int16)[..., 2 : 2 + codes.shape[-1]].mT
        total += sums.astype(float32) * UNIT * (part.view(float32)[..., :1].mT * scales)
    return total


def short_product(left: Node, right: Node, width: int) -> Node:
    return short_matmul(left, shorten(right, width=width), columns=right.shape[-1])


# For each panel of columns and each part: a row of the scales' bits, and then a row for each two values of the depth.
shorten: Primitive = Primitive(
    "shorten",
    Kind.KERNEL,
    _shorten_type,
    _shorten,
    Shorten,
    lambda draw: [
        shorten(draw((2, 7, 19)), width=16),
        shorten(build.transpose(draw((3, PART + 9), "float16")), width=32),
    ],
    gradient=no_gradient,
    strided=(False,),
)
# The kernel rounds its left side itself.
short_matmul: Primitive = Primitive(
    "short_matmul",
    Kind.KERNEL,
    _matmul_type,
    _matmul,
    ShortMatmul,
    lambda draw: [
        short_product(draw((2, 13, 7)), draw((2, 7, 19)), 16),
        short_product(build.transpose(draw((PART + 9, 7))), draw((PART + 9, 5)), 32),
    ],
    gradient=no_gradient,
    group="matmul",
    has_epilogue=True,
    flops=product_flops,
    strided=(True,),
    weights=WeightUse.WHOLE,
    growth=5,  # Weights of 16-bit floats may be in Winograd's form, and gain scales.
)
