"""Primitives that combine or rank the elements along axes."""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Backward, Kind, Node, Primitive, elementwise, stretch, with_leading_axis
from brograph.ir.primitives.elementwise import NUMBERS, ORDERED, convert, is_zero
from brograph.ir.primitives.rules import along_axes, each_operand, expect, expect_dtype
from brograph.ir.requirements import require_at_most

_COMBINE = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


class Reduce(NamedTuple):
    combine: str
    axes: tuple[int, ...]


def identity(combine: str, dtype: DType) -> int | float:
    """What a reduction over no elements gives."""
    lowest, highest = dtypes.extremes(dtype)
    return {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[combine]


def _reduce_type(attributes: Reduce, x: Node) -> tuple[Shape, DType]:
    combine, axes = attributes
    expect(combine in _COMBINE, "reduce", f"cannot combine with {combine}", x)
    expect_dtype("reduce", ORDERED if combine in ("maximum", "minimum") else NUMBERS, x)
    expect(list(axes) == sorted(set(axes) & set(range(x.ndim))), "reduce", f"{axes} must be ascending axes", x)
    return tuple(1 if axis in axes else length for axis, length in enumerate(x.shape)), x.dtype


def _reduce(attributes: Reduce, x: Array) -> Array:
    combine, axes = attributes
    wide = np.float64 if x.dtype in dtypes.FLOATS and combine == "add" else x.dtype
    result: Any = _COMBINE[combine].reduce(x, axes, wide, keepdims=True, initial=identity(combine, x.dtype))
    return np.asarray(result).astype(x.dtype)


def _reduce_gradient(step: Backward) -> Node:
    (x,), (combine, axes) = step.operands, step.attributes
    if combine == "add":
        return stretch(step.cotangent, x.shape)
    if combine == "multiply":
        return step.cotangent * _product_of_others(x, step.result, axes)
    # Tied extremes share the gradient. A NaN is the extreme, though it equals nothing.
    wins = elementwise("equal", x, step.result) | elementwise("not_equal", x, x)
    winners = reduce(convert(wins, dtype=x.dtype), combine="add", axes=axes)
    return elementwise("where", wins, step.cotangent / winners, 0)


def _product_of_others(x: Node, whole: Node, axes: tuple[int, ...]) -> Node:
    zero = is_zero(x)
    divisor = elementwise("where", zero, 1, x)
    zeros = reduce(convert(zero, dtype=x.dtype), combine="add", axes=axes)
    # Of two zeros each is a factor of the other's gradient, which a second derivative has to see.
    other_zero = reduce(elementwise("where", zero, x, 0), combine="add", axes=axes) - x
    other_zeros = elementwise("where", zeros < 2, 1, elementwise("where", zeros < 3, other_zero, 0))
    return elementwise("where", zero, reduce(divisor, combine="multiply", axes=axes) * other_zeros, whole / divisor)


reduce: Primitive = Primitive(
    "reduce",
    Kind.REDUCTION,
    _reduce_type,
    _reduce,
    Reduce,
    lambda draw: [
        *(reduce(draw((3, 5, 37)), combine="add", axes=axes) for axes in ((2,), (0,), (1,), (0, 2), (0, 1, 2))),
        *(reduce(draw((3, 19), t), combine="maximum", axes=(1,)) for t in ("float32", "int8", "bool")),
        reduce(draw((3, 19), "float64"), combine="minimum", axes=(0,)),
        reduce(draw((3, 5)), combine="multiply", axes=(1,)),
    ],
    gradient=each_operand(_reduce_gradient),
    batch=along_axes,
)


class Top(NamedTuple):
    k: Length
    largest: bool


def _top_type(attributes: Top, x: Node) -> tuple[Shape, DType]:
    expect_dtype("top_positions", ORDERED, x)
    expect(x.ndim > 0, "top_positions", "needs an axis", x)
    require_at_most(attributes.k, x.shape[-1], f"cannot take the top {attributes.k} of {x.shape[-1]}")
    return (*x.shape[:-1], attributes.k), dtypes.int64


def _top_positions(attributes: Any, x: Array) -> Array:
    if not attributes.largest:
        return np.argsort(x, kind="stable")[..., : attributes.k]
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : attributes.k]


# Where the largest or smallest elements of the last axis are, in order. NaN is largest, and the first of equals wins.
top_positions: Primitive = Primitive(
    "top_positions",
    Kind.KERNEL,
    _top_type,
    _top_positions,
    Top,
    lambda draw: [
        top_positions(draw((3, 37), dtype), k=k, largest=largest)
        for dtype, k, largest in (("float32", 5, True), ("int8", 37, False), ("uint64", 9, True))
    ],
    batch=with_leading_axis,
)
