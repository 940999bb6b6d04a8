"""The quantisers of audio and image codecs. Each passes the gradient of its result straight through to `x`."""

import itertools
import math
import operator
from collections.abc import Sequence

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import elementwise as pointwise
from brograph.ir.primitives.composites import stop_gradient, straight_through
from brograph.ir.requirements import require_at_most
from brograph.ops.array.products import matmul
from brograph.ops.array.reductions import argmin
from brograph.ops.support.arguments import as_int, as_sequence
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, float_node, require_rank
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor, asarray


def _standing_for(x: Node, quantized: Node) -> Tensor:
    return Tensor(straight_through(build.convert(x, quantized.dtype), stop_gradient(quantized)))


def vector_quantize(x: TensorLike, codebook: TensorLike) -> tuple[Tensor, Tensor]:
    """For each vector of `x`, `(..., D)`, the nearest row of `codebook`, `(K, D)`, and its index.

    The distance is Euclidean, and the lowest index wins among equals. `x` gets the gradient of the rows unchanged, and
    `codebook` gets none: to train it, put a loss on `embedding(indices, codebook)`.
    """
    op = "vector_quantize"
    node, table = float_node(op, "x", x), float_node(op, "codebook", codebook)
    require_rank(op, "x", node, 1)
    if table.ndim != 2:
        raise ValueError(f"{op}: codebook must be 2-d, but got shape {table.shape}")
    table = shaped_as(op, "codebook", table, (table.shape[0], node.shape[-1]))
    require_at_most(1, table.shape[0], f"{op}: codebook must have a row, but got shape {table.shape}")
    # The distance less `|x|**2` is a product. Its terms cancel, which in `float32` would pick wrong rows far from 0.
    vectors, rows = build.convert(node, dtypes.float64), build.convert(table, dtypes.float64)
    halved_norms = build.reshape(build.reduce(rows * rows, "add", [1]) * 0.5, table.shape[:1])
    indices = argmin(Tensor(halved_norms) - matmul(Tensor(vectors), Tensor(build.transpose(rows))), axis=-1)
    return _standing_for(node, select(table, indices._node, 0)), indices


def finite_scalar_quantize(x: TensorLike, levels: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Snaps coordinate `d` of `x`, `(..., D)`, to one of `levels[d]` evenly spaced values from -1 to 1.

    Gives the values, and for each vector one index: the numbers of its levels as digits, the first the lowest. Halves
    round up, and a NaN stays NaN and has the digit 0. `x` gets the gradient unchanged, also where it was clipped.
    """
    op = "finite_scalar_quantize"
    node = float_node(op, "x", x)
    require_rank(op, "x", node, 1)
    counts = [as_int(op, "each of levels", count) for count in as_sequence(levels)]
    if min(counts, default=2) < 2 or math.prod(counts) >= 2**63:
        raise ValueError(f"{op}: levels must each be at least 2, with a product below 2**63, but got {counts}")
    node = shaped_as(op, "x", node, (*node.shape[:-1], len(counts)))

    def by_coordinate(values: list[int]) -> Node:
        return build.broadcast(asarray(values, dtype=dtypes.int64)._node, node.shape)

    # In `float64` no value near a half is rounded across it, and every digit of a large count is exact.
    highest = by_coordinate([count - 1 for count in counts])
    steps, wide = build.convert(highest, dtypes.float64), build.convert(node, dtypes.float64)
    clipped = elementwise("minimum", elementwise("maximum", wide, -1), 1)
    level = pointwise.floor((clipped + 1) * 0.5 * steps + 0.5)
    digits = build.where(level >= steps, highest, build.convert(build.where(level > 0, level, 0), dtypes.int64))
    places = by_coordinate(list(itertools.accumulate(counts, operator.mul, initial=1))[:-1])
    indices = build.reshape(build.reduce(digits * places, "add", [-1]), node.shape[:-1])
    return _standing_for(node, build.convert(2 * level / steps - 1, node.dtype)), Tensor(indices)
