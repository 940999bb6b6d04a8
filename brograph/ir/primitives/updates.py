"""Primitives that give their first operand with some elements changed."""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Primitive, elementwise, full
from brograph.ir.primitives.elementwise import ORDERED
from brograph.ir.primitives.rules import along_axis, each_operand, expect, expect_dtype
from brograph.ir.primitives.views import Window, batch_window, clamp_positions, expect_equal_but_for, gather, slice_

_COMBINE = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


class Scatter(NamedTuple):
    axis: int
    # "set", where the last of several writes to one position wins, or the primitive that combines them in order.
    combine: str


def _scatter_type(attributes: Scatter, x: Node, positions: Node, source: Node) -> tuple[Shape, DType]:
    expect(attributes.combine == "set" or attributes.combine in _COMBINE, "scatter", "unknown way to combine", x)
    expect_dtype("scatter", dtypes.ALL if attributes.combine == "set" else ORDERED, x, source)
    expect_dtype("scatter", [dtypes.int64], positions)
    expect(positions.shape == source.shape, "scatter", "needs one position for each value", positions, source)
    expect_equal_but_for("scatter", attributes.axis, x, source)
    return x.shape, x.dtype


def _scatter(attributes: Scatter, x: Array, positions: Array, source: Array) -> Array:
    return scatter_into(attributes, x.copy(), positions, source)


def scatter_into(attributes: Scatter, result: Array, positions: Array, source: Array) -> Array:
    if result.size:
        index: list[Any] = list(np.indices(positions.shape, sparse=True))
        index[attributes.axis] = clamp_positions(positions, result.shape[attributes.axis])
        if attributes.combine == "set":
            result[tuple(index)] = np.ascontiguousarray(source)
        else:
            _COMBINE[attributes.combine].at(result, tuple(index), source)
    return result


def _scatter_gradient(step: Backward) -> Gradients:
    (x, positions, source), (axis, combine), g = step.operands, step.attributes, step.cotangent

    def at_positions(whole: Node) -> Node:
        return gather(whole, positions, axis=axis)

    if combine == "add":
        return g, None, at_positions(g)
    if combine == "set":
        turns = build.broadcast(build.positions(source.shape, axis), source.shape)
        last_turn = scatter(full(0, x.shape, dtypes.int64), positions, turns, axis=axis, combine="set")
        kept = scatter(g, positions, build.full_like(source, 0), axis=axis, combine="set")
        return kept, None, build.where(at_positions(last_turn) > turns, 0, at_positions(g))
    if combine == "multiply":
        is_zero = elementwise("equal", source, 0)
        divisors, ones = build.where(is_zero, 1, source), build.full_like(x, 1)
        zeros = scatter(build.full_like(x, 0), positions, build.convert(is_zero, x.dtype), axis=axis, combine="add")
        others = at_positions(g * scatter(x, positions, divisors, axis=axis, combine="multiply")) / divisors
        has_other_zero = at_positions(zeros) > build.convert(is_zero, x.dtype)
        return (
            g * scatter.make((ones, positions, source), step.attributes),
            None,
            build.where(has_other_zero, 0, others),
        )
    # Tied extremes share the gradient.
    stays, wins = elementwise("equal", x, step.result), elementwise("equal", source, at_positions(step.result))
    share = g / scatter(
        build.convert(stays, g.dtype), positions, build.convert(wins, g.dtype), axis=axis, combine="add"
    )
    return build.where(stays, share, 0), None, build.where(wins, at_positions(share), 0)


def _update_slice_type(attributes: Window, x: Node, source: Node) -> tuple[Shape, DType]:
    expect_dtype("update_slice", dtypes.ALL, x, source)
    expect(source.shape == attributes.shape, "update_slice", f"the source must be {attributes.shape}", source)
    attributes.require_inside("update_slice", x)
    return x.shape, x.dtype


def _update_slice(attributes: Window, x: Array, source: Array) -> Array:
    result = x.copy()
    result[attributes.slices()] = source
    return result


# The inverse of `gather`, and like it in need of a `check` on its positions.
scatter: Primitive = Primitive(
    "scatter",
    Kind.UPDATE,
    _scatter_type,
    _scatter,
    Scatter,
    lambda draw: [
        scatter(draw((5, 19)), draw((5, 19), "int64", 0, 4), draw((5, 19)), axis=axis, combine=combine)
        for axis, combine in ((0, "add"), (1, "add"), (0, "set"), (1, "maximum"), (0, "multiply"))
    ],
    gradient=_scatter_gradient,
    batch=along_axis,
)
update_slice: Primitive = Primitive(
    "update_slice",
    Kind.UPDATE,
    _update_slice_type,
    _update_slice,
    Window,
    lambda draw: [update_slice(draw((5, 40)), draw((2, 19)), starts=(1, 2), steps=(1, 2), shape=(2, 19))],
    gradient=each_operand(
        lambda step: update_slice.make((step.cotangent, build.full_like(step.operands[1], 0)), step.attributes),
        lambda step: slice_.make((step.cotangent,), step.attributes),
    ),
    batch=batch_window,
    flops=lambda _: 0,
)
