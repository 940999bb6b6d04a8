"""Resampling: a weighted sum of gathers, whose positions and weights are tables along each axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.graph import Graph
from brograph.ir.interpret import interpret
from brograph.ir.lengths import Length
from brograph.ir.node import Array, Node, elementwise, full
from brograph.ir.primitives import composites
from brograph.ir.primitives.updates import scatter
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import merge_axes
from brograph.ops.array.reductions import without_axes
from brograph.ops.support.arguments import LengthLike, as_float, as_length, require_choice
from brograph.ops.support.images import each_axis
from brograph.ops.support.operands import TensorLike, as_node, float_node, rounded
from brograph.ops.support.positions import select
from brograph.system.interrupts import uninterrupted
from brograph.tensor.tensor import Tensor, asarray

# The numbers of spatial axes that each mode takes.
_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "nearest-even": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
}
_LARGEST_DENOMINATOR = 2**16
# So many fill a vector, and come from a convolution, which leaves them last.
_MANY_CHANNELS = 16
# The gradient is a sum of gathers if no input is read more often than this, and otherwise a scatter.
_MOST_READERS = 8


class _Method(NamedTuple):
    mode: str
    align_corners: bool
    cubic_a: float


class _Reading(NamedTuple):
    """For each tap along an axis, where the outputs read and by what weight. Nearest modes have no weights."""

    axis: int
    positions: list[Node]
    weights: list[Node]
    # Whether the axis keeps its length, if only the call can tell.
    unchanged: Node | None
    # The same from the inputs' side: for each turn, which output each input goes to, or -1, and by what weight.
    readers: tuple[Array, Array] | None = None


def _scaled(length: Length, factor: float) -> Length:
    """`floor(length * factor)`, with the product rounded to float64."""
    if not 0 < factor < math.inf:
        raise ValueError(f"interpolate: scale_factor must be positive and finite, but got {factor}")
    if isinstance(length, int):
        return math.floor(length * factor)
    with uninterrupted():
        from fractions import Fraction  # It takes 3 ms to import.

    # A ratio stands for the factor only if every product that should be whole is not rounded below that.
    ratio = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    if not -ratio / 2**54 <= Fraction(factor) - ratio <= ratio / 2**53:
        raise ValueError(
            f"interpolate: with scale_factor {factor}, the output length depends on how the product with the symbolic "
            f"length {length} rounds: give a size, such as {length} * {ratio.numerator} // {ratio.denominator}"
        )
    return length * ratio.numerator // ratio.denominator


def _float64(value: Length | float) -> Node:
    return full(value, (), dtypes.float64)


def _cubic(distance: Node, a: float, is_near: bool) -> Node:
    if is_near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (distance - 1) * (distance - 2) * (distance - 2) * a


def _taps(method: _Method, length: Length, count: Length, step: Node) -> tuple[list[Node], list[Node]]:
    """For each output, the positions that it reads, not yet clamped, and their weights. Nearest modes have none."""
    output = build.convert(build.positions((count,), 0), dtypes.float64)
    if method.mode in ("nearest", "nearest-exact"):
        centre = build.convert(output if method.mode == "nearest" else output + 0.5, dtypes.float32)
        return [elementwise("floor", centre * build.convert(step, dtypes.float32))], []
    if method.align_corners:
        position = output * _float64(length - 1) / _float64(lengths.maximum(count - 1, 1))
    else:
        position = (output + 0.5) * step - 0.5
    if method.mode == "nearest-even":
        return [elementwise("round", position)], []
    lower = elementwise("floor", position)
    t = position - lower
    if method.mode != "bicubic":
        return [lower, lower + 1], [1 - t, t]
    weights = [_cubic(elementwise("abs", t - tap), method.cubic_a, tap in (0, 1)) for tap in range(-1, 3)]
    return [lower + tap for tap in range(-1, 3)], weights


def _readers(positions: Sequence[Array], weights: Sequence[Array], length: int) -> tuple[Array, Array] | None:
    count = len(positions[0])
    # Taps that were clamped to one input are one reader.
    pairs, taps = np.unique(np.stack(positions) * count + np.arange(count), return_inverse=True)
    inputs, outputs = np.divmod(pairs, count)
    turns = np.arange(len(pairs)) - np.searchsorted(inputs, inputs)
    if turns.max() >= _MOST_READERS:
        return None
    places, factors = np.full((turns.max() + 1, length), -1), np.zeros((turns.max() + 1, length))
    places[turns, inputs] = outputs
    factors[turns, inputs] = np.bincount(taps.ravel(), np.ravel(weights)) if weights else 1
    return places, factors


def _along(x: Node, axis: int, table: Node) -> Node:
    return build.reshape(table, replace_axis((1,) * x.ndim, axis, table.size))


def _weighted(x: Node, reading: _Reading, terms: Sequence[Node]) -> Node:
    if not reading.weights:
        return terms[0]
    first, *others = (term * _along(x, reading.axis, by) for term, by in zip(terms, reading.weights, strict=True))
    return sum(others, first)


def _resampled(x: Node, reading: _Reading, is_stored: bool) -> Node:
    """Written out, the sum fuses with what follows. Before another gather, a reduction stores it and not each term."""
    axis, positions, weights, unchanged, _ = reading
    if is_stored and weights:
        places, factors = (
            build.concat([build.reshape(table, (table.size, 1)) for table in tables], 1)
            for tables in (positions, weights)
        )
        factors = build.reshape(factors, (*(1,) * axis, *factors.shape, *(1,) * (x.ndim - axis - 1)))
        blend = without_axes(build.reduce(select(x, places, axis) * factors, "add", [axis + 1]), [axis + 1])
    else:
        blend = _weighted(x, reading, [select(x, at, axis) for at in positions])
    return blend if unchanged is None or not weights else build.where(unchanged, select(x, positions[0], axis), blend)


def _scattered(x: Node, reading: _Reading) -> Node:
    """The same values as `_resampled`, written so that their gradient is a sum of gathers."""
    assert reading.readers is not None
    y = full(0, replace_axis(x.shape, reading.axis, reading.positions[0].size), x.dtype)

    def along(table: Array) -> Node:
        return build.broadcast(_along(x, reading.axis, asarray(table)._node), x.shape)

    for places, factors in zip(*reading.readers, strict=True):
        term = x * along(factors.astype(x.dtype)) if reading.weights else x
        term = term if places.min() >= 0 else build.where(along(places >= 0), term, 0)
        y = scatter(y, along(places.clip(0)), term, axis=reading.axis, combine="add")
    return y


def _in_one_pass(x: Node, down: _Reading, across: _Reading) -> Node:
    """Reads whole pixels, which with the channels last costs less than storing the image between the two axes."""
    pixels = merge_axes(x, 2)

    def read(rows: Node, columns: Node) -> Node:
        return select(
            pixels, build.reshape(rows * x.shape[3], (rows.size, 1)) + build.reshape(columns, (1, columns.size)), 2
        )

    lines = [_weighted(x, across, [read(rows, columns) for columns in across.positions]) for rows in down.positions]
    return _weighted(x, down, lines)


def _reading(x: Node, axis: int, count: Length, factor: float | None, method: _Method) -> _Reading:
    length = x.shape[axis]
    step = _float64(length) / _float64(count) if factor is None else _float64(1 / factor)
    positions, weights = _taps(method, length, count, step)
    positions = [build.convert(position, dtypes.int64) for position in positions]
    is_fixed = isinstance(length, int) and isinstance(count, int)
    unchanged = None
    if not (is_fixed or lengths.at_most(2 * length, count) or count == length // 2):
        # The two may turn out equal at the call, and then the axis is left as it is.
        unchanged = elementwise("equal", full(length, (), dtypes.int64), count)
        positions[0] = build.where(unchanged, build.positions((count,), 0), positions[0])
    tables = [elementwise("minimum", elementwise("maximum", position, 0), length - 1) for position in positions]
    tables += [build.convert(weight, x.dtype) for weight in weights]
    taps, readers = len(positions), None
    if isinstance(length, int) and is_fixed:
        # Constants keep the float64 arithmetic out of the kernels.
        arrays, _ = interpret(Graph((), tuple(tables)), [], {})
        tables, readers = [asarray(array)._node for array in arrays], _readers(arrays[:taps], arrays[taps:], length)
    return _Reading(axis, tables[:taps], tables[taps:], unchanged, readers)


def _read(x: Node, readings: Sequence[_Reading]) -> Node:
    is_one_pass = (
        len(readings) == x.ndim - 2 == 2
        and lengths.at_most(_MANY_CHANNELS, x.shape[1])
        and all(len(each.positions) <= 2 and each.unchanged is None for each in readings)
    )
    y = x
    # The last axis first: its gathers cost most, and when enlarging the image is then still small.
    for reading in reversed(readings):
        y = _resampled(y, reading, is_stored=is_one_pass or reading is not readings[0])
    value = _in_one_pass(x, *readings) if is_one_pass else y
    # Only the gradient of `y` is computed. It is cheaper an axis at a time.
    if x.dtype in dtypes.WIDE_FLOATS and all(each.readers for each in readings):
        y = functools.reduce(_scattered, reversed(readings), x)
    elif not (is_one_pass and readings[0].weights):
        return value
    return composites.straight_through(y, value) if readings else x


def interpolate(
    x: TensorLike,
    size: LengthLike | Sequence[LengthLike] | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    cubic_a: float = -0.75,
) -> Tensor:
    """Resamples the 1, 2 or 3 spatial axes of `(N, C, ...)` to `size` or by `scale_factor`, without antialiasing.

    `mode` is "nearest", "nearest-exact", "nearest-even", "linear", "bilinear", "trilinear" or "bicubic".
    """
    op = "interpolate"
    require_choice(op, "mode", mode, _RANKS)
    is_nearest = mode.startswith("nearest")
    node = as_node(op, x) if is_nearest else float_node(op, "x", x)
    rank = node.ndim - 2
    if rank not in _RANKS[mode]:
        wanted = " or ".join(map(str, _RANKS[mode]))
        raise ValueError(
            f"{op}: mode {mode!r} needs (N, C, ...) with {wanted} spatial axes, but got shape {node.shape}"
        )
    if align_corners and mode in ("nearest", "nearest-exact"):
        raise ValueError(f"{op}: mode {mode!r} does not take align_corners=True")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{op}: needs exactly one of size and scale_factor, but got {size!r} and {scale_factor!r}")
    factors: list[Any] = [None] * rank
    if size is None:
        factors = [as_float(op, "scale_factor", each) for each in each_axis(op, "scale_factor", scale_factor, rank)]
        counts = list(map(_scaled, node.shape[2:], factors))
    else:
        counts = [as_length(op, "size", each) for each in each_axis(op, "size", size, rank)]
    method = _Method(mode, bool(align_corners), as_float(op, "cubic_a", cubic_a))
    y = node if is_nearest else build.widen(node)
    readings = []
    for axis, count, factor in zip(range(2, node.ndim), counts, factors, strict=True):
        problem = f"{op}: spatial lengths must be at least 1, but got {node.shape[2:]} to {tuple(counts)}"
        require_at_most(1, count, problem)
        require_at_most(1, node.shape[axis], problem)
        if count != node.shape[axis]:
            readings.append(_reading(y, axis, count, factor, method))
    return rounded(_read(y, readings), node.dtype)
