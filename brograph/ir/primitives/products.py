"""Matrix products and attention."""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import autodiff, build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Backward, Gradients, Kind, Node, Primitive, full
from brograph.ir.primitives import composites
from brograph.ir.primitives.elementwise import tanh
from brograph.ir.primitives.rules import expect, expect_dtype, partials


def _matmul_type(_: Any, left: Node, right: Node) -> tuple[Shape, DType]:
    expect_dtype("matmul", dtypes.WIDE_FLOATS, left)
    if dtypes.computed_in(right.dtype) != left.dtype:
        expect_dtype("matmul", dtypes.WIDE_FLOATS, left, right)
    fits = left.ndim == right.ndim >= 2 and left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    expect(fits, "matmul", "needs (..., m, k) and (..., k, n)", left, right)
    return (*left.shape[:-1], right.shape[-1]), left.dtype


def _product_laid_out_as(operand: Node, left: Node, right: Node) -> Node:
    """`left @ right`, as the cotangent of `operand`.

    If that is a transposed view, so is the result. The two transpositions then cancel, and the gradient of a weight is
    computed in the weight's own layout.
    """
    axes = getattr(operand.attributes, "axes", ()) if operand.name == "permute" else ()
    if axes and axes[-2] == operand.ndim - 1:
        return build.transpose(matmul(build.transpose(build.widen(right)), build.transpose(left)))
    return matmul(left, right)


def _matmul_by_left(g: Node, _: Node, left: Node, right: Node) -> Node:
    return _product_laid_out_as(left, g, build.transpose(right))


def _matmul_by_right(g: Node, _: Node, left: Node, right: Node) -> Node:
    return build.convert(_product_laid_out_as(right, build.transpose(left), g), right.dtype)


# Leading axes are equal, not broadcast. Beside a float32 left side, the right may be a 16-bit float.
matmul: Primitive = Primitive(
    "matmul",
    Kind.KERNEL,
    _matmul_type,
    lambda _, left, right: np.matmul(left, right.astype(left.dtype, copy=False)),
    samples=lambda draw: [
        matmul(draw((13, 7)), draw((7, 53))),
        matmul(draw((2, 3, 5), "float64"), draw((2, 5, 19), "float64")),
        matmul(draw((3, 5)), draw((5, 19), "bfloat16")),
        matmul(build.transpose(draw((7, 13))), build.transpose(draw((19, 7)))),
    ],
    gradient=partials(_matmul_by_left, _matmul_by_right),
)


class Attention(NamedTuple):
    capped: bool


class AttentionOperands(NamedTuple):
    """All but the 0-d operands have the same leading axes."""

    queries: Any  # (..., q, d)
    keys: Any  # (..., k, d)
    values: Any  # (..., k, e)
    bias: Any  # (..., q, k), added to the scores; -inf hides a key
    first: Any  # (..., q) int64: a query sees the keys from `first`...
    stop: Any  # (..., q) int64: ...up to `stop`. Keys from the largest `stop` on are never read.
    scale: Any  # 0-d
    cap: Any  # 0-d; if `capped`, a scaled score s becomes cap * tanh(s / cap)


def _attention_type(_: Attention, *operands: Node) -> tuple[Shape, DType]:
    queries, keys, values, bias, first, stop, scale, cap = operands
    expect_dtype("attention", dtypes.WIDE_FLOATS, queries, bias, scale, cap)
    for stored in (keys, values):
        if dtypes.computed_in(stored.dtype) != queries.dtype:
            expect_dtype("attention", dtypes.WIDE_FLOATS, queries, stored)
    expect_dtype("attention", [dtypes.int64], first, stop)
    fits = (
        queries.ndim == keys.ndim >= 2
        and keys.shape == (*queries.shape[:-2], keys.shape[-2], queries.shape[-1])
        and values.shape[:-1] == keys.shape[:-1]
        and bias.shape == (*queries.shape[:-1], keys.shape[-2])
        and first.shape == stop.shape == queries.shape[:-1]
        and scale.shape == cap.shape == ()
    )
    expect(fits, "attention", "shapes must fit together", *operands)
    return (*queries.shape[:-1], values.shape[-1]), queries.dtype


def _attention(attributes: Attention, *operands: Array) -> Array:
    queries, keys, values, bias, first, stop, scale, cap = operands
    position = np.arange(keys.shape[-2])
    in_range = (first[..., None] <= position) & (position < stop[..., None])
    scores = queries @ keys.astype(queries.dtype).swapaxes(-1, -2) * scale
    if attributes.capped:
        scores = cap * np.tanh(scores / cap)
    scores = np.where(in_range, scores + bias, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    mass = weights.sum(-1, keepdims=True)
    read = np.where(np.expand_dims(in_range.any(-2), -1), values.astype(queries.dtype), 0)
    return weights / np.where(mass == 0, 1, mass) @ read


def _attention_from_primitives(attributes: Attention, *operands: Node) -> Node:
    """Stores the scores. What the kernel never reads is replaced by zeros, since a weight of 0 does not cancel NaN."""
    queries, keys, values, bias, first, stop, scale, cap = operands
    first, stop = (build.reshape(end, (*end.shape, 1)) for end in (first, stop))
    is_read = build.positions(keys.shape, -2) < build.reduce(stop, "maximum", [-2])
    keys, values = (build.where(is_read, build.widen(stored), 0) for stored in (keys, values))
    sees_keys = first < stop
    scores = matmul(build.where(sees_keys, queries, 0), build.transpose(keys)) * scale
    if attributes.capped:
        scores = cap * tanh(scores / cap)
    position = build.positions(scores.shape, -1)
    scores = build.where((first <= position) & (position < stop), scores + bias, -np.inf)
    return build.where(sees_keys, matmul(composites.softmax(scores, axis=scores.ndim - 1), values), 0)


def attention_gradient_from_primitives(step: Backward) -> Gradients:
    """Recomputes the scores whole. It serves every operand and option, and can be differentiated again."""
    return autodiff.through(_attention_from_primitives, step)


def _attention_samples(draw: Any) -> list[Node]:
    tensors = (draw((2, 11, 5)), draw((2, 70, 5)), draw((2, 70, 19)), draw((2, 11, 70)))
    bounds = (draw((2, 11), "int64", -3, 40), draw((2, 11), "int64", 20, 80))
    scalars = (full(0.4, (), dtypes.float32), full(1.5, (), dtypes.float32))
    return [attention(*tensors, *bounds, *scalars, capped=capped) for capped in (False, True)]


# softmax(scores) @ values over the keys that each query sees, and zeros where it sees none.
attention: Primitive = Primitive(
    "attention",
    Kind.KERNEL,
    _attention_type,
    _attention,
    Attention,
    _attention_samples,
    gradient=attention_gradient_from_primitives,
)
