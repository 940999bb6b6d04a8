"""The gradients of attention's queries, keys and values, from one kernel that never stores the scores."""

from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, product, total
from brograph.ir.node import Array, Kind, Node, Primitive, full
from brograph.ir.primitives.products import Attention, attention
from brograph.ir.primitives.rules import expect


def _type(_: Any, *operands: Node) -> tuple[Shape, DType]:
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    result = attention.infer(Attention(False), queries, keys, values, bias, first, stop, scale, scale)
    expect(result == (cotangents.shape, cotangents.dtype), "attention_gradient", "needs the result's type", cotangents)
    return (*queries.shape[:-2], total(product(each.shape[-2:]) for each in operands[:3])), queries.dtype


def _reference(_: Any, *operands: Array) -> Array:
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    position = np.arange(keys.shape[-2])
    in_range = (first[..., None] <= position) & (position < stop[..., None])
    keys, values = (np.where(in_range.any(-2)[..., None], each.astype(queries.dtype), 0) for each in (keys, values))
    scores = np.where(in_range, queries @ keys.mT * scale + bias, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    mass = weights.sum(-1, keepdims=True)
    weights /= np.where(mass == 0, 1, mass)
    pulls = cotangents @ values.mT
    slopes = weights * (pulls - (weights * pulls).sum(-1, keepdims=True)) * scale
    parts = (slopes @ keys, slopes.mT @ queries, weights.mT @ cotangents)
    return np.concatenate([part.reshape(*part.shape[:-2], part.shape[-2] * part.shape[-1]) for part in parts], -1)


def _samples(draw: Any) -> list[Node]:
    tensors = (draw((2, 75, 5)), draw((2, 70, 5)), draw((2, 70, 19)), draw((2, 75, 19)), draw((2, 75, 70)))
    bounds = (draw((2, 75), "int64", 3, 40), draw((2, 75), "int64", 20, 61))
    return [attention_gradient(*tensors, *bounds, full(0.4, (), dtypes.float32))]


# The operands are those of an uncapped `attention`, with the result's cotangent after the values. For each batch entry,
# the result holds the three gradients one after the other.
attention_gradient: Primitive = Primitive("attention_gradient", Kind.KERNEL, _type, _reference, samples=_samples)


def three_gradients(*operands: Node) -> list[Node]:
    """The result of `attention_gradient`, as views in the shapes of the queries, the keys and the values."""
    joined = attention_gradient(*operands)
    parts = []
    start: Length = 0
    for like in operands[:3]:
        size = product(like.shape[-2:])
        parts.append(build.reshape(build.narrow(joined, joined.ndim - 1, start, size), like.shape))
        start = start + size
    return parts
